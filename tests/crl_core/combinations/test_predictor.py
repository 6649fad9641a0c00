from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

from crl_core.combinations import ranking
from crl_core.combinations.addition import add_gaussians, add_gene_by_gene
from crl_core.combinations.denoising import raw_singles
from crl_core.combinations.fitting import alignment, pool_escapers, vet_networks
from crl_core.combinations.forecasts import forecast
from crl_core.combinations.learning import cross_validate, learn
from crl_core.combinations.means import Means
from crl_core.combinations.predictor import GAIN, Predictor, Responses
from crl_core.combinations.scoring import Measured, find_interactions


def summary(changes, program=None, own=None):
    changes = np.array(changes, float)
    values = np.vstack([np.zeros(changes.shape[1]), changes])
    means = Means(values, np.ones(values.shape), np.full(len(values), 1e4))
    none = np.full(len(changes), -1)
    singles = raw_singles(means, none if own is None else np.array(own))
    return Predictor(singles, none if program is None else np.array(program), False, False), means


def cells(shift, covariance, fraction=1.0, **changes):
    """A predictor whose genes are its latents, and whose singles all follow the theory."""
    shift, m = np.array(shift, float), len(shift)
    k = shift.shape[1]
    fractions = np.full(m, fraction)
    responses = Responses(
        fractions, shift, np.array(covariance), np.ones(m), np.zeros((k, k)), np.eye(k), "", [{}] * m
    )
    return replace(summary(fraction * shift, range(m))[0], responses=responses, **changes)


def means_of(predictor, *members):
    return forecast(predictor, members, np.random.default_rng(0)).means


def linear_model(hit):
    """Mean and covariance of z0 -> z1 -> z2 under hard interventions, whitened against the controls."""
    weights = np.array([[0, 0.8, 0.3], [0, 0, -0.7], [0, 0, 0]])
    cut = np.isin(np.arange(3), hit)
    spread = np.linalg.inv(np.eye(3) - weights * ~cut) @ (np.eye(3) - weights)
    return -1.5 * cut @ spread, spread.T @ np.diag(np.where(cut, 0.25, 1)) @ spread


@pytest.mark.parametrize("hit", [(0, 1), (0, 2), (0, 1, 2)])
def test_score_addition_gives_the_true_multiple_intervention(hit):
    predictor = cells(*zip(*(linear_model([node]) for node in range(3)), strict=True), published=True)
    found = forecast(predictor, [hit], np.random.default_rng(0), cells=4000)
    mean, covariance = linear_model(hit)
    np.testing.assert_allclose(found.means[0], mean, atol=1e-6)
    np.testing.assert_allclose(found.latents[0].values.mean(axis=0), mean, atol=0.06)
    np.testing.assert_allclose(np.cov(found.latents[0].values.T), covariance, atol=0.08)
    assert found.repaired == [False]


def test_an_indefinite_sum_is_repaired_along_the_broken_axis_only():
    shifts, covariances = np.array([[1.0, 1], [2, 0]]), np.array([np.diag([4, 1.0]), np.diag([4, 0.5])])
    summed = add_gaussians(shifts, covariances, np.ones(2))
    assert summed.repaired
    np.testing.assert_allclose(summed.mean, [3, 0.5])
    np.testing.assert_allclose(summed.precision, np.diag([1 / 7, 2]))
    variances = np.diagonal(covariances, axis1=1, axis2=2)
    np.testing.assert_allclose(add_gene_by_gene(shifts, variances, np.ones(2)), [3, 0.5])
    found = forecast(cells(shifts, covariances), [(0, 1)], np.random.default_rng(0), cells=100)
    assert found.repaired == [True] and np.isfinite(found.latents[0].values).all()


def test_one_program_saturates_and_others_add():
    predictor, _ = summary([[2, 0], [2, 0], [0, 2], [-1, 0]])
    expected = [[2 * np.sqrt(2) * GAIN, 0], [2 * GAIN, 2 * GAIN], [GAIN, 0], [2, 0]]
    np.testing.assert_allclose(means_of(predictor, (0, 1), (0, 2), (0, 3), (0,)), expected, atol=1e-6)


def test_targets_keep_their_own_change_and_no_mean_falls_below_zero():
    predictor, _ = summary([[3, 0, -1], [0, 2, -1]], own=[0, 1])
    np.testing.assert_allclose(means_of(replace(predictor, nonnegative=True), (0, 1)), [[3, 2, 0]])


def test_scores_are_not_added_within_a_program():
    predictor = cells([[2, 0], [2, 0]], [np.diag([0.25, 1])] * 2, program=np.zeros(2, int))
    found = forecast(predictor, [(0, 1)], np.random.default_rng(0), cells=2000)
    assert found.trust == [0] and found.means[0, 0] == pytest.approx(2 * np.sqrt(2) * GAIN)
    assert found.latents[0].values[:, 0].var() == pytest.approx(0.25, rel=0.15)


def test_cells_escape_each_perturbation_independently():
    predictor = cells([[10, 0], [0, 10]], [np.eye(2)] * 2, fraction=0.7)
    (latents,) = forecast(predictor, [(0, 1)], np.random.default_rng(0), cells=500).latents
    shares = np.bincount((latents.values > 5) @ [1, 2]) / 500
    np.testing.assert_allclose(shares, [0.09, 0.21, 0.21, 0.49], atol=0.005)
    assert latents.r_hat < 1.1 and latents.effective_size > 250


