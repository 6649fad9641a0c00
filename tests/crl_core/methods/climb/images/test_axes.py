import numpy as np
import pytest
from scipy.stats import zscore

from crl_core.methods.climb.images.graph import ALIKE, ENTANGLED, UNDRIVEN, why_mixed

A, B, U, V = np.random.default_rng(0).standard_normal((4, 2000))


@pytest.mark.parametrize(
    ("across", "down", "cause"),
    [
        (3 * A + 0.6 * U, B + 0.4 * V, ""),
        (3 * U, 2 * U + V, UNDRIVEN),
        (3 * A + U, 0.5 * (3 * A + U) + 0.3 * V, UNDRIVEN),
        (3 * A + 0.6 * U, B + 0.6 * (3 * A + 0.6 * U) + 0.2 * V + 0.3 * U, ENTANGLED),
        (2 * A + B + 0.5 * U, 2 * A + 0.5 * V, ALIKE),
    ],
    ids=["driven apart", "alone", "a chain", "one drives the other", "round noise"],
)
def test_a_part_s_principal_axes_pass_only_where_they_are_its_factors(across, down, cause):
    part = np.c_[across, down]
    part = part @ np.linalg.svd(part - part.mean(axis=0), full_matrices=False).Vh.T
    assert why_mixed(zscore(np.c_[part, A, B]), None, [part.var(axis=0), np.ones(1), np.ones(1)]) == cause
