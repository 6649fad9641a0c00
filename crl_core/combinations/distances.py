"""Distances between two samples of cells."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from crl_core.arrays import Matrix, Vector
from crl_core.preprocessing.reduction import principal_axes

METRICS = ("mmd", "energy", "mmd_published")
# The customary number in single-cell work. In all genes, noise swamps a distance.
COMPONENTS = 30
# The kernel is the mean of exp(-squared distance / (width * scale)) over widths 2, 1, 1/2 and 1/4.
WIDEST, WIDTHS = 2.0, 4
# Zhang et al. (2023) sum ten Gaussian kernels of doubling width around 1,000, on batches of 32 cells.
PUBLISHED_WIDTHS = 1000 * 2.0 ** np.arange(-5, 5)
PUBLISHED_BATCH = 32


@dataclass(frozen=True)
class Space:
    """Where cells are compared. centre: (genes,). axes: (genes, components). scale: the kernel's."""

    centre: Vector
    axes: Matrix
    scale: float

    @classmethod
    def of(cls, sample: Matrix, controls: Matrix) -> "Space":
        """The principal axes of `sample`, and the median squared distance between different `controls`."""
        centre = sample.mean(axis=0)
        axes = principal_axes(sample - centre, COMPONENTS)
        x = cls(centre, axes, 1.0).project(controls)
        return cls(centre, axes, float(np.median(squared_distances(x, x)[np.triu_indices(len(x), 1)])) or 1.0)

    def project(self, values: Matrix) -> Matrix:
        return ((values - self.centre) @ self.axes).astype(np.float32)

    def distances(self, x: Matrix, y: Matrix) -> tuple[float, ...]:
        """The `METRICS`, at equal sample sizes."""
        x, y = x[: len(y)], y[: len(x)]
        return *discrepancies(self.project(x), self.project(y), self.scale), published_mmd(x, y)

    def plane(self, samples: Sequence[Matrix]) -> Matrix:
        """The samples, one after another, on their own two principal axes: (cells, 2)."""
        projected = self.project(np.vstack(samples))
        projected -= projected.mean(axis=0)
        points = projected @ principal_axes(projected, 2)
        return np.pad(points, [(0, 0), (0, 2 - points.shape[1])])  # a line still needs a y


def squared_distances(x: Matrix, y: Matrix) -> Matrix:
    """(len(x), len(y))."""
    return np.maximum((x**2).sum(axis=1)[:, None] + (y**2).sum(axis=1) - 2 * x @ y.T, 0)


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
