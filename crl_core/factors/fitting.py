"""Fit the count factor model by stochastic EM, drawing each cell's state from its Laplace posterior."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import sparse

from crl_core.arrays import Index, Matrix, Stack, Vector
from crl_core.blocks import in_pair, pieces
from crl_core.factors.dimension import starting_axes
from crl_core.factors.model import (
    MAX_STEP,
    TILE_VALUES,
    Baseline,
    Cells,
    Expansion,
    FactorModel,
    damped,
    expand,
    log_ratio,
    newton_system,
    triangles,
    weighted_sums,
)
from crl_core.preprocessing.normalisation import group_sums
from crl_core.progress import report

# From the start at log values, the programs' coordinates stop changing after about this many sweeps.
MIN_SWEEPS, MAX_SWEEPS = 5, 15
# Prior precision of a cell's level: nearly free, unless its depth was measured apart from these genes.
FREE_LEVEL, KNOWN_LEVEL = 1.0, 100.0
# Prior precision of a loading on a factor of unit variance; it only steadies barely expressed genes.
LOADING_PRECISION = 10.0
# A batch's base rates lean on the pooled ones as if these were so many more control cells.
POOLED_CELLS = 5.0
# Dispersions from nearly Poisson to a standard deviation of three times the mean.
DISPERSION_RANGE = (1e-3, 10.0)
STARTING_DISPERSION = 0.1
# Beyond this share a floor under the counts is likelier to be misfit than ambient RNA.
MAX_AMBIENT = 0.3
# The share has settled when a sweep moves it less than this.
AMBIENT_TOLERANCE = 0.004
# With fewer genes at a time, a matrix product spends its time on memory.
FEWEST_IN_TILE = 64


@dataclass(frozen=True)
class Plots:
    """Cells that share a guide or a sample, and with it a random change in each gene's rate.

    Left out of the model, each such change would become a factor that only tells the units apart.
    """

    members: sparse.csr_array  # (plots, cells)
    correlation: float  # the variance of that change over a cell's own; above zero

    def change(self, sums: Matrix, weights: Matrix | float = 1.0) -> Matrix:
        """Each cell's plot's `sums` (cells, genes) over its `weights`, shrunk towards zero."""
        sizes = self.members.sum(axis=1)[:, None]
        total = self.members @ np.broadcast_to(weights, sums.shape) + np.finfo(np.float32).eps
        means = self.members @ sums / total * sizes / (sizes + 1 / self.correlation)
        return self.members.T.astype(np.float32) @ means.astype(np.float32)


def _update_genes(model: FactorModel, cells: Cells, baseline: Baseline, state: Matrix) -> FactorModel:
    """One Newton step for every gene, given states (cells, 1 + k) drawn from the cells' posteriors.

    At the posterior modes the residuals would be too small, and so would dispersions and ambient share.
    """
    k = model.loadings.shape[1]
    inputs = np.column_stack([state[:, 1:], cells.covariates, np.ones(len(state))]).astype(np.float32)
    of_some = partial(_gene_terms, model, cells.batch, baseline, state, inputs, triangles(inputs))
    tiles = in_pair(of_some, pieces(len(model.loadings), max(TILE_VALUES // len(state), FEWEST_IN_TILE)))
    alone, response, score, curvature, contrast, dispersion = map(np.concatenate, zip(*tiles, strict=True))
    # More soup and lower base rates nearly cancel, so updating them in turn would take hundreds of sweeps.
    ambient = np.clip(model.ambient + score.sum() / max(curvature.sum(), MAX_AMBIENT**-2), 0, MAX_AMBIENT)
    step = damped(alone - (ambient - model.ambient) * response, inputs)
    return replace(
        model,
        base=model.base + step[:, -1] + np.clip(contrast.T, -MAX_STEP, MAX_STEP),
        slopes=model.slopes + step[:, k:-1],
        loadings=model.loadings + step[:, :k],
        dispersion=dispersion,
        ambient=float(ambient),
    )


def _gene_terms(
    model: FactorModel,
    batch: Index,
    baseline: Baseline,
    state: Matrix,
    inputs: Matrix,
    products: Matrix,
    genes: slice,
) -> tuple[Matrix, ...]:
    """A row for each of some genes: its Newton step, and how that answers a change of the ambient share; its
    part of that share's score and curvature, by a Schur complement; its batches' contrasts; its dispersion.
    """
    model, baseline = model.of_genes(genes), baseline.of((slice(None), genes))
    k, at = model.loadings.shape[1], expand(model, baseline, state)
    information = weighted_sums(at.information.T, products, inputs.shape[1])
    information += LOADING_PRECISION * np.eye(inputs.shape[1])
    gradient = (at.gradient.T @ inputs).astype(float)
    gradient[:, :k] -= LOADING_PRECISION * model.loadings
    slope = baseline.soup / at.mean
    weighted = at.weight * slope
    cross = (weighted * (1 - np.float32(model.ambient) * slope)).T @ inputs
    alone, response = np.linalg.solve(information, np.stack([gradient, cross], axis=2)).transpose(2, 0, 1)
    score = np.einsum("cg,cg->g", at.residual, slope) - (cross * alone).sum(axis=1)
    curvature = np.einsum("cg,cg->g", weighted, slope) - (cross * response).sum(axis=1)
    by_batch, weight = (group_sums(each, batch, len(model.base)) for each in (at.gradient, at.information))
    contrast = by_batch / (weight + 1) - by_batch.sum(axis=0) / (weight + 1).sum(axis=0)
    return alone, response, score, curvature, contrast.T, _dispersion(at)


def _draw(model: FactorModel, baseline: Baseline, state: Matrix, noise: Stack, rows: slice) -> Stack:
    """Some cells' Newton steps, and what makes each a draw from the posterior. Returns (cells, 1 + k, 2)."""
    at = expand(model, baseline.of(rows), state[rows])
    information, gradient = newton_system(model, at, state[rows], model.prior())
    # Adding a draw of N(0, information) to the gradient makes the Newton step a draw from the posterior.
    kick = np.linalg.cholesky(information) @ noise[rows]
    return np.linalg.solve(information, np.concatenate([gradient, kick], axis=2))


