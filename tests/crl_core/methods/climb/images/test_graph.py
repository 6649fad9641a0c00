import numpy as np
from scipy.special import expit
from scipy.stats import zscore

from crl_core.methods.climb.images.graph import find_graph


def test_parents_are_found_that_their_child_is_uncorrelated_with():
    a, b, c, noise = np.random.default_rng(0).standard_normal((4, 1000))
    tests, doubtful = find_graph(zscore(np.c_[np.abs(a - b) + 0.3 * noise, a, c, b]), None, 0.01)
    assert np.argwhere(tests.graph).tolist() == [[1, 0], [3, 0]] and not doubtful.any()


def test_a_reading_s_own_curve_gives_no_edge_a_direction():
    noise = np.random.default_rng(0).standard_normal((3, 2000))
    chain = np.cumsum(noise * [[1], [0.4], [0.4]], axis=0)
    tests, doubtful = find_graph(zscore(np.c_[np.exp(chain[0] / 3), expit(chain[1]), chain[2]]), None, 0.01)
    assert tests.graph.sum() >= 2 and np.array_equal(doubtful, tests.graph)


def test_factors_that_a_label_shifts_together_get_no_edge():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=1000)
    factors = zscore(rng.standard_normal((1000, 2)) + 2 * labels[:, None])
    assert find_graph(factors, None, 0.01)[0].graph.any()
    assert not find_graph(factors, labels, 0.01)[0].graph.any()


def test_an_order_that_wins_by_no_more_than_misfit_can_give_is_doubted():
    cause, noise = np.random.default_rng(0).standard_normal((2, 4000))
    for bend, doubted in ((0.4, True), (1.5, False)):
        tests, doubtful = find_graph(zscore(np.c_[cause, cause + bend * cause**2 + noise]), None, 0.01)
        assert tests.graph[0, 1] and doubtful.any() == doubted
