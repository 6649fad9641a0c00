from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from scipy import sparse

from crl_core.combinations import ranking
from crl_core.combinations.addition import add_gaussians, add_gene_by_gene
from crl_core.combinations.denoising import denoise, raw_singles
from crl_core.combinations.fitting import alignment, pool_escapers, vet_networks
from crl_core.combinations.forecasts import forecast
from crl_core.combinations.learning import cross_validate, learn
from crl_core.combinations.means import Means
from crl_core.combinations.predictor import Predictor, Responses
from crl_core.combinations.sharing import Routes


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


def saving(predictor, saved):
    """As if denoising had taken this squared error out of each single."""
    each = np.r_[0, np.full(len(predictor.program), saved)]
    return replace(predictor, singles=replace(predictor.singles, saved=each))


def routed(predictor, pushes, upstream=None):
    upstream = np.zeros((len(pushes), len(pushes)), bool) if upstream is None else upstream
    return replace(predictor, routes=Routes.of(sparse.csr_array(pushes), predictor.program, upstream))


def test_singles_saturate_on_the_genes_that_they_share_and_only_as_far_as_noise_hides_it():
    predictor, _ = summary([[2, 0], [2, 0], [0, 2], [-1, 0]])
    free = means_of(saving(predictor, 100), (0, 1), (0, 2), (0, 3), (0,))
    np.testing.assert_allclose(free, [[2, 0], [2, 2], [2 / 1.5 - 1 / 2, 0], [2, 0]], atol=1e-6)
    np.testing.assert_allclose(means_of(saving(predictor, 0.01), (0, 1)), [[3.9, 0]], atol=1e-6)
    np.testing.assert_allclose(means_of(predictor, (0, 1)), [[4, 0]])


@pytest.mark.parametrize("noise", [0.01, 0.2])
def test_where_overlapping_pairs_add_the_prediction_is_no_worse_than_adding(noise):
    rng, pairs = np.random.default_rng(0), list(combinations(range(10), 2))
    truth = Means(np.vstack([np.zeros(300), rng.normal(size=(10, 3)) @ rng.normal(size=(3, 300))]))
    means = Means(rng.normal(truth.values, noise), np.ones((11, 300)), np.full(11, noise**-2))
    none = np.full(10, -1)
    predicted = means_of(Predictor(denoise(raw_singles(means, none)), none, False, False), *pairs)
    ours, added = (each - truth.added(pairs) for each in (predicted, means.values[0] + means.added(pairs)))
    assert np.linalg.norm(ours, axis=1).mean() < np.linalg.norm(added, axis=1).mean()


def test_a_single_beside_an_inert_partner_is_that_single_but_less_certain():
    predictor = saving(summary([[2, 1, 0], [0.005, -0.005, 0.003], [1, 1, 0]])[0], 1)
    found = forecast(predictor, [(0,), (0, 1), (0, 2), (0, 1, 2)], np.random.default_rng(0))
    np.testing.assert_array_equal(found.means[[0, 2]], found.means[[1, 3]])
    assert found.errors[1, 0] > 10 * found.errors[0, 0]


def test_a_single_with_one_clear_gene_among_thousands_is_not_inert():
    predictor, _ = summary([np.linspace(0, 1, 5000), 0.08 * (np.arange(5000) == 0)])
    assert means_of(predictor, (0, 1))[0, 0] == pytest.approx(0.08)


def knocked_out(genes):
    """Relative changes in a linear network: 0 -> 1 -> 2, 0 -> 2 and 0 -> 3, then 1 -> 4."""
    weights = np.zeros((5, 5))
    weights[[0, 1, 0, 0, 1], [1, 2, 2, 3, 4]] = 0.6, 0.5, 0.2, 0.4, 0.9
    held = np.isin(np.arange(5), genes)
    return -1.0 * held @ np.linalg.inv(np.eye(5) - weights * ~held)