def quadratic_network(shift, variance):
    """The stored network whose log ratio is that of N(shift, variance) to N(0, 1) on the first axis."""
    idle = {"first": np.zeros((1, 3, 1)), "second": np.zeros((1, 2, 1)), "last": np.zeros((1, 2, 1))}
    inputs = {"centre": np.zeros(2), "whiten": np.eye(2), "skip": np.eye(2, 1)[None]}
    linear, squared = np.reshape([shift / variance, 1 - 1 / variance], (2, 1, 1, 1))
    return idle | inputs | {"linear": linear, "squared": squared, "constant": np.zeros(1)}


def with_networks(*fitted):
    """Singles measured as N(1, 1) on the first axis, whose stored scores say N(shift, variance) instead."""
    networks = [quadratic_network(*each) for each in fitted]
    predictor = cells([[1, 0]] * len(fitted), [np.eye(2)] * len(fitted), published=True)
    return replace(predictor, responses=replace(predictor.responses, estimator="ratio", networks=networks))


def test_estimated_scores_set_the_mean_unless_their_chains_diverge_or_stray():
    predictor = with_networks(*[(1, 0.5)] * 2, *[(1, 4)] * 2, *[(1, 1.7)] * 2)
    found = forecast(predictor, [(0, 1), (2, 3), (4, 5)], np.random.default_rng(0))
    assert found.repaired == [False, True, True]  # the last sum is a density, with its mean at 6.7
    np.testing.assert_allclose(found.means[:, 0], [4 / 3, 2, 2], atol=0.12)
    assert found.latents[1].values.std(axis=0) == pytest.approx(1, abs=0.1)


def test_a_network_that_misses_its_own_single_is_dropped():
    vetted, refused = vet_networks(with_networks((1, 0.5), (0, 1)), np.random.default_rng(0))
    assert refused == [1] and [bool(arrays) for arrays in vetted.responses.networks] == [True, False]


def test_alignment_is_the_share_along_the_controls_own_variation():
    singles = summary(np.eye(3))[0].singles
    found = alignment(singles, singles, np.eye(3)[:, :2], np.eye(3)[:2], np.diag([0.05, 0.82]))
    np.testing.assert_allclose(found, [1, 0.2, 0], atol=1e-6)


def test_escapers_sharpen_the_controls_only_if_they_are_like_them():
    rng = np.random.default_rng(0)
    controls, singles = rng.normal(size=(100, 4)), rng.normal(size=(3, 1000, 4))
    singles[:, :500] += 5 * np.eye(4)[:3, None]
    frame, unperturbed, _ = pool_escapers(controls, singles)
    assert unperturbed == pytest.approx(100 + 1500, rel=0.02)
    assert np.linalg.norm(frame.centre) < 0.5 * np.linalg.norm(controls.mean(axis=0))
    assert pool_escapers(controls - [0, 0, 0, 1], singles) is None


def test_ranking_in_blocks_equals_ranking_at_once(monkeypatch):
    predictor, _ = summary(np.random.default_rng(0).normal(size=(12, 30)), program=np.arange(12) % 4)
    whole = ranking.rank_pairs(predictor, [], 100)
    assert sorted(map(tuple, whole.pairs)) == list(combinations(range(12), 2))
    monkeypatch.setattr(ranking, "BLOCK", 5)
    best = ranking.rank_pairs(predictor, [tuple(whole.pairs[0][::-1])], 10)
    np.testing.assert_array_equal(best.pairs, whole.pairs[1:11])


def test_the_best_pairs_of_a_large_screen_are_found_among_its_leading_singles(monkeypatch):
    rng = np.random.default_rng(0)
    predictor, _ = summary(rng.lognormal(size=(60, 1)) * rng.normal(size=(60, 30)), program=np.arange(60) % 5)
    whole = ranking.rank_pairs(predictor, [], 11).pairs
    monkeypatch.setattr(ranking, "MOST_SINGLES", 15)
    np.testing.assert_array_equal(ranking.rank_pairs(predictor, [tuple(whole[0])], 10).pairs, whole[1:])


def test_one_program_does_not_fill_the_top_of_the_ranking():
    predictor, _ = summary([[3, 0], [2.9, 0], [2.8, 0], [2.7, 0], [0, 2.9], [0, 0]], [0, 0, 0, 0, 1, -1])
    pairs = ranking.rank_pairs(predictor, [], 100).pairs.tolist()
    assert [0, 4] in pairs[:2] and all(5 in pair for pair in pairs[-5:])


def test_interactions_are_named_and_freed_of_noise():
    predictor, singles = summary([[1, 0, 0], [0, 1, 0]])
    values = np.array([[1, 1, 0], [0.5, 0.5, 0], [2, 2, 0], [1, 1, 1]])
    means = Means(values, np.ones((4, 3)), np.full(4, 1e4))
    found = find_interactions(predictor, Measured([(0, 1)] * 4, singles, means))
    assert found.kind == ["within noise", "buffering", "synergy", "other"]
    np.testing.assert_allclose(found.departure**2, [0, *np.array([0.5, 2, 1]) - 12e-4], atol=1e-9)


def test_learning_finds_a_shared_error_and_cross_validation_never_sees_its_own_pair():
    rng = np.random.default_rng(0)
    predictor, pairs = summary(rng.normal(size=(8, 50)))[0], list(combinations(range(8), 2))
    predicted = means_of(predictor, *pairs)
    measured = 0.7 * predicted + rng.normal(size=50) + rng.normal(0, 0.2, predicted.shape)
    assert learn(predictor.singles, pairs, predicted, measured).gain == pytest.approx(-0.3, abs=0.1)
    held_out = cross_validate(predictor.singles, pairs, predicted, measured, np.random.default_rng(1))
    assert 0.2 < np.std(measured - predicted - held_out) < 0.35
    measured[0] += 100
    again = cross_validate(predictor.singles, pairs, predicted, measured, np.random.default_rng(1))
    np.testing.assert_allclose(again[0], held_out[0])
