from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from crl_core.environments import Environments, Noise
from crl_core.fits import FitOptions
from crl_core.inference.stability import (
    bootstrap_support,
    holds,
    holds_without_batches,
    resample,
)
from crl_core.library import recover
from crl_core.methods.responders import _why_unidentified, other_dimensions
from crl_core.metrics import mcc
from crl_core.responders import fitting

HARD, SOFT = FitOptions(intervention="hard"), FitOptions()


def refine(data, noise, options):
    return fitting.refine(replace(data, noise=noise), options)


def refit(data, noise, start):
    return fitting.refit(replace(data, noise=noise), start)


def pairs(edges):
    return np.argwhere(edges).tolist()


def test_hard_interventions_give_the_direct_edges_their_weights_and_the_latents(planted):
    data, noise, latents, _ = planted(0.0)
    refined = refine(data, noise, HARD)
    fit, spread = refined, latents[data.environment == 0].std(axis=0)
    assert pairs(fit.edges) == [[0, 1], [1, 2]]
    expected = [spread[0] / spread[1], -0.8 * spread[1] / spread[2]]
    np.testing.assert_allclose(fit.weights[fit.edges], expected, atol=0.07)
    assert mcc(latents, fit.encode(data.values)) > 0.97
    found = refined.misfit
    assert not (
        found.strays.any() or found.spreads.any() or found.heavy_tails.any() or refined.overlapping.any()
    )


def test_soft_interventions_give_the_ancestors(planted):
    fit = refine(*planted(0.4, cells=1500)[:2], SOFT)
    assert (fit.kind, pairs(fit.edges)) == ("ancestral", [[0, 1], [0, 2], [1, 2]])


@pytest.mark.parametrize("options", [HARD, SOFT])
def test_shifts_with_escapers_give_no_edge(planted, options):
    assert not refine(*planted(1.0, cells=2000)[:2], options).edges.any()


def test_the_strongest_perturbation_raises_its_program(planted):
    data, noise, *_ = planted(0.0, shift=(3, -3, 3))
    fit = refine(data, noise, HARD)
    assert (np.diag(fit.encode(data.moments().means[1:])) > 1).all()
    assert np.sign(fit.weights[fit.edges]).tolist() == [-1, 1]


def test_noise_that_grows_in_responders_is_not_an_edge(planted):
    data, noise, _, responder = planted(1.0, cells=3000)
    shifts = data.moments().means[1:] - data.moments().means[0]
    along = (shifts[0] + shifts[2]) / 2.5
    hit = responder & (data.environment == 3)
    data = replace(
        data, values=data.values + np.outer(hit * np.random.default_rng(1).standard_normal(len(hit)), along)
    )
    extra = np.zeros((3, 5, 5))
    extra[2] = 0.7 * np.outer(along, along)
    assert refine(data, noise, SOFT).edges.any()
    assert not refine(data, Noise(noise.control, extra), SOFT).edges.any()


def test_a_program_that_does_not_vary_beyond_the_noise_is_no_ancestor(planted):
    data, noise, *_ = planted(0.0)
    refined = refine(data, replace(noise, control=0.9 * np.cov(data.samples(0).T)), SOFT)
    assert not refined.varies.any() and not refined.edges.any()


def test_more_programs_than_factors_give_latents_and_no_edge(planted):
    data, noise, *_ = planted(0.0)
    refined = refine(data.project(np.eye(2, 5)), noise.leading(2), SOFT)
    assert not refined.separable.any() and not refined.edges.any()
    np.testing.assert_allclose(refined.encode(data.samples(0)[:, :2]).std(axis=0), 1)


def test_outliers_are_not_taken_for_a_faint_programs_responders():
    rng = np.random.default_rng(0)
    values, environment = rng.standard_normal((3000, 4)), np.repeat([0, 1, 2], 1000)
    values[:, 3] += 12 * (rng.random(3000) < 0.02)
    values[:, :2] += np.array([[0, 0], [4, 0], [0, 0.4]])[environment]
    refined = refine(
        Environments(values, environment, np.arange(2)), Noise(np.zeros((4, 4)), np.zeros((2, 4, 4))), SOFT
    )
    assert refined.firm.tolist() == [True, False]
    assert refined.decoder[1, 1] / np.linalg.norm(refined.decoder[1]) > 0.9