def test_what_a_knockout_does_through_another_is_counted_once():
    predictor, _ = summary([knocked_out([0]), knocked_out([1])], own=[0, 1])
    assert means_of(predictor, (0, 1))[0, 4] == pytest.approx(-1.44)
    found = forecast(routed(predictor, [[0, 0.6], [0, 0]]), [(0, 1)], np.random.default_rng(0))
    np.testing.assert_allclose(found.means[0, 2:], knocked_out([0, 1])[2:], atol=1e-6)
    assert found.interval()[0][0, 4] < -1.44


def test_a_route_counts_where_scores_would_be_trusted_too():
    predictor = routed(cells([[1, 1], [0, 1]], [np.eye(2)] * 2), [[0, 1.0], [0, 0]])
    np.testing.assert_allclose(means_of(predictor, (0, 1)), [[1, 1]], atol=1e-6)


def test_a_knockdown_takes_its_share_of_what_a_partner_leaves():
    means = Means(np.log1p([[10, 5], [2, 5], [1, 5.0]]), np.ones((3, 2)), np.full(3, 1e4))
    predictor = Predictor(raw_singles(means, np.array([-1, 0])), np.full(2, -1), False, True)
    np.testing.assert_allclose(np.expm1(means_of(predictor, (0, 1), (1,))), [[0.2, 5], [1, 5]], rtol=1e-5)


def test_an_edge_takes_nothing_that_its_source_does_not_do():
    predictor = routed(summary([[1, 0], [0, 1]])[0], [[0, 1.0], [0, 0]])
    np.testing.assert_allclose(means_of(predictor, (0, 1)), [[1, 1]])


def test_two_knockouts_of_one_pathway_give_the_stronger():
    predictor, _ = summary([[2, 0], [3, 0], [3, 0], [2, 0]], program=[0, 0, 0, 0])
    pushes = np.zeros((4, 4))
    pushes[:2, 2] = 0.7
    np.testing.assert_allclose(
        means_of(routed(predictor, pushes), (0, 1), (0, 3)), [[3, 0], [4, 0]], atol=1e-6
    )


def test_a_path_in_the_fitted_graph_brings_score_addition_nearer_the_truth():
    predictor = cells(*zip(*(linear_model([node]) for node in range(3)), strict=True))
    path, truth = np.triu(np.ones((3, 3), bool), 1), linear_model((0, 1))[0]
    without, found = (means_of(each, (0, 1))[0] for each in (predictor, routed(predictor, 0 * path, path)))
    assert np.linalg.norm(found - truth) < 0.3 * np.linalg.norm(without - truth)


def test_targets_keep_their_own_change_and_no_mean_falls_below_zero():
    predictor, _ = summary([[3, 0, -1], [0, 2, -1]], own=[0, 1])
    np.testing.assert_allclose(means_of(replace(predictor, nonnegative=True), (0, 1)), [[3, 2, 0]])


def test_within_a_program_a_single_that_narrows_it_holds_it():
    predictor = cells([[2, 0], [2, 0]], [np.diag([0.25, 1])] * 2, program=np.zeros(2, int))
    found = forecast(predictor, [(0, 1)], np.random.default_rng(0), cells=2000)
    assert found.trust == [0] and found.means[0, 0] == pytest.approx(4 / 1.75, rel=1e-4)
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


def ranked(predictor, skip=(), limit=1000, budget=20):
    return ranking.rank_pairs(predictor, skip, limit, budget)


def test_every_unmeasured_pair_is_ranked_once_and_a_smaller_panel_begins_a_larger():
    predictor, _ = summary(np.random.default_rng(0).normal(size=(12, 30)), program=np.arange(12) % 4)
    whole = ranked(predictor, [(5, 2), (0, 1, 2)])
    assert sorted(map(tuple, whole.pairs)) == [pair for pair in combinations(range(12), 2) if pair != (2, 5)]
    assert (np.diff(whole.score) <= 0).all()
    np.testing.assert_array_equal(ranked(predictor, [(5, 2)], budget=5).pairs[:5], whole.pairs[:5])


