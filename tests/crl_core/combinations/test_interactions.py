from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

from crl_core.blocks import Held
from crl_core.combinations import measured as units
from crl_core.combinations.denoising import denoise, raw_singles
from crl_core.combinations.interactions import distances_from_sum, find_interactions
from crl_core.combinations.means import Means, row_noise
from crl_core.combinations.measured import Measured
from crl_core.combinations.predictor import Predictor, Responses

GENES = 300


def observed(rng, truth, members, cells=200, loadings=None, own=None, nonnegative=False):
    """truth: the means of the controls, the singles and the combinations. Cells vary along the `loadings`."""
    m = len(truth) - 1 - len(members)
    shared = np.zeros((1, truth.shape[1])) if loadings is None else loadings
    noise = rng.normal(size=truth.shape) + rng.normal(size=(len(truth), len(shared))) @ shared
    variances = np.tile(1 + np.sum(shared**2, axis=0), (len(truth), 1))
    means = Means(truth + noise / np.sqrt(cells), variances, np.full(len(truth), float(cells)))
    singles, none, k = means.take(np.arange(1 + m)), np.full(m, -1), len(shared)
    responses = Responses(
        np.ones(m),
        np.zeros((m, k)),
        np.tile(np.eye(k), (m, 1, 1)),
        np.zeros(m),
        np.eye(k),
        shared,
        "",
        [{}] * m,
    )
    fitted = denoise(raw_singles(singles, none if own is None else own))
    predictor = Predictor(fitted, none, False, nonnegative, responses=None if loadings is None else responses)
    return predictor, Measured(members, singles, means.take(np.arange(1 + m, len(truth))), own)


def additive(rng, m=8, size=0.3):
    effects, members = rng.normal(0, size, (m, GENES)), list(combinations(range(m), 2))
    return np.vstack([np.zeros(GENES), effects, [effects[a] + effects[b] for a, b in members]]), members


def test_each_type_is_named_by_its_definition():
    rng = np.random.default_rng(0)
    a, b, new, jitter = rng.normal(0, 0.5, (4, GENES))
    twin = a + 0.2 * jitter
    planted = [
        ((0, 1), a + b, "additive", None),
        ((0, 1), 1.6 * (a + b), "synergy", None),
        ((0, 1), 0.4 * (a + b), "suppression", None),
        ((0, 1), a, "epistasis", 0),
        ((0, 1), b, "epistasis", 1),
        ((0, 2), a, "redundancy", None),
        ((0, 1), 0.3 * a + 1.5 * new, "neomorphic", None),
        ((0, 3), 2 * a, "synergy", None),
        ((0, 3), 0.3 * a, "suppression", None),
        ((0, 1, 3), b, "epistasis", 1),
        ((0, 1), -a, "suppression", None),
        ((0, 1), 0.05 * a, "suppression", None),
        ((0, 1), -1.3 * (a + b), "suppression", None),
        ((0, 1), 0.9 * (a + b), "additive", None),
    ]
    members, changes, types, dominant = map(list, zip(*planted, strict=True))
    truth = np.vstack([0 * a, a, b, twin, 0 * a, *changes])
    found = find_interactions(*observed(rng, truth, members, 1000, np.zeros((1, GENES))), 0.01)
    assert [each.type for each in found] == types and [each.dominant for each in found] == dominant
    assert found[0].q_value > 0.01 > max(each.q_value for each in found[1:])
    np.testing.assert_allclose(found[1].coefficients, 1.6, atol=0.05)
    assert found[2].relative == pytest.approx(0.6, abs=0.02)


@pytest.mark.parametrize("has_cells", [True, False])
def test_additive_pairs_keep_the_error_rate_though_genes_vary_together(has_cells):
    rng, least, covered = np.random.default_rng(1), [], []
    for _ in range(20):
        truth, members = additive(rng, 5)
        predictor, measured = observed(rng, truth, members, 100, 2 * truth[1:6])
        found = find_interactions(
            predictor if has_cells else replace(predictor, responses=None), measured, 0.05
        )
        least.append(min(each.q_value for each in found))
        covered += [low < 1 < high for each in found for _, low, high in each.coefficients]
    assert np.sum(np.less(least, 0.05)) <= 2
    # A summary cannot show how its genes vary together, so its intervals are too narrow here.
    assert (np.mean(covered) > 0.9) == has_cells


def test_noisy_singles_do_not_shrink_the_coefficients():
    rng = np.random.default_rng(2)
    found = find_interactions(*observed(rng, *additive(rng, size=0.15), cells=60), 0.01)
    values, low, high = np.vstack([each.coefficients for each in found]).T
    assert values.mean() == pytest.approx(1, abs=0.1) and np.mean((low < 1) & (high > 1)) > 0.9


def test_cells_find_a_departure_that_no_one_gene_shows():
    rng = np.random.default_rng(3)
    truth, members = additive(rng, 3, 0.15)
    truth[-1] *= 1.4
    found = find_interactions(*observed(rng, truth, members, 200, np.zeros((1, GENES))), 0.01)
    assert [each.type for each in found] == ["additive", "additive", "synergy"] and len(found[2].genes) < 3


