import numpy as np
import pytest
from scipy.optimize import approx_fprime

from crl_core.environments import Environments
from crl_core.neural.training import Training
from crl_core.scores.estimators import find_estimator
from crl_core.scores.mixture import fit_response


def perturbed(rng, cells, fraction):
    x = rng.normal(size=(cells, 4))
    responds = rng.random(cells) < fraction
    x[responds, 0] = 0.5 * x[responds, 0] + 3
    return x


@pytest.mark.parametrize("fraction", [0.3, 0.7])
def test_it_recovers_the_responders(fraction):
    fit = fit_response(perturbed(np.random.default_rng(0), 2000, fraction), controls=10_000)
    assert fit.fraction == pytest.approx(fraction, abs=0.04)
    np.testing.assert_allclose(fit.shift, [3, 0, 0, 0], atol=0.12)
    np.testing.assert_allclose(fit.covariance, np.diag([0.25, 1, 1, 1]), atol=0.1)


@pytest.mark.parametrize("fraction", [0.0, 1.0])
def test_it_invents_no_escapers(fraction):
    assert fit_response(perturbed(np.random.default_rng(1), 1000, fraction), controls=10_000).fraction == 1


def test_the_estimator_gives_a_density_ratio_and_its_gradient_in_the_data_coordinates():
    rng = np.random.default_rng(2)
    mixing, estimator = rng.normal(size=(4, 4)), find_estimator("mixture")
    z = np.vstack([rng.normal(size=(5000, 4)), perturbed(rng, 5000, 0.6)])
    data = Environments(z @ mixing + 7, np.repeat([0, 1], 5000), np.array([0]))
    score = estimator.estimate(data, Training())[0]
    exact = np.log(0.4 + 0.6 * 2 * np.exp(z[:, 0] ** 2 / 2 - 2 * (z[:, 0] - 3) ** 2))
    assert np.abs(score.log_ratio(data.values) - exact).mean() < 0.12
    for x in data.values[::2500]:
        numeric = approx_fprime(x, lambda point: score.log_ratio(point[None])[0], 1e-7)
        np.testing.assert_allclose(score.difference(x[None])[0], numeric, atol=1e-3)
