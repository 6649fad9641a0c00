from dataclasses import replace

import numpy as np
import pytest
from scipy import integrate, stats

from crl_core.effects.noise import Axes, JointTest, Noise, Units, lasting, strength_variance
from crl_core.inference.rates import q_values
from crl_core.power import beliefs, chances
from crl_core.power.beliefs import Belief
from crl_core.power.designs import Design, Errors
from crl_core.power.planning import Choice, needs, planned
from crl_core.power.questions import Activity
from crl_core.preprocessing.genes import GeneNoise, expression_z
from crl_core.preprocessing.nuisance import VarianceTrend
from crl_core.preprocessing.units import Excess, deflate, fit_excess

ONE = np.zeros(1, int)


def plain(n=100, controls=1000, genes=1, **more):
    return Noise(np.array([float(n)]), float(controls), np.array([1 / controls]), np.ones(genes), 0, **more)


def with_guides(noise, rho, guides=4):
    """As the pipeline would learn it where each guide adds `rho`, and the controls' guides average out."""
    load, genes = noise.n_cells[0] / guides, len(noise.sd)
    excess = Excess(np.full(genes, 1 + rho * load), np.full(genes, 200.0), load, 100.0, 0.0)
    return replace(
        noise,
        units=[Units(True, np.array([1 / guides]), excess, np.full(genes, rho))],
        guides=np.array([float(guides)]),
    )


def errors_of(noise):
    return Errors(noise, Design.of(noise), ONE)


@pytest.mark.parametrize("score", [-4.0, 2.0, 5.0])
def test_the_critical_shift_gets_its_score_from_the_real_test(score):
    mean, sd, skew = np.array([0.05, 0.5, 3.0]), np.array([0.2, 0.6, 0.5]), np.array([4.0, 0.9, -0.5])
    noise = with_guides(replace(plain(400, genes=3), mean=mean, sd=sd, skewness=skew), 0.01)
    own, shared, flat = (
        np.array([[1 / 400]]),
        np.array([[1 / 1000]]),
        VarianceTrend(np.zeros(1), np.zeros((1, 3))),
    )
    shift = errors_of(noise).shift_at(np.arange(3), np.full((1, 3), score))
    z = expression_z(
        mean + shift * sd, mean, own, shared, np.zeros((1, 1)), GeneNoise(mean, sd**2, flat, skew)
    )
    found = deflate(z, [noise.units[0].excess], 0.25 / (own + shared))
    np.testing.assert_allclose(found, score, rtol=2e-3)


@pytest.mark.parametrize("features, controls", [(30, 2000), (30, 200), (3, 500)])
def test_the_joint_chance_is_that_of_the_noncentral_f(features, controls):
    n, level = 80, 0.002
    test = JointTest(1.0, features, [], np.array([1 / controls]), np.zeros(1), np.ones(1))
    sizes, left = np.linspace(0.05, 1.3, 30), n + controls - features - 1
    found = chances.joint_test(errors_of(plain(n, controls)), test, Belief.known(sizes[None]), level, 1.0)
    exact = stats.ncf.sf(
        stats.f.isf(level, features, left), features, left, sizes**2 / (1 / n + 1 / controls)
    )
    np.testing.assert_allclose(found.chance[0], exact, atol=0.03)


def test_bulk_samples_get_the_chance_of_students_test():
    noise, sizes = plain(6, 6, student=True, borrowed=np.array([20.0])), np.linspace(0.5, 4, 10)
    found = chances.gene_test(errors_of(noise), ONE, Belief.known(sizes[None]), 0.01).chance[0]
    np.testing.assert_allclose(found, stats.nct.sf(stats.t.isf(0.005, 30), 30, sizes * 3**0.5), atol=0.012)


def test_tests_that_follow_one_strength_do_not_count_as_independent():
    shift, critical = np.array([[4.0, 3.2, 3.2, 3.2]]), np.array([[6.0, 3.5, 3.5, 3.5]])
    tests = chances.Test(np.ones((1, 4)), shift, critical, np.ones((1, 4)), *np.zeros((2, 1, 4)))
    rng, loading = np.random.default_rng(0), shift / 4
    draws = loading * rng.normal(size=(100_000, 1)) + np.sqrt(1 - loading**2) * rng.normal(size=(100_000, 4))
    exact = np.mean((shift + draws > critical).any(axis=1))
    assert chances.any_of(tests)[0] == pytest.approx(exact, abs=0.01)
    assert 1 - np.prod(1 - tests.chance) > exact + 0.1


