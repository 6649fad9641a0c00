"""A negative-binomial factor model, and how it measures a cell.

    own[c, g] = exp(level[c] + base[batch[c], g] + covariates[c] . slopes[g] + factors[c] . loadings[g])
    count[c, g] ~ NB(mean = size[c] (own[c, g] + ambient soup[batch[c], g]), dispersion[g])

A shift of the factors stays a shift in this model. Logarithms of counts, or a floor of ambient RNA left
unmodelled, bend it into a change of covariance, which reads as edges.
Work on (cells, genes) arrays is done in single precision.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from crl_core.arrays import Index, Mask, Matrix, Stack, Vector
from crl_core.blocks import in_pair, pieces

# The most Newton steps to a new cell's posterior mode, before the step that undoes the shrinkage.
MODE_STEPS = 3
# A cell is there when a further step would move its log rates by less than this, on average.
SETTLED = 0.15
# The most that one Newton step may change a log rate; the log link overshoots beyond.
MAX_STEP = 2.0
# Rates stay finite in single precision, also for a gene that is never seen.
LOG_RATE_LIMIT = 20.0
# Precision left on a factor when the shrinkage is undone: it keeps a cell without counts finite.
RESIDUAL_PRECISION = 0.01
# Counts measured at a time: the dozen arrays of this size stay in the processor's cache.
TILE_VALUES = 2**18


@dataclass(frozen=True)
class Cells:
    """Counts and what is known of each cell beside them."""

    counts: Matrix  # (cells, genes)
    size: Vector  # (cells,), positive
    batch: Index  # (cells,)
    covariates: Matrix  # (cells, covariates), standardised

    def of(self, rows: slice | Index) -> "Cells":
        return Cells(self.counts[rows], self.size[rows], self.batch[rows], self.covariates[rows])


@dataclass(frozen=True)
class FactorModel:
    """The genes' parameters. Factors are standard normal over the cells that they were fitted on."""

    base: Matrix  # (batches, genes)
    slopes: Matrix  # (genes, covariates)
    loadings: Matrix  # (genes, k)
    dispersion: Vector  # (genes,): variance = mean + dispersion mean^2
    level_precision: float
    soup: Matrix  # (batches, genes): mean counts at size one, which is what burst cells release
    ambient: float  # the share of a cell's molecules that come from the soup
    start: Matrix | None = None  # (2 + k, 1 + k): an affine correction of the `regression`'s guess

    @cached_property
    def design(self) -> Matrix:
        """What multiplies a cell's state, its level and then its factors. Returns (genes, 1 + k)."""
        return np.column_stack([np.ones(len(self.loadings)), self.loadings]).astype(np.float32)

    @cached_property
    def products(self) -> Matrix:
        return triangles(self.design)

    @cached_property
    def regression(self) -> Matrix:
        """From log ratios to a first guess of the state, weighted alike in all cells: (genes, 1 + k)."""
        weighted = self.design * self.gene_information[:, None]
        precision = weighted.T @ self.design + np.diag(self.prior())
        return np.linalg.solve(precision, weighted.T).T.astype(np.float32)

    @property
    def typical(self) -> Vector:
        """Each gene's mean count in a cell of size one."""
        return np.exp(self.base).mean(axis=0) + self.ambient * self.soup.mean(axis=0)

    @property
    def gene_information(self) -> Vector:
        """What such a cell says of each gene's log rate."""
        return self.typical / (1 + self.dispersion * self.typical)

    def prior(self, factor_precision: float = 1.0) -> Vector:
        """The prior precision of a cell's state. Returns (1 + k,)."""
        return np.r_[self.level_precision, np.full(self.loadings.shape[1], factor_precision)]

    def of_genes(self, genes: slice) -> "FactorModel":
        rows = {name: getattr(self, name)[genes] for name in ("slopes", "loadings", "dispersion")}
        return replace(self, base=self.base[:, genes], soup=self.soup[:, genes], **rows)

    def baseline(self, cells: Cells) -> "Baseline":
        size = cells.size.astype(np.float32)[:, None]
        offset, soup = (table.astype(np.float32)[cells.batch] for table in (self.base, self.soup))
        offset += np.log(size)
        soup *= size
        if self.slopes.size:
            offset += cells.covariates.astype(np.float32) @ self.slopes.T.astype(np.float32)
        return Baseline(cells.counts, offset, soup)


@dataclass(frozen=True)
class Baseline:
    """What does not depend on the cells' states. All are (cells, genes)."""

    counts: Matrix
    offset: Matrix  # the log of a cell's own mean at a state of zero
    soup: Matrix  # its mean if it held nothing but soup

    def of(self, part: Mask | slice | tuple[slice, slice]) -> "Baseline":
        return Baseline(self.counts[part], self.offset[part], self.soup[part])


@dataclass(frozen=True)
class Expansion:
    """The log-likelihood to second order. All are (cells, genes)."""

    mean: Matrix
    residual: Matrix  # (count - mean) / (1 + dispersion mean), the derivative in the log mean
    weight: Matrix  # mean / (1 + dispersion mean), the information on the log mean
    gradient: Matrix  # the derivative in the log of the cell's own rate
    information: Matrix  # the information on that


