"""Smooth functions of a few variables as sums of ridges, so that fitting one is least squares."""

from dataclasses import dataclass

import numpy as np

from crl_core.arrays import Matrix, Vector

# Ridges for 0, 1, 2, ... inputs. They miss the paper's mechanisms by under 1% of the noise variance.
RIDGES = (0, 12, 32, 48, 64)
SAMPLES_PER_RIDGE = 40
# The width of a ridge's bend, in standard deviations.
BEND = 0.4
# A quadratic penalty worth a hundredth of a sample. It only keeps nearly equal features apart.
PENALTY = 0.01
# Enough for a first fit to show along which directions a function bends.
PILOT_SAMPLES = 8000


@dataclass(frozen=True)
class Basis:
    """Features 1, x and sqrt(t^2 + BEND^2), with t = x directions + offsets. They extrapolate linearly.

    directions: (p, ridges). offsets: (ridges,).
    """

    directions: Matrix
    offsets: Vector

    @property
    def size(self) -> int:
        return 1 + sum(self.directions.shape)

    @property
    def penalty(self) -> Matrix:
        """What to add to the Gram matrix of the features. The affine ones go free."""
        return np.diag(PENALTY * (np.arange(self.size) > len(self.directions)))

    def features(self, x: Matrix) -> Matrix:
        """(cells, size) for x of shape (cells, p). The ridges come last."""
        features = np.empty((self.size, len(x)))
        features[0], features[1 : 1 + x.shape[1]] = 1, x.T
        ridges = features[1 + x.shape[1] :]
        np.matmul(np.c_[self.offsets, self.directions.T], features[: 1 + x.shape[1]], out=ridges)
        ridges *= ridges
        ridges += BEND**2
        np.sqrt(ridges, out=ridges)
        return features.T

    def bends(self, features: Matrix) -> tuple[Matrix, Matrix]:
        """The first and second derivative of each ridge in its own t, both (cells, ridges)."""
        affine, ridges = np.split(features.T, [1 + len(self.directions)])
        inverse = 1 / ridges
        first = np.c_[self.offsets, self.directions.T] @ affine * inverse
        return first.T, (BEND**2 * inverse * inverse * inverse).T

    def slopes(self, first: Matrix, coefficients: Vector) -> Matrix:
        """The gradient (cells, p) of features . coefficients, from the ridges' `first` derivatives."""
        p = len(self.directions)
        return coefficients[1 : 1 + p] + first @ (self.directions * coefficients[1 + p :]).T


class Smoother:
    """Least squares on a basis, at the samples x (cells, p)."""

    def __init__(self, basis: Basis, x: Matrix) -> None:
        self._basis, self._features = basis, basis.features(x)
        self._inverse = np.linalg.pinv(self._features.T @ self._features + basis.penalty, hermitian=True)

    def coefficients(self, y: Matrix) -> Matrix:
        """Of the fit of y, which is (cells,) or (cells, columns)."""
        return self._inverse @ (self._features.T @ y)

    def residual(self, y: Matrix) -> Matrix:
        """What the fit leaves of y."""
        return y - self._features @ self.coefficients(y)

    def slopes(self, y: Vector) -> Matrix:
        """The gradient of the fit of y at each sample, (cells, p)."""
        return self._basis.slopes(self._basis.bends(self._features)[0], self.coefficients(y))


def adapted_smoother(x: Matrix, y: Vector, rng: np.random.Generator) -> Smoother:
    """A nonlinear regression on x (cells, p), whose basis was drawn to suit y (cells,)."""
    return Smoother(adapted_basis(x, y, rng), x)


def adapted_basis(x: Matrix, y: Vector, rng: np.random.Generator) -> Basis:
    """Random ridges for a regression of y (cells,) on x (cells, p), drawn where y bends.

    A pilot fit on ridges in all directions gives gradients, and the final directions are drawn with
    the covariance of those. Few are then spent on inputs that do not matter.
    """
    count = min(RIDGES[min(x.shape[1], len(RIDGES) - 1)], len(x) // SAMPLES_PER_RIDGE)
    if not count:
        return Basis(np.zeros((x.shape[1], 0)), np.zeros(0))
    rows = rng.choice(len(x), min(len(x), PILOT_SAMPLES), replace=False)
    x, y = x[rows], y[rows]
    spread = np.atleast_2d(np.cov(x, rowvar=False))
    slopes = Smoother(_random_basis(x, spread, np.linalg.inv(spread), count, rng), x).slopes(y)
    return _random_basis(x, spread, np.atleast_2d(np.cov(slopes, rowvar=False)), count, rng)


def _random_basis(x: Matrix, spread: Matrix, shape: Matrix, count: int, rng: np.random.Generator) -> Basis:
    """Directions drawn with covariance `shape` and scaled to unit variance, each bending at a sample."""
    directions = rng.multivariate_normal(np.zeros(len(shape)), shape, count, check_valid="ignore").T
    directions /= np.sqrt((directions * (spread @ directions)).sum(axis=0))
    return Basis(directions, -(x[rng.choice(len(x), count)] * directions.T).sum(axis=1))


def dependence_probes(fresh: Vector, inputs: Matrix) -> tuple[Matrix, Matrix]:
    """Functions of the source's unpredicted part, and their derivatives in it.

    They are the part itself, an even and an odd bend of it, and its product with each bounded input.
    """
    t, bounded = fresh / fresh.std(), np.tanh((inputs - inputs.mean(axis=0)) / inputs.std(axis=0))
    even, odd = np.sqrt(1 + t**2), np.tanh(t)
    probes = np.c_[t, even, odd, t[:, None] * bounded]
    return probes, np.c_[np.ones(len(t)), t / even, 1 - odd**2, bounded] / fresh.std()
