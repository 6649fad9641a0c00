import numpy as np
import torch

from crl_core.methods.climb.images.first_factors import find_start
from crl_core.methods.climb.images.method import collages
from crl_core.metrics import match_latents
from crl_core.simulation.digits import morphomnist


def test_appearance_is_read_whatever_the_layout_and_collages_shuffle_it(strokes):
    scenes = morphomnist(0, strokes, 600, 24, colour=True)
    start = find_start(scenes.values, scenes.image, 3, seed=0)
    _, partners, correlations = match_latents(
        scenes.factors, start.reader(torch.tensor(scenes.values)).numpy()
    )
    assert [start.names[i] for i in partners] == ["pattern", "contrast", "colour"] and not start.whole
    assert correlations.min() > 0.94
    mixed = start.reader(collages(scenes.values, 200, start.reader, start.cells, np.random.default_rng(0)))
    assert abs(np.corrcoef(mixed.T)[0, 2]) < 0.3


def test_contrast_that_only_repeats_the_pattern_is_no_second_factor(strokes):
    power = np.random.default_rng(0).uniform(-1.5, 1.5, (len(strokes), 1, 1))
    pictures = strokes[:, 2:-2, 2:-2] ** np.exp(power)
    assert find_start(pictures.reshape(len(strokes), -1), (24, 24, 1), 2, seed=0).names == ["pattern"]


def test_noise_shows_no_factor():
    assert find_start(np.random.default_rng(0).random((500, 64)), (8, 8, 1), 2, seed=0).names == []
