import numpy as np
import pytest

from crl_core.factors.coordinates import Targets, fit_counts, fit_measurements
from crl_core.factors.dimension import balanced_sample, own_directions
from crl_core.factors.model import Baseline, Cells, FactorModel, expand

CELLS, GENES = 1500, 150


def simulate(ambient=0.0, lone_gene=0.0):
    """Three factors, the first shifted in half of the cells; two batches, a covariate."""
    rng = np.random.default_rng(0)
    perturbed, batch = np.arange(CELLS) >= CELLS // 2, np.arange(CELLS) % 2
    factors, covariate = rng.standard_normal((CELLS, 3)), rng.standard_normal((CELLS, 1))
    factors[:, 0] += 2 * perturbed * (not lone_gene)
    log_rate = rng.normal(1, 1, GENES) + factors @ rng.normal(0, 0.4, (3, GENES))
    log_rate += rng.normal(0, 0.3, (2, GENES))[batch] + covariate * rng.normal(0, 0.2, GENES)
    log_rate[:, 0] = 1.5 + lone_gene * perturbed
    rate, size = np.exp(log_rate), rng.lognormal(0, 0.3, CELLS)
    soup = np.array([rate[batch == b].mean(axis=0) for b in range(2)])
    mean = size[:, None] * ((1 - ambient) * rate + ambient * soup[batch])
    counts = rng.negative_binomial(10, 10 / (10 + mean)).astype(np.float32)
    logs = np.log1p(counts / size[:, None])
    shifts = (
        (logs[perturbed].mean(axis=0) - logs[~perturbed].mean(axis=0)) / logs.std(axis=0) * CELLS**0.5 / 2
    )
    cells = Cells(counts, size, batch, covariate)
    mapping, found = fit_counts(cells, Targets(perturbed[:, None] * 1.0, shifts[None]), soup, True, rng)
    return (
        mapping,
        found,
        mapping(cells)[:, : found.dimension],
        np.column_stack([factors, covariate, batch]),
        perturbed,
    )


def test_coordinates_are_the_factors_plus_noise_of_the_stated_size():
    mapping, found, coordinates, causes, perturbed = simulate()
    assert 3 <= found.dimension <= 4
    design = np.column_stack([causes, np.ones(CELLS)])[~perturbed]
    residual = coordinates[~perturbed] - design @ np.linalg.lstsq(design, coordinates[~perturbed])[0]
    np.testing.assert_allclose(found.noise.control, np.eye(len(found.noise.control)), atol=1e-6)
    np.testing.assert_allclose(residual.var(axis=0)[:3], 1, atol=0.15)
    assert np.median(mapping.model.dispersion) == pytest.approx(0.1, abs=0.015)
    assert mapping.model.ambient < 0.02


def test_a_calibrated_start_ends_near_the_converged_coordinates(monkeypatch):
    quick = simulate()[2]
    monkeypatch.setattr("crl_core.factors.model.SETTLED", 0)
    monkeypatch.setattr("crl_core.factors.model.MODE_STEPS", 10)
    # In these coordinates a cell's noise is 1.
    assert 0 < np.sqrt(np.mean((np.abs(quick) - np.abs(simulate()[2])) ** 2)) < 0.1


def test_the_share_of_ambient_rna_is_recovered():
    assert simulate(ambient=0.15)[0].model.ambient == pytest.approx(0.15, abs=0.03)


def test_a_gene_that_alone_responds_is_kept():
    _, found, coordinates, _, perturbed = simulate(lone_gene=-0.5)
    assert np.abs(found.sensitivity * found.loadings[:, 0]).argmax() == 0
    best = coordinates @ np.linalg.lstsq(coordinates - coordinates.mean(axis=0), perturbed)[0]
    assert np.corrcoef(best, perturbed)[0, 1] > 0.3


def test_the_expansion_has_the_slope_of_the_negative_binomial():
    counts, soup, base = np.array([[0.0, 3, 40]]), np.array([[1.0, 2, 5]]), np.log([[0.5, 4, 20]])
    model = FactorModel(base, np.zeros((3, 0)), np.zeros((3, 0)), np.array([0.1, 0.5, 1]), 1.0, soup, 0.2)

    def log_likelihood(level):
        mean, shape = np.exp(base + level) + 0.2 * soup, 1 / model.dispersion
        return counts * np.log(mean) - (counts + shape) * np.log(mean + shape)

    slope = (log_likelihood(0.3 + 1e-6) - log_likelihood(0.3 - 1e-6)) / 2e-6
    np.testing.assert_allclose(
        expand(model, Baseline(counts, base, soup), np.array([[0.3]])).gradient, slope, rtol=1e-4
    )


def test_sampling_noise_does_not_become_a_factor():
    shifts = np.random.default_rng(0).standard_normal((3, 500))
    shifts[1, 77] = 15
    own = own_directions(np.eye(500, 4), shifts, 10)
    assert own.shape == (500, 1) and np.flatnonzero(own).tolist() == [77]


def test_measurements_are_projected_on_their_span_without_distortion():
    rng = np.random.default_rng(0)
    values = rng.standard_normal((200, 3)) * [1, 0.1, 0.01] @ rng.standard_normal((3, 12))
    mapping, found = fit_measurements(
        values, np.ones((200, 1)), Targets(np.zeros((200, 0)), np.zeros((0, 12)))
    )
    assert found.dimension == 3
    np.testing.assert_allclose(
        mapping(values, np.ones((200, 1))) @ found.loadings.T, values - values.mean(axis=0), atol=1e-9
    )


def test_a_balanced_sample_keeps_small_groups_whole():
    group = np.repeat([-1, 0, 1, 2], [50, 10, 500, 900])
    assert np.bincount(group[balanced_sample(np.random.default_rng(0), group, 210)]).tolist() == [
        10,
        100,
        100,
    ]
