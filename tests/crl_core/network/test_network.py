"""The network from total effects with a planted truth."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import kstest

from crl_core.edges import Edges
from crl_core.effects.tables import GeneEffects
from crl_core.environments import Environments
from crl_core.fits import FitOptions
from crl_core.graphs import closure
from crl_core.inference.placebo import PLACEBO, shifted_controls, with_placebo
from crl_core.inference.stability import Checks
from crl_core.network.building import Calibration, build_network
from crl_core.network.lifting import combined, lift
from crl_core.network.totals import Totals
from crl_core.network.unreplicated import against_the_rest, steadying_power
from crl_core.programs.grouping import Grouping


def table_of(change, error=0.02, seed=0):
    change = change + error * np.random.default_rng(seed).normal(size=change.shape)
    return GeneEffects(change, np.full(change.shape, error), change / error, np.zeros(change.shape))


def totals_of(change, labels=None, genes=None, of_transcripts=False, **noise):
    genes = genes or [f"G{n}" for n in range(change.shape[1])]
    totals = Totals.of(labels or genes, table_of(change, **noise).of, genes, np.ones(len(genes)))
    return replace(totals, of_transcripts=of_transcripts)


def knockouts(weights):
    """Each gene held at nothing in a linear system, which may have feedback."""
    total = np.linalg.inv(np.eye(len(weights)) - weights)
    return -total / np.diag(total)[:, None]


def edges_of(network, called=True):
    table = network.table(called)
    columns = (table[name].tolist() for name in ("source", "target", "weight", "kind"))
    return {(source, target): (weight, kind) for source, target, weight, kind in zip(*columns, strict=True)}


def test_a_loop_and_its_branches_are_recovered_with_signs_and_kinds():
    weights = np.zeros((12, 12))
    weights[0, 1], weights[1, 2], weights[2, 0], weights[2, 3], weights[4, 3] = 0.6, 0.6, -0.5, 0.7, -0.4
    found = edges_of(build_network(totals_of(knockouts(weights)), 0.01))
    paths = closure(weights != 0) & ~np.eye(12, dtype=bool)
    assert set(found) == {(f"G{i}", f"G{j}") for i, j in np.argwhere(paths)}
    direct = {pair: weight for pair, (weight, kind) in found.items() if kind == "direct"}
    assert direct == pytest.approx(
        {(f"G{i}", f"G{j}"): weights[i, j] for i, j in np.argwhere(weights)}, abs=0.07
    )
    assert [kind for _, kind in found.values()] == sorted((kind for _, kind in found.values()), reverse=True)


def test_a_push_is_a_share_of_the_targets_own_and_needs_a_called_edge():
    change = -np.eye(6)
    change[0, 1:3], change[1, 1] = (-0.4, 0.3), -0.8
    pushes = build_network(totals_of(change), 0.01).pushes()
    assert pushes.nnz == 2 and pushes.toarray()[0, 1:3] == pytest.approx([0.5, -0.3], abs=0.05)


def test_the_error_rate_holds_with_and_without_real_effects():
    empty = [len(build_network(totals_of(-np.eye(20), seed=seed), 0.05).row) for seed in range(200)]
    assert np.count_nonzero(empty) <= 16
    rng = np.random.default_rng(0)
    real = rng.random((150, 150)) < rng.beta(0.5, 4, (150, 1))
    change = np.where(np.eye(150), -1, real * rng.normal(0, 0.08, real.shape))
    found = build_network(totals_of(change), 0.05)
    assert len(found.row) > 800 and 0.01 < np.mean(~real[found.source, found.target]) < 0.07


def test_escaping_cells_neither_shrink_an_edge_nor_make_a_path_direct():
    weights = np.zeros((6, 6))
    weights[0, 1], weights[1, 2] = 0.9, 0.9
    fractions = np.array([1, 0.4, 1, 1, 1, 1])
    # The knockouts leave their transcripts, so nothing but the fraction says how far each went.
    totals = totals_of(knockouts(weights) * fractions[:, None] * (1 - np.eye(6)))
    assert edges_of(build_network(totals, 0.01))["G0", "G2"][1] == "direct"
    found = edges_of(build_network(totals, 0.01, fractions=fractions))
    assert found["G0", "G2"][1] == "ancestral" and found["G1", "G2"][0] == pytest.approx(0.9, abs=0.1)


@pytest.mark.parametrize(
    ("own", "labels", "given", "expected", "assumed"),
    [
        ([-0.8, -0.8, 0, 0, -0.8, 0.9], "ABCDEF", 0, [-1] * 6, False),
        ([2, 2, 2, 0, 0, 0], "ABCDEF", 0, [1] * 6, False),
        ([2, 2, 2, -0.8, -0.8, -0.8], "ABCDEF", 0, [1, 1, 1, -1, -1, -1], False),
        ([0] * 6, "ABCDEF", 0, [-1] * 6, True),
        ([3, 3, 0, 0, 0, 0], "ABCDEF", 0, [-1] * 6, True),
        ([0] * 6, ["A_KO", *"BCDEF"], 1, [-1, 1, 1, 1, 1, 1], False),
    ],
)
def test_the_direction_comes_from_the_label_the_user_or_the_screen(own, labels, given, expected, assumed):
    ways, basis = totals_of(np.diag(own), list(labels), list("ABCDEF"), True).directions(given)
    assert (ways.tolist(), "assumed" in basis) == (expected, assumed)


def test_opposite_perturbations_are_one_node_and_a_source_need_not_be_measured():
    change = np.array([[-0.9, -0.5, 0], [2, 0.9, 0], [0, -0.9, 0], [0, 0, -0.9], [0, 0, 0.5]])
    labels = ["A_KD", "A_OE", "B_KD", "C_KD", "X_KD"]
    found = edges_of(build_network(totals_of(change, labels, list("ABC")), 0.01))
    assert {pair: np.sign(weight) for pair, (weight, _) in found.items()} == {("A", "B"): 1, ("X", "C"): -1}


def test_controls_unlike_every_perturbation_give_way_to_the_median_one():
    change = 0.3 - np.eye(10)
    change[0, 1] = -0.4
    found = build_network(totals_of(change), 0.01)
    assert found.recentred and set(edges_of(found)) == {("G0", "G1")}


def test_what_a_guide_may_do_itself_is_withheld():
    genes = ["HLA-B", "HLA-C", "AAA", "BBB", "STAT1", "STAT2", "CCC", "DDD"]
    change = -0.8 * np.eye(8)
    change[0, 1] = change[1, 0] = change[4, 5] = change[6, 7] = change[7, 6] = -0.3
    change[2, 3] = change[3, 2] = -0.8
    found = build_network(totals_of(change, genes=genes, of_transcripts=True), 0.01)
    assert set(edges_of(found)) == {("STAT1", "STAT2"), ("CCC", "DDD"), ("DDD", "CCC")}
    assert len(edges_of(found, called=False)) == 4
    assert len(edges_of(build_network(totals_of(change, genes=genes), 0.01))) == 7


def test_controls_that_give_edges_widen_the_errors_until_they_do_not():
    rng = np.random.default_rng(0)
    assert Calibration.of(rng.normal(size=(20, 400)), 0.01).widening == 1
    totals = totals_of(-np.eye(20))
    wide = replace(totals, z=2 * totals.z, error=totals.error / 2)
    assert len(build_network(wide, 0.01).row) > 10
    found = build_network(wide, 0.01, null_scores=rng.normal(0, 2, (20, 380)))
    assert found.calibration.failed == 20 and 1.6 < found.calibration.widening < 2.2 and not len(found.row)


def test_single_rows_are_calibrated_where_noise_grows_with_the_level():
    rng = np.random.default_rng(0)
    level = np.exp(rng.uniform(-2, 1, 200))
    rows = rng.gamma(level / 0.02, 0.02, (101, 200))
    assert steadying_power(rows) == pytest.approx(0.5, abs=0.05)
    rows[:10, :20] *= 4
    z = against_the_rest(rows[:-1], rows[-1], 1, np.full(100, -1), True).z
    assert np.median(z[:10, :20]) > 5 and kstest(z[10:].ravel(), "norm").statistic < 0.03


@pytest.mark.parametrize(("passed_on", "expected"), [(0.5, [("P", "Q")]), (0.1, []), (0.0, [])])
def test_an_edge_is_lifted_only_if_the_rest_of_the_program_follows(passed_on, expected):
    rng, change = np.random.default_rng(0), np.zeros((2, 42))
    change[1, 1], change[1, 2:22] = -0.9, rng.choice([-0.5, 0.5], 20)
    change[0] = passed_on * change[1]
    change[0, :2], change[0, 22:] = (-0.9, -0.45), 0.5
    table, genes = table_of(change), ["A", "B", *(f"g{n}" for n in range(40))]
    network = build_network(Totals.of(["A", "B"], table.of, genes, np.ones(42)), 0.01)
    grouping = Grouping(["P", "Q"], ["A", "B"], np.arange(2), np.array([1, -1]), np.ones(2), np.ones(2))
    found = lift(network, grouping, ["A", "B"], table.of, 0.01).table(["P", "Q"])
    assert set(edges_of(network)) == {("A", "B")}
    assert list(zip(found["source"], found["target"], strict=True)) == expected
    assert found["weight"] == pytest.approx([-0.5] * len(expected), abs=0.05)


@pytest.mark.parametrize(("members", "lifted"), [(["B", "C"], True), (["C", "B"], False)])
def test_a_gene_that_changes_nothing_stands_only_for_a_program_that_it_leads(members, lifted):
    change = np.pad(-0.9 * np.eye(3), [(0, 0), (0, 20)])
    change[0, 1] = -0.5
    table, genes = table_of(change), ["A", "B", "C", *(f"g{n}" for n in range(20))]
    network = build_network(Totals.of(genes[:3], table.of, genes, np.ones(23)), 0.01)
    grouping = Grouping(["P", "Q"], ["A", *members], np.array([0, 1, 1]), *np.ones((3, 3)))
    assert lift(network, grouping, genes[:3], table.of, 0.01).called.any() == lifted


def test_the_two_kinds_of_evidence_make_one_graph():
    fitted, lifted = np.zeros((2, 4, 4))
    fitted[0, 1] = fitted[1, 2] = 1
    lifted[0, 1] = lifted[0, 2] = lifted[2, 1] = lifted[2, 3] = 1
    both = (
        Edges.of(each != 0, kind, weight=each) for each, kind in ((fitted, "direct"), (lifted, "ancestral"))
    )
    table = combined(*both, list("ABCD"))
    assert list(zip(table["source"], table["target"], table["evidence"], strict=True)) == [
        ("A", "B", "covariance and means"),
        ("B", "C", "covariance"),
        ("C", "D", "means"),
    ]


def test_the_placebo_has_the_shifts_and_the_controls_covariance_and_can_refuse():
    rng, environment = np.random.default_rng(0), np.repeat([0, 1, 2], [4000, 500, 500])
    values = (
        rng.normal(size=(5000, 2)) * np.where(environment == 0, 1, 3)[:, None]
        + 4 * np.eye(3)[environment, 1:]
    )
    data = Environments(values, environment, np.arange(2))
    moments = shifted_controls(data, rng).moments()
    assert moments.means == pytest.approx(data.moments().means, abs=0.12)
    assert moments.covariances == pytest.approx(np.tile(np.eye(2), (3, 1, 1)), abs=0.15)

    def eager(data, options):
        return type("Found", (), {"edges": np.ones((2, 2), bool)})

    assert not with_placebo(Checks(np.ones((2, 2)), {}, ""), data, eager, FitOptions()).passed[PLACEBO].any()


def test_a_lone_strong_edge_would_be_called_again():
    change = -np.eye(3)
    change[0, 1] = -0.5
    assert build_network(totals_of(change), 0.01).support.tolist() == pytest.approx([1])


def test_a_program_that_shares_half_of_its_genes_with_the_source_is_not_its_target():
    change = np.zeros((2, 42))
    change[1, 1:], change[0, :2], change[0, 22:] = -0.9, (-0.9, -0.3), -0.6
    table, genes = table_of(change, 0.06), ["A", "B", *(f"g{n}" for n in range(40))]
    network = build_network(Totals.of(["A", "B"], table.of, genes, np.ones(42)), 0.01)
    grouping = Grouping(["P", "Q"], ["A", "B"], np.arange(2), *np.ones((3, 2)))
    assert len(network.row) == 1 and not lift(network, grouping, ["A", "B"], table.of, 0.01).called.any()


def test_a_measurement_shows_its_own_direction_and_size_however_far_it_is_from_zero():
    total = np.linalg.inv(np.eye(4) - np.diag([0.8] * 3, 1))
    found = edges_of(build_network(totals_of(total * np.c_[[0.1, -0.1, 0.1, 0.1]], error=0.003), 0.01))
    assert len(found) == 6 and all(weight > 0 for weight, _ in found.values())
    assert {pair for pair, (_, kind) in found.items() if kind == "direct"} == {
        ("G0", "G1"),
        ("G1", "G2"),
        ("G2", "G3"),
    }


def test_a_ring_of_activators_has_no_repression():
    found = build_network(totals_of(knockouts(0.7 * np.roll(np.eye(6), 1, axis=1))), 0.01)
    direct = {pair for pair, (_, kind) in edges_of(found).items() if kind == "direct"}
    assert (found.weight > 0).all() and direct >= {(f"G{n}", f"G{(n + 1) % 6}") for n in range(6)}
    assert len(direct) <= 7


def test_an_edge_is_withheld_if_lowering_and_raising_the_source_do_the_same():
    change = np.array([[-0.9, -0.5], [2, -0.6], [0, -0.9]])
    found = build_network(totals_of(change, ["A_KD", "A_OE", "B_KD"], ["A", "B"]), 0.01)
    assert not edges_of(found) and "disagree" in found.reason[0]


def test_strong_effects_buy_no_false_ones():
    rng = np.random.default_rng(0)
    real = rng.random((80, 80)) < 0.25
    found = build_network(totals_of(np.where(np.eye(80), -1, 0.4 * real)), 0.01)
    assert np.mean(~real[found.source, found.target]) < 0.01
