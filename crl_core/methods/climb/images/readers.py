"""The frozen layers that read factors off a picture. `poses` and `appearance` find their weights.

Stored models depend on every constant here.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from crl_core.neural.convolutional import resized

# Larger pictures are shrunk to this many pixels on the longer side before they are read.
SIDE = 32
# A part is described by this many principal components, and a pose by its distances to this many others.
COMPONENTS, LANDMARKS = 32, 200
# A window holds the pixels within this distance of its centre. Wider ones begin to see the object's layout.
RADIUS = 3.2
# A window is centred on each pixel that has this share of the picture's strongest contrast.
LEAST_CONTRAST = 0.2
# Random ReLU features of a window's colour, and of its pattern.
COLOUR_UNITS, PATTERN_UNITS = 48, 128
# One level of a byte: a picture with less contrast is blank.
BLANK = 1 / 255
# Pictures read at a time: each can have a thousand windows.
BLOCK = 128


def small_shape(image: Sequence[int]) -> tuple[int, int, int]:
    """The shape at which pictures are read."""
    zoom = min(1, SIDE / max(image[:2]))
    return max(1, round(zoom * image[0])), max(1, round(zoom * image[1])), image[2]


def shrunk(x: Tensor, image: Sequence[int]) -> Tensor:
    """Flat pictures as (rows, *small_shape(image))."""
    return resized(x, image, shape := small_shape(image)).unflatten(1, shape)


def enlarged(mask: Tensor, image: Sequence[int]) -> Tensor:
    """A mask of shrunk pictures at their full height and width."""
    down, across = (torch.arange(image[axis]) * mask.shape[axis] // image[axis] for axis in (0, 1))
    return mask[down][:, across]


class PoseReader(nn.Module):
    """The coordinates of one part: a linear function of its distances to some landmark poses."""

    projection: Tensor
    landmarks: Tensor

    def __init__(self, shape: Sequence[int], coordinates: int) -> None:
        super().__init__()
        self.register_buffer("projection", torch.zeros(*shape, COMPONENTS))
        self.register_buffer("landmarks", torch.zeros(LANDMARKS, COMPONENTS))
        self.head = nn.Linear(LANDMARKS, coordinates)

    def features(self, pictures: Tensor) -> Tensor:
        """(rows, LANDMARKS). The quicker way to distances loses digits near 0."""
        points = pictures.flatten(1) @ self.projection.flatten(0, 2)
        return torch.cdist(points, self.landmarks, compute_mode="donot_use_mm_for_euclid_dist")

    def forward(self, pictures: Tensor) -> Tensor:
        return self.head(self.features(pictures))


@dataclass(frozen=True)
class Windows:
    """picture: (windows,), the one that each lies in. centre: (windows, 2). weight: its centre's contrast."""

    picture: Tensor
    centre: Tensor
    weight: Tensor
    features: Tensor

    def means(self, groups: Tensor, count: int) -> Tensor:
        """The weighted mean features of each group of windows, (count, features); 0 for an empty one."""
        totals = self.weight.new_zeros(count).index_add_(0, groups, self.weight)
        shares = self.weight / totals[groups]
        sums = self.features.new_zeros(count, self.features.shape[1])
        return sums.index_add_(0, groups, self.features * shares[:, None])