def test_a_program_with_a_handful_of_cells_gets_no_edge(planted):
    data, noise, *_ = planted(0.0)
    data = data.take(np.arange(3 * 800 + 20))
    refined = refine(data, noise, HARD)
    assert pairs(refined.edges) == [[0, 1]]
    assert holds(refined.weights, refit(data, noise, refined))[0, 1]


def test_a_member_that_hits_another_program_is_reported(planted):
    data, noise, *_ = planted(0.0, node=(0, 1, 2, 2), shift=(4, 4, 4, 1.5), fraction=(0.7,) * 4)
    refined = refine(replace(data, node=np.array([0, 1, 2, 0])), noise, SOFT)
    assert refined.misfit.strays.tolist() == [False, False, False, True]


def test_true_edges_survive_every_check(planted):
    data, noise, *_ = planted(0.0)
    refined = refine(data, noise, HARD)
    weights, edges, again = refined.weights, refined.edges, partial(refit, noise=noise, start=refined)
    assert (bootstrap_support(data, weights, again, np.random.default_rng(0))[edges] == 1).all()
    assert (holds_without_batches(data, weights, again) == edges).all()
    wider = replace(
        data, values=np.column_stack([data.values, np.random.default_rng(1).standard_normal(3200)])
    )
    assert (holds(weights, refit(wider, Noise(np.eye(6), np.zeros((3, 6, 6))), refined)) == edges).all()


def test_an_edge_from_one_batch_is_lost_without_it(planted):
    (hard, noise, *_), shifted = planted(0.0, cells=2000), planted(1.0, cells=2000)[0]
    batch = hard.batch == 0
    data = replace(
        hard, values=np.where(batch[:, None], hard.values, shifted.values), batch=batch.astype(int)
    )
    refined = refine(data, noise, SOFT)
    assert refined.edges.any()
    assert not holds_without_batches(data, refined.weights, partial(refit, noise=noise, start=refined)).any()


def test_an_edge_of_a_program_seen_in_one_batch_cannot_be_confirmed(planted):
    data, noise, *_ = planted(0.0)
    data = replace(data, batch=np.where(data.environment == 3, 0, data.batch))
    refined = refine(data, noise, HARD)
    held = holds_without_batches(data, refined.weights, partial(refit, noise=noise, start=refined))
    assert pairs(held) == [[0, 1]]


def test_a_resample_keeps_each_environments_size_and_its_own_cells():
    environment = np.array([1, 0, 1, 0, 0, 1, 1] * 10)
    data = Environments(np.arange(70.0)[:, None], environment, np.array([0]))
    drawn = resample(data, np.random.default_rng(0))
    rows = drawn.values[:, 0].astype(int)
    assert drawn.counts.tolist() == [30, 40] and len(set(rows)) < 60
    assert (environment[rows] == drawn.environment).all()


def test_other_dimensions_never_cut_into_the_programs():
    assert other_dimensions(5, 9, 12) == [7, 12]
    assert other_dimensions(5, 5, 5) == other_dimensions(8, 5, 5) == []


def test_a_latent_includes_what_an_unperturbed_parent_passes_to_it(planted):
    data, noise, latents, _ = planted(0.0)
    rows = np.flatnonzero(data.environment != 1)
    data = Environments(data.values[rows], np.maximum(data.environment[rows] - 1, 0), np.arange(2))
    fit = refine(data, noise.of(np.array([False, True, True])), HARD)
    assert mcc(latents[rows, 1:], fit.encode(data.values)) > 0.97


def test_a_refit_shows_that_a_large_ancestral_effect_has_shrunk(planted):
    data, noise, *_ = planted(-2.0)
    refined = refine(data, noise, SOFT)
    assert refined.edges[0, 1]
    assert not holds(refined.weights, refit(planted(0.0)[0], noise, refined))[0, 1]


def test_the_library_reaches_the_model_by_name_or_by_noise(planted):
    data, noise, *_ = planted(0.0)
    expected = refine(data, noise, HARD).weights
    for method in ("responders", "lscale"):
        np.testing.assert_allclose(recover(data, HARD, method=method).weights, expected)


def test_pairs_that_overlap_are_not_said_to_have_been_tested(planted):
    alike = replace(refine(*planted(0.0)[:2], HARD), overlapping=~np.eye(3, dtype=bool))
    assert "overlap" in _why_unidentified(alike)
