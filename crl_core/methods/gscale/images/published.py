"""GSCALE-I on pictures as Varici et al. state it (Section 7.5): two autoencoders, and classifiers for scores.

The networks are smaller than those of their Tables 18 to 20, so that a CPU can train them.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from crl_core.arrays import Index, Stack
from crl_core.fits import Fit, FitOptions
from crl_core.methods.gscale import published
from crl_core.methods.gscale.checks import complete
from crl_core.methods.gscale.coders import WIDTH
from crl_core.methods.gscale.coordinates import find_chart
from crl_core.methods.gscale.differences import POINTS, Scores
from crl_core.methods.gscale.images.coder import ImageCoder
from crl_core.methods.gscale.images.samples import Album
from crl_core.neural.convolutional import Encoder
from crl_core.neural.descent import Schedule, seeded, train
from crl_core.neural.training import Training

# The paper's: the first bottleneck, the passes over the pictures, and Adam's settings for the autoencoder.
CODES = 64
AUTOENCODER_EPOCHS, CLASSIFIER_EPOCHS = 100, 10
LEARNING_RATE, WEIGHT_DECAY = 1e-3, 0.01
BATCH, ROUNDS = 64, 5

TWO_STEPS = (
    "A convolutional autoencoder first reduced the pictures to {0} values, and convolutional classifiers "
    "gave their score differences."
)


def fit(album: Album, node: Index, options: FitOptions, training: Training) -> Fit:
    """Algorithm 3 on the codes of a first autoencoder, which knows nothing of the interventions."""
    first = _autoencoder(album, max(CODES, int(node.max()) + 1), training)
    with torch.no_grad():
        codes = album.labelled(album.through(first.to_codes), node)
    chart = find_chart(codes, False)
    located = chart.locate(codes)
    rows = np.random.default_rng(training.seed).permutation(
        np.flatnonzero(codes.environment == codes.present[0])
    )
    differences = _score_differences(album, first, node, torch.as_tensor(rows[:POINTS]), training)
    scores = Scores(located.values[rows[:POINTS]], differences @ chart.axes.T, node)
    second = published.estimate_encoder(chart, scores, 0, WIDTH, training)
    latents = second.finished(located)
    result = published.conclude(second, scores, latents, options, complete(latents, located))
    return replace(
        result,
        network=first.frozen(result.network),
        method=f"{TWO_STEPS.format(first.codes)} {result.method}",
    )


def pulled_back(coder: ImageCoder, log_ratio: nn.Module, pictures: Tensor) -> Tensor:
    """J' grad log_ratio, for the decoder's Jacobian J: the score difference of the codes (Lemma 2)."""
    x, codes = pictures.clone().requires_grad_(), coder.to_codes(pictures).detach().requires_grad_()
    (difference,) = torch.autograd.grad(log_ratio((x - coder.mean) / coder.spread).sum(), x)
    return torch.autograd.grad(coder.to_pictures(codes), codes, difference)[0]


def _autoencoder(album: Album, codes: int, training: Training) -> ImageCoder:
    """It learns from the observational pictures, or from the first environment's if there are none."""
    with seeded(training.seed):
        coder = ImageCoder.starting(album, codes)

    def loss(rows: Tensor) -> Tensor:
        return album.through(lambda x: coder.errors(coder.to_codes(x), x), rows).mean()

    among = album.labels.present[:1]
    schedule = _schedule(AUTOENCODER_EPOCHS * album.labels.counts[among].sum())
    train("first autoencoder", coder, album.objective(loss, BATCH, among), schedule, training)
    return coder


def _score_differences(
    album: Album, coder: ImageCoder, node: Index, rows: Tensor, training: Training
) -> Stack:
    """(rows, m + 1, codes). A node's first environment meets the controls, and its others meet it."""
    reference = album.labels.present[0]
    differences = np.zeros((len(rows), len(node) + 1, coder.codes))
    for m in album.labels.present[1:]:
        leader = np.argmax(node == node[m - 1]) + 1
        other = reference if m == leader else leader
        log_ratio = _classifier(album, coder, np.array([m, other]), training)
        found = album.through(partial(pulled_back, coder, log_ratio), rows)
        differences[:, m] = differences[:, other] + found.cpu().numpy()
    return differences


def _classifier(album: Album, coder: ImageCoder, among: Index, training: Training) -> Encoder:
    """On balanced batches, the best logit is the log ratio of the first environment to the second."""
    with seeded(training.seed + int(among[0])):
        network = Encoder(album.shape, 1).to(album.device)

    def loss(rows: Tensor) -> Tensor:
        first, second = album.through(lambda x: network((x - coder.mean) / coder.spread), rows)
        return (nn.functional.softplus(-first) + nn.functional.softplus(second)).mean() / 2

    schedule = _schedule(CLASSIFIER_EPOCHS * album.labels.counts[among].sum())
    train(f"density ratio {among[0]}", network, album.objective(loss, BATCH, among), schedule, training)
    return network


def _schedule(pictures: int) -> Schedule:
    steps = -(-int(pictures) // (BATCH * ROUNDS))
    return Schedule(LEARNING_RATE, steps, anneal=ROUNDS, weight_decay=WEIGHT_DECAY)
