import numpy as np
import pytest
from scipy import stats

from crl_core.inference.units import moderated
from crl_core.preprocessing.normalisation import group_means
from crl_core.preprocessing.nuisance import make_design
from crl_core.preprocessing.units import Excess, choose_plots, deflate, fit_excess, fit_probes, loads

RNG = np.random.default_rng(0)
CONDITION = np.repeat([0, 1, 2], [150, 60, 90])
# Units that conditions share, and units that they do not.
UNITS = [RNG.integers(7, size=300), CONDITION * 4 + RNG.integers(4, size=300)]
DESIGN = make_design(RNG.integers(2, size=300), RNG.normal(size=(300, 1)), CONDITION == 0)
ROWS = DESIGN.rows(slice(None))
# Maps the cells' values to what the control fit leaves of them.
RESIDUAL = np.eye(300) - ROWS @ (ROWS * DESIGN.reference[:, None]).T


@pytest.mark.parametrize("unit", UNITS)
def test_loads_are_the_variances_of_the_comparisons_written_out(unit):
    weights = np.array([RESIDUAL[single == CONDITION].mean(axis=0) for single in (1, 2)])
    expected = np.sum((weights @ np.eye(12)[unit]) ** 2, axis=1) / np.sum(weights**2, axis=1)
    assert loads(DESIGN, unit, CONDITION - 1) == pytest.approx(expected)


@pytest.mark.parametrize("unit", UNITS)
def test_probes_are_independent_and_blind_to_the_perturbations(unit):
    probes = fit_probes(DESIGN, CONDITION, unit, choose_plots(CONDITION, unit, RNG), np.ones(3, bool))
    weights = probes.weights @ group_means(RESIDUAL, probes.plot)
    by_unit = weights @ np.eye(12)[unit]
    assert weights @ weights.T == pytest.approx(np.eye(len(weights)), abs=1e-5)
    assert by_unit @ by_unit.T == pytest.approx(np.diag(probes.load), abs=1e-4)
    assert weights @ np.eye(3)[CONDITION] == pytest.approx(0, abs=1e-5)


def test_a_large_screen_is_studied_in_a_bounded_number_of_plots():
    condition, unit = np.maximum(np.arange(4000) // 2 - 999, 0), np.arange(4000)
    plot = choose_plots(condition, unit, RNG)
    assert (np.sum(plot[condition == 0] >= 0), plot.max()) == (250, 499)


def test_the_planted_variance_is_recovered_and_scores_come_out_normal():
    rng, load = np.random.default_rng(1), np.linspace(20, 200, 12)
    rho = 0.05 * 10 / rng.chisquare(10, 20_000)
    excess = fit_excess(rng.normal(0, np.sqrt(1 + np.outer(load, rho))), load, rng.normal(size=20_000))
    assert np.median((excess.variance - 1) / excess.load / rho) == pytest.approx(1, abs=0.15)
    z = deflate(rng.normal(0, np.sqrt(1 + 80 * rho), (10, 20_000)), [excess], np.full((10, 1), 80.0))
    assert np.mean(np.abs(z) > stats.norm.isf(0.0005)) == pytest.approx(0.001, rel=0.5)


def test_students_ratio_is_made_normal():
    excess, t = Excess(np.full(3, 4.0), np.full(3, 12.0), 50, 12, 0), np.array([[-6.0, 1, 3]])
    assert deflate(2 * t, [excess], np.array([[50.0]])) == pytest.approx(
        stats.norm.ppf(stats.t.cdf(t, 12)), abs=0.05
    )


def test_one_wild_gene_keeps_its_own_variance():
    variance = np.append(np.random.default_rng(2).chisquare(8, 2000) / 8, 30)
    shrunk, freedom = moderated(variance, 8, None, 1)
    assert shrunk[:-1].std() < 0.1 and (shrunk[-1], freedom[-1]) == pytest.approx((30, 8), rel=0.01)
