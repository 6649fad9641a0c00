"""Whether a program's leading genes fall in a gene set more often than chance would have it."""

import numpy as np
import scipy

from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.inference.rates import q_values

# A common length for a gene signature, cut to a tenth of the genes on a small panel.
LEADING_GENES = 50
LEADING_SHARE = 0.1


def leading(loadings: Vector) -> Mask:
    """The genes with the largest positive loadings."""
    count = max(1, min(LEADING_GENES, int(LEADING_SHARE * len(loadings))))
    chosen = np.zeros(len(loadings), bool)
    chosen[np.argsort(-loadings, kind="stable")[:count]] = True
    return chosen & (loadings > 0)


def enrich(lists: Mask, sets: Mask) -> tuple[Index, Matrix]:
    """One-sided hypergeometric tests, with Benjamini-Hochberg control over all of them.

    lists: (lists, genes). sets: (sets, genes). The genes are those that could have been on a list.
    Returns the overlaps and the q-values, both (lists, sets).
    """
    overlap = np.array([sets[:, chosen].sum(1) for chosen in lists])
    p_value = scipy.stats.hypergeom.sf(overlap - 1, lists.shape[1], sets.sum(1), lists.sum(1)[:, None]).clip(
        0, 1
    )
    return overlap, q_values(p_value.ravel()).reshape(p_value.shape)
