"""Empirical Bayes for the singles' mean changes: keep what they share and what stands out, shrink the rest.

With noise whitened, a gene's changes over the singles are modelled as N(0, scale K^tilt) + sparse +
N(0, I). K holds the spikes of the singles' spectrum. All three priors are learned.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from crl_core import progress
from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.blocks import in_pair, pieces
from crl_core.combinations.means import Means, sampling_noise
from crl_core.preprocessing.genes import beyond_chance
from crl_core.tables import table

# How responsive a gene may be, relative to the average gene.
GENE_SCALES = 2.0 ** np.arange(-5, 8)
# Powers of K: a gene may answer to the singles' leading patterns, or to all of them more evenly.
GENE_TILTS = np.array([0.5, 1.0, 1.5])
# Prior variances of an entry that stands alone, in units of the noise.
SPARSE_VARIANCES = np.r_[0, 4.0 ** np.arange(-1, 9)]
# The shared and the sparse part are fitted in turn; a third round changes little.
ROUNDS = 3
PRIOR_SWEEPS = 50
# Enough entries to learn a prior of a dozen weights.
PRIOR_ENTRIES = 30_000
# Well-measured genes show more signal, so genes of like noise get a prior of their own, this many at a time.
GENES_IN_PRIOR = 500
# Some singles move many genes and most move few, so they too get priors in groups: at most this many, of at
# least so many entries.
MOST_GROUPS, ENTRIES_IN_GROUP = 16, 1000
# Singles are denoised this many at a time, which bounds time and memory on a genome-wide screen.
BLOCK = 500
# Blocks with this many entries are worked on in single precision, which halves their time and memory.
SINGLE_FROM = 2**22
# Sizes of an entry at which its posterior is tabulated: evenly as far as nearly all reach, then sparsely.
EVEN_STEP, EVEN_STEPS = 0.05, 200
SIZES = np.r_[EVEN_STEP * np.arange(EVEN_STEPS + 1), np.geomspace(11, 1e4, 50)]


@dataclass(frozen=True)
class Singles:
    """What each single perturbation does to the mean of each gene.

    control, control_variance: (genes,), the controls' mean and its error variance.
    changes, variances: (singles, genes), the change apart from the target's own, and its error variance.
    own_gene, own_change: (singles,), the target's column (-1 if it is not measured) and its change.
    gene_noise: (genes,), proportional to each gene's sampling variance; distances are divided by it.
    saved: (1 + singles,), the squared error that denoising took out of the controls and out of each single.
    """

    control: Vector
    control_variance: Vector
    changes: Matrix
    variances: Matrix
    own_gene: Index
    own_change: Vector
    gene_noise: Vector
    saved: Vector | None = None

    def whitened(self, rows: Index | slice = slice(None)) -> Matrix:
        """The changes in units of each gene's noise."""
        return self.changes[rows] / np.sqrt(self.gene_noise, dtype=np.float32)

    def sizes(self) -> Vector:
        """The length of each whitened change."""
        return np.sqrt(np.einsum("ig,ig,g->i", self.changes, self.changes, 1 / self.gene_noise))

    def doubts(self) -> Vector:
        """The expected squared length of each one's error."""
        return np.einsum("ig,g->i", self.variances, 1 / self.gene_noise)

    def unclear(self, rows: Index) -> Mask:
        """The singles whose change is smaller than its own error, and in which no gene stands out."""
        squares, variances = self.changes[rows] ** 2, self.variances[rows]
        stands_out = (squares > beyond_chance(len(self.control)) ** 2 * variances).any(axis=1)
        return ((squares - variances) @ (1 / self.gene_noise) < 0) & ~stands_out

    @cached_property
    def reach(self) -> float:
        """The greatest of the `sizes`."""
        return float(self.sizes().max()) + 1e-30


def raw_singles(means: Means, own_gene: Index) -> Singles:
    """The singles as they were measured. means: the controls, then the singles."""
    condition_noise, gene_noise = sampling_noise(means)
    changes, variances = (table(means.values[1:].shape) for _ in range(2))
    np.subtract(means.values[1:], means.values[0], out=changes)
    np.outer(condition_noise[1:], gene_noise, out=variances)
    measured = np.flatnonzero(own_gene >= 0)
    own_change = np.zeros(len(changes))
    own_change[measured] = changes[measured, own_gene[measured]]
    changes[measured, own_gene[measured]] = 0
    control_variance = condition_noise[0] * gene_noise
    control = means.values[0].astype(float)
    return Singles(control, control_variance, changes, variances, own_gene, own_change, gene_noise)


