"""The nuisance regression: batch, depth and covariates, fitted on the controls alone."""

from dataclasses import dataclass, replace

import numpy as np

from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.layout import cross_table
from crl_core.preprocessing.normalisation import group_means

# Regressors that are collinear to this relative precision count once.
COLLINEAR = 1e-9
# Cells whose regressors are built at a time.
BLOCK_CELLS = 50_000
# A batch's variance is shrunk to the overall one as if by this many cells.
PRIOR_CELLS = 20
# A straight line fitted to variances can reach zero, so it is held above this share of the overall one.
LEAST_VARIANCE = 0.4


@dataclass(frozen=True)
class Regressors:
    """Each cell's regressors, and the basis in which they are orthonormal over the reference cells.

    In that basis the least-squares coefficients are `Q_ref' Y_ref`, a cell's leverage is `|q|^2`, and the
    fit's error in the mean of a group of cells has `|mean q|^2` times one cell's variance.
    """

    batch: Index  # (cells,)
    levels: Matrix  # (batches, batches with reference cells)
    terms: Matrix  # (cells, depth terms and covariates)
    reference: Mask  # (cells,)
    basis: Matrix  # (regressors, rank)

    def of(self, cells: slice) -> "Regressors":
        """The same regression, for some of the cells."""
        return replace(
            self, batch=self.batch[cells], terms=self.terms[cells], reference=self.reference[cells]
        )

    def raw(self, cells: Index | slice) -> Matrix:
        return regressors(self.levels, self.batch[cells], self.terms[cells])

    def rows(self, cells: Index | slice) -> Matrix:
        """The orthonormal regressors `q` of some cells. Returns (cells, rank)."""
        return self.raw(cells) @ self.basis

    def group_means(self, group: Index) -> Matrix:
        """The mean regressors (groups, regressors) of each group. group: (cells,), -1 for none."""
        in_batch = cross_table(group, self.batch)
        shares = in_batch / np.maximum(in_batch.sum(axis=1, keepdims=True), 1)
        return np.hstack([shares @ self.levels, group_means(self.terms, group)])

    def matched(self, raw: Matrix) -> Matrix:
        """The mean regressors of reference cells from the same mix of batches as each row of `raw`."""
        by_batch = self.group_means(np.where(self.reference, self.batch, -1))
        return raw[:, : self.levels.shape[1]] @ by_batch[np.unique(self.batch[self.reference])]


@dataclass(frozen=True)
class VarianceTrend:
    """How each column's variance follows the regressors. Shallow cells, above all, are noisier."""

    centre: Vector  # (regressors,)
    slopes: Matrix  # (regressors, columns)

    @classmethod
    def fit(cls, raw: Matrix, products: Matrix) -> "VarianceTrend":
        """A ridge regression. products: (regressors, columns), `(raw - its mean)' (squares / their mean)`."""
        centred = raw - raw.mean(axis=0)
        gram = centred.T @ centred
        # The prior is in cells: a regressor's mean square over the cells in which it is not zero.
        mean_square = np.diag(gram) / np.maximum(np.count_nonzero(raw, axis=0), 1)
        prior = PRIOR_CELLS * np.maximum(mean_square, COLLINEAR)
        return cls(raw.mean(axis=0), np.linalg.solve(gram + np.diag(prior), products))

    def at(self, raw: Matrix) -> Matrix:
        """Variances relative to the overall ones. Returns (rows, columns)."""
        return np.maximum(1 + (raw - self.centre) @ self.slopes, LEAST_VARIANCE)


def batch_levels(batch: Index, reference: Mask) -> Matrix:
    """An indicator for each batch that has reference cells. Any other batch gets their average."""
    counts = np.bincount(batch[reference], minlength=batch.max() + 1)
    levels = np.eye(len(counts))[:, counts > 0]
    levels[counts == 0] = counts[counts > 0] / counts.sum()
    return levels


def regressors(levels: Matrix, batch: Index, terms: Matrix) -> Matrix:
    return np.hstack([levels[batch], terms])


def make_design(batch: Index, terms: Matrix, reference: Mask) -> Regressors:
    """Orthonormalise the regressors over the reference cells, dropping what is collinear there.

    A term that is constant within each batch of them is dropped whole. Otherwise it would take a share of
    the batches' means, and turn that into an effect wherever it has another value.
    """
    levels = batch_levels(batch, reference)
    cells = np.flatnonzero(reference)
    parts = np.array_split(cells, len(cells) // BLOCK_CELLS + 1)
    blocks = (regressors(levels, batch[part], terms[part]) for part in parts)
    gram, n = np.sum([block.T @ block for block in blocks], axis=0), levels.shape[1]
    squares = np.diag(gram)
    within = squares[n:] - (1 / squares[:n]) @ gram[:n, n:] ** 2
    used = np.append(np.ones(n), within > COLLINEAR * squares[n:])
    return Regressors(batch, levels, terms, reference, orthonormal_basis(gram * np.outer(used, used)))


def plain_design(reference: Mask) -> Regressors:
    """A mean alone."""
    return make_design(np.zeros(len(reference), int), np.empty((len(reference), 0)), reference)


def orthonormal(rows: Matrix) -> Matrix:
    """An orthonormal basis of the columns' span, so that `Y - Q Q'Y` is a residual."""
    return rows @ orthonormal_basis(rows.T @ rows)


def orthonormal_basis(gram: Matrix) -> Matrix:
    """B with `B' gram B = I`. Unlike a whitener it drops a regressor that is tiny, as rounding is."""
    values, vectors = np.linalg.eigh(gram)
    kept = values > COLLINEAR * values[-1]
    return vectors[:, kept] / np.sqrt(values[kept])
