"""Bulk samples, a few for each condition: a linear model for each gene, with variances borrowed across genes.

Counts get a negative-binomial model whose dispersion follows a trend, and a quasi-likelihood variance for
each gene (Lund et al. 2012). Other values get least squares. Either variance is moderated (Smyth 2004).
"""

from dataclasses import dataclass

import numpy as np
import scipy
from scipy.special import digamma, polygamma

from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.blocks import pieces
from crl_core.effects.tables import GeneEffects, from_student
from crl_core.layout import indicator
from crl_core.preprocessing.genes import PSEUDO_COUNT
from crl_core.preprocessing.normalisation import Scale, group_means
from crl_core.preprocessing.nuisance import COLLINEAR, orthonormal_basis
from crl_core.preprocessing.units import gene_overlap

# From the fit of the logarithms, a log rate has settled to 0.001 after this many steps.
STEPS = 6
# A gene with fewer molecules than this in all samples can show nothing, and only dilutes the others' rate.
FEWEST_MOLECULES = 10
# Genes of like expression share a dispersion, this many at a time.
GENES_IN_TREND = 200
LEAST_DISPERSION = 1e-4
# Abundant genes differ far more in variance than rare ones, so each so many get a prior of their own.
GENES_IN_PRIOR, FEWEST_LENDERS = 2000, 5
# Of the mean variance. Below it a gene is constant within conditions, and says nothing of the others.
NO_VARIANCE = 1e-9
# Entries of (genes, conditions, regressors) at a time.
BLOCK_VALUES = 2**22


@dataclass(frozen=True)
class SampleDesign:
    """condition: (samples,), 0 for a control. If there is none, the values are ratios to unseen controls.

    nuisance: (samples, regressors), the directions of batch and covariates that can be told from conditions.
    estimable: (singles,), false for one that only batches without controls hold.
    """

    condition: Index
    nuisance: Matrix
    estimable: Mask

    @classmethod
    def of(cls, condition: Index, regressors: Matrix) -> "SampleDesign":
        means = group_means(regressors, condition)
        within = regressors - means[condition]
        scale = max(float(np.sum(regressors**2)), 1.0)
        # The extra row and column set the size against which rounding is judged.
        gram = np.pad(within.T @ within, (0, 1)) + np.diag(np.append(np.zeros(within.shape[1]), scale))
        basis = orthonormal_basis(gram)[:-1]
        basis = basis[:, np.abs(basis).max(axis=0, initial=0) > COLLINEAR]
        has_controls = (condition == 0).any()
        gaps, centre = (
            (means[1:] - means[0]) * has_controls,
            means[0] if has_controls else regressors.mean(axis=0),
        )
        hidden = gaps - gaps @ basis @ np.linalg.pinv(basis)
        return cls(condition, (regressors - centre) @ basis, np.sum(hidden**2, axis=1) < COLLINEAR * scale)

    @property
    def freedom(self) -> int:
        return len(self.condition) - len(np.unique(self.condition)) - self.nuisance.shape[1]


@dataclass(frozen=True)
class LinearFit:
    levels: Matrix  # (conditions, genes): at the controls' mean regressors; 0 for controls that are not seen
    slopes: Matrix  # (regressors, genes)
    variances: (
        Matrix  # (singles, genes): of each one's difference from the controls, if weights are precisions
    )

    def fitted(self, design: SampleDesign) -> Matrix:
        return self.levels[design.condition] + design.nuisance @ self.slopes


