"""Undoing a tanh layer, some of whose units may be saturated."""

import numpy as np

from crl_core.arrays import Matrix, Vector

# The largest float32 below 1.
EDGE = 1 - 2.0**-24
# Where the slope of tanh is below this, float32 has lost more than three digits of its argument.
FLAT = 1e-3
# Rows at a time, each with a Gram matrix of its own.
BLOCK = 2048


def slope(x: Matrix) -> Matrix:
    """The derivative of tanh where its value is x; never 0."""
    return 1 - np.asarray(x, dtype=float).clip(-EDGE, EDGE) ** 2


def unsquash(x: Matrix, axes: Matrix, centre: Vector | float = 0.0) -> Matrix:
    """The y (cells, k) with x = tanh(centre + y axes), for x (cells, d) and axes (k, d).

    It is a least-squares fit to arctanh(x), in which a saturated unit counts only as far as it is precise.
    """
    blocks = np.array_split(x, max(1, len(x) // BLOCK))
    inverse = np.linalg.pinv(axes)
    return np.concatenate([_unsquash(block, axes, inverse, centre) for block in blocks])


def _unsquash(x: Matrix, axes: Matrix, inverse: Matrix, centre: Vector | float) -> Matrix:
    units = np.arctanh(np.asarray(x, dtype=float).clip(-EDGE, EDGE)) - centre
    y, saturated = units @ inverse, slope(np.abs(x).max(axis=1)) < FLAT
    if len(axes) < x.shape[1] and saturated.any():
        weights = np.minimum(slope(x[saturated]) / FLAT, 1) ** 2
        gram = (weights @ (axes[:, None] * axes).reshape(len(axes) ** 2, -1).T).reshape(-1, *[len(axes)] * 2)
        y[saturated] = np.linalg.solve(gram, (weights * units[saturated] @ axes.T)[..., None])[..., 0]
    return y
