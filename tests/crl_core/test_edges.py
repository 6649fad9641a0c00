import numpy as np

from crl_core.edges import Edges, typical_slope

CYCLE = np.roll(np.eye(3, dtype=bool), 1, axis=1)
WEIGHTS = np.arange(9.0).reshape(3, 3)


def test_a_cycle_is_kept_and_only_called_edges_are_tabled():
    edges = Edges.of(CYCLE, "ancestral", weight=WEIGHTS, q_value=WEIGHTS / 100)
    table = edges.table(["A", "B", "C"])
    assert list(table) == ["source", "target", "weight", "support", "q_value", "kind"]
    assert table["source"].tolist() == ["A", "B", "C"] and table["target"].tolist() == ["B", "C", "A"]
    assert table["weight"].tolist() == [1, 5, 6] and table["q_value"].tolist() == [0.01, 0.05, 0.06]
    assert np.isnan(table["support"]).all() and set(table["kind"]) == {"ancestral"}
    np.testing.assert_array_equal(edges.matrix("weight"), WEIGHTS)
    np.testing.assert_array_equal(edges.matrices()["weights"], CYCLE * WEIGHTS)


def test_a_pair_without_a_row_has_no_edge_and_a_p_value_of_one():
    edges = Edges.of(CYCLE, tested=CYCLE, p_value=0 * WEIGHTS).among(np.array([True, False, True, True]))
    assert np.argwhere(edges.graph).tolist() == [[0, 2], [2, 3], [3, 0]]
    np.testing.assert_array_equal(edges.matrix("p_value"), ~edges.graph)


def test_a_graph_without_nodes_gives_empty_columns():
    assert not any(map(len, Edges.of(np.zeros((0, 0), bool)).table([]).values()))


def test_a_slope_that_changes_sign_keeps_its_size():
    np.testing.assert_allclose(typical_slope(np.array([[1.0, 2.0], [-7.0, 2.0]])), [-5, 2])
