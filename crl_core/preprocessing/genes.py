"""Every perturbation against every gene, from sums that one pass over the cells collects."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.special import ndtri

from crl_core.arrays import Block, Index, Mask, Matrix, Vector
from crl_core.blocks import pieces
from crl_core.preprocessing.normalisation import LARGEST_LOG, Transform, dense
from crl_core.preprocessing.nuisance import VarianceTrend, orthonormal

# Values made dense at a time: 4 MB in single precision, which stays in the processor's cache.
BLOCK_VALUES = 2**20
# With fewer rows a matrix product spends its time on memory.
FEWEST_CELLS = 32
# Molecules added to both sides of a fold change, the usual half count.
PSEUDO_COUNT = 0.5
# In log rate for one standard deviation of depth or a covariate. A steeper slope is one wild cell's.
STEEPEST_SLOPE = 1.5
# Genes are compared for variability within this many bins of mean expression, as Seurat does.
MEAN_BINS = 20


@dataclass(frozen=True)
class Sums:
    """Running sums of one transform of the values."""

    by_perturbation: Matrix  # (perturbations, genes)
    by_regressor: Matrix  # (regressors, genes): X'Y over the reference cells

    def add(self, values: Block, members: sparse.csr_array, regressors: Matrix) -> None:
        """members: (cells, perturbations). regressors: (cells, regressors), zero off the reference."""
        present = np.unique(members.indices)
        self.by_perturbation[present] += dense(members[:, present].T.tocsr() @ values)
        reference = np.flatnonzero(regressors.any(axis=1))
        self.by_regressor[...] += dense(sparse.csr_array(regressors[reference].T) @ values[reference])


def add_sums(
    sums: Sequence[Sums],
    transform: Transform,
    block: Block,
    size: Vector,
    members: sparse.csr_array,
    regressors: Matrix,
    squared: bool = False,
) -> None:
    """Add the values as tested to the first sums, and their linear values or their squares to the second.

    Any third sums get the squares of what the second get.
    """
    values = transform.tested(block, size)
    other = values**2 if squared else transform.linear(block, size)
    for power, each in enumerate(sums):
        each.add(other**power if power else values, members, regressors)


@dataclass(frozen=True)
class GeneNoise:
    """One cell's variation around the nuisance fit, estimated without the labels."""

    mean: Vector  # (genes,)
    variance: Vector  # (genes,)
    trend: VarianceTrend
    skewness: Vector  # (genes,)


