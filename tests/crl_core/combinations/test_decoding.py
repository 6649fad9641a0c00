import numpy as np
import pytest

from crl_core.combinations.decoding import count_decoder, fit_loadings, hurdle_decoder, normal_decoder

CELLS, GENES = 4000, 30


@pytest.fixture(scope="module")
def screen():
    rng = np.random.default_rng(0)
    latents, loadings = rng.normal(size=(CELLS, 2)), rng.normal(0, 0.3, (2, GENES))
    sizes = rng.lognormal(0, 0.3, CELLS)
    rates = sizes[:, None] * np.geomspace(0.1, 300, GENES) * np.exp(latents @ loadings)
    counts = rng.poisson(rates * rng.gamma(5, 0.2, rates.shape))
    return latents, loadings, sizes, counts, np.log1p(counts / sizes[:, None])


def decoder_for(kind, screen):
    latents, _, sizes, counts, logs = screen
    slopes, noise = np.linalg.lstsq(latents, logs - logs.mean(axis=0))[0], np.zeros((2, 2))
    if kind == "counts":
        return count_decoder(fit_loadings(counts, sizes, latents), noise, logs.mean(0), logs.var(0), sizes)
    if kind == "hurdle":
        return hurdle_decoder(slopes, noise, logs.mean(0), logs.var(0), (logs > 0).mean(0))
    return normal_decoder(slopes, noise, logs.var(0))


def test_loadings_are_recovered(screen):
    latents, loadings, sizes, counts, _ = screen
    assert np.abs(fit_loadings(counts, sizes, latents) - loadings).mean() < 0.02


def test_a_gene_that_few_cells_switch_on_gets_a_finite_loading():
    rng = np.random.default_rng(1)
    latents = rng.normal(size=(2000, 1)) + 8 * (np.arange(2000) < 40)[:, None]
    counts = np.column_stack([rng.poisson(0.02 * np.exp(latents[:, 0])), np.zeros(2000)])
    np.testing.assert_allclose(fit_loadings(counts, np.ones(2000), latents)[0], [1, 0], atol=0.1)


@pytest.mark.parametrize("kind", ["counts", "hurdle", "normal"])
def test_cells_have_the_spread_of_real_ones_and_the_mean_asked_for(kind, screen):
    latents, logs, rng = screen[0], screen[-1], np.random.default_rng(2)
    decoder = decoder_for(kind, screen)
    drawn = decoder.draw_scaled(logs.mean(axis=0), latents, CELLS, rng)
    np.testing.assert_allclose(drawn.std(axis=0), logs.std(axis=0), rtol=0.15)
    assert np.abs(np.corrcoef(drawn.T) - np.corrcoef(logs.T)).mean() < 0.03
    if kind != "normal":
        assert drawn.min() == 0
        np.testing.assert_allclose((drawn == 0).mean(axis=0), (logs == 0).mean(axis=0), atol=0.1)
    wanted = logs.mean(axis=0) * np.resize([0, 0.5, 1.5], GENES)
    np.testing.assert_allclose(
        decoder.draw_scaled(wanted, latents, CELLS, rng).mean(axis=0), wanted, atol=0.05
    )


def test_the_latents_measurement_noise_is_not_added_twice():
    rng = np.random.default_rng(3)
    decoder = normal_decoder(np.ones((1, 2)), np.array([[0.4]]), np.ones(2))
    drawn = decoder.draw_scaled(np.zeros(2), rng.normal(size=(CELLS, 1)), CELLS, rng)
    np.testing.assert_allclose(np.cov(drawn.T), [[1, 0.6], [0.6, 1]], atol=0.07)
