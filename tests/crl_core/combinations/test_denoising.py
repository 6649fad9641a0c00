from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

from crl_core.blocks import Held
from crl_core.combinations import denoising
from crl_core.combinations.cells import ScreenCells
from crl_core.combinations.denoising import denoise, raw_singles
from crl_core.combinations.means import Means, sampling_noise
from crl_core.layout import cells_by

SINGLES, GENES, CELLS = 20, 600, 100
NO_TARGETS = np.full(SINGLES, -1)


def screen(rng, strength=0.3, controls=400):
    """Three sparse programs, and noise that differs between genes."""
    programs = rng.normal(size=(3, GENES)) * (rng.random((3, GENES)) < 0.2)
    truth = np.vstack([np.zeros(GENES), strength * rng.normal(size=(SINGLES, 3)) @ programs]) + 2
    cells, variance = np.r_[controls, np.full(SINGLES, CELLS)], rng.uniform(0.5, 2, GENES)
    values = truth + rng.normal(size=truth.shape) * np.sqrt(variance / cells[:, None])
    return truth, Means(values, np.tile(variance, (1 + SINGLES, 1)), cells)


@pytest.mark.parametrize("block", [500, 10])
def test_it_removes_most_of_the_noise_and_knows_how_much_is_left(monkeypatch, block):
    monkeypatch.setattr(denoising, "BLOCK", block)
    truth, means = screen(np.random.default_rng(0))
    singles = denoise(raw_singles(means, NO_TARGETS))
    misses = singles.control + singles.changes - truth[1:]
    assert (misses**2).mean() < 0.35 * ((means.values - truth)[1:] ** 2).mean()
    assert 0.6 < singles.variances.mean() / (misses**2).mean() < 2


def test_pure_noise_is_shrunk_away_and_sharpens_the_controls():
    truth, means = screen(np.random.default_rng(1), strength=0, controls=50)
    raw = raw_singles(means, NO_TARGETS)
    singles = denoise(raw)
    assert (singles.changes**2).sum() < 0.01 * (raw.changes**2).sum()
    assert np.std(singles.control - truth[0]) < 0.3 * np.std(raw.control - truth[0])


def test_a_lone_gene_and_a_target_survive():
    _, means = screen(np.random.default_rng(2))
    means.values[1, 5] += 3
    means.values[2, 7] -= 0.1
    singles = denoise(raw_singles(means, np.r_[-1, 7, NO_TARGETS[2:]]))
    assert singles.changes[0, 5] == pytest.approx(means.values[1, 5] - means.values[0, 5], abs=0.3)
    assert singles.own_change[1] == pytest.approx(means.values[2, 7] - means.values[0, 7])
    assert singles.changes[1, 7] == 0


def test_a_screen_of_sparse_effects_keeps_none_of_the_noise_beside_them():
    rng = np.random.default_rng(6)
    truth = rng.normal(0, 10, (101, 100)) * (rng.random((101, 100)) < 0.03) * (np.arange(101) > 0)[:, None]
    cells = np.r_[10, np.ones(100)]
    means = Means(rng.normal(truth, cells[:, None] ** -0.5), np.ones(truth.shape), cells)
    singles = denoise(raw_singles(means, np.full(100, -1)))
    assert np.mean((singles.control + singles.changes - truth[1:]) ** 2) < 0.1
    assert 80 < singles.saved[1:].mean() < 100


def test_the_noise_level_is_found_without_variances():
    _, means = screen(np.random.default_rng(3), controls=10**6)
    conditions, genes = sampling_noise(Means(means.values - means.values[0]))
    assert conditions[1] * genes.mean() == pytest.approx(means.errors()[1].mean(), rel=0.2)


def test_a_few_singles_that_share_nothing_do_not_pass_for_noise():
    rng = np.random.default_rng(7)
    own = rng.normal(size=(6, GENES)) * (rng.random((6, GENES)) < 0.04)
    changes = own + rng.normal(size=(6, 1)) * rng.normal(0, 0.3, GENES) + rng.normal(0, 0.01, own.shape)
    conditions, genes = sampling_noise(Means(np.vstack([np.zeros(GENES), changes])))
    assert conditions[1] * np.median(genes) < 4 * 0.01**2


def add_up(values, condition, batch):
    cells = ScreenCells(Held(values), "log", np.ones(len(batch)), batch, np.empty(0, int), None, None)
    return cells.sums(cells_by(condition))


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_batch_effects_are_removed_even_from_a_batch_without_controls(monkeypatch, form):
    rng = np.random.default_rng(4)
    condition, batch = np.repeat([[0, 0, 1, 1, 2, -1], [0, 1, 1, 2, 2, 0]], 2000, axis=1)
    values = (np.array([1, 2, 4, 99])[condition] + np.array([-1, 1, 5])[batch] + rng.normal(size=12_000))[
        :, None
    ]
    monkeypatch.setattr("crl_core.blocks.HELD_VALUES", 5000)
    sums = add_up(form(values), condition, batch)
    means = sums.means(sums.batch_offsets())
    np.testing.assert_allclose(means.values[:, 0], [1, 2, 4], atol=0.1)
    np.testing.assert_allclose(means.variances[:, 0], 1, atol=0.15)


def test_single_precision_changes_little_and_a_lone_batch_gets_no_offset(monkeypatch):
    rng = np.random.default_rng(5)
    batch = np.r_[rng.integers(2, size=900), np.full(100, 2)]
    condition = np.arange(1000) // 100
    values = rng.normal(3, 1, (1000, 200)) + np.outer(condition % 3, rng.normal(0, 0.3, 200))
    sums = add_up(values, condition, batch)
    offsets = sums.batch_offsets()
    rounded = replace(sums, values=sums.values.astype(np.float32))
    np.testing.assert_allclose(rounded.batch_offsets(), offsets, atol=1e-4)
    raw = raw_singles(sums.means(offsets), np.full(9, -1))
    double = denoise(raw)
    monkeypatch.setattr("crl_core.combinations.denoising.SINGLE_FROM", 0)
    np.testing.assert_allclose(denoise(raw).changes, double.changes, atol=1e-4)
