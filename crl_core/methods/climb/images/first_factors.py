"""The factors that pictures show, found in closed form before any network is trained."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor, nn

from crl_core.arrays import Mask, Matrix, Vector
from crl_core.blocks import pieces
from crl_core.methods.climb.images.appearance import ROUNDING, find_appearance
from crl_core.methods.climb.images.poses import Poses, find_parts, find_poses
from crl_core.methods.climb.images.readers import (
    BLOCK,
    LANDMARKS,
    LEAST_CONTRAST,
    AppearanceReader,
    PoseReader,
    Reader,
    shrunk,
    small_shape,
)
from crl_core.neural.descent import seeded

# Fewer pictures than this cannot fit the two hundred weights of a reading, and more add only time.
FEWEST, MOST = 500, 4000


@dataclass(frozen=True)
class Start:
    """reader: gives the first of the factors found, standardised; at most as many as were asked for.

    cells: the pixels around each simple part, shrunk. names: of all the factors found.
    extents: the variance of each movement of each simple part, in pixel values. whole: every part is simple.
    joined: two simple parts are ends of one object.
    """

    reader: Reader
    cells: list[Mask]
    names: list[str]
    extents: list[Vector]
    whole: bool
    joined: bool


def find_start(values: Matrix, image: Sequence[int], factors: int, seed: int) -> Start:
    """Poses of the simple parts come first, then the appearance of all the others together."""
    rows = np.random.default_rng(seed).permutation(len(values))[:MOST]
    blocks = (values[rows[block]] for block in pieces(len(rows), BLOCK))
    pictures = torch.cat([shrunk(torch.as_tensor(block).float(), image) for block in blocks])
    with seeded(seed), torch.no_grad():
        parts = find_parts(pictures.numpy()) if len(rows) >= FEWEST else []
        simple = [poses for part in parts if (poses := find_poses(pictures.numpy(), part))]
        cells, probe = _cells(parts, simple), AppearanceReader(small_shape(image), 1)
        looks = find_appearance(probe, pictures, cells) if len(simple) < len(parts) else {}
        ends = np.cumsum([0, *(poses.coordinates.shape[1] for poses in simple)]).clip(max=factors)
        reader = Reader(image, np.trim_zeros(np.diff(ends)).tolist(), list(looks)[: factors - ends[-1]])
        for part, poses in zip(reader.parts, simple, strict=False):
            assert isinstance(part, PoseReader)
            _set_poses(part, poses, pictures)
        if reader.appearance:
            _set_appearance(reader.appearance, probe, [looks[name] for name in reader.looks], pictures)
    names = [name for poses in simple for name in _pose_names(poses)] + list(looks)
    extents = [poses.coordinates.var(axis=0) for poses in simple]
    return Start(reader, cells, names, extents, 0 < len(simple) == len(parts), _joined(pictures, simple))


def _joined(pictures: Tensor, simple: list[Poses]) -> bool:
    """Whether one patch that stands out from the background of the median picture reaches two parts."""
    typical = pictures[:FEWEST].median(dim=0).values
    background = typical.flatten(0, 1).median(dim=0).values
    ink = (typical - background).abs().amax(dim=2) > LEAST_CONTRAST * (
        pictures[:BLOCK] - background
    ).abs().max()
    patches = ndimage.label(ink.numpy())[0]
    reached = [patch for poses in simple for patch in np.unique(patches[poses.part]) if patch]
    return len(set(reached)) < len(reached)


def _cells(parts: list[Mask], simple: list[Poses]) -> list[Mask]:
    """The pixels that lie nearer to each simple part than to any other part."""
    distances = [ndimage.distance_transform_edt(~part) for part in parts]
    return [ndimage.distance_transform_edt(~poses.part) <= np.min(distances, axis=0) for poses in simple]


def _set_poses(part: PoseReader, poses: Poses, pictures: Tensor) -> None:
    part.projection.copy_(torch.from_numpy(poses.projection))
    part.landmarks.copy_(torch.from_numpy(poses.points[poses.rows[:LANDMARKS]]))
    features = part.features(pictures)[poses.rows].double().numpy()
    wanted = poses.coordinates[:, : part.head.out_features]
    _set_head(part.head, np.linalg.lstsq(features - features.mean(axis=0), wanted, ROUNDING)[0], features)


def _set_appearance(
    part: AppearanceReader, probe: AppearanceReader, weights: list[Vector], pictures: Tensor
) -> None:
    part.load_state_dict(probe.state_dict() | part.head.state_dict(prefix="head."))
    features = torch.cat([probe.features(block) for block in pictures[:FEWEST].split(BLOCK)])
    _set_head(part.head, np.column_stack(weights), features.double().numpy())


def _set_head(head: nn.Linear, weights: Matrix, features: Matrix) -> None:
    """Make `head` the standardised `features @ weights`."""
    weights = weights / (features @ weights).std(axis=0)
    head.weight.copy_(torch.from_numpy(weights.T))
    head.bias.copy_(torch.from_numpy(-features.mean(axis=0) @ weights))


def _pose_names(poses: Poses) -> list[str]:
    down, across = np.mean(np.nonzero(poses.part), axis=1) / poses.part.shape
    place = f"the part {down:.0%} down and {across:.0%} across"
    return [f"movement {axis + 1} of {place}" for axis in range(poses.coordinates.shape[1])]
