import numpy as np
import pytest

from crl_core.preprocessing.reduction import Covariance, perturbed_directions, principal_axes


def test_components_stop_at_the_rank():
    rng = np.random.default_rng(0)
    values = (rng.normal(size=(500, 3)) * [1, 0.1, 0.001]) @ rng.normal(size=(3, 20))
    assert principal_axes(values.astype(np.float32).astype(float), 100).shape == (20, 3)


def test_surprise_is_the_residual_of_a_regression_on_the_other_genes():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(30_000, 5)) @ rng.normal(size=(5, 5))
    residual = values[:, 0] - values[:, 1:] @ np.linalg.lstsq(values[:, 1:], values[:, 0])[0]
    covariance = Covariance(values, np.eye(5))
    surprise = covariance.surprise(values[:, 0], values @ covariance.axes, np.zeros(len(values), int))
    assert surprise == pytest.approx(residual, abs=0.1 * residual.std())


def test_a_lone_gene_is_added_but_not_the_noise_on_a_strong_program():
    rng = np.random.default_rng(0)
    program = np.where(np.arange(300) < 150, rng.normal(size=300), 0)
    principal = principal_axes(np.outer(rng.normal(size=5000), program) + rng.normal(size=(5000, 300)), 2)
    z = rng.normal(size=(6, 300)) + np.outer([1, 1, 1, 1, 1, 0], 8 * program)
    z[5, 200] = 9
    added = perturbed_directions(principal, z, np.full(6, -1), 20)
    assert added.shape[1] == 1
    assert abs(added[200, 0]) > 0.95
