"""The parts of a picture, and coordinates for those that have only a few degrees of freedom.

The pictures of an object that moves or stretches, and covers no other, form a manifold that is locally
isometric to its parameters (Donoho and Grimes 2005). Isomap (Tenenbaum et al. 2000) finds them up to a
rotation.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage, sparse
from scipy.sparse import csgraph
from scipy.spatial import KDTree

from crl_core.arrays import Index, Mask, Matrix, Stack
from crl_core.methods.climb.images.readers import COMPONENTS, LANDMARKS

# Neighbouring pixels belong to one part if they correlate this well across the pictures.
LINKED = 0.5
# A pixel's variance counts as at least this share of the largest, so that a still one links to nothing.
STILL = 1e-3
# A part holds at least this share of the variance.
SMALLEST_PART = 0.02
# In pixels. Less leaves the manifold with corners, and more makes an object's two ends interfere.
BLUR = 0.6
# The first number of neighbours that joins all poses is used. If none does, the part jumps rather than moves.
NEIGHBOURS = (12, 24, 48, 96)
# A few thousand poses fill no more dimensions than this.
MOST_COORDINATES = 4
# The share of its variance that a simple part's coordinates predict, and the most that one more may add.
EXPLAINED, NEGLIGIBLE = 0.9, 0.02
# A pose is predicted by the mean of this many others with the nearest coordinates.
PREDICTORS = 3


@dataclass(frozen=True)
class Poses:
    """part: (height, width). projection: (*shape, COMPONENTS). points: (rows, COMPONENTS), the poses.

    rows: the distinct poses. coordinates: theirs, (len(rows), k), along principal axes, the longest first.
    """

    part: Mask
    projection: Stack
    points: Matrix
    rows: Index
    coordinates: Matrix


def find_parts(pictures: Stack) -> list[Mask]:
    """The regions (height, width) that vary together, by falling variance. pictures: (rows, *shape)."""
    centred = pictures - pictures.mean(axis=0)
    variance = np.einsum("nhwc,nhwc->hw", centred, centred)
    if not variance.any():
        return []
    spread = np.sqrt(variance + STILL * variance.max())
    pixel = np.arange(variance.size).reshape(variance.shape)
    links = []
    for here, there in ((np.s_[:-1, :], np.s_[1:, :]), (np.s_[:, :-1], np.s_[:, 1:])):
        products = np.einsum("nhwc,nhwc->hw", centred[:, *here], centred[:, *there])
        linked = products > LINKED * spread[here] * spread[there]
        links.append([pixel[here][linked], pixel[there][linked]])
    sources, targets = np.hstack(links)
    graph = sparse.coo_array((np.ones(len(sources)), (sources, targets)), shape=(pixel.size, pixel.size))
    part = csgraph.connected_components(graph, directed=False)[1]
    shares = np.bincount(part, variance.ravel()) / variance.sum()
    return [part[pixel] == label for label in np.argsort(-shares) if shares[label] >= SMALLEST_PART]


def find_poses(pictures: Stack, part: Mask) -> Poses | None:
    """The part's coordinates, or None if it is not simple. The pictures must be in random order."""
    projection = _projection(pictures, part)
    points = pictures.reshape(len(pictures), -1) @ projection.reshape(-1, COMPONENTS)
    rows = np.sort(np.unique(points.round(4), axis=0, return_index=True)[1])
    if len(rows) < LANDMARKS or (unrolled := isomap(points[rows], MOST_COORDINATES + 1)) is None:
        return None
    shares = [_predicted(points[rows], unrolled[:, : k + 1]) for k in range(MOST_COORDINATES + 1)]
    for k, gain in enumerate(np.diff(shares), start=1):
        if shares[k - 1] >= EXPLAINED and gain < NEGLIGIBLE:
            centred = unrolled[:, :k] - unrolled[:, :k].mean(axis=0)
            axes = np.linalg.svd(centred, full_matrices=False).Vh
            return Poses(part, projection, points, rows, centred @ axes.T)
    return None


def isomap(points: Matrix, dimensions: int) -> Matrix | None:
    """Classical scaling of the shortest paths to the first LANDMARKS points (de Silva and Tenenbaum 2003).

    Returns (rows, dimensions), or None if the points fall into separate clusters.
    """
    tree = KDTree(points)
    for count in NEIGHBOURS:
        lengths, ends = tree.query(points, count + 1)
        starts = np.arange(0, lengths.size + 1, count + 1)
        graph = sparse.csr_array((lengths.ravel(), ends.ravel(), starts), shape=(len(points), len(points)))
        if csgraph.connected_components(graph, directed=False)[0] == 1:
            break
    else:
        return None
    squares = csgraph.dijkstra(graph, directed=False, indices=np.arange(LANDMARKS)).T ** 2
    squares -= squares[:LANDMARKS].mean(axis=0)
    products = (squares.mean(axis=1, keepdims=True) - squares) / 2
    spectrum, vectors = np.linalg.eigh(products[:LANDMARKS])
    lengths = np.sqrt(spectrum.clip(min=np.finfo(np.float32).eps * spectrum[-1]))
    return np.asarray(products @ (vectors / lengths)[:, : -dimensions - 1 : -1])


def _projection(pictures: Stack, part: Mask) -> Stack:
    """Mask, blur, mask and project on the principal axes, as one linear map (*shape, COMPONENTS)."""
    mask = part[..., None]
    blurred = ndimage.gaussian_filter(pictures * mask, BLUR, mode="constant", axes=(1, 2))[:, part]
    values = torch.from_numpy(blurred.reshape(len(pictures), -1))
    found = torch.pca_lowrank(values, min(COMPONENTS, *values.shape))[2].numpy()
    axes = np.zeros((*pictures.shape[1:], COMPONENTS), dtype=np.float32)
    axes[part, :, : found.shape[1]] = found.reshape(*blurred.shape[1:], -1)
    return np.asarray(ndimage.gaussian_filter(axes, BLUR, mode="constant", axes=(0, 1)) * mask[..., None])


def _predicted(points: Matrix, coordinates: Matrix) -> float:
    """The share of the points' variance that their neighbours in these coordinates predict."""
    nearest = KDTree(coordinates).query(coordinates, PREDICTORS + 1)[1][:, 1:]
    return float(1 - np.square(points - points[nearest].mean(axis=1)).mean() / points.var(axis=0).mean())
