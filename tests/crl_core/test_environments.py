import numpy as np
import pytest

from crl_core.environments import Environments
from crl_core.errors import InputError
from crl_core.linalg import spanned_axes


def test_pooled_moments_are_those_of_the_joined_samples():
    environment = np.repeat([0, 1, 2], [30, 50, 20])
    values = np.random.default_rng(0).standard_normal((100, 3)) + environment[:, None]
    count, mean, covariance = Environments(values, environment, np.array([0, 0])).moments().pool([0, 2])
    joined = values[environment != 1]
    assert count == 50
    np.testing.assert_allclose(mean, joined.mean(axis=0))
    np.testing.assert_allclose(covariance, np.cov(joined.T, bias=True))


def test_rank_ignores_rounding_and_constants_but_not_small_units():
    rng = np.random.default_rng(0)
    mixed = (rng.standard_normal((400, 3)) @ rng.standard_normal((3, 20))).astype(np.float32)
    values = np.c_[mixed, np.full(400, 0.1), 1e-7 * rng.standard_normal(400)]
    assert spanned_axes(np.cov(values.T))[0].shape == (4, 22)


@pytest.mark.parametrize(
    ("values", "environment", "node", "message"),
    [
        (np.zeros((3, 2)), [0, 1], [0], "one row"),
        (np.zeros((2, 2)), [0, 2], [0], "numbered 0"),
        (np.zeros((2, 2)), [0, 1], [1], "without gaps"),
        (np.full((2, 2), np.nan), [0, 1], [0], "NaN"),
        (np.zeros((2, 0)), [0, 1], [0], "one row"),
        ([[1, 2], [3]], [0, 1], [0], "rows of one length"),
        (np.zeros((2, 2)), ["control", "A"], [0], "array of numbers"),
        (np.zeros((2, 2)), [0, 1.5], [0], "whole numbers"),
    ],
)
def test_bad_environments_are_refused(values, environment, node, message):
    with pytest.raises(InputError, match=message):
        Environments(values, environment, node)
