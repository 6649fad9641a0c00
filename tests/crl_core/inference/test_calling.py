import numpy as np
import pytest

from crl_core.inference.calling import ChiSquared, call_edges


def test_q_values_count_both_directions_and_the_power_stands_in_for_support():
    # 6.63 and 10.83 are the chi-squared quantiles for 0.01 and 0.001.
    tests, pairs = ChiSquared(np.array([1e9, 10.8276, 6.6349])), [[0, 1], [0, 2], [1, 2]]
    edges = call_edges(3, pairs, tests.p_value, 0.01, tests.power)
    np.testing.assert_allclose(edges.matrix("q_value")[[0, 1, 2], [2, 2, 0]], [0.003, 0.02, 1], rtol=1e-3)
    assert np.argwhere(edges.graph).tolist() == [[0, 1], [0, 2]]
    assert edges.support[0] == pytest.approx(1) and edges.support[1] > 0.5 > edges.support[2]
    plain = call_edges(3, pairs, tests.p_value, 0.01, directions=1)
    np.testing.assert_allclose(plain.q_value, edges.q_value / 2)
    assert np.isnan(plain.support).all()


def test_an_edge_takes_its_best_test_and_one_that_failed_spoils_no_other():
    edges = call_edges(3, [[0, 1], [0, 1], [1, 2]], np.array([0.5, 1e-4, np.nan]), 0.01)
    assert edges.called.tolist() == [True, False]
    np.testing.assert_allclose(edges.q_value, [6e-4, 1])


def test_the_power_against_a_margin_is_how_often_the_effect_passes_again():
    again = np.random.default_rng(0).noncentral_chisquare(3, 60, 20_000)
    passed = ChiSquared(again, 3, margin=30).p_value < 0.01
    assert ChiSquared(60, 3, margin=30).power(0.01) == pytest.approx(passed.mean(), abs=0.01)
    assert ChiSquared(1e9, 2, margin=1e7).power(0.01) == 1
