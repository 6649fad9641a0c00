from dataclasses import replace

import numpy as np
import pytest

from crl_core.causal_models import Intervention, random_model
from crl_core.environments import Environments
from crl_core.errors import InputError
from crl_core.fits import FitOptions
from crl_core.graphs import closure, surrounding, topological_order
from crl_core.library import recover
from crl_core.methods.lscale import method, nonlinear
from crl_core.methods.lscale.method import CONFOUNDED, DOUBTFUL, MISFIT, SCARCE, refit
from crl_core.metrics import mixing_error, scale_error
from crl_core.neural.training import Training
from crl_core.scores.estimators import find_estimator, summarise
from crl_core.scores.exact import ExactEstimator
from crl_core.simulation.experiments import Design, random_mixing, simulate

HARD = FitOptions(intervention="hard")
# 0 -> 1 -> 2 -> 3, and 0 -> 3.
CHAIN = np.eye(4, k=1, dtype=bool) | np.eye(4, k=3, dtype=bool)


def fit(data, options, truth=None, name="gaussian"):
    estimator = ExactEstimator(truth) if truth else find_estimator("gaussian")
    scores = summarise("exact" if truth else name, estimator.estimate(data, Training()), data)
    return method.from_scores(data, scores, options)


def experiment(changes, graph=CHAIN, mechanisms="linear", samples=3000, noise_columns=0):
    """Data for one environment for each list of interventions, its mixing matrix, and its model."""
    rng = np.random.default_rng(0)
    model = random_model(graph, mechanisms, rng, weakest_edge=0.1)
    z = np.concatenate([model.sample(samples, rng, under) for under in [[], *changes]])
    z = np.c_[z, rng.standard_normal((len(z), noise_columns))]
    mixing = random_mixing(z.shape[1] + 2, z.shape[1], rng)
    node = np.unique([under[0].node for under in changes], return_inverse=True)[1]
    return (
        Environments(z @ mixing.T + 7, np.repeat(np.arange(len(changes) + 1), samples), node),
        mixing,
        model,
    )


def hard_on(*nodes, variance=0.25):
    return [[Intervention(node, variance=variance)] for node in nodes]


@pytest.mark.parametrize(
    ("mechanisms", "intervention", "variant", "threshold", "recovery", "kind", "tolerance"),
    [
        ("linear", "hard", "published", 0.01, "exact", "direct", 0.05),
        ("linear", "soft", "published", None, "parents", "ancestral", 1e-8),
        ("quadratic", "hard", "published", None, "exact", "direct", 0.1),
        ("quadratic", "soft", "published", 1e-6, "surrounding parents", "direct", 1e-8),
        ("linear", "hard", "refined", None, "exact", "direct", 0.05),
        ("linear", "soft", "refined", None, "parents", "ancestral", 0.05),
        ("quadratic", "hard", "refined", None, "exact", "direct", 0.1),
        ("quadratic", "soft", "refined", None, "surrounding parents", "direct", 0.1),
        ("mlp", "hard", "refined", None, "exact", "direct", 0.25),
    ],
)
def test_each_fit_keeps_its_guarantee(
    mechanisms, intervention, variant, threshold, recovery, kind, tolerance
):
    simulation = simulate(Design(mechanisms, intervention, 4, 10, 6000, weakest_edge=0.05), seed=2)
    options = FitOptions(variant, intervention, threshold=threshold)
    result, graph = fit(simulation.data, options, simulation.truth()), simulation.model.graph
    assert (result.recovery, result.kind, result.warnings) == (recovery, kind, [])
    assert recovery in result.guarantee and not np.array_equal(graph, closure(graph))
    assert result.nonlinear == (mechanisms != "linear")
    allowed = {"exact": graph & False, "parents": graph, "surrounding parents": surrounding(graph)}[recovery]
    assert mixing_error(result.encoder @ simulation.mixing, allowed) < tolerance
    if kind == "direct":
        assert np.array_equal(result.edges, graph)
    assert np.array_equal(closure(result.edges), closure(graph))
    np.testing.assert_allclose(result.encode(simulation.data.samples(0)).std(axis=0), 1)


