"""The space that data span, coordinates in which they are white, and regression on a covariance."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.linalg import null_space

from crl_core.arrays import Index, Mask, Matrix, Stack, Vector

# A standard deviation below this share of the largest is rounding: float32 keeps seven digits.
RANK_TOLERANCE = 1e-5
# A variance that changes by this factor beyond chance has really changed.
LARGE_FACTOR = 1.5


def spanned_axes(covariance: Matrix) -> tuple[Matrix, Vector]:
    """Orthonormal rows (rank, d) that span the data, and the standard deviation along each.

    The rank is judged on correlations, so that a column in small units is not taken for rounding.
    """
    scales = np.sqrt(np.diag(covariance))
    varying = scales > np.finfo(float).eps * 1e4 * scales.max()
    correlation = covariance[np.ix_(varying, varying)] / np.outer(scales[varying], scales[varying])
    spectrum, vectors = np.linalg.eigh(correlation)
    kept = spectrum > RANK_TOLERANCE**2 * spectrum.max(initial=0)
    root = np.zeros((len(scales), kept.sum()))
    root[varying] = scales[varying, None] * vectors[:, kept] * np.sqrt(spectrum[kept])
    axes, deviations, _ = np.linalg.svd(root, full_matrices=False)
    return axes.T, deviations


def map_spectrum(matrices: Stack, function: Callable[[Matrix], Matrix]) -> Stack:
    """Symmetric matrices (..., d, d) with `function` applied to their eigenvalues (..., d), which ascend."""
    spectrum, axes = np.linalg.eigh(matrices)
    return (axes * function(spectrum)[..., None, :]) @ axes.mT


def matrix_power(matrices: Stack, power: float) -> Stack:
    """A power of symmetric matrices (..., d, d), with eigenvalues that rounding made negative lifted."""
    return map_spectrum(matrices, lambda x: x.clip(min=np.finfo(float).eps * x[..., -1:] + 1e-100) ** power)


def residual_row(covariance: Matrix, target: int, inputs: Index | Mask) -> Vector:
    """The w with w[target] = 1, and zero off the `inputs`, that minimises w' covariance w.

    So w . x is what the regression on the inputs leaves of x[target].
    """
    row = np.eye(len(covariance))[target]
    row[inputs] = -np.linalg.lstsq(covariance[np.ix_(inputs, inputs)], covariance[inputs, target])[0]
    return row


def unit_variance(rows: Matrix, covariance: Matrix) -> Matrix:
    """The rows (k, d), each scaled so that `rows @ x` has variance 1."""
    variances = (rows @ covariance * rows).sum(axis=1, keepdims=True)
    return rows / np.sqrt(variances.clip(min=np.finfo(float).tiny))


def whitener(covariance: Matrix) -> Matrix:
    """Rows W of shape (rank, d) with W covariance W' = I."""
    axes, deviations = spanned_axes(covariance)
    return axes / deviations[:, None]


def spreads_across(samples: Matrix, axis: Vector, controls: float = np.inf) -> bool:
    """Whether a variance across `axis` is far from 1, in samples that were whitened on so many controls.

    An intervention on one node of a linear model changes nothing across its own direction.
    """
    across = (samples - samples.mean(axis=0)) @ null_space(axis[None])
    variances = np.abs(np.linalg.eigvalsh(across.T @ across / len(samples)))
    # Chance spreads the eigenvalues as far as the Marchenko-Pastur edges, (1 +- sqrt(d / n))^2.
    chance = np.sqrt(len(axis) / len(samples) + len(axis) / controls)
    low, high = max(1 - chance, 0) ** 2 / LARGE_FACTOR, (1 + chance) ** 2 * LARGE_FACTOR
    return bool(((variances < low) | (variances > high)).any())


@dataclass(frozen=True)
class Frame:
    """Coordinates `rows (y - centre)` in which some samples are white. centre: (d,). rows: (rank, d)."""

    centre: Vector
    rows: Matrix

    @classmethod
    def of(
        cls,
        samples: Matrix,
        weights: Vector | None = None,
        shrinkage: float = 0,
        towards: Matrix | None = None,
    ) -> "Frame":
        """Few samples need their covariance shrunk, by default `towards` its own diagonal."""
        covariance = np.atleast_2d(np.cov(samples, rowvar=False, aweights=weights))
        towards = np.diag(np.diag(covariance)) if towards is None else np.atleast_2d(towards)
        centre = np.average(samples, axis=0, weights=weights)
        return cls(centre, whitener((1 - shrinkage) * covariance + shrinkage * towards))

    def __call__(self, values: Matrix) -> Matrix:
        return (values - self.centre) @ self.rows.T