def denoise(raw: Singles) -> Singles:
    """Posterior means and variances in place of the measured ones. A target's own change is left alone."""
    deviation = np.sqrt(raw.gene_noise)
    own = raw.variances[:, 0] / raw.gene_noise[0]
    control = float(raw.control_variance[0] / raw.gene_noise[0])
    changes, variances = (table(each.shape, each.dtype) for each in (raw.changes, raw.variances))
    blocks = -(-len(changes) // BLOCK)
    signal = np.zeros(len(deviation))
    strata = np.array_split(np.argsort(deviation, kind="stable"), max(1, len(deviation) // GENES_IN_PRIOR))

    def fill(first: int) -> Vector:
        rows = slice(first, None, blocks)
        mean, variance, common = _denoise_block(raw.changes[rows] / deviation, own[rows], control, strata)
        changes[rows], variances[rows] = mean * deviation, variance * raw.variances[rows]
        return common / blocks

    for part in pieces(blocks, 2):
        signal += sum(in_pair(fill, range(blocks)[part]))
        progress.report("groups of singles denoised", part.stop, blocks)
    measured = np.flatnonzero(raw.own_gene >= 0)
    entries = measured, raw.own_gene[measured]
    changes[entries], variances[entries] = 0, raw.variances[entries]
    # What was removed from every single alike is the controls' own noise.
    pooled = control / (1 + control * (1 / own).sum())
    before, after = (np.einsum("i,ig->g", 1 / own, each) for each in (raw.changes, changes))
    baseline = raw.control + pooled * (before - after)
    baseline_variance = raw.gene_noise * (signal * control + (1 - signal) * pooled)
    saved = np.r_[
        (raw.control_variance - baseline_variance).sum(), raw.variances.sum(axis=1) - variances.sum(axis=1)
    ]
    return Singles(
        baseline, baseline_variance, changes, variances, raw.own_gene, raw.own_change, raw.gene_noise, saved
    )


def _denoise_block(
    changes: Matrix, own: Vector, control: float, strata: list[Index]
) -> tuple[Matrix, Matrix, Vector]:
    """Each column's noise has covariance diag(own) + control, since all singles share their controls.

    Returns the posterior mean, its variance over `own`, and the share kept of each gene's common change.
    """
    common = 1 / np.sqrt(own)
    stretch = float(np.sqrt(1 + control * (common @ common)))
    common /= np.linalg.norm(common)
    white = changes / np.sqrt(own)[:, None]
    white = white.astype(np.float32 if white.size >= SINGLE_FROM else float, copy=False)
    common = common.astype(white.dtype)

    def stretched(values: Matrix, factor: float) -> Matrix:
        return values + np.outer(common * (factor - 1), common @ values)

    # Whichever part is fitted first takes what both could explain, so the one that leaves less doubt is.
    shared, axes, kept = _shared_part(stretched(white, 1 / stretch), strata)
    sparse, sparse_variance = _sparse_part(stretched(white, 1 / stretch))
    for number in range(ROUNDS):
        if number or sparse_variance.mean() < kept.mean():
            shared, axes, kept = _shared_part(stretched(white - sparse, 1 / stretch), strata)
        else:
            sparse[:] = 0
        shared = stretched(shared, stretch)
        sparse, sparse_variance = _sparse_part(sparse + stretched(white - shared - sparse, stretch**-2))
    mean = shared + sparse
    variance = axes**2 @ kept
    return (
        mean * np.sqrt(own)[:, None],
        variance + (1 - variance) * sparse_variance,
        (common @ axes) ** 2 @ kept,
    )


def _shared_part(white: Matrix, strata: list[Index]) -> tuple[Matrix, Matrix, Matrix]:
    """The posterior mean of the shared part, K's axes (as columns), and the share kept on each for each gene.

    A sample eigenvalue is 1 + spike + ratio + ratio / spike, and only part of the spike lies along the
    sample eigenvector (Gavish and Donoho, 2017).
    """
    ratio = white.shape[0] / white.shape[1]
    spectrum, axes = np.linalg.eigh((white @ white.T).astype(float) / white.shape[1])
    axes = axes.astype(white.dtype)
    excess = np.maximum(spectrum - 1 - ratio, 2 * np.sqrt(ratio))
    spikes = (excess + np.sqrt(np.maximum(excess**2 - 4 * ratio, 0))) / 2
    # A spike below sqrt(ratio) is lost in the noise, so every axis may hide that much.
    signal = np.maximum(spikes**2 - ratio, 0) / (spikes + ratio) + np.sqrt(ratio)
    shapes = signal ** GENE_TILTS[:, None]
    shapes *= signal.mean() / shapes.mean(axis=1, keepdims=True)
    total = 1 + (GENE_SCALES[:, None, None] * shapes).reshape(-1, len(signal))
    coefficients = axes.T @ white
    likelihood = _relative(
        -(coefficients.T**2 @ (1 / total).T.astype(white.dtype) + np.log(total).sum(axis=1)) / 2
    )
    kept = np.empty_like(coefficients)
    for genes in strata:
        kept[:, genes] = (_posterior(likelihood[genes], _prior(likelihood[genes])) @ (1 - 1 / total)).T
    return axes @ (kept * coefficients), axes, kept


def _sparse_part(white: Matrix) -> tuple[Matrix, Matrix]:
    """`_shrunk`, among singles of like energy."""
    mean, variance = np.empty_like(white), np.empty_like(white)
    groups = max(1, min(MOST_GROUPS, len(white), white.size // ENTRIES_IN_GROUP))
    for rows in np.array_split(np.argsort(np.einsum("ig,ig->i", white, white)), groups):
        mean[rows], variance[rows] = _shrunk(white[rows], PRIOR_ENTRIES // groups)
    return mean, variance


def _shrunk(white: Matrix, entries: int) -> tuple[Matrix, Matrix]:
    """Each entry's posterior mean and variance under a scale mixture of normals (Stephens, 2017)."""
    total, sizes = 1 + SPARSE_VARIANCES, np.abs(white)

    def likelihood(sizes: Vector) -> Matrix:
        return _relative(-(sizes[:, None] ** 2 / total + np.log(total)) / 2)

    # Evenly spaced order statistics stand for all entries, and always include the largest.
    ranks = np.linspace(0, sizes.size - 1, min(sizes.size, entries)).astype(int)
    posterior = _posterior(likelihood(SIZES), _prior(likelihood(np.sort(sizes, axis=None)[ranks])))
    kept = posterior @ (1 - 1 / total)
    spread = kept + SIZES**2 * (posterior @ (1 - 1 / total) ** 2 - kept**2)
    return white * _looked_up(kept, sizes), _looked_up(spread, sizes)


def _looked_up(known: Vector, sizes: Matrix) -> Matrix:
    """`np.interp(sizes, SIZES, known)`, without a search where SIZES are evenly spaced."""
    place = np.minimum(sizes / EVEN_STEP, EVEN_STEPS)
    below = place.astype(np.intp)
    values = known.astype(sizes.dtype).take(below)
    values += np.diff(known).astype(sizes.dtype).take(below) * (place - np.floor(place))
    beyond = below == EVEN_STEPS
    values[beyond] = np.interp(sizes[beyond], SIZES, known)
    return values


def _relative(log_likelihood: Matrix) -> Matrix:
    return np.exp(log_likelihood - log_likelihood.max(axis=1, keepdims=True))


def _prior(likelihood: Matrix) -> Vector:
    """The mixture weights that maximise the likelihood (observations, components), by EM."""
    weights = np.full(likelihood.shape[1], 1 / likelihood.shape[1])
    for _ in range(PRIOR_SWEEPS):
        weights = weights * ((1 / (likelihood @ weights)) @ likelihood) / len(likelihood) + 1e-12
    return weights


def _posterior(likelihood: Matrix, prior: Vector) -> Matrix:
    return likelihood * prior / (likelihood @ prior)[:, None]