def _dispersion(at: Expansion) -> Vector:
    """Solve `E (count - mean)^2 = mean + dispersion mean^2` with the likelihood's weights."""
    squares = np.einsum("cg,cg->g", at.residual, at.residual)
    poisson = np.einsum("cg,cg->g", at.weight, at.weight / at.mean)
    return np.clip((squares - poisson) / np.einsum("cg,cg->g", at.weight, at.weight), *DISPERSION_RANGE)


def _restandardise(
    model: FactorModel, cells: Cells, push: Matrix, state: Matrix, drawn: Matrix
) -> tuple[FactorModel, Matrix]:
    """Hand to the genes what batch and covariates explain of the states, and whiten the rest.

    Rates do not change. The programs are in the regression so that a batch rich in one perturbation
    does not absorb its effect, and only the batches are shrunk, so that a confounded one cannot.
    """
    batches, covariates = len(model.base), cells.covariates.shape[1]
    known = np.column_stack([np.eye(batches)[cells.batch], cells.covariates])
    inputs = np.column_stack([known, push])
    ridge = np.r_[np.ones(known.shape[1]), np.zeros(push.shape[1])]
    centre = state[~push.any(axis=1)].mean(axis=0)
    effects = np.linalg.lstsq(inputs.T @ inputs + np.diag(ridge), inputs.T @ (state - centre))[0]
    effects = effects[: batches + covariates]
    jitter, state = drawn - state, state - known @ effects
    mean = state.mean(axis=0)
    state -= mean
    root = np.linalg.cholesky((state.T @ state + jitter.T @ jitter)[1:, 1:] / len(state))
    model = replace(
        model,
        base=model.base + (effects[:batches] + mean) @ model.design.T,
        slopes=model.slopes + model.design @ effects[batches:].T,
        loadings=model.loadings @ root,
    )
    return model, np.column_stack([state[:, 0], state[:, 1:] @ np.linalg.inv(root).T])