def expand(model: FactorModel, baseline: Baseline, state: Matrix) -> Expansion:
    """Expand the log-likelihood about the cells' states (cells, 1 + k)."""
    own = state.astype(np.float32) @ model.design.T
    own += baseline.offset
    np.exp(np.clip(own, -LOG_RATE_LIMIT, LOG_RATE_LIMIT, out=own), out=own)
    mean = baseline.soup * np.float32(model.ambient)
    mean += own
    inflation = mean * model.dispersion.astype(np.float32)
    inflation += 1
    residual = baseline.counts - mean
    residual /= inflation
    weight, share = np.divide(mean, inflation, out=inflation), np.divide(own, mean, out=own)
    gradient = residual * share
    share *= share
    share *= weight
    return Expansion(mean, residual, weight, gradient, share)


def triangles(rows: Matrix) -> Matrix:
    """The upper triangle of each row's outer product: (n, k) to (n, k (k + 1) / 2)."""
    first, second = np.triu_indices(rows.shape[1])
    return np.ascontiguousarray(rows[:, first] * rows[:, second])


def weighted_sums(weights: Matrix, products: Matrix, k: int) -> Stack:
    """`sum_j weights[i, j] outer(rows[j])` in one product, given the rows' `triangles`. Returns (m, k, k)."""
    row, column = np.triu_indices(k)
    place = np.empty((k, k), int)
    place[row, column] = place[column, row] = np.arange(len(row))
    return np.take(weights @ products, place, axis=1).astype(float)


def damped(step: Matrix, design: Matrix) -> Matrix:
    """Shorten each row of `step` until it moves no log rate, `step @ design.T`, by more than MAX_STEP."""
    change = step.astype(np.float32) @ design.T.astype(np.float32, copy=False)
    return step / np.maximum(np.abs(change, out=change).max(axis=1) / MAX_STEP, 1)[:, None]


def newton_system(model: FactorModel, at: Expansion, state: Matrix, prior: Vector) -> tuple[Stack, Stack]:
    """Each cell's posterior information (cells, 1 + k, 1 + k) and gradient (cells, 1 + k, 1)."""
    information = weighted_sums(at.information, model.products, len(prior))
    information += np.diag(prior)
    return information, (at.gradient @ model.design - prior * state)[..., None]


def log_ratio(baseline: Baseline) -> Matrix:
    ratio = np.minimum(baseline.offset, LOG_RATE_LIMIT)
    np.exp(ratio, out=ratio)
    ratio += 1
    return np.log(np.divide(baseline.counts + 1, ratio, out=ratio), out=ratio)


def measure(model: FactorModel, cells: Cells) -> tuple[Matrix, Stack]:
    """Unshrunk factors (cells, k) and the information (cells, 1 + k, 1 + k), whose inverse is their noise.

    They are the posterior mode plus one Newton step of the likelihood alone, and so the true factors
    plus noise of mean zero. No label enters, so a cell that escaped looks like a control.
    """
    states, information, _ = _in_tiles(model, cells)
    return states[:, 1:], information


def calibrated(model: FactorModel, cells: Cells) -> tuple[FactorModel, Matrix, Stack]:
    """`measure`, and before it the model whose first guess these cells have corrected.

    Logarithms of low counts shrink the guess. Undoing that spares most later cells a Newton step or two.
    """
    states, information, guesses = _in_tiles(model, cells, in_pair)
    inputs = np.column_stack([guesses, np.ones(len(guesses))])
    change = np.linalg.solve(inputs.T @ inputs + np.eye(inputs.shape[1]), inputs.T @ (states - guesses))
    return replace(model, start=np.eye(*change.shape) + change), states[:, 1:], information


def _in_tiles(model: FactorModel, cells: Cells, each: Callable[..., Iterable] = map) -> Iterator[Matrix]:
    tiles = pieces(len(cells.size), TILE_VALUES // len(model.loadings))
    measured = each(lambda rows: _measure(model, model.baseline(cells.of(rows))), tiles)
    return map(np.concatenate, zip(*measured, strict=True))


def _measure(model: FactorModel, baseline: Baseline) -> tuple[Matrix, Stack, Matrix]:
    """The unshrunk states, their information, and the regression's guess."""
    guess = (log_ratio(baseline) @ model.regression).astype(float)
    state = guess if model.start is None else guess @ model.start[:-1] + model.start[-1]
    prior, least, moving = model.prior(), model.prior(RESIDUAL_PRECISION), np.arange(len(state))
    states, information = np.empty_like(state), np.empty((*state.shape, len(prior)))
    for left in range(MODE_STEPS, -1, -1):
        own, gradient = newton_system(model, expand(model, baseline, state), state, prior)
        step = np.linalg.solve(own, gradient)[..., 0]
        is_far = (np.sum(step * gradient[..., 0], axis=1) > SETTLED**2 * own[:, 0, 0]) & (left > 0)
        own, pull = (
            own[~is_far] - np.diag(prior - least),
            (gradient[..., 0] + (prior - least) * state)[~is_far],
        )
        states[moving[~is_far]] = state[~is_far] + np.linalg.solve(own, pull[..., None])[..., 0]
        information[moving[~is_far]] = own
        if not is_far.any():
            break
        state, moving = state[is_far] + damped(step[is_far], model.design), moving[is_far]
        baseline = baseline if is_far.all() else baseline.of(is_far)
    return states, information, guess