def gene_noise(values: Block, raw: Matrix, transform: Transform) -> GeneNoise:
    """Moments of the residuals of a sample. values: (cells, genes), as tested. raw: its regressors.

    Expression gets one more cell at its gene's cap, so that a gene the sample missed has a variance.
    """
    n_cells, n_genes = values.shape
    continuous = transform.scale == "continuous"
    dtype = np.float64 if continuous else values.dtype
    centred = np.column_stack([np.ones(n_cells), raw - raw.mean(axis=0)]).astype(dtype)
    basis, extra = orthonormal(raw).astype(dtype), np.zeros(n_genes) if continuous else transform.cap
    parts = pieces(n_cells, max(FEWEST_CELLS, BLOCK_VALUES // n_genes))
    # In parts, so that the values are never all widened to the precision of the basis.
    fit = np.ascontiguousarray(sum(basis[cells].T @ values[cells] for cells in parts))
    products, third = np.zeros((centred.shape[1], n_genes)), np.zeros(n_genes)
    for cells in parts:
        residual = basis[cells] @ fit
        np.subtract(dense(values[cells]), residual, out=residual)
        squares = residual * residual
        products += centred[cells].T @ squares
        third += np.einsum("cg,cg->g", squares, residual)
    # The batches' indicators add up to one, so the fit has the values' own sum.
    first, second, products = basis.sum(axis=0, dtype=float) @ fit, products[0], products[1:]
    freedom = max(n_cells - basis.shape[1], 1)
    variance = np.maximum((second + extra**2) / freedom, np.finfo(np.float32).tiny)
    return GeneNoise(
        mean=(first + extra) / n_cells,
        variance=variance,
        trend=VarianceTrend.fit(raw, products / variance),
        skewness=(third + extra**3) / freedom / variance**1.5,
    )


def expression_z(
    mean: Matrix, expected: Matrix, own: Matrix, shared: Matrix, raw: Matrix, noise: GeneNoise
) -> Matrix:
    """Normal scores for `mean - expected`, both (perturbations, genes), of non-negative expression.

    own = 1 / cells and shared = the control fit's share of the variance, both (perturbations, 1).
    raw: each perturbation's mean regressors.
    A rare gene's variance grows with its mean, so the noise is scaled to the mean that the perturbation
    and the controls have together, as a permutation test would have it.
    """
    pooled = (shared * mean + own * expected) / (own + shared)
    growth = np.maximum(pooled / noise.mean, 1)
    z = (mean - expected) / np.sqrt(noise.variance * noise.trend.at(raw) * growth * (own + shared))
    return unskew(z, noise.skewness / np.sqrt(growth) * (own - shared) / np.sqrt(own + shared))


def nearest_expected(mean: Matrix, expected: Matrix, by_depth: Matrix, noise: GeneNoise) -> Matrix:
    """Of the values that cells of this depth could have without any effect, the one nearest to `mean`.

    Shallow controls are partly cells in another state, and the regression takes that state along. Cells
    that merely yielded fewer molecules do not share it. by_depth: that state's change in the log rate,
    from the regression of expression before the logarithm, which fewer molecules leave as it is.
    """
    without = expected + np.expm1(-noise.mean) * by_depth
    return np.clip(mean, np.minimum(expected, without), np.maximum(expected, without))


def measurement_error(
    mean: Matrix, mean_square: Matrix, own: Matrix, shared: Matrix, noise: GeneNoise
) -> Matrix:
    """The standard error for continuous values, whose variance a perturbation may raise."""
    return np.sqrt(np.maximum(mean_square - mean**2, noise.variance) * own + noise.variance * shared)


def unskew(z: Matrix, skewness: Matrix) -> Matrix:
    """Normal scores of standardised gamma variables (Wilson and Hilferty), on the long tail only.

    `6 / s ((1 + s z / 2)^(1/3) - 1) + s / 6`, written so that it holds at s = 0, and never above |z|.
    """
    size, skew = np.abs(z), np.maximum(skewness * np.sign(z), 0)
    root = np.cbrt(1 + skew * size / 2)
    return np.sign(z) * np.minimum(size, 3 * size / (root**2 + root + 1) + skew / 6)


def matched_mean(in_batches: Matrix, trend: Matrix, overall: Vector, distance: Matrix) -> Matrix:
    """The mean expression of controls like each perturbation's cells: `in_batches exp(trend / overall)`.

    in_batches: the controls' mean in its mix of batches. trend: what a straight line in depth and covariates
    adds to that. Both are (perturbations, genes). The line itself would cross zero, but its slope over the
    controls' `overall` mean is the slope of the log rate, exactly so for a normal covariate (Stein's lemma).
    distance: (perturbations, 1), from those controls in depth and covariates, in standard deviations.
    """
    limit = np.minimum(STEEPEST_SLOPE * distance, LARGEST_LOG)
    return in_batches * np.exp(np.clip(trend / np.where(overall > 0, overall, np.inf), -limit, limit))


def log2_fold_change(mean: Matrix, expected: Matrix, own: Matrix) -> Matrix:
    """log2 of a perturbation's summed expression over what controls like its cells would have."""
    return np.log2(
        (np.maximum(mean, 0) + PSEUDO_COUNT * own) / (np.maximum(expected, 0) + PSEUDO_COUNT * own)
    )


def fold_change_error(
    mean: Matrix, mean_square: Matrix, matched: Matrix, relative: Vector, own: Matrix, shared: Matrix
) -> Matrix:
    """The standard error of `log2_fold_change`, or NaN where neither side has a molecule.

    relative: the controls' variance over their squared mean. Cells that escape make a perturbation's own
    variance larger than that implies. A few cells can make it look smaller, so it is held above both what
    counting noise and what a constant relative variance would give.
    """
    mean, matched, half = np.maximum(mean, 0), np.maximum(matched, 0), PSEUDO_COUNT * own
    least, baseline = relative * mean * np.minimum(mean, matched), matched + PSEUDO_COUNT * shared
    variance = (np.maximum(mean_square - mean**2, least) + half) * own / (mean + half) ** 2
    variance += (relative * shared * matched**2 + shared**2) / baseline**2
    # Where the controls have next to nothing, the half count and not the data sets the size of a rise.
    variance += (np.log((matched + half) / baseline) * (mean - matched) / (mean + matched + half)) ** 2
    return np.where(mean + matched > 0, np.sqrt(variance) / np.log(2), np.nan)


def beyond_chance(n_tests: int) -> float:
    """The |z| that one of `n_tests` null scores passes in one screen of twenty."""
    return float(-ndtri(0.025 / max(n_tests, 1)))


def select_genes(z: Matrix, noise: GeneNoise, varies: Mask, own_gene: Index, limit: int) -> Index:
    """At most `limit` genes: up to half that perturbations move or target, then the most variable.

    z: (perturbations, genes). Each perturbation's strongest gene comes before anyone's second.
    """
    candidates = np.flatnonzero(varies)
    if len(candidates) <= limit:
        return candidates
    peak = np.maximum(z.max(axis=0, initial=0), -z.min(axis=0, initial=0))
    chance = beyond_chance(z.size)
    leading = np.zeros(len(peak), bool)
    leading[[gene for row in z if abs(row[gene := np.abs(row).argmax()]) > chance]] = True
    leading[own_gene[own_gene >= 0]] = True
    order = np.lexsort((-peak, ~leading))
    moved = order[(varies & (leading | (peak > chance)))[order]][: limit // 2]

    excess = np.full(len(peak), -np.inf)
    for genes in np.array_split(candidates[np.argsort(noise.mean[candidates])], min(MEAN_BINS, limit)):
        dispersion = np.log(noise.variance[genes] / np.maximum(np.abs(noise.mean[genes]), 1e-12))
        excess[genes] = dispersion - np.median(dispersion)
    excess[moved] = np.inf
    return np.sort(np.argsort(-excess, kind="stable")[:limit])