def least_squares(design: SampleDesign, values: Matrix, weights: Matrix) -> LinearFit:
    """For each column of (samples, genes). The conditions are eliminated first, so there may be thousands."""
    members, x = indicator(design.condition).T.astype(float), design.nuisance
    total = members @ weights
    total[total == 0] = np.inf
    levels, slopes = members @ (weights * values) / total, np.zeros((x.shape[1], values.shape[1]))
    variances = 1 / total[1:] + 1 / total[0]
    for part in pieces(values.shape[1], BLOCK_VALUES // x.size) if x.size else ():
        weighted = weights[:, part, None] * x[:, None]
        centres = (members @ weighted.reshape(len(x), -1)).reshape(len(total), -1, x.shape[1])
        centres /= total[:, part, None]
        within = x[:, None] - centres[design.condition]
        inverse = np.linalg.inv(np.einsum("sgi,sgj->gij", weighted, within, optimize=True))
        own = np.einsum("gij,sgj,sg->gi", inverse, within, (weights * values)[:, part], optimize=True)
        slopes[:, part], gaps = own.T, centres[1:] - centres[0]
        levels[:, part] -= np.einsum("cgi,gi->cg", centres, own)
        variances[:, part] += np.einsum("cgi,gij,cgj->cg", gaps, inverse, gaps, optimize=True)
    return LinearFit(levels, slopes, variances)


def sample_sizes(counts: Matrix, reference: Mask) -> Vector:
    """Each sample's median ratio to the `reference` samples' mean profile (Anders and Huber 2010).

    Only the genes that have most molecules count, since the ratios of rare ones are mostly zero or noise.
    """
    profile = np.mean((counts / counts.sum(axis=1, keepdims=True))[reference], axis=0)
    common = profile >= np.median(profile[profile > 0])
    size = np.median((counts[:, common] + PSEUDO_COUNT) / profile[common], axis=1)
    return size / np.median(size[reference])


def levelled(logs: Matrix, reference: Mask) -> Matrix:
    """The same for logarithms, which loses nothing if they were normalised already."""
    profile = logs[reference].mean(axis=0)
    common = profile >= np.median(profile[profile > profile.min()]) if np.ptp(profile) else slice(None)
    return logs - np.median((logs - profile)[:, common], axis=1, keepdims=True)


def compare_samples(
    design: SampleDesign, values: Matrix, size: Vector, scale: Scale, unit: float = 1.0
) -> GeneEffects:
    """Every single, which must be estimable, against the controls.

    unit: what a change in other values than counts is multiplied by.
    """
    varies = np.ptp(values, axis=0) > 0
    tested = varies & (values.sum(axis=0) >= FEWEST_MOLECULES) if scale == "counts" else varies
    tables = np.full((4, len(design.estimable), values.shape[1]), np.nan)
    if not tested.any():
        return GeneEffects(*tables)
    values = values[:, tested]
    if scale == "counts":
        fit, residuals, level = _fit_counts(design, values, size)
        unit = 1 / np.log(2)
    else:
        fit = least_squares(design, values, np.ones(values.shape))
        residuals, level = values - fit.fitted(design), values.mean(axis=0)
    variance, freedom = borrowed_variance(residuals, design.freedom, level)
    change, error = fit.levels[1:] - fit.levels[0], np.sqrt(fit.variances * variance)
    z = from_student(change / error, freedom)
    tables[:, :, tested] = change * unit, error * unit, z, np.broadcast_to(1 / freedom, z.shape)
    return GeneEffects(*tables)


def borrowed_variance(residuals: Matrix, freedom: int, level: Vector) -> tuple[Vector, Vector]:
    """Each gene's variance and its degrees of freedom.

    Cultures move many genes together. Such genes repeat each other's errors, and lend less than their number.
    """
    own = np.sum(residuals**2, axis=0) / freedom
    prior, prior_freedom = np.empty((2, len(own)))
    for genes in np.array_split(np.argsort(level, kind="stable"), max(len(own) // GENES_IN_PRIOR, 1)):
        prior[genes], prior_freedom[genes] = variance_prior(own[genes], freedom)
    known = prior_freedom + freedom
    # One residual cannot show that, and the genes are then taken as independent, as is customary.
    independent = len(own) / (1 + (freedom > 1) * gene_overlap(residuals, freedom))
    variance = (prior_freedom * prior + freedom * own) / known
    return variance, np.maximum(1 / (1 / known + 1 / (independent * freedom)), freedom)


def variance_prior(variances: Vector, freedom: int) -> tuple[Vector, float]:
    """The scaled inverse chi-square behind the variances, by the moments of their logarithms (Smyth 2004).

    Its scale follows a trend in their order. Genes of bulk samples differ a hundredfold in variance, where
    the cube roots of `moderated` would find nothing to borrow.
    """
    rank, seen = np.arange(len(variances)), variances > NO_VARIANCE * variances.mean()
    if seen.sum() < FEWEST_LENDERS:
        return np.full(len(rank), variances.mean() + np.finfo(np.float32).tiny), 1e-6
    logs = np.log(variances[seen]) - digamma(freedom / 2) + np.log(freedom / 2)
    degree = min(seen.sum() // GENES_IN_TREND, 2)
    trend = np.polynomial.Polynomial.fit(rank[seen], logs, degree)(rank.clip(*rank[seen][[0, -1]]))
    beyond_chance = np.var(logs - trend[seen], ddof=degree + 1) - polygamma(1, freedom / 2)
    # Genes may differ by as much as this estimate's own standard error.
    least = polygamma(1, freedom / 2) * np.sqrt(2 / seen.sum())
    half = scipy.optimize.brentq(lambda half: polygamma(1, half) - max(beyond_chance, least), 1e-3, 1e9)
    return np.exp(trend + digamma(half) - np.log(half)), 2 * half


def _fit_counts(design: SampleDesign, counts: Matrix, size: Vector) -> tuple[LinearFit, Matrix, Vector]:
    """The fit in log rates, its Pearson residuals, and each gene's level."""
    # Half a molecule for each condition keeps the rate of a silent gene finite.
    counts = counts + (PSEUDO_COUNT * size / np.bincount(design.condition, size)[design.condition])[:, None]
    level, size = np.log(np.mean(counts / size[:, None], axis=0)), size[:, None]
    mean = group_means(counts / size, design.condition)[design.condition] * size
    for step in range(STEPS):
        if step % 2 == 0:
            dispersion = _trend(counts, mean, level, len(counts) / design.freedom)
        working = np.log(mean / size) + np.clip(counts / mean - 1, -2, 2)
        fit = least_squares(design, working, mean / (1 + dispersion * mean))
        mean = np.exp(fit.fitted(design)) * size
    return fit, (counts - mean) / np.sqrt(mean + dispersion * mean**2), level


def _trend(counts: Matrix, mean: Matrix, level: Vector, correction: float) -> Vector:
    """The typical dispersion of genes at each level, by moments. correction: for the fitted parameters."""
    each = np.sum(correction * (counts - mean) ** 2 - mean, axis=0) / np.sum(mean**2, axis=0)
    bins = np.array_split(np.argsort(level), max(len(level) // GENES_IN_TREND, 1))
    typical = [np.mean(np.minimum(each[genes], np.quantile(each[genes], 0.95))) for genes in bins]
    return np.maximum(np.interp(level, [level[genes].mean() for genes in bins], typical), LEAST_DISPERSION)
