"""The nuisance regression: batch, depth and covariates, fitted on the controls alone."""

from dataclasses import dataclass

import numpy as np

from crl_core.arrays import Index, Mask, Matrix

# Regressors that are collinear to this relative precision count once.
COLLINEAR = 1e-9
# Cells whose regressors are built at a time.
BLOCK_CELLS = 50_000


@dataclass(frozen=True)
class Design:
    """Each cell's regressors, and the basis in which they are orthonormal over the reference cells.

    In that basis the least-squares coefficients are `Q_ref' Y_ref`, a cell's leverage is `|q|^2`, and the
    fit's error in the mean of a group of cells has `|mean q|^2` times one cell's variance.
    """

    batch: Index  # (cells,)
    levels: Matrix  # (batches, batches with reference cells)
    terms: Matrix  # (cells, depth terms and covariates)
    reference: Mask  # (cells,)
    basis: Matrix  # (regressors, rank)

    def rows(self, cells: Index | slice) -> Matrix:
        """The orthonormal regressors `q` of some cells. Returns (cells, rank)."""
        return regressors(self.levels, self.batch[cells], self.terms[cells]) @ self.basis


def batch_levels(batch: Index, reference: Mask) -> Matrix:
    """An indicator for each batch that has reference cells. Any other batch gets their average."""
    counts = np.bincount(batch[reference], minlength=batch.max() + 1)
    levels = np.eye(len(counts))[:, counts > 0]
    levels[counts == 0] = counts[counts > 0] / counts.sum()
    return levels


def regressors(levels: Matrix, batch: Index, terms: Matrix) -> Matrix:
    return np.hstack([levels[batch], terms])


def make_design(batch: Index, terms: Matrix, reference: Mask) -> Design:
    """Orthonormalise the regressors over the reference cells, dropping what is collinear there."""
    levels = batch_levels(batch, reference)
    cells = np.flatnonzero(reference)
    parts = np.array_split(cells, len(cells) // BLOCK_CELLS + 1)
    blocks = (regressors(levels, batch[part], terms[part]) for part in parts)
    values, vectors = np.linalg.eigh(np.sum([block.T @ block for block in blocks], axis=0))
    kept = values > COLLINEAR * values[-1]
    return Design(batch, levels, terms, reference, vectors[:, kept] / np.sqrt(values[kept]))


def orthonormal(rows: Matrix) -> Matrix:
    """An orthonormal basis of the columns' span, so that `Y - Q Q'Y` is a residual."""
    values, vectors = np.linalg.eigh(rows.T @ rows)
    kept = values > COLLINEAR * values[-1]
    return rows @ (vectors[:, kept] / np.sqrt(values[kept]))
