"""CLIMB's default, for vectors and pictures alike: find coordinates, and then the noise by the learned flows.

Only a sparse decoder fixes the factors, and only then is a graph sought.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy.linalg import block_diag

from crl_core.arrays import Matrix, Stack
from crl_core.environments import Environments
from crl_core.fits import Fit, FitOptions
from crl_core.methods.climb.conclusions import Conclusion, Coordinates, as_fit
from crl_core.methods.climb.coordinates import START_ROWS, learn_coordinates, turn
from crl_core.methods.climb.images.first_factors import FEWEST
from crl_core.methods.climb.images.start import read_coordinates
from crl_core.methods.climb.model import Climb
from crl_core.methods.climb.noise import find_noise
from crl_core.methods.climb.phases import Learner, assemble, train_mechanisms
from crl_core.methods.climb.search import MOST_BENT
from crl_core.methods.climb.structure import choose_graph
from crl_core.methods.climb.unmixing import leakage, slopes, sparse_rotation
from crl_core.neural.descent import as_array
from crl_core.neural.training import Training

# The decoder's slopes are averaged over about this many values.
SLOPE_VALUES = 2**21
# A feature is evidence of sparsity only if the factors explain this share of its variance.
LEAST_EXPLAINED = 0.1
# With fewer rows for each of the n + 1 components, the edges' tests do not hold their error rate.
TESTED_ROWS = 200
LEARNED = "The coordinates are a convolutional encoder's."
UNREAD = (
    f"the pictures' parts and appearance do not give as many coordinates as there are factors, or there are "
    f"under {FEWEST} pictures that differ, and an encoder alone bends its coordinates too much"
)


def fit(samples: Sequence[tuple[Environments, Training]], options: FitOptions, rows: int) -> list[Fit]:
    """A fit of each sample. Their networks train as one batch. rows: of the data that they come from."""
    by_number = read_coordinates(samples, options)
    left = {
        i: assemble(data, options, own, "full") for i, (data, own) in enumerate(samples) if i not in by_number
    }
    for (i, learner), learned in zip(left.items(), learn_coordinates(list(left.values())), strict=True):
        by_number[i] = learner, _rotated(learner, samples[i][0], *learned)
    found = [by_number[i] for i in range(len(samples))]
    verdicts = [_conclude(*each, options.fdr, rows) for each in found]
    learners = [learner for learner, _ in found]
    # The search's flows are affine, and read every earlier factor.
    unfinished = [
        each for each, it in zip(learners, verdicts, strict=True) if it.structure or options.flow != "affine"
    ]
    if unfinished:
        train_mechanisms(unfinished)
    fits = []
    for learner, (data, _), verdict in zip(learners, samples, verdicts, strict=True):
        evidence = verdict.coordinates.evidence
        method = f"CLIMB (Kori et al.) was fitted in phases, with {options.flow} flows. {evidence}"
        result = as_fit(learner.model, data, verdict.tests, verdict.recovery, verdict.guarantee, method)
        fits.append(replace(result, warnings=[*verdict.warnings, *result.warnings]))
    return fits


def _rotated(learner: Learner, data: Environments, latents: Matrix, settled: bool) -> Coordinates:
    """Learned coordinates, turned to the factors if the decoder is sparse enough. Pixels never are."""
    model, n = learner.model, learner.model.factors
    if data.image:
        return Coordinates("noise", LEARNED, flaw=UNREAD)
    grams = _slope_grams(model, data, latents[learner.split.order])
    rotation = sparse_rotation(grams, learner.rng)
    if not rotation.supported:
        return Coordinates("noise", rotation.evidence, settled)
    rows = rotation.rows / (latents[:, :n] @ rotation.rows.T).std(axis=0)[:, None]
    turn(model, block_diag(rows, np.eye(model.width - n)), latents)
    if np.isinf(leaks := leakage(grams, rows)).any():
        return Coordinates("readings", replace(rotation, separated=False).evidence, settled)
    return Coordinates("factors", rotation.evidence, settled, leaks)


def _conclude(learner: Learner, coordinates: Coordinates, fdr: float, rows: int) -> Conclusion:
    """Fit the flows, and test their edges where the factors are identified."""
    model, order = learner.model, learner.split.order
    labels = None if learner.labels is None else learner.labels[order]
    noise = find_noise(
        model, learner.centres()[order, : model.factors], labels, coordinates.known, learner.rng
    )
    untested = ""
    if rows < (needed := TESTED_ROWS * (model.factors + 1)):
        untested = f"its tests hold their error rate only with {needed:,} samples or more"
    if model.factors > MOST_BENT:
        untested = f"beyond {MOST_BENT} factors the flows are linear, and a bent mechanism would mislead them"
    if coordinates.leaks is None or untested:
        return Conclusion(coordinates, noise, None, untested)
    structure = choose_graph(noise, coordinates.leaks, labels is not None, fdr, learner.rng)
    assert model.chart
    model.chart.graph.copy_(model.on_device(structure.tests.graph))
    model.graph.copy_(model.on_device(structure.called))
    return Conclusion(coordinates, noise, structure)


def _slope_grams(model: Climb, data: Environments, latents: Matrix) -> Stack:
    """Each well-explained feature's mean outer product of slopes, (features, n, n). latents: shuffled."""
    sample = model.on_device(latents[: min(START_ROWS, SLOPE_VALUES // data.values.shape[1] + 100)])
    jacobian = slopes(lambda each: model.coder.restore(model.generate(each)), sample, model.factors)
    grams = as_array(torch.einsum("rji,rjk->jik", jacobian, jacobian)) / len(sample)
    covariance = np.atleast_2d(np.cov(latents[:, : model.factors].T))
    explained = np.tensordot(grams, covariance, 2) > LEAST_EXPLAINED * data.values.var(axis=0)
    return grams[explained & (np.ptp(data.values, axis=0) > 0)]
