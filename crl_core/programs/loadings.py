"""How the genes move with programs that no model was fitted on, from their members' mean changes."""

import numpy as np
from scipy import sparse

from crl_core.arrays import Matrix
from crl_core.blocks import Store
from crl_core.preprocessing.preparation import Preparation

# A loading this many standard errors from zero is halved.
HALVED_AT = 2.0


def shrunk(loadings: Matrix, errors: Matrix) -> Matrix:
    """Each `L` times `L^2 / (L^2 + (2 error)^2)`, so that no noisy gene heads a faint program."""
    return loadings**3 / (loadings**2 + (HALVED_AT * errors) ** 2 + np.finfo(float).tiny)


def regress_changes(prepared: Preparation, store: Store, shifts: sparse.csr_array) -> Matrix:
    """The selected genes' changes, in the unit of the fold changes, for one unit along each direction.

    shifts: (singles, directions), how far each moves along it. No single speaks for its own gene.
    Returns (genes, directions).
    """
    change, error = store.matrix("gene_fold_change"), store.matrix("gene_error")
    sums, information = np.zeros((2, shifts.shape[1], len(prepared.genes)))
    for rows in change.slices():
        if shifts[rows].nnz:
            is_own = prepared.own_gene[rows, None] == prepared.genes
            precision = np.nan_to_num(error.read(rows)[:, prepared.genes] ** -2.0, posinf=0) * ~is_own
            sums += shifts[rows].T @ (precision * np.nan_to_num(change.read(rows)[:, prepared.genes]))
            information += (shifts[rows] ** 2).T @ precision
    information += np.finfo(np.float32).tiny
    return shrunk(sums / information, information**-0.5).T
