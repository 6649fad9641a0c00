"""The maps from a cell's values to its coordinates: one for counts, and linear ones for other values."""

from dataclasses import dataclass, replace

import numpy as np

from crl_core.arrays import Matrix, Vector
from crl_core.environments import Noise
from crl_core.factors.dimension import own_directions, programs_first, starting_axes
from crl_core.factors.fitting import Plots, fit_factor_model
from crl_core.factors.model import Cells, FactorModel, calibrated, measure
from crl_core.linalg import spanned_axes

# Measurements keep every direction up to this many, since a small one may be a whole latent.
MAX_MEASURED = 100
MEDIAN_STEPS = 20


@dataclass(frozen=True)
class Targets:
    """What is known of the programs before there are factors."""

    push: Matrix  # (cells, programs): how hard a cell's perturbation pushes each, signed; zero in controls
    shifts: Matrix  # (programs, genes): each gene's mean shift, in standard errors
    plots: tuple[Plots, ...] = ()  # of each kind of unit that was seen to vary


@dataclass(frozen=True)
class Coordinates:
    """What a map says of its K coordinates. The first `dimension` are chosen, and the others spare."""

    loadings: Matrix  # (genes, K): the change of each gene for one unit of each coordinate
    sensitivity: Vector  # (genes,): what turns that change into one of the expression that users see
    dimension: int
    noise: Noise | None


@dataclass(frozen=True)
class CountMap:
    model: FactorModel
    basis: Matrix  # (K, K)
    typical_depth: float = 1.0  # at which a cell has size one

    def __call__(self, cells: Cells) -> Matrix:
        return measure(self.model, cells)[0] @ self.basis


@dataclass(frozen=True)
class LinearMap:
    nuisance: Matrix  # (regressors, genes)
    axes: Matrix  # (genes, K)

    def __call__(self, values: Matrix, regressors: Matrix) -> Matrix:
        return values @ self.axes - regressors @ (self.nuisance @ self.axes)


def _with_own_directions(model: FactorModel, shifts: Matrix, known_depth: bool) -> tuple[FactorModel, Matrix]:
    """Add factors for what the model misses of the shifts, and give the shifts (programs, K) in factors.

    They are added after the fit, which would hand the variance of a single gene to its dispersion.
    """
    weight, level = np.sqrt(model.gene_information)[:, None], int(not known_depth)
    span = weight * model.design[:, 1 - level :]
    own = own_directions(np.linalg.qr(span)[0], shifts, len(span) - span.shape[1])
    in_factors = np.linalg.lstsq(np.column_stack([span, own]), shifts.T)[0][level:].T
    return replace(model, loadings=np.column_stack([model.loadings, own / weight])), in_factors


def _typical_gene(loadings: Matrix, information: Vector) -> Vector:
    """The weighted geometric median of the genes' loadings (Weiszfeld's iteration). Returns (K,)."""
    centre = np.median(loadings, axis=0)
    for _ in range(MEDIAN_STEPS):
        distance = np.linalg.norm(loadings - centre, axis=1) + np.finfo(np.float32).eps
        centre = np.average(loadings, axis=0, weights=np.sqrt(information) / distance)
    return centre


def fit_counts(
    cells: Cells, targets: Targets, soup: Matrix, known_depth: bool, rng: np.random.Generator
) -> tuple[CountMap, Coordinates]:
    """Count factors, in a basis with unit noise: to drop coordinates is then to fit fewer factors."""
    fitted, dimension = fit_factor_model(cells, targets.push, soup, known_depth, rng, targets.plots)
    model, shifts = _with_own_directions(fitted, targets.shifts, known_depth)
    dimension += model.loadings.shape[1] - fitted.loadings.shape[1]
    model, factors, information = calibrated(model, cells)
    noises = np.linalg.inv(information)[:, 1:, 1:]
    control = noises[~targets.push.any(axis=1)].mean(axis=0)
    extra = np.array([noises[pushed != 0].mean(axis=0) - control for pushed in targets.push.T])
    whitening = np.linalg.inv(np.linalg.cholesky(control)).T
    basis = whitening @ programs_first(factors @ whitening, shifts @ whitening)
    loadings = model.loadings @ np.linalg.inv(basis).T
    if not known_depth:
        # Counts then only show how genes move against each other, so the typical gene is taken to stay.
        loadings -= _typical_gene(loadings, model.gene_information)
    return CountMap(model, basis), Coordinates(
        loadings=loadings,
        sensitivity=model.typical / (1 + model.typical),
        dimension=dimension,
        noise=Noise(control, extra.reshape(-1, *control.shape)).project(basis.T),
    )


def _without_nuisance(values: Matrix, regressors: Matrix, push: Matrix) -> tuple[Matrix, Matrix]:
    """The regressors' coefficients in the controls, and every cell's residual."""
    control = ~push.any(axis=1)
    nuisance = np.linalg.pinv(regressors[control]) @ values[control]
    return nuisance, values - regressors @ nuisance


def fit_log_values(values: Matrix, regressors: Matrix, targets: Targets) -> tuple[LinearMap, Coordinates]:
    """Probabilistic principal components of standardised genes; what they leave is the noise."""
    nuisance, residual = _without_nuisance(values, regressors, targets.push)
    scale = np.maximum(residual.std(axis=0), np.finfo(np.float32).eps)[:, None]
    standardised = (residual - residual.mean(axis=0)) / scale.T
    programs, genes = targets.shifts.shape
    axes, dimension = starting_axes(standardised, programs, max(min(genes, len(values) - 1), 1))
    own = own_directions(axes, targets.shifts, genes - axes.shape[1])
    axes = np.column_stack([axes, own])
    axes = axes @ programs_first(standardised @ axes, targets.shifts @ axes)
    k = axes.shape[1]
    variance = max(genes - (standardised @ axes).var(axis=0).sum(), 0) / max(genes - k, 1)
    noise = Noise(variance * np.eye(k), np.zeros((programs, k, k)))
    found = Coordinates(axes * scale, np.ones(genes), dimension + own.shape[1], noise)
    return LinearMap(nuisance, axes / scale), found


def fit_measurements(values: Matrix, regressors: Matrix, targets: Targets) -> tuple[LinearMap, Coordinates]:
    """An orthonormal projection on the span of the data, so that linear mixing stays linear."""
    nuisance, residual = _without_nuisance(values, regressors, targets.push)
    span = spanned_axes(np.atleast_2d(np.cov(residual, rowvar=False)))[0]
    axes = span[: max(MAX_MEASURED, len(targets.shifts))].T
    if len(span) > axes.shape[1]:
        scale = residual.std(axis=0)
        shifts = targets.shifts * scale / np.sqrt((scale**2).mean())
        axes = np.column_stack([axes, own_directions(axes, shifts, len(span) - axes.shape[1])])
    return LinearMap(nuisance, axes), Coordinates(axes, np.ones(len(axes)), axes.shape[1], None)
