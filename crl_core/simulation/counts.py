"""From latent programs to the counts a sequencer would report, and planted effects in real counts."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.special import softmax

from crl_core.arrays import Index, Matrix, Vector
from crl_core.blocks import pieces

# The reference simulation's genes. With them a regression on the true latents reaches an MCC of 0.99.
LOADING_PROBABILITY = 0.1
LOADING_SD = 0.5
NUISANCE_SD = 0.15
BASE_MEAN, BASE_SD = 0.3, 1.2
DEPTH_SD = 0.3
NEGATIVE_BINOMIAL_SHAPE = 10.0
# Values drawn at a time: 16 MB in double precision.
BLOCK_VALUES = 2_000_000


@dataclass(frozen=True)
class GeneModel:
    """Log rates `base + loadings z + nuisance u + batch[b]`, with u standard normal."""

    base: Vector  # (genes,)
    loadings: Matrix  # (genes, programs), on standardised latents
    nuisance: Matrix  # (genes, factors)
    batch: Matrix  # (batches, genes)


def sparse_loadings(rng: np.random.Generator, n_genes: int, n_programs: int) -> Matrix:
    """Each gene loads on each program with a small probability. Returns (genes, programs)."""
    shape = (n_genes, n_programs)
    return rng.normal(0, LOADING_SD, shape) * (rng.random(shape) < LOADING_PROBABILITY)


def random_genes(
    rng: np.random.Generator, n_genes: int, n_programs: int, n_nuisance: int, n_batches: int, batch_sd: float
) -> GeneModel:
    """Draw the genes of a screen. A lone batch has no effect of its own."""
    return GeneModel(
        base=rng.normal(BASE_MEAN, BASE_SD, n_genes),
        loadings=sparse_loadings(rng, n_genes, n_programs),
        nuisance=rng.normal(0, NUISANCE_SD, (n_genes, n_nuisance)),
        batch=rng.normal(0, batch_sd * (n_batches > 1), (n_batches, n_genes)),
    )


def draw_counts(
    rng: np.random.Generator,
    genes: GeneModel,
    latents: Matrix,
    batch: Index,
    remaining: sparse.csr_array,
    *,
    depth: float | Vector,
    ambient: float,
) -> sparse.csr_array:
    """Negative binomial counts with mean `depth_c ((1 - ambient) softmax(log rate_c) + ambient soup)`.

    The soup is the mean profile of the cell's batch, as if it came from burst cells of every label.
    latents: (cells, programs). remaining: (cells, genes), the log of what a knockdown leaves of its
    own gene. Returns (cells, genes).
    """
    n_cells, n_genes = remaining.shape
    nuisance = rng.standard_normal((n_cells, genes.nuisance.shape[1]))
    depths = depth * rng.lognormal(0, DEPTH_SD, n_cells)
    blocks = pieces(n_cells, BLOCK_VALUES // n_genes)

    def profile(rows: slice) -> Matrix:
        log_rate = genes.base + latents[rows] @ genes.loadings.T + nuisance[rows] @ genes.nuisance.T
        return softmax(log_rate + genes.batch[batch[rows]] + remaining[rows].toarray(), axis=1)

    soup = np.zeros_like(genes.batch)
    if ambient:
        share = np.eye(len(soup))[batch] / np.bincount(batch)[batch, None]
        for rows in blocks:
            soup += share[rows].T @ profile(rows)

    def counts(rows: slice) -> sparse.csr_array:
        mean = depths[rows, None] * ((1 - ambient) * profile(rows) + ambient * soup[batch[rows]])
        rate = rng.gamma(NEGATIVE_BINOMIAL_SHAPE, mean / NEGATIVE_BINOMIAL_SHAPE)
        return sparse.csr_array(rng.poisson(rate).astype(np.float32))

    return sparse.vstack([counts(rows) for rows in blocks], format="csr")


def thin(rng: np.random.Generator, counts: Matrix, log_change: Matrix) -> Matrix:
    """Plant log fold changes in real counts by binomial thinning (Gerard 2020).

    Each molecule is kept with probability `exp(log_change - its gene's largest log_change)`, so a
    gene rises in some cells by falling in all the others. Both arguments are (cells, genes).
    """
    keep = np.exp(log_change - log_change.max(axis=0))
    return rng.binomial(counts.astype(np.int64), keep).astype(np.float32)
