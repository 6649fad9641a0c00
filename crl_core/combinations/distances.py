"""Distances between two samples of cells."""

import numpy as np
from scipy.linalg import eigh

from crl_core.arrays import Matrix

# The kernel is the mean of exp(-squared distance / (width * scale)) over widths 2, 1, 1/2 and 1/4.
WIDEST, WIDTHS = 2.0, 4
# Zhang et al. (2023) sum ten Gaussian kernels of doubling width around 1,000, on batches of 32 cells.
PUBLISHED_WIDTHS = 1000 * 2.0 ** np.arange(-5, 5)
PUBLISHED_BATCH = 32


def principal_axes(centred: Matrix, most: int) -> Matrix:
    """The leading axes (genes, at most `most`) of centred cells. In all genes, noise swamps a distance."""
    genes = centred.shape[1]
    return eigh(centred.T @ centred, subset_by_index=(max(genes - most, 0), genes - 1))[1]


def squared_distances(x: Matrix, y: Matrix) -> Matrix:
    """(len(x), len(y))."""
    return np.maximum((x**2).sum(axis=1)[:, None] + (y**2).sum(axis=1) - 2 * x @ y.T, 0)


def typical_distance(x: Matrix) -> float:
    """The median squared distance between different cells: the kernel's scale."""
    return float(np.median(squared_distances(x, x)[np.triu_indices(len(x), 1)])) or 1.0


def discrepancies(x: Matrix, y: Matrix, scale: float) -> tuple[float, float]:
    """Unbiased estimates of the squared MMD (Gretton et al., 2012) and of the energy distance.

    Both average zero, and are as often negative as not, for two samples of one distribution.
    """

    def average(a: Matrix, b: Matrix) -> Matrix:
        squares = squared_distances(a, b)
        if a is b:
            np.fill_diagonal(squares, 0)
        kernel, total = np.exp(squares / (-WIDEST * scale)), 0.0
        for _ in range(WIDTHS):
            total += kernel.sum() / WIDTHS
            kernel *= kernel
        diagonal = len(a) if a is b else 0
        return np.array([total - diagonal, -np.sqrt(squares).sum()]) / (squares.size - diagonal)

    mmd, energy = average(x, x) + average(y, y) - 2 * average(x, y)
    return float(mmd), float(energy)


def published_mmd(x: Matrix, y: Matrix) -> float:
    """The biased estimate that the paper compares with, on genes. Equal distributions score above zero."""
    size, values = min(PUBLISHED_BATCH, len(x), len(y)), []
    signs = np.repeat([1, -1], size) / size
    for first in range(0, min(len(x), len(y)) - size + 1, size):
        both = np.vstack([x[first : first + size], y[first : first + size]])
        kernel = np.exp(-squared_distances(both, both) / PUBLISHED_WIDTHS[:, None, None]).sum(axis=0)
        values.append(signs @ kernel @ signs)
    return float(np.mean(values))