def test_the_genes_that_depart_are_listed_and_targets_are_not():
    rng = np.random.default_rng(4)
    truth, members = additive(rng, 2)
    truth[-1, [0, 7, 9]] += 3, 1.5, -2
    (found,) = find_interactions(*observed(rng, truth, members, own=np.array([0, -1])), 0.01)
    assert found.genes.tolist() == [9, 7] and found.gene_q.max() < 1e-6


def test_fold_changes_that_multiply_are_no_interaction_in_log1p_values():
    rng = np.random.default_rng(5)
    logs, members = additive(rng, 3, 1.0)
    rates = np.exp(logs + rng.normal(0, 1, GENES))
    truth = np.log1p(300 * rates / rates.sum(axis=1, keepdims=True))
    for nonnegative in (True, False):
        found = find_interactions(*observed(rng, truth, members, 10**4, nonnegative=nonnegative), 0.01)
        assert [each.q_value > 0.01 for each in found] == [nonnegative] * 3


@pytest.mark.parametrize("m", [4, 8])
def test_means_alone_name_a_type_and_give_a_q_value_only_among_many_pairs(m):
    rng = np.random.default_rng(6)
    truth, members = additive(rng, m, 1.0)
    truth *= rng.random(GENES) < 0.2
    truth[-1] *= 2
    predictor, measured = observed(rng, truth, members)
    found = find_interactions(
        predictor, Measured(members, Means(measured.singles.values), Means(measured.means.values)), 0.01
    )
    assert [each.type for each in found] == ["additive"] * (len(members) - 1) + ["synergy"]
    q = np.array([each.q_value for each in found])
    assert np.isnan(q).all() if m == 4 else q[-1] < 0.01 < q[:-1].min()


def test_a_pair_with_no_gene_but_its_targets_is_not_tested():
    truth = np.array([[0, 0], [1, 0], [0, 1], [5, 5.0]])
    (found,) = find_interactions(*observed(np.random.default_rng(7), truth, [(0, 1)], own=np.arange(2)), 0.01)
    assert found.type == "" and np.isnan(found.q_value)


def test_exact_means_with_inert_and_parallel_singles_are_typed():
    a = np.random.default_rng(7).normal(size=GENES) * (np.arange(GENES) < 50)
    singles, members = Means(np.array([0 * a, a, 2 * a, -a, 0 * a])), list(combinations(range(4), 2))
    predictor = Predictor(denoise(raw_singles(singles, np.full(4, -1))), np.full(4, -1), False, False)
    means = singles.added(members)
    means[0] = 2 * a
    found = find_interactions(predictor, Measured(members, singles, Means(means)), 0.01)
    assert [each.type for each in found] == ["redundancy"] + ["additive"] * 5


def test_the_noise_of_rows_is_told_from_their_signal():
    rng = np.random.default_rng(8)
    noise, signal = rng.lognormal(0, 0.7, 60), rng.normal(0, 2, (60, 3)) @ rng.normal(size=(3, 500))
    found = row_noise(signal + rng.normal(size=signal.shape) * np.sqrt(noise)[:, None], np.zeros(500))
    assert np.std(np.log(found / noise)) < 0.25


def test_uneven_guides_count_as_far_as_a_pair_has_others_than_its_single():
    rng, guide = (
        np.random.default_rng(9),
        np.repeat(["nt", *(f"g{n}" for n in range(40))], [2000] + [50] * 40),
    )
    strength = np.r_[np.zeros(2000), np.tile([0.7, 1.3], 20).repeat(50)]
    cells, groups = (
        Held(rng.normal(size=(4000, 3)) + np.outer(strength, [3, 0, 0])),
        np.split(np.arange(4000), 2),
    )
    assert units._unevenness(cells, guide, groups, [0]) == pytest.approx(0.09, abs=0.01)
    alone = np.array(["a1", "a2"])
    mismatch = [units._mismatch(alone, np.array(each)) for each in (["a1+b", "b|a2"], ["a1+b"], ["a10+b"])]
    assert mismatch == [0, 0.5, 1.5]


def test_distances_from_the_sum_are_freed_of_noise():
    singles = Means(np.eye(3, k=-1), np.ones((3, 3)), np.full(3, 1e4))
    predictor = Predictor(raw_singles(singles, np.full(2, -1)), np.full(2, -1), False, False)
    means = Means(
        np.array([[1, 1, 0], [0.5, 0.5, 0], [2, 2, 0], [1, 1, 1]]), np.ones((4, 3)), np.full(4, 1e4)
    )
    found = distances_from_sum(predictor, Measured([(0, 1)] * 4, singles, means), [False] * 4)
    assert found.kind == ["within noise", "buffering", "synergy", "other"]
    np.testing.assert_allclose(found.departure**2, [0, *np.array([0.5, 2, 1]) - 12e-4], atol=1e-9)
