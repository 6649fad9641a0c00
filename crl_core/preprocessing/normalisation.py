"""Size factors that hold on small panels, and the scales on which genes are compared."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import sparse

from crl_core.arrays import Block, Index, Matrix, Vector
from crl_core.blocks import pieces
from crl_core.layout import indicator

Scale = Literal["counts", "log", "continuous"]

# Values are capped this many standard deviations above their gene's mean, so no few cells decide a test.
CAP_SD = 5.0
# One molecule in a cell of typical depth, which is never an outlier.
LOWEST_CAP = float(np.log(2))
# Noise between cells averages out of a perturbation's mean and a bias between conditions does not, so
# the latter weighs as it would in a mean of this many cells.
BIAS_CELLS = 200
# The weights settle in two rounds; the third changes sizes by under 1%.
WEIGHT_ROUNDS = 3
# A family of abundant genes that move together, such as the globins, has no more members than this.
DOMINANT_GENES = 8
# Log values are exponentiated for fold changes; this keeps their sums finite in single precision.
LARGEST_LOG = 40.0
# Values that stay in the processor's cache while they are worked on.
CACHED_VALUES = 2**16


def dense(block: Block) -> Matrix:
    return block.toarray() if sparse.issparse(block) else np.asarray(block)


def group_sums(block: Block, group: Index, n_groups: int) -> Matrix:
    """Column sums within each group of rows; a row with -1 is in none. Returns (groups, genes)."""
    return dense(indicator(group, n_groups).T.tocsr() @ block)


def group_means(block: Block, group: Index) -> Matrix:
    """The same as means, which are zero for a group without rows."""
    sizes = np.bincount(group + 1)[1:, None]
    return group_sums(block, group, len(sizes)) / np.maximum(sizes, 1)


def size_weights(counts: Block, members: sparse.csr_array) -> Vector:
    """Gene weights `w` such that `counts @ w` is a size factor with median 1.

    A plain total follows any abundant gene that a perturbation moves, and every other gene then seems to
    move the other way. The weights `1 / (1 + mean * dispersion)` are the efficient ones for negative
    binomial counts and let no gene dominate. Variation between conditions adds to the dispersion.
    members: (cells, perturbations). A cell may have none, or several.
    """
    n_cells = counts.shape[0]
    groups = sparse.hstack(
        [members, (members.sum(axis=1) == 0)[:, None]], format="csr", dtype=np.float32
    ).T.tocsr()
    groups = groups[np.diff(groups.indptr) > 0]
    sums, freedom = groups @ counts, groups.shape[0] - 1
    mean = np.maximum(counts.sum(axis=0), 1) / n_cells
    squares, squared_sums = (_with_values(block, _values(block) ** 2) for block in (counts, sums))
    weights = _first_weights(mean)
    for _ in range(WEIGHT_ROUNDS):
        size = counts @ weights
        size /= size.mean()
        variance = squares.T @ (1 / size) / n_cells - mean**2
        within = np.maximum(variance, mean)
        between = squared_sums.T @ (1 / (groups @ size)).astype(np.float32) / n_cells
        between += mean * (mean * np.sum(groups @ size) - 2 * sums.sum(axis=0)) / n_cells
        chance = within * (freedom + 3 * np.sqrt(2 * freedom)) / n_cells
        weights = (mean / (within + BIAS_CELLS * np.maximum(between - chance, 0))).astype(np.float32)
    return weights / np.median(counts @ weights)


def _first_weights(mean: Vector) -> Vector:
    """A plain total, unless a few genes make most of it. Those then count as much as the next one.

    Against a total that they set they would look steady and all others changed, and stay in charge.
    """
    ranked, few = np.sort(mean)[::-1], min(DOMINANT_GENES, len(mean) // 2)
    cap = ranked[few] if ranked[:few].sum() > ranked[few:].sum() else ranked[0]
    return np.minimum(cap / mean, 1).astype(np.float32)


@dataclass(frozen=True)
class Transform:
    """From input values to the two scales of comparison. Both keep zeros, so sparse blocks stay sparse."""

    scale: Scale
    cap: Vector  # (genes,)

    def linear(self, block: Block, size: Vector) -> Block:
        """Expression at typical depth, whose ratios are fold changes."""
        if self.scale == "log":
            return _with_values(block, np.expm1(np.minimum(_values(block), LARGEST_LOG)))
        size = size.astype(np.float32)
        if not sparse.issparse(block):
            return block / size[:, None]
        each = np.repeat(size, np.diff(block.indptr)).astype(np.result_type(block.dtype, size), copy=False)
        return _with_values(block, np.divide(block.data, each, out=each))

    def tested(self, block: Block, size: Vector) -> Block:
        """`min(log1p(counts / size), cap)` for counts, capped log values, or measurements as they are."""
        if self.scale == "continuous":
            return dense(block).astype(np.float64)
        return self.capped(self.logged(block, size))

    def logged(self, block: Block, size: Vector) -> Block:
        """`log1p(counts / size)` for counts, and any other values as they are."""
        if self.scale != "counts":
            return block
        values = _values(self.linear(block, size))
        # NumPy vectorises log on every processor, and log1p only on some.
        values += 1
        return _with_values(block, np.log(values, out=values))

    def capped(self, logged: Block) -> Block:
        if np.isinf(self.cap).all():
            return logged
        if not sparse.issparse(logged):
            return np.minimum(logged, self.cap)
        values = np.empty(logged.nnz, np.result_type(logged.dtype, self.cap))
        # NumPy widens the indices first, which for all of them at once takes longer than the rest.
        for part in pieces(logged.nnz, CACHED_VALUES):
            np.minimum(logged.data[part], self.cap.take(logged.indices[part]), out=values[part])
        return _with_values(logged, values)

    def of_genes(self, genes: Index) -> "Transform":
        return Transform(self.scale, self.cap[genes])


def uncapped(scale: Scale, n_genes: int) -> Transform:
    return Transform(scale, np.full(n_genes, np.inf, np.float32))


def fit_transform(logged: Block, scale: Scale) -> Transform:
    """Set each gene's cap from the `logged` values of a sample of cells, whatever their labels."""
    n_cells, n_genes = logged.shape
    if scale == "continuous":
        return uncapped(scale, n_genes)
    share = np.full(n_cells, 1 / n_cells, np.float32)
    mean = logged.T @ share
    variance = _with_values(logged, _values(logged) ** 2).T @ share - mean**2
    return Transform(scale, np.maximum(mean + CAP_SD * np.sqrt(np.maximum(variance, 0)), LOWEST_CAP))


def _values(block: Block) -> Matrix:
    return block.data if sparse.issparse(block) else block


def _with_values(block: Block, values: Matrix) -> Block:
    if sparse.issparse(block):
        return sparse.csr_array((values, block.indices, block.indptr), block.shape)
    return values