def _base_rates(cells: Cells, push: Matrix, batches: int) -> Matrix:
    """Log mean counts at size one in each batch's controls. Returns (batches, genes)."""
    pooled = (cells.counts.sum(axis=0) + 0.5) / cells.size.sum()
    batch = np.where(push.any(axis=1), -1, cells.batch)
    counts, sizes = (group_sums(values, batch, batches) for values in (cells.counts, cells.size[:, None]))
    return np.log((counts + POOLED_CELLS * pooled) / (sizes + POOLED_CELLS))


def _start(
    cells: Cells, push: Matrix, soup: Matrix, known_depth: bool, plots: Sequence[Plots]
) -> tuple[FactorModel, Matrix, int]:
    """A first model and states from the principal components of log values, and the chosen dimension."""
    genes = cells.counts.shape[1]
    base = _base_rates(cells, push, len(soup))
    model = FactorModel(
        base,
        slopes=np.zeros((genes, cells.covariates.shape[1])),
        loadings=np.zeros((genes, 0)),
        dispersion=np.full(genes, STARTING_DISPERSION),
        level_precision=KNOWN_LEVEL if known_depth else FREE_LEVEL,
        soup=soup,
        ambient=0.0,
    )
    ratio = log_ratio(model.baseline(cells))
    known = np.column_stack([np.ones(len(ratio)), np.log(cells.size), cells.covariates])
    ratio -= known.astype(np.float32) @ (np.linalg.pinv(known).astype(np.float32) @ ratio)
    between = np.zeros_like(ratio)
    for kind in plots:
        between += kind.change(ratio - between)
    ratio -= between
    standardised = ratio / np.maximum(ratio.std(axis=0), np.finfo(np.float32).eps)
    limit = min(max(genes - (not known_depth), 1), len(ratio) - 1)
    axes, dimension = starting_axes(standardised, push.shape[1], limit)
    factors = np.linalg.qr(standardised @ axes.astype(np.float32))[0] * np.float32(np.sqrt(len(ratio)))
    loadings = (ratio.T @ factors / len(ratio)).astype(float)
    factors += between @ np.linalg.pinv(loadings).T.astype(np.float32)
    return replace(model, loadings=loadings), np.column_stack([np.zeros(len(ratio)), factors]), dimension


def fit_factor_model(
    cells: Cells,
    push: Matrix,
    soup: Matrix,
    known_depth: bool,
    rng: np.random.Generator,
    plots: Sequence[Plots] = (),
) -> tuple[FactorModel, int]:
    """Fit the chosen factors and a few spare ones. Returns the model and how many are chosen.

    push: (cells, programs), how hard each cell's perturbation pushes each program; zero in controls.
    soup: (batches, genes), each batch's mean counts at size one.
    """
    model, state, dimension = _start(cells, push, soup, known_depth, plots)
    changes = np.zeros((len(plots), *cells.counts.shape), np.float32)
    for sweep in range(1, MAX_SWEEPS + 1):
        baseline = model.baseline(cells)
        for change in changes:
            baseline.offset[:] += change
        draw = partial(_draw, model, baseline, state, rng.standard_normal((*state.shape, 1)))
        tiles = in_pair(draw, pieces(len(state), TILE_VALUES // len(model.loadings)))
        step, jitter = np.concatenate(tiles).transpose(2, 0, 1)
        state, ambient = state + damped(step, model.design), model.ambient
        for kind, change in zip(plots, changes, strict=True):
            at = expand(model, baseline, state + jitter)
            step = kind.change(at.gradient + at.information * change, at.information) - change
            change += np.clip(step, -MAX_STEP, MAX_STEP, out=step)
            baseline.offset[:] += step
        model = _update_genes(model, cells, baseline, state + jitter)
        model, state = _restandardise(model, cells, push, state, state + jitter)
        report("sweeps of the factor model", sweep, MAX_SWEEPS)
        if sweep >= MIN_SWEEPS and abs(model.ambient - ambient) < AMBIENT_TOLERANCE:
            break
    return model, dimension