def test_weights_are_the_standardised_coefficients_and_survive_a_resample():
    data, mixing, model = experiment(hard_on(0, 1, 2, 3))
    result = fit(data, HARD)
    scale = np.diag(result.encoder @ mixing)
    np.testing.assert_allclose(result.weights, model.weights[:, :, 0].T * scale / scale[:, None], atol=0.04)
    resample = data.take(np.random.default_rng(0).integers(len(data.values), size=len(data.values)))
    for options in (HARD, FitOptions(), FitOptions("published", "hard", threshold=0.003)):
        start = fit(data, options)
        assert 0 < np.abs(refit(resample, start, options) - start.weights).max() < 0.06


@pytest.mark.parametrize("intervention", ["hard", "soft"])
def test_several_interventions_may_share_a_node(intervention):
    shifted = [[Intervention(node, variance=2, shift=1)] for node in (3, 1)]
    data, mixing, _ = experiment(shifted + hard_on(0, 1, 2, 3))
    result = fit(data, FitOptions(intervention=intervention))
    assert np.array_equal(closure(result.edges), closure(CHAIN))
    assert scale_error(result.encoder @ mixing) < 0.15


@pytest.mark.parametrize(
    ("mechanisms", "options"),
    [("linear", HARD), ("linear", FitOptions("published", "hard", threshold=0.05)), ("quadratic", HARD)],
)
def test_an_ancestrally_closed_subset_is_recovered(mechanisms, options):
    data, mixing, _ = experiment(
        hard_on(0, 1, 2, variance=0.25 if mechanisms == "linear" else 5), CHAIN, mechanisms
    )
    result = fit(data, options, name="gaussian" if mechanisms == "linear" else "ratio")
    transform = result.encoder @ mixing
    assert np.abs(transform / np.diag(transform)[:, None] - np.eye(3, 4)).max() < 0.1
    assert np.array_equal(result.edges, CHAIN[:3, :3]) and result.recovery == "exact"


def test_a_hidden_parent_weakens_the_guarantee():
    data, mixing, _ = experiment(hard_on(1, 2, 3))
    result = fit(data, HARD)
    assert (result.recovery, result.kind, result.warnings) == ("parents", "ancestral", [CONFOUNDED])
    assert mixing_error(np.vstack([np.eye(4)[0], result.encoder @ mixing]), CHAIN) < 0.1


def test_directions_picked_from_much_noise_raise_no_alarm():
    data, _, _ = experiment(hard_on(0, 1, 2, 3), samples=150, noise_columns=30)
    assert fit(data, HARD).warnings == []


def test_pure_shifts_give_no_edge_and_say_so():
    result = fit(simulate(Design(intervention="shift", dimension=8, samples=2000), 0).data, FitOptions())
    assert not result.edges.any()
    assert result.recovery == "noise" and "no evidence" in result.guarantee


def test_an_intervention_on_two_nodes_is_reported_and_gives_no_false_edge():
    changes = hard_on(0, 1, 2, 3)
    changes[0].append(Intervention(2, gain=1, variance=4))
    result = fit(experiment(changes)[0], HARD)
    assert MISFIT in result.warnings and not (result.edges & ~CHAIN).any() and not result.edges[0].any()


def test_a_variable_held_constant_is_ordinary_input():
    data, mixing, _ = experiment(hard_on(0, 1, 2, 3, variance=0))
    result = fit(data, HARD)
    assert np.array_equal(result.edges, CHAIN) and scale_error(result.encoder @ mixing) < 0.05


def test_one_node_alone():
    data, _, _ = experiment(hard_on(0), np.zeros((1, 1), dtype=bool))
    result = fit(data, FitOptions(), name="ratio")
    assert result.encoder.shape == (1, 3) and not result.edges.any() and result.warnings == []


def test_noise_that_is_not_gaussian_does_not_pass_for_a_nonlinear_mechanism():
    rng, blocks = np.random.default_rng(0), []
    for node in range(-1, 4):
        cut = np.arange(4) == node
        noise = rng.uniform(-1, 1, (3000, 4)) * np.where(cut, 0.5, 1)
        blocks.append(noise @ np.linalg.inv(np.eye(4) - 0.8 * CHAIN * ~cut))
    result = fit(
        Environments(np.vstack(blocks), np.repeat(np.arange(5), 3000), np.arange(4)), HARD, name="ratio"
    )
    assert not result.nonlinear and np.array_equal(result.edges, CHAIN)