class AppearanceReader(nn.Module):
    """Linear functions of the mean features of a picture's windows, wherever they lie and however turned.

    The features fall into three `views`, each blind to changes that another sees: contrast is blind to the
    order of the channels, colour to gain and to shape, and pattern to gain and to colour.
    """

    background: Tensor
    region: Tensor
    offsets: Tensor
    rings: Tensor

    def __init__(self, shape: Sequence[int], coordinates: int) -> None:
        super().__init__()
        steps = torch.arange(-int(RADIUS), int(RADIUS) + 1)
        square = torch.cartesian_prod(steps, steps)
        rings, order = square.square().sum(dim=1).sort(stable=True)
        size = int((rings <= RADIUS**2).sum())
        self.register_buffer("offsets", square[order[:size]] + int(RADIUS), persistent=False)
        self.register_buffer("rings", 2.0 * rings[:size], persistent=False)
        self.register_buffer("background", torch.zeros(shape[2]))
        self.register_buffer("region", torch.ones(shape[0], shape[1], 1))
        first = size + shape[2] + COLOUR_UNITS
        self.views = {"contrast": slice(size), "colour": slice(size, first), "pattern": slice(first, None)}
        self.colour_units = nn.Linear(shape[2], COLOUR_UNITS)
        self.pattern_units = nn.Linear(size, PATTERN_UNITS)
        self.head = nn.Linear(first + size + PATTERN_UNITS, coordinates)

    def windows(self, pictures: Tensor) -> Windows:
        """Pixels at one distance from the centre are sorted, which makes a window blind to its direction."""
        ink = (pictures - self.background) * self.region
        contrast = ink.abs().amax(dim=3).clamp(max=1)
        found = (contrast > LEAST_CONTRAST * contrast.amax(dim=(1, 2), keepdim=True)).nonzero()
        picture, row, column = found.T
        padded = nn.functional.pad(contrast, (int(RADIUS),) * 4)
        around = found[:, None, 1:] + self.offsets
        window = padded[picture[:, None], around[..., 0], around[..., 1]]
        window = (window + self.rings).sort(dim=1).values - self.rings
        weight = contrast[picture, row, column]
        colour = ink[picture, row, column] / weight[:, None]
        pattern = window / window.amax(dim=1, keepdim=True)
        colour_units, pattern_units = self.colour_units(colour).relu(), self.pattern_units(pattern).relu()
        features = torch.cat([window, colour, colour_units, pattern, pattern_units], dim=1)
        return Windows(picture, found[:, 1:], weight, features)

    def features(self, pictures: Tensor) -> Tensor:
        """(rows, features)."""
        windows = self.windows(pictures)
        return windows.means(windows.picture, len(pictures))

    def forward(self, pictures: Tensor) -> Tensor:
        return self.head(self.features(pictures))


class Reader(nn.Module):
    """poses: the number of coordinates of each simple part. looks: the views in which the rest is read."""

    def __init__(self, image: Sequence[int], poses: Sequence[int], looks: Sequence[str]) -> None:
        super().__init__()
        self.sizes = {"image": list(image), "poses": list(poses), "looks": list(looks)}
        self.image, self.looks, self.count = tuple(image), tuple(looks), sum(poses) + len(looks)
        self.parts = nn.ModuleList(PoseReader(small_shape(image), coordinates) for coordinates in poses)
        self.appearance = AppearanceReader(small_shape(image), len(looks)) if looks else None
        self.requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        """The coordinates (rows, count) of flat pictures."""
        if not self.count:
            return x[:, :0]
        blocks = (shrunk(block, self.image) for block in x.split(BLOCK))
        parts = [*self.parts, self.appearance] if self.appearance else self.parts
        return torch.cat([torch.cat([part(block) for part in parts], dim=1) for block in blocks])

    def ink(self, pictures: Tensor) -> Tensor:
        """Pictures (rows, *image) less their background, and blank in the cells of the simple parts."""
        assert self.appearance
        return (pictures - self.appearance.background) * enlarged(self.appearance.region, self.image)

    def layout(self, pictures: Tensor) -> Tensor:
        """The ink without the colour and contrast that are read from it, so that no style can hold them."""
        ink = self.ink(pictures)
        if "colour" in self.looks:
            ink = ink.abs().amax(dim=3, keepdim=True).expand_as(ink)
        if "contrast" in self.looks:
            ink = ink / ink.abs().amax(dim=(1, 2, 3), keepdim=True).clamp(min=BLANK)
        return ink
