"""The maps from a cell's values to its coordinates: one for counts, and linear ones for other values."""

from dataclasses import dataclass

import numpy as np

from crl_core.arrays import Matrix, Vector
from crl_core.counts.ancestry import Noise
from crl_core.counts.dimension import (
    noise_basis,
    programs_first,
    shift_scores,
    starting_axes,
    with_own_directions,
)
from crl_core.counts.factor_fitting import fit_factor_model
from crl_core.counts.factor_model import Cells, FactorModel, measure
from crl_core.environments import principal_axes

# Measurements keep every direction up to this many, since a small one may be a whole latent.
MAX_MEASURED = 100
# Single precision leaves a recovered count of up to some thousands this close to a whole number.
WHOLE = 0.02
# A cell whose smallest count is not 1 cannot be recovered; this share of the cells must be.
RECOVERED_SHARE = 0.9


@dataclass(frozen=True)
class Coordinates:
    """What a map says of its K coordinates. The first `dimension` are chosen, and the others spare."""

    loadings: Matrix  # (genes, K): the change of each gene for one unit of each coordinate
    dimension: int
    noise: Noise | None


@dataclass(frozen=True)
class CountMap:
    model: FactorModel
    basis: Matrix  # (K, K)

    def __call__(self, cells: Cells) -> Matrix:
        return measure(self.model, cells)[0] @ self.basis


@dataclass(frozen=True)
class LinearMap:
    nuisance: Matrix  # (regressors, genes)
    axes: Matrix  # (genes, K)

    def __call__(self, values: Matrix, regressors: Matrix) -> Matrix:
        return values @ self.axes - regressors @ (self.nuisance @ self.axes)


def counts_behind(log_values: Matrix) -> Matrix:
    """Undo `log1p(count / size)`, taking each cell's smallest positive value for a count of one."""
    scaled = np.expm1(log_values.astype(float))
    return scaled / np.where(scaled > 0, scaled, np.inf).min(axis=1, keepdims=True)


def hides_counts(log_values: Matrix) -> bool:
    """Whether `counts_behind` gives whole numbers."""
    with np.errstate(over="ignore", invalid="ignore"):
        counts = counts_behind(log_values)
        whole = ((np.abs(counts - counts.round()) < WHOLE) & (log_values >= 0)).all(axis=1)
    return bool(whole.mean() > RECOVERED_SHARE)


def fit_counts(
    cells: Cells, push: Matrix, soup: Matrix, known_depth: bool, rng: np.random.Generator
) -> tuple[CountMap, Coordinates]:
    """Count factors, with loadings in log rate.

    push: (cells, programs), how hard each cell's perturbation pushes each program; zero in controls.
    """
    model, dimension = fit_factor_model(cells, push, soup, known_depth, rng)
    factors, information = measure(model, cells)
    noises = np.linalg.inv(information)[:, 1:, 1:]
    control = noises[~push.any(axis=1)].mean(axis=0)
    extra = np.array([noises[pushed != 0].mean(axis=0) - control for pushed in push.T])
    basis = noise_basis(factors, control, push)
    noise = Noise(control, extra.reshape(-1, *control.shape)).project(basis.T)
    return CountMap(model, basis), Coordinates(model.loadings @ np.linalg.inv(basis).T, dimension, noise)


def _without_nuisance(values: Matrix, regressors: Matrix, push: Matrix) -> tuple[Matrix, Matrix]:
    """The regressors' coefficients in the controls, and every cell's residual."""
    control = ~push.any(axis=1)
    nuisance = np.linalg.pinv(regressors[control]) @ values[control]
    return nuisance, values - regressors @ nuisance


def fit_log_values(values: Matrix, regressors: Matrix, push: Matrix) -> tuple[LinearMap, Coordinates]:
    """Probabilistic principal components of standardised genes; what they leave is the noise."""
    nuisance, residual = _without_nuisance(values, regressors, push)
    scale: Vector = np.maximum(residual.std(axis=0), np.finfo(np.float32).eps)
    standardised = (residual - residual.mean(axis=0)) / scale
    genes = len(scale)
    axes, dimension = starting_axes(standardised, push, max(min(genes, len(values)) - 1, 1))
    axes = axes @ programs_first(standardised @ axes, push)
    k = axes.shape[1]
    variance = max(genes - (standardised @ axes).var(axis=0).sum(), 0) / max(genes - k, 1)
    noise = Noise(variance * np.eye(k), np.zeros((push.shape[1], k, k)))
    return LinearMap(nuisance, axes / scale[:, None]), Coordinates(axes * scale[:, None], dimension, noise)


def fit_measurements(values: Matrix, regressors: Matrix, push: Matrix) -> tuple[LinearMap, Coordinates]:
    """An orthonormal projection on the span of the data, so that linear mixing stays linear."""
    nuisance, residual = _without_nuisance(values, regressors, push)
    span, deviations = principal_axes(np.atleast_2d(np.cov(residual, rowvar=False)))
    axes = span[:MAX_MEASURED].T
    if len(span) > MAX_MEASURED:
        shifts = shift_scores(residual, push) / deviations[MAX_MEASURED]
        axes = with_own_directions(axes, shifts, MAX_MEASURED + push.shape[1])
    return LinearMap(nuisance, axes), Coordinates(axes, axes.shape[1], None)
