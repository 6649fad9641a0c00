from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import zscore

from crl_core.environments import Environments
from crl_core.fits import FitOptions
from crl_core.methods.climb.counterfactuals import effectiveness
from crl_core.methods.climb.images.coder import ImageCoder
from crl_core.methods.climb.method import fit
from crl_core.metrics import match_latents, mcc
from crl_core.neural.training import Training
from crl_core.simulation.digits import morphomnist
from crl_core.simulation.pendulum import pendulum

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def unlabelled(scenes):
    labels = np.zeros(len(scenes.noise), dtype=int)
    return Environments(scenes.values, labels, labels[:0], image=scenes.image)


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(ImageCoder, "schedule", replace(ImageCoder.schedule, steps=2))
    return Training(rounds=1)


def test_the_pendulum_s_factors_and_graph_are_recovered(brief):
    scenes = pendulum(0, 1000, 32)
    result = fit(unlabelled(scenes), FitOptions(factors=4), brief)
    _, nodes, correlations = match_latents(scenes.factors, result.encode(scenes.values))
    assert correlations.min() > 0.95 and result.network.sizes["style"] == 0
    assert result.identified and np.array_equal(result.edges[np.ix_(nodes, nodes)], scenes.graph)


def discs(*shapes):
    """Pictures of discs, each given by its (across, down, radius)."""
    y, x = np.mgrid[:32, :32]
    drawn = 0
    for shape in shapes:
        across, down, radius = (np.reshape(part, (-1, 1, 1)) for part in shape)
        drawn = drawn + np.clip(0.5 + (radius - np.hypot(x - across, y - down)) / 2, 0, 1)
    labels = np.zeros(len(drawn), dtype=int)
    return Environments(drawn.reshape(len(drawn), -1), labels, labels[:0], image=(32, 32, 1))


def mixture_noise(rows=2000):
    rng = np.random.default_rng(0)
    means, spreads = 1.2 * rng.normal(size=(4, 3)), rng.uniform(0.4, 1.2, (4, 3))
    component = rng.integers(4, size=rows)
    return zscore(rng.normal(means[component], spreads[component])).T


def test_one_object_whose_properties_cause_one_another_gets_no_claim(brief):
    a, u, v = mixture_noise()
    b = zscore(np.tanh(1.5 * a) + 0.5 * u)
    c = zscore(np.abs(b) + 0.4 * v)
    result = fit(discs((16 + 2 * a, 16 + 1.5 * b, 6 + 0.8 * c)), FitOptions(factors=3), brief)
    assert (result.identified, result.recovery) == (False, "none") and not result.edges.any()
    assert "nothing outside it drives" in result.guarantee and "are identified" not in result.guarantee


def test_the_two_ends_of_one_object_are_not_taken_for_its_factors(brief):
    place, u, _ = mixture_noise()
    width = zscore(np.abs(place) + 0.3 * u)
    y, x = np.mgrid[:32, :32]
    ends = (10 + 0.8 * width)[:, None, None] - np.abs(x - 16 - place[:, None, None])
    bars = np.clip(0.5 + ends / 2, 0, 1) * (np.abs(y - 16) < 4)
    data = Environments(bars.reshape(len(bars), -1), np.zeros(len(bars)), [], image=(32, 32, 1))
    result = fit(data, FitOptions(factors=2), brief)
    assert result.recovery == "none" and not result.edges.any() and "ends of one object" in result.guarantee


def test_an_edge_is_called_only_if_its_noise_is_additive(brief):
    a, u = np.random.default_rng(0).uniform(-1.7, 1.7, (2, 2000))
    for spread, edges in ((0.2, 1), (0.05 + 0.3 * (a > 0), 0)):
        b = zscore(np.abs(a) + spread * u)
        result = fit(discs((16 + 4 * a, 7, 4), (16 + 3 * b, 24, 4)), FitOptions(factors=2), brief)
        assert result.edges.sum() == edges and ("independent noise" in result.guarantee) == (not edges)


def test_a_factor_that_is_left_out_stops_edges_being_called(brief):
    result = fit(unlabelled(pendulum(0, 500, 32)), FitOptions(factors=3, style=2), brief)
    assert not result.identified and not result.edges.any() and "Ask for 4" in result.guarantee


def test_too_few_pictures_of_any_shape_are_left_to_the_networks_with_no_claim(brief):
    values, labels = np.random.default_rng(0).random((60, 7 * 10 * 2)), np.zeros(60, dtype=int)
    data = Environments(values, labels, labels[:0], image=(7, 10, 2))
    result = fit(data, FitOptions(factors=2, style=1), brief)
    assert result.recovery == "none" and not result.identified and "500 pictures" in result.guarantee
    assert result.decode(result.encode(values), values).shape == values.shape


@needs_gpu
def test_the_pendulum_s_counterfactuals_on_the_gpu():
    scenes = pendulum(0, 2000, 32)
    result = fit(unlabelled(scenes), FitOptions(factors=4), Training(device="cuda", rounds=8))
    assert effectiveness(result, scenes.values, scenes.factors, scenes.counterfactual, 0) > 0.6


@needs_gpu
def test_appearance_and_style_on_the_gpu(strokes):
    scenes = morphomnist(0, strokes, 600, 32, colour=True)
    result = fit(unlabelled(scenes), FitOptions(factors=3), Training(device="cuda", rounds=5))
    latents = result.encode(scenes.values)
    assert mcc(scenes.factors, latents) > 0.95
    assert (
        np.mean((result.decode(latents, scenes.values) - scenes.values) ** 2)
        < scenes.values.var(0).mean() / 2
    )