def test_false_edges_are_as_rare_as_stated():
    simulations = [simulate(Design(nodes=5, dimension=5, samples=1000), seed) for seed in range(40)]
    called = [(fit(s.data, replace(HARD, fdr=0.2)).edges, s.model.graph) for s in simulations]
    assert 0 < np.mean([(edges & ~graph).sum() / max(edges.sum(), 1) for edges, graph in called]) < 0.2
    assert all(len(topological_order(edges)) == 5 and not (graph & ~edges).any() for edges, graph in called)


@pytest.mark.parametrize(
    ("intervention", "nodes", "samples", "seed"), [("hard", 5, 1000, 20), ("soft", 8, 5000, 3)]
)
def test_a_child_that_peeling_takes_for_a_root_is_put_back(intervention, nodes, samples, seed):
    simulation = simulate(Design("linear", intervention, nodes, nodes, samples), seed)
    result = recover(simulation.data, FitOptions(intervention=intervention))
    assert np.array_equal(closure(result.edges), closure(simulation.model.graph))


def test_a_nonlinear_edge_that_the_search_reversed_is_turned_back(monkeypatch):
    simulation, search = simulate(Design("mlp", "hard", 3, 3, 3000, 1), seed=7), nonlinear._search

    def misled(*arguments):
        order, encoder = search(*arguments)
        return order[[1, 0, 2]], encoder

    monkeypatch.setattr(nonlinear, "_search", misled)
    result = fit(simulation.data, HARD, simulation.truth())
    assert result.nonlinear and np.array_equal(result.edges, simulation.model.graph)
    assert scale_error(result.encoder @ simulation.mixing) < 0.15 and result.warnings == []


def test_an_edge_whose_direction_is_a_close_call_is_withheld():
    simulation = simulate(Design("linear", "soft", 5, 10, 300), seed=25)
    result, false = recover(simulation.data), ~closure(simulation.model.graph)
    assert result.edges.any() and not (result.edges & false).any()
    assert result.set_aside[DOUBTFUL][false].any() and (result.q_values[false] > 0.01).all()


def test_a_linear_fit_to_bent_mechanisms_gives_no_edge_however_many_columns_are_noise():
    changes = hard_on(0, 1, 2, 3, variance=5)
    result = fit(experiment(changes, CHAIN, "quadratic", samples=500, noise_columns=60)[0], FitOptions())
    assert not result.edges.any() and result.set_aside


def test_too_few_samples_for_a_test_give_no_edge():
    result = fit(experiment(hard_on(0, 1, 2, 3), samples=40)[0], HARD)
    assert not result.edges.any() and list(result.set_aside) == [SCARCE]


def test_lists_and_labels_stored_as_floats_give_the_same_fit():
    data = experiment(hard_on(0, 1, 2, 3), samples=300)[0]
    listed = Environments(data.values.tolist(), data.environment * 1.0, [0, 1, 2, 3])
    result = recover(listed, HARD)
    np.testing.assert_array_equal(
        result.encode(data.values.tolist()), recover(data, HARD).encode(data.values)
    )
    with pytest.raises(InputError, match="6 columns"):
        result.encode(data.values[:, :1])


@pytest.mark.parametrize("option", [{"threshold": 0}, {"seed": -1}])
def test_impossible_options_are_refused(option):
    with pytest.raises(InputError, match=next(iter(option))):
        FitOptions(**option)


def test_too_little_data_is_refused():
    data = experiment(hard_on(0, 1, 2, 3), samples=50)[0]
    with pytest.raises(InputError, match="only 2 directions"):
        fit(data.project(np.eye(2, 6)), HARD)
    with pytest.raises(InputError, match="only 5 samples"):
        fit(data.take(np.arange(205)), HARD)
    with pytest.raises(InputError, match="not all alike"):
        recover(replace(data, values=np.ones((250, 4))))
