import numpy as np
import pytest

from crl_core.errors import InputError
from crl_core.graphs import closure, complete_dag, random_dag, select_acyclic, surrounding, topological_order
from crl_core.metrics import latent_error, mcc, mixing_error, scale_error, shd


def graph_of(nodes, *edges):
    graph = np.zeros((nodes, nodes), dtype=bool)
    graph[tuple(np.array(edges).T)] = True
    return graph


def test_random_graphs_have_their_density_and_an_order_that_labels_do_not_give():
    graph = random_dag(60, 0.3, np.random.default_rng(0))
    assert graph.sum() / (60 * 59 / 2) == pytest.approx(0.3, abs=0.03)
    assert not (graph & ~complete_dag(topological_order(graph))).any()
    assert np.tril(graph).any() and np.triu(graph).any()


def test_closure_and_surrounding_parents():
    graph = graph_of(4, (0, 1), (1, 2), (0, 2), (2, 3))
    assert np.array_equal(closure(graph), np.triu(np.ones((4, 4), dtype=bool), 1))
    assert np.array_equal(surrounding(graph), graph_of(4, (0, 1), (2, 3)))


def test_a_cycle_loses_its_weakest_edge():
    strength = np.array([[9, 3, 0], [0, 9, 1], [2, 0, 9]])
    assert np.array_equal(select_acyclic(strength > 0, strength), graph_of(3, (0, 1), (2, 0)))


def test_a_reversed_edge_counts_once():
    assert shd(graph_of(3, (0, 1), (1, 2)), graph_of(3, (1, 0), (0, 2))) == 3


def test_mcc_ignores_order_sign_and_scale_but_not_a_missing_latent():
    z = np.random.default_rng(0).standard_normal((500, 3))
    assert mcc(z, z[:, [2, 0, 1]] * [-2, 1, 5]) == pytest.approx(1)
    assert mcc(z, z[:, :2]) == pytest.approx(2 / 3)


def test_metrics_take_lists_weights_and_constants_but_not_other_shapes():
    assert shd([[0, 1], [0, 0]], [[0, 0.5], [0, 0]]) == 0
    assert mcc([[0, 1], [1, 0], [2, 5]], [[0, 1], [2, 1], [4, 1]]) == pytest.approx(1 / 2)
    for metric in (mcc, shd):
        with pytest.raises(InputError, match="shapes"):
            metric(np.eye(2), np.eye(3))


def test_mixing_errors_in_closed_form():
    transform = np.array([[2.0, 0.0], [3.0, -4.0]])
    assert scale_error(transform) == pytest.approx(3 / 4)
    assert mixing_error(transform, graph_of(2, (0, 1))) == 0
    assert mixing_error(transform, graph_of(2, (1, 0))) == pytest.approx(3 / 5)
    assert latent_error(np.eye(2), transform) == pytest.approx(3 / 5 / np.sqrt(2))
