import numpy as np
import pytest

from crl_core.graphs import complete_dag, topological_order
from crl_core.linalg import whitener
from crl_core.mechanisms.likelihood import graph_likelihood
from crl_core.mechanisms.ordering import sift
from crl_core.methods.lscale.linear import solve
from crl_core.methods.lscale.linear_likelihood import linear_likelihood
from crl_core.methods.lscale.peeling import peel_moments
from crl_core.simulation.experiments import Design, simulate


@pytest.mark.parametrize("hard", [True, False])
@pytest.mark.parametrize("linear", [True, False])
def test_derivatives_match_finite_differences(linear, hard):
    rng = np.random.default_rng(0)
    data = simulate(Design("quadratic", nodes=3, dimension=3, samples=300), 0).data
    encoder, graph = np.eye(3) + 0.3 * rng.standard_normal((3, 3)), complete_dag(np.array([1, 2, 0]))
    if linear:
        likelihood = linear_likelihood(data.moments(), data.node, graph, hard)
    else:
        likelihood = graph_likelihood(data, graph, encoder, hard, rng)
    gradient, curvature = likelihood.derivatives(encoder)
    np.testing.assert_allclose(curvature, curvature.T, atol=1e-5)
    for step in 1e-4 * rng.standard_normal((4, 3, 3)):
        low, middle, high = (likelihood.loss(encoder + sign * step @ encoder) for sign in (-1, 0, 1))
        assert (high - low) / 2 == pytest.approx((gradient * step).sum(), rel=2e-3)
        assert high + low - 2 * middle == pytest.approx(step.ravel() @ curvature @ step.ravel(), rel=5e-3)


@pytest.mark.parametrize("hard", [True, False])
def test_wald_statistics_of_absent_edges_are_standard_normal(hard):
    scores = []
    for seed in range(50):
        simulation = simulate(Design(nodes=4, dimension=4, samples=1000, density=0), seed)
        data, graph = simulation.data, complete_dag(np.arange(4))
        fit = solve(data.moments(), data.node, graph, np.linalg.inv(simulation.mixing), hard)
        estimates, covariance = fit.likelihood.coefficients(fit.encoder, fit.free, fit.covariance())
        scores.extend(estimates / np.sqrt(np.diag(covariance)))
    assert np.std(scores) == pytest.approx(1, abs=0.12)


def test_peeling_orders_twenty_nodes():
    simulation = simulate(Design(nodes=20, dimension=20, samples=2000, density=0.2), 0)
    moments = simulation.data.moments()
    order = peel_moments(moments.project(whitener(moments.covariances[0])), simulation.data.node).order
    assert not (simulation.model.graph & ~complete_dag(order)).any()


def test_sifting_puts_a_parent_back_before_its_child():
    simulation = simulate(Design("quadratic", nodes=3, dimension=3, samples=2000, density=1), 0)
    truth, encoder = topological_order(simulation.model.graph), np.linalg.inv(simulation.mixing)
    order, _ = sift(
        simulation.data, truth[[1, 0, 2]], encoder, True, lambda _, rows: rows, 1, np.random.default_rng(0)
    )
    assert order.tolist() == truth.tolist()
