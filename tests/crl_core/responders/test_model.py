import numpy as np
import pytest
from scipy.special import expit, logsumexp

from crl_core.responders.closed_form import changed_direction, responses, starting_mechanisms
from crl_core.responders.model import Likelihood, cell_terms, maximise


@pytest.fixture(scope="module")
def screen(planted):
    data = planted(0.0, node=(0, 1, 2, 1), shift=(3, 3, 3, -4), fraction=(0.5, 0.7, 0.9, 0.6), cells=600)[0]
    data = data.project(np.linalg.inv(np.linalg.cholesky(np.cov(data.samples(0).T))))
    likelihood = Likelihood(data)
    return data, likelihood, maximise(likelihood, starting_mechanisms(likelihood))[0]


def log_gaussian(x, mean, covariance):
    residual = x - mean
    squares = (residual @ np.linalg.inv(covariance) * residual).sum(axis=1)
    return -(squares + np.linalg.slogdet(covariance)[1]) / 2


def cell_log_likelihoods(model, data):
    """The mixture written out with full covariances, sharing no code with the likelihood."""
    x, k = model.whiten(data.values), len(model.mean)
    values = log_gaussian(x, 0, np.eye(k))
    for m, i in enumerate(data.node):
        a, h, rows = model.axis[i], model.reading[i], data.environment == m + 1
        to_noise = np.eye(k) + np.outer(a, np.exp(model.log_sharpness[m]) * h - a)
        back, fraction = np.linalg.inv(to_noise), expit(model.log_odds[m])
        responder = log_gaussian(x[rows], back @ a * model.shift[m], back @ back.T)
        values[rows] = logsumexp([values[rows] + np.log1p(-fraction), responder + np.log(fraction)], axis=0)
    return values + np.log(np.diag(model.whitening)).sum()


def test_the_ratio_is_that_of_a_mixture_of_two_gaussians(screen):
    data, _, model = screen
    rows = data.environment > 0
    which, x = data.environment[rows] - 1, model.whiten(data.values[rows])
    terms = cell_terms(model, data.node, which, *model.project(data.values[rows], data.node[which]))
    control = log_gaussian(x, 0, np.eye(5)) + np.log(np.diag(model.whitening)).sum()
    np.testing.assert_allclose(terms.log_ratio + control, cell_log_likelihoods(model, data)[rows], atol=1e-9)


def test_the_gradient_is_the_slope_of_the_value(screen):
    _, likelihood, model = screen
    flat = model.flat() + np.random.default_rng(0).normal(0, 0.05, len(model.flat()))
    slopes = [
        (likelihood(model.like(flat + step))[0] - likelihood(model.like(flat - step))[0]) / 2e-6
        for step in 1e-6 * np.eye(len(flat))
    ]
    np.testing.assert_allclose(likelihood(model.like(flat))[1].flat(), slopes, rtol=1e-4, atol=1e-3)


def test_influences_are_those_of_the_cells_own_likelihoods(screen):
    data, likelihood, model = screen
    flat = model.flat()
    onto = np.random.default_rng(1).standard_normal((len(flat), 4))
    scores = (
        np.array(
            [
                cell_log_likelihoods(model.like(flat + step), data)
                - cell_log_likelihoods(model.like(flat - step), data)
                for step in 1e-6 * onto.T
            ]
        )
        / 2e-6
    )
    np.testing.assert_allclose(likelihood.influences(model, onto), scores.T, rtol=1e-4, atol=1e-5)


def test_fractions_are_recovered_for_perturbations_of_either_sign(screen):
    data, _, model = screen
    rows = data.environment > 0
    which = data.environment[rows] - 1
    fractions, _ = responses(model, data.node, which, *model.project(data.values[rows], data.node[which]))
    np.testing.assert_allclose(fractions, [0.5, 0.7, 0.9, 0.6], atol=0.06)
    moved = model.displacement(data.node)
    assert moved[3] / moved[1] == pytest.approx(-4 / 3, abs=0.15)


@pytest.mark.parametrize("scale", [0.4, 2.5])
def test_a_change_of_variance_alone_gives_the_direction(scale):
    x = np.random.default_rng(2).standard_normal((1000, 6)) * [1, 1, scale, 1, 1, 1]
    assert abs(changed_direction(x, np.zeros(1000, int), np.ones(1000))[2]) > 0.95
