"""Damped Newton steps on a square encoder, H <- (I + E) H, for both kinds of likelihood."""

from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np
from scipy.linalg import LinAlgError, cho_factor, cho_solve

from crl_core.arrays import Mask, Matrix

# In nats. One standard error in one parameter is worth 0.5, so this is far inside the sampling error.
TOLERANCE = 0.01
STEPS = 60
# Marquardt's factor on the diagonal: where it starts, how it moves, and where a step is given up.
DAMPING, DAMPING_FACTOR, LARGEST_DAMPING = 1e-6, 10.0, 1e4


class Likelihood(Protocol):
    """A negative log likelihood of the encoder, with everything else at its optimum."""

    def loss(self, encoder: Matrix) -> float: ...

    def derivatives(self, encoder: Matrix) -> tuple[Matrix, Matrix]:
        """The gradient (d, d) and the curvature (d * d, d * d) in E at E = 0."""


L = TypeVar("L", bound=Likelihood)


@dataclass(frozen=True)
class Optimum(Generic[L]):
    """free: (d, d), the entries of E that moved. curvature: in those, at the last step; the information."""

    likelihood: L
    free: Mask
    encoder: Matrix
    loss: float
    curvature: Matrix
    converged: bool

    def covariance(self) -> Matrix:
        """The sampling covariance of the free entries of E; vast along what the data leave open."""
        scale = np.sqrt(np.abs(np.diag(self.curvature)) + 1)
        spectrum, axes = np.linalg.eigh(self.curvature / np.outer(scale, scale))
        root = axes / np.sqrt(np.abs(spectrum).clip(min=1e-12)) / scale[:, None]
        return root @ root.T


def determinant_terms(count: float, size: int) -> tuple[Matrix, Matrix]:
    """Gradient and curvature of -count log det(I + E) = count (-tr E + tr E^2 / 2 - ...)."""
    curvature = np.zeros((size * size, size * size))
    entries = np.arange(size * size)
    curvature[entries, entries.reshape(size, size).T.ravel()] = count
    return -count * np.eye(size), curvature


def minimise(
    likelihood: L, encoder: Matrix, free: Mask, tolerance: float = TOLERANCE, steps: int = STEPS
) -> Optimum[L]:
    """Move the entries of E marked `free` (d, d) until a step promises less than `tolerance`."""
    loss, damping, entries = likelihood.loss(encoder), DAMPING, np.flatnonzero(free)
    for _ in range(steps):
        gradient, curvature = likelihood.derivatives(encoder)
        gradient, curvature = gradient[free], curvature[np.ix_(entries, entries)]
        while damping < LARGEST_DAMPING:
            change = np.zeros(free.shape)
            try:
                damped = curvature + np.diag(damping * (np.abs(np.diag(curvature)) + 1))
                change[free] = -cho_solve(cho_factor(damped, overwrite_a=True), gradient)
            except LinAlgError:
                damping *= DAMPING_FACTOR
                continue
            if -gradient @ change[free] / 2 < tolerance:
                return Optimum(likelihood, free, encoder + change @ encoder, loss, curvature, converged=True)
            if (proposed := likelihood.loss(encoder + change @ encoder)) < loss:
                encoder, loss = encoder + change @ encoder, proposed
                damping = max(damping / DAMPING_FACTOR, DAMPING)
                break
            damping *= DAMPING_FACTOR
        else:
            break
    return Optimum(likelihood, free, encoder, loss, curvature, converged=False)
