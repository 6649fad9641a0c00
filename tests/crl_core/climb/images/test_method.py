from dataclasses import replace

import numpy as np
import pytest
import torch

from crl_core.climb.counterfactuals import effectiveness
from crl_core.climb.images.coder import ImageCoder
from crl_core.climb.images.digits import morphomnist
from crl_core.climb.images.pendulum import pendulum
from crl_core.climb.method import fit
from crl_core.environments import Environments
from crl_core.methods import FitOptions
from crl_core.metrics import match_latents, mcc
from crl_core.training import Training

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


def test_a_factor_that_is_left_out_stops_edges_being_called(brief):
    result = fit(unlabelled(pendulum(0, 500, 32)), FitOptions(factors=3, style=2), brief)
    assert not result.identified and not result.edges.any() and "Ask for 4" in result.guarantee


def test_too_few_pictures_of_any_shape_are_left_to_the_networks_with_a_warning(brief):
    values, labels = np.random.default_rng(0).random((60, 7 * 10 * 2)), np.zeros(60, dtype=int)
    data = Environments(values, labels, labels[:0], image=(7, 10, 2))
    result = fit(data, FitOptions(factors=2, style=1), brief)
    assert not result.identified and "500 pictures" in result.warnings[-1]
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
