"""False-discovery rates."""

import numpy as np

from crl_core.arrays import Matrix


def q_values(p: Matrix) -> Matrix:
    """Benjamini and Hochberg's, along the last axis, among the entries that are not NaN.

    >>> q_values(np.array([0.01, np.nan, 0.5])).tolist()
    [0.02, nan, 0.5]
    """
    order, tests = np.argsort(p, axis=-1), np.sum(~np.isnan(p), axis=-1, keepdims=True)
    ranked = np.take_along_axis(p, order, axis=-1) * tests / np.arange(1, p.shape[-1] + 1)
    q = np.empty_like(ranked)
    np.put_along_axis(q, order, np.fmin.accumulate(ranked[..., ::-1], axis=-1)[..., ::-1], axis=-1)
    return np.minimum(q, 1)
