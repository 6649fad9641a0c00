import numpy as np
import pytest

from crl_core.inference.calling import TWO_ERRORS, ChiSquared, by_conditioning, by_refitting, latest_first


def test_dropping_an_absent_edge_sharpens_the_others():
    covariance = np.array([[1, 0.9], [0.9, 1]])
    statistics, kept = by_conditioning(np.array([2.0, 0.0]), covariance, lambda _: TWO_ERRORS)
    np.testing.assert_allclose(statistics, [4 / 0.19, 0])
    assert kept.tolist() == [True, False]


def test_a_parent_that_its_twin_hides_shows_once_the_twin_is_dropped():
    def statistic(source, target, others):
        return 0 if target != 2 else 1 + source if len(others) else 50

    edges = by_refitting(np.arange(3), statistic, TWO_ERRORS, 0.01)
    assert np.argwhere(edges.graph).tolist() == [[1, 2]]


def test_the_latest_is_tested_first_and_a_hidden_variable_stays_an_input():
    asked = []

    def prepare(target, predecessors):
        def test(source, others):
            asked.append((source, target, others.tolist()))
            return ChiSquared(50 * (source == 2))

        return test

    edges = latest_first(np.array([3, 2, 1, 0]), np.arange(3), prepare, 0.01)
    assert asked == [(1, 0, [3, 2]), (2, 0, [3]), (2, 1, [3])]
    assert np.argwhere(edges.graph).tolist() == [[2, 0], [2, 1]]


@pytest.mark.parametrize("nodes", [0, 1])
def test_too_few_nodes_for_a_pair_give_no_row(nodes):
    order = np.arange(nodes)
    assert not len(latest_first(order, order, lambda *_: None, 0.01).source)
    assert not len(by_refitting(order, None, TWO_ERRORS, 0.01).source)
