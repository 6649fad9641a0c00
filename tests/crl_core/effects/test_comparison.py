import numpy as np
import pytest
from scipy import stats

from crl_core import tables
from crl_core.effects.comparison import compare_effects, fitted_freedom
from crl_core.effects.paired import TOLERATED, Design, Pair, Side
from crl_core.inference.rates import q_values

ERROR, N_GENES = 0.1, 400


def measured(truth, rng, factor=0.0, error=ERROR, cells=1000.0):
    """`factor` is the share of the noise that one direction holds in the first half of the genes."""
    n, genes = truth.shape
    share = factor * (np.arange(genes) < genes / 2)
    signs = np.resize([1, -1], genes)
    noise = np.sqrt(1 - share) * rng.normal(size=(n, genes)) + np.sqrt(share) * signs * rng.normal(
        size=(n, 1)
    )
    change = truth + error * noise
    q_value = q_values(2 * stats.norm.sf(np.abs(change) / error))
    return Side(change, np.full(truth.shape, error), q_value, np.full(n, 1e6), np.full(n, cells))


def compared(first, second, own_gene=None, fdr=0.01, **design):
    def read(rows):
        return [Side(*(each[rows] for each in vars(side).values())) for side in (first, second)]

    n, genes = first.change.shape
    quiet = np.array([np.fmin.reduce(side.q_value, axis=1) > fdr for side in (first, second)])
    own_gene = np.full(n, -1) if own_gene is None else own_gene
    return compare_effects(read, genes, own_gene, quiet, Design(**design), fdr)


def responses(n_active, n_quiet=30, size=1.0, genes=N_GENES):
    truth = np.zeros((n_active + n_quiet, genes))
    truth[:n_active, :20] = size * np.resize([1, -1], 20)
    return truth


def test_a_score_is_the_distance_from_the_tolerated_ratio():
    a, b = np.array([[3.0, 1.0, 1.4, -1.0, 0.0]]), np.array([[1.0, 3.0, 1.0, 1.0, np.nan]])
    sides = [Side(x, np.full(x.shape, 0.2), x * 0, np.array([1e9]), np.array([np.inf])) for x in (a, b)]
    z = Pair.of(*sides, np.array([-1]), Design()).scores()[0]
    expected = np.array([3 - TOLERATED, TOLERATED - 3, 0, -1 - TOLERATED, np.nan]) / (
        0.2 * np.hypot(1, TOLERATED)
    )
    assert z == pytest.approx(expected, rel=1e-4, nan_ok=True)


@pytest.mark.parametrize("factor", [0, 0.3])
@pytest.mark.parametrize("ratio", [1, TOLERATED])
def test_few_screens_differ_by_chance_up_to_the_tolerated_ratio(factor, ratio):
    rng, truth = np.random.default_rng(0), responses(10, 20, 0.4)
    found = [
        compared(measured(truth * ratio, rng, factor), measured(truth, rng, factor, 2 * ERROR), fdr=0.1)
        for _ in range(40)
    ]
    assert sum(each.differs.any() for each in found) <= 4


@pytest.mark.parametrize("factor", [0, 0.3])
@pytest.mark.parametrize("size", [0.6, 2])
def test_half_a_response_is_seldom_the_same(factor, size):
    rng, truth = np.random.default_rng(1), responses(200, size=size)
    found = compared(measured(truth, rng, factor), measured(truth / 2, rng, factor), fdr=0.05)
    assert np.sum(found.same_q_value <= 0.05) <= 2
    assert np.nanmedian(found.strength[:200]) == pytest.approx(0.5, abs=0.03)


def test_planted_likenesses_and_differences_are_told_apart():
    rng, first = np.random.default_rng(2), responses(6)
    second = first * np.array([1, 0.85, 0, -1, 0.25, 1, *[0] * 30])[:, None]
    second[5, 100] = 2
    found = compared(measured(first, rng), measured(second, rng))
    assert found.same.nonzero()[0].tolist() == [0, 1]
    assert found.differs.nonzero()[0].tolist() == [2, 3, 4, 5]
    assert found.genes[5].tolist() == [100]
    assert found.correlation[[0, 3]] == pytest.approx([1, -1], abs=0.05)
    assert abs(found.correlation[6:].mean()) < 0.1


def test_a_correlation_is_not_drowned_by_unchanged_genes():
    rng, truth = np.random.default_rng(3), responses(1, 0, 0.6, 10_000)
    first, second = measured(truth, rng), measured(truth, rng)
    assert np.corrcoef(first.change, second.change)[0, 1] < 0.15
    assert compared(first, second).correlation[0] > 0.8


def test_a_difference_that_no_gene_shows_is_found():
    rng, truth = np.random.default_rng(4), responses(0, 40, genes=3000)
    first = measured(truth, rng)
    truth[0] = ERROR * rng.choice([-1, 1], 3000)
    found = compared(first, measured(truth, rng))
    assert found.differs.nonzero()[0].tolist() == [0]
    assert len(found.genes[0]) == 0


def test_few_cells_or_much_noise_decide_nothing():
    rng, truth = np.random.default_rng(5), responses(3)
    for poor in ({"cells": 8.0}, {"error": 1.0}):
        found = compared(measured(truth, rng), measured(truth, rng, **poor), fdr=0.001)
        assert not (found.same | found.differs).any()


def test_a_knockdown_that_worked_twice_does_not_hide_what_followed():
    rng, first = np.random.default_rng(6), responses(2, size=0.4)
    first[1] = 0
    second = first * 0
    first[:2, 50] = second[:2, 50] = -5
    found = compared(measured(first, rng), measured(second, rng), np.array([50, 50, *[-1] * 30]))
    assert found.same[:2].tolist() == found.only_own[:2].tolist() == [False, True]


def test_an_offset_is_a_difference_only_between_whole_cell_depths():
    rng, truth = np.random.default_rng(7), responses(1)
    first = measured(truth, rng)
    truth[0] += 0.7
    second = measured(truth, rng)
    assert compared(first, second).same[0]
    assert compared(first, second, offset=False).differs[0]


def test_one_odd_culture_is_no_difference_in_bulk():
    rng, truth = np.random.default_rng(8), responses(0, 3)
    first, second = measured(truth, rng), measured(truth, rng)
    second.change[0] *= 4
    assert compared(first, second).differs[0]
    assert not compared(first, second, bulk=True).differs.any()


def test_rows_may_come_in_blocks_and_be_untested(monkeypatch):
    rng, truth = np.random.default_rng(9), responses(5)
    first, second = measured(truth, rng), measured(np.roll(truth, 2, axis=0), rng)
    for table in (second.change, second.error, second.q_value):
        table[3] = np.nan
    whole = compared(first, second)
    monkeypatch.setattr(tables, "BLOCK_ENTRIES", 6 * N_GENES)
    assert compared(first, second).q_value == pytest.approx(whole.q_value, nan_ok=True)
    assert np.isnan(whole.q_value).nonzero()[0].tolist() == [3]


@pytest.mark.parametrize("freedom", [3, 8, 24])
def test_the_degrees_of_freedom_are_read_from_the_q_values(freedom):
    t = np.random.default_rng(10).normal(0, 3, (4, 500))
    assert fitted_freedom(t, np.ones(t.shape), q_values(2 * stats.t.sf(np.abs(t), freedom))) == freedom