def test_a_clear_score_is_shrunk_to_its_posterior_mean():
    def prior(x):
        return 1 - abs(x) * stats.norm.sf(abs(x)) / stats.norm.pdf(x)

    mass, first = (
        integrate.quad(lambda x, k=k: x**k * prior(x) * stats.norm.pdf(4 - x), -6, 14)[0] for k in (0, 1)
    )
    belief = beliefs.of_genes(plain(), ONE, ONE[None], np.array([[4.0]]), 1)
    assert belief.shift[0, 0] / np.sqrt(0.011) == pytest.approx(first / mass, rel=1e-3)


def test_the_largest_of_many_null_scores_is_not_believed():
    scores = np.sort(np.abs(np.random.default_rng(0).normal(size=(200, 2000))))[:, -20:]
    noise = replace(plain(genes=2000), n_cells=np.full(200, 100.0), shared=np.full(200, 0.001))
    pilot = chances.Pilot([""] * 200, noise, np.tile(np.arange(20), (200, 1)), scores)
    assert Activity(pilot, pilot.rows, 0.01).seen(Design.of(noise).scaled(100)).mean() < 0.2


def test_scores_come_back_from_their_q_values():
    z = np.append(np.random.default_rng(0).normal(size=500), [4.5, -6, 9, 30, np.nan])
    q = q_values(2 * stats.norm.sf(np.abs(z))).astype(np.float32)
    np.testing.assert_allclose(beliefs.scores_of(q, z)[-5:], z[-5:], rtol=1e-4)


def test_the_spread_of_guides_strengths_is_recovered():
    rng = np.random.default_rng(0)
    guide = rng.integers(400, size=20_000)
    strength = rng.normal(1, 0.3, 400)[guide] + 2 * rng.normal(size=len(guide))
    assert strength_variance(strength, guide)[0] == pytest.approx(0.09, abs=0.025)
    assert strength_variance(strength, 0 * guide) == (0, 0)


def test_luck_in_the_spread_of_guides_does_not_grow_with_the_cells():
    rng, load = np.random.default_rng(0), np.full(12, 100.0)
    probes = rng.normal(size=(12, 300))
    probes[:, 0] *= 5
    excess = fit_excess(probes, load, np.zeros(300))
    assert lasting(excess)[0] > 0.1
    assert lasting(excess)[1:].mean() < np.maximum(excess.variance[1:] - 1, 0).mean() / 100 / 3


def test_components_from_fewer_cells_keep_the_share_that_is_predicted():
    rng, spike, n_genes = np.random.default_rng(0), 2.0, 100

    def leading(n):
        values = rng.normal(size=(n, n_genes)) * np.sqrt(1 + spike * (np.arange(n_genes) == 0))
        variances, axes = np.linalg.eigh(np.cov(values.T) * n_genes / (n_genes + spike))
        return variances[-1:], axes[0, -1] ** 2

    variances, whole = leading(20_000)
    kept = Axes.of(variances, n_genes, 20_000, np.ones((1, 1))).kept(400, 1)[0]
    assert kept == pytest.approx(np.mean([leading(400)[1] for _ in range(20)]) / whole, abs=0.03)


def _needs(noise, choice=None):
    question = Activity(chances.Pilot(["A"], noise, ONE[None], np.zeros((1, 1))), ONE, 0.01, gene=0)
    return needs(
        question, lambda design: question.sized(design, np.array([0.2]))[:, 0], choice or Choice(), 0.8
    )


def test_the_cells_needed_are_the_textbooks():
    exact = 1 / ((0.2 / (stats.norm.isf(0.005) + stats.norm.ppf(0.8))) ** 2 - 1 / 5000)
    assert exact <= _needs(plain(), Choice(controls=5000)).cells[0] <= 1.05 * exact


def test_guides_that_vary_are_added_since_cells_cannot_make_up_for_them():
    noisy = with_guides(plain(), 0.02)
    assert _needs(with_guides(plain(), 0)).guides[0] == 4
    assert _needs(noisy).guides[0] > 10
    assert np.isnan(_needs(noisy, Choice(guides=4)).cells[0])


def test_a_budget_is_spent_whole():
    noise = replace(plain(), n_cells=np.array([100.0, 300.0]), n_controls=600.0)
    design = planned(noise, Choice(budget=5000, controls=1000, targets=8), 1000)
    np.testing.assert_allclose(design.n_cells, [250, 750])
    assert design.n_controls == 1000


def test_clear_effects_are_real_beside_one_that_is_not_tested():
    real = beliefs.chances_real(np.array([[-np.inf, 40, 40, 40, 40]]), 4)
    assert real[0] == pytest.approx([0, 1, 1, 1, 1])