def test_shared_genes_rank_a_pair_and_not_the_size_of_its_singles():
    predictor, _ = summary([[30, 0, 0], [0, 30, 0], [0, 0, 1], [0, 0, 1.1], [0, 0, 0]], [0, 1, 2, 2, -1])
    found = ranked(predictor)
    assert found.pairs[0].tolist() == [2, 3] and found.interaction[1] < 0.01
    assert "redundancy or synergy" in next(ranking.reasons(found, predictor, "ABCDE", "xyz"))


def test_a_route_in_the_network_is_a_reason():
    predictor = routed(summary([[0, 1, 0], [1, 1, 0], [0, 1, 1]], [0, 1, 2])[0], np.diag([0.9, 0], -1))
    assert next(ranking.reasons(ranked(predictor), predictor, "ABC", "xyz")).startswith(
        "The network has B act through A"
    )


def test_one_family_fills_neither_the_panel_nor_a_short_list(monkeypatch):
    rng, program = np.random.default_rng(0), np.r_[np.zeros(30, int), np.arange(20) // 2 + 1]
    changes = np.eye(11).repeat(10, axis=1)[program] + rng.normal(0, 0.05, (50, 110)) * (
        1 + (program[:, None] > 0)
    )
    predictor, _ = summary(changes, program)
    monkeypatch.setattr(ranking, "MOST_SINGLES", 30)
    panel = ranked(predictor, limit=40).pairs[:20]
    assert np.bincount(panel.ravel()).max() <= 5 and len(set(program[panel.ravel()])) == 11


def learned_screen(scale, surprise=0.0):
    """Pairs that make `scale` of the sum, beside an error that they share and a `surprise` of their own."""
    rng, pairs = np.random.default_rng(0), list(combinations(range(8), 2))
    predictor = summary(rng.normal(size=(8, 200)))[0]
    found = forecast(predictor, pairs, rng)
    values = scale * found.means + rng.normal(size=200) + rng.normal(0, surprise * found.exposure**0.5 + 0.01)
    return predictor.singles, pairs, found, Means(values, np.ones(values.shape), np.full(28, 1e4))


def test_learning_finds_a_shared_error_and_cross_validation_never_sees_its_own_pair():
    singles, pairs, found, measured = learned_screen(0.7)
    held_out = cross_validate(singles, pairs, found, measured, np.random.default_rng(1))
    assert np.std(measured.values - held_out.means) < 0.15 * np.std(measured.values - found.means)
    measured.values[0] += 100
    again = cross_validate(singles, pairs, found, measured, np.random.default_rng(1))
    np.testing.assert_allclose([again.means[0], again.errors[0]], [held_out.means[0], held_out.errors[0]])


@pytest.mark.parametrize("surprise", [0.25, 1.0])
def test_measured_pairs_set_the_width_of_the_intervals(surprise):
    singles, pairs, found, measured = learned_screen(1, surprise)
    assert learn(singles, pairs, found, measured).surprise == pytest.approx(surprise, rel=0.25)
    lower, upper = cross_validate(singles, pairs, found, measured, np.random.default_rng(1)).interval()
    assert np.mean((lower < measured.values) & (measured.values < upper)) == pytest.approx(0.9, abs=0.03)


def test_what_pairs_teach_reverses_no_larger_combination_and_spares_an_inert_partner():
    rng, pairs = np.random.default_rng(0), list(combinations(range(5), 2))
    predictor, means = summary([*rng.normal(size=(5, 200)), np.zeros(200)])
    halved = Means(means.added(pairs) / 2)
    taught = replace(
        predictor, correction=learn(predictor.singles, pairs, forecast(predictor, pairs, rng), halved)
    )
    five, beside = means_of(taught, tuple(range(5)), (0, 5))
    assert np.linalg.lstsq(means.values[1:6].T, five)[0].min() > 0.2
    np.testing.assert_allclose(beside, means.values[1], atol=1e-6)
