"""MorphoMNIST (Kori et al., Appendix C): a digit's thickness causes its intensity, which causes its colour.

The paper gives the graphs alone. Strokes are thickened as in Castro et al. (Morpho-MNIST, 2019), and the
first two mechanisms are those of Pawlowski et al. (2020). The handwriting is the style.
"""

from functools import partial

import numpy as np
from scipy import ndimage
from scipy.special import expit

from crl_core.arrays import Index, Mask, Matrix, Stack, Vector
from crl_core.simulation.scenes import Node, Scenes, check_sizes

# Thickness is in MNIST's pixels. Its 28 are framed to 32, as in the paper's Section 5.
MNIST_SIDE, FRAME = 28, 32
# Outlines are found on a grid with this many points to such a pixel.
FINE = 3
THINNEST, THICKNESS_SHAPE, THICKNESS_RATE = 0.5, 10.0, 5.0
DIMMEST, BRIGHTEST = 64.0, 255.0
# Hue runs from red through green to blue, short of where the circle closes.
LAST_HUE = 2 / 3


def _intensity(noise: Vector, thickness: Vector) -> Vector:
    return DIMMEST + (BRIGHTEST - DIMMEST) * expit(0.5 * noise + 2 * thickness - 5)


def _hue(noise: Vector, intensity: Vector) -> Vector:
    """The form of `_intensity`, with about the same share of noise."""
    return LAST_HUE * expit(0.5 * noise + (intensity - (DIMMEST + BRIGHTEST) / 2) / 40)


NODES = (
    Node("thickness", (), lambda noise: THINNEST + noise),
    Node("intensity", (0,), _intensity),
    Node("hue", (1,), _hue),
)


def morphomnist(seed: int, digits: Stack, samples: int, size: int, colour: bool) -> Scenes:
    """digits: (count, side, side), light on dark and framed as MNIST's. None repeats before all are used.

    The noise of thickness is Gamma, and the others' standard normal.
    """
    image = (size, size, 3 if colour else 1)
    check_sizes(samples, image)
    rng = np.random.default_rng(seed)
    chosen = np.resize(rng.permutation(len(digits)), samples)
    noise = np.c_[rng.gamma(THICKNESS_SHAPE, 1 / THICKNESS_RATE, samples), rng.standard_normal((samples, 2))]
    n = 3 if colour else 2
    return Scenes(NODES[:n], noise[:, :n], image, partial(_draw, digits, chosen, size))


def _draw(digits: Stack, chosen: Index, size: int, factors: Matrix, rows: Index) -> Matrix:
    """Move each outline until the stroke has its thickness, then shrink the picture and ink it."""
    enlarge, shrink = _enlarging(digits.shape[1]), _shrinking(size)
    smooth = enlarge @ digits[chosen[rows]].astype(np.float32) @ enlarge.T
    depths = np.array([_depth(picture > picture.max() / 2) for picture in smooth], dtype=np.float32)
    growth = (FINE * factors[:, 0] - _thickness(depths)) / 2
    cover = shrink @ np.clip(0.5 + depths + growth[:, None, None], 0, 1) @ shrink.T
    ink = factors[:, 1:2] / BRIGHTEST * (_saturated(factors[:, 2]) if factors.shape[1] > 2 else 1)
    return np.asarray(cover[..., None] * ink[:, None, None]).reshape(len(rows), -1)


def _enlarging(side: int) -> Matrix:
    """Cubic interpolation onto the middle of the fine grid, (FINE * FRAME, side)."""
    margin = FINE * (FRAME - MNIST_SIDE) // 2
    units = np.eye(side, dtype=np.float32)
    rows = ndimage.zoom(units, (FINE * MNIST_SIDE / side, 1), mode="grid-constant", grid_mode=True)
    return np.pad(rows, ((margin, margin), (0, 0)))


def _shrinking(size: int) -> Matrix:
    """The share of each pixel that each point of the fine grid covers, (size, FINE * FRAME)."""
    edges = np.linspace(0, size, FINE * FRAME + 1, dtype=np.float32)
    return np.diff(np.clip(edges - np.arange(size, dtype=np.float32)[:, None], 0, 1))


def _depth(stroke: Mask) -> Matrix:
    """The distance to the outline, positive inside the stroke."""
    inside, outside = ndimage.distance_transform_edt(stroke), ndimage.distance_transform_edt(~stroke)
    return np.where(stroke, inside - 0.5, 0.5 - outside)


def _thickness(depths: Stack) -> Vector:
    """Twice the mean depth of the ridge: the points inside that top both neighbours in a row or a column."""
    ridge = np.zeros(depths.shape, dtype=bool)
    for axis in (1, 2):
        ridge |= (depths > np.roll(depths, 1, axis)) & (depths >= np.roll(depths, -1, axis))
    ridge &= depths >= ndimage.maximum_filter(depths, (1, 3, 3)) - 0.5
    return np.asarray(2 * depths.mean(axis=(1, 2), where=ridge & (depths > 0)))


def _saturated(hue: Vector) -> Matrix:
    """Red, green and blue (rows, 3) of HSV colours at full saturation and value."""
    return np.clip(np.abs((6 * hue[:, None] + (0, 4, 2)) % 6 - 3) - 1, 0, 1)
