import numpy as np
import pytest

from crl_core.preprocessing.nuisance import make_design


def test_the_fit_is_least_squares_on_the_reference_even_with_a_repeated_covariate():
    rng = np.random.default_rng(0)
    batch, covariate, y = rng.integers(3, size=200), rng.normal(size=200), rng.normal(size=200)
    reference = np.arange(200) < 80
    q = make_design(batch, np.column_stack([covariate, covariate]), reference).rows(slice(None))
    x = np.column_stack([np.eye(3)[batch], covariate])
    assert q @ q[reference].T @ y[reference] == pytest.approx(
        x @ np.linalg.lstsq(x[reference], y[reference])[0]
    )


def test_a_batch_without_controls_gets_their_overall_mean():
    batch, y = np.array([0, 0, 0, 1, 2]), np.array([1.0, 2, 3, 10, 99])
    q = make_design(batch, np.empty((5, 0)), batch < 2).rows(slice(None))
    assert q @ q[:4].T @ y[:4] == pytest.approx([2, 2, 2, 10, 4])
