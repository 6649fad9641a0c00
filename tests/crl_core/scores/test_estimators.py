import numpy as np
import pytest
import torch

from crl_core.environments import Environments
from crl_core.errors import InputError
from crl_core.neural.training import Training
from crl_core.scores.estimators import find_estimator, suitable_estimator
from crl_core.scores.exact import ExactEstimator
from crl_core.scores.gaussian import shrunk_covariance
from crl_core.simulation.experiments import Design, simulate

GPU = pytest.param(
    "ratio",
    "quadratic",
    0.15,
    "cuda",
    marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"),
)


@pytest.mark.parametrize(
    ("name", "mechanisms", "tolerance", "device"),
    [
        ("gaussian", "linear", 0.01, "cpu"),
        ("ratio", "quadratic", 0.15, "cpu"),
        ("plain-ratio", "quadratic", 0.25, "cpu"),
        ("ssm", "quadratic", 0.5, "cpu"),
        GPU,
    ],
)
def test_estimates_approach_the_truth_and_can_be_stored(name, mechanisms, tolerance, device):
    simulation = simulate(Design(mechanisms, nodes=2, dimension=4, samples=6000, density=1), seed=0)
    data, estimator = simulation.data, find_estimator(name)
    x, step = data.samples(0), 1e-7 * simulation.mixing[:, 0]
    exact = ExactEstimator(simulation.truth()).estimate(data, Training())
    for found, true in zip(estimator.estimate(data, Training(device=device, rounds=2)), exact, strict=True):
        error = ((found.difference(x) - true.difference(x)) ** 2).sum() / (true.difference(x) ** 2).sum()
        assert error < tolerance
        assert abs(np.median(found.log_ratio(x) - true.log_ratio(x))) < 0.25
        moved = found.log_ratio(x + step) - found.log_ratio(x)
        np.testing.assert_allclose(moved, found.difference(x) @ step, atol=1e-10)
        np.testing.assert_array_equal(type(found)(**vars(found)).difference(x), found.difference(x))


def test_noise_on_exact_scores_has_the_stated_variance():
    simulation = simulate(Design(nodes=1, dimension=1, samples=20_000), seed=0)
    x, truth = simulation.data.samples(0), simulation.truth(noise=0.01)
    noisy = ExactEstimator(truth).estimate(simulation.data, Training())[0]
    # The scores are s and 4 s, each with noise of its own.
    relative = noisy.difference(x) / (truth.model.score(x @ truth.encoder.T) @ truth.encoder)
    assert (relative.mean(), relative.var()) == pytest.approx((3, 0.17), rel=0.03)
    np.testing.assert_array_equal(noisy.difference(x), noisy.difference(x), "the seed fixes the noise")


def test_shrinkage_keeps_a_real_change_and_drops_sampling_noise():
    deviations = np.r_[3, np.ones(29)]
    white = np.random.default_rng(0).standard_normal((80, 30)) * deviations
    errors = [
        np.linalg.norm(c - np.diag(deviations**2)) for c in (shrunk_covariance(white, 5000), np.cov(white.T))
    ]
    assert errors[0] < errors[1]
    spectrum = np.linalg.eigvalsh(shrunk_covariance(white, 5000))
    assert spectrum[-1] > 5
    np.testing.assert_allclose(spectrum[:-1], 1)


def test_fewer_cells_than_columns_give_a_usable_covariance():
    white = np.random.default_rng(0).standard_normal((8, 30))
    assert np.linalg.eigvalsh(shrunk_covariance(white, 500)).min() > 0.9


@pytest.mark.parametrize(
    ("mechanisms", "samples", "name"),
    [("linear", 5000, "gaussian"), ("quadratic", 5000, "ratio"), ("quadratic", 300, "gaussian")],
)
def test_the_default_estimator_suits_the_data(mechanisms, samples, name):
    assert suitable_estimator(simulate(Design(mechanisms, dimension=8, samples=samples), 0).data) == name


@pytest.mark.parametrize(
    ("name", "message"), [("ssn", "ssm"), ("exact", "truth"), ("ratio", "only 5 samples")]
)
def test_an_estimator_that_cannot_work_says_why(name, message):
    data = Environments(np.arange(10.0)[:, None], np.repeat([0, 1], 5), np.array([0]))
    with pytest.raises(InputError, match=message):
        find_estimator(name).estimate(data, Training())
