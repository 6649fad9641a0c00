"""Closed-form EM for the responder model: the joint fit's start, and each cell's probability after it."""

from dataclasses import replace

import numpy as np
from scipy.special import logit

from crl_core.arrays import Index, Matrix, Vector
from crl_core.responders.model import (
    ESCAPING_PRIOR,
    RESPONDING_PRIOR,
    SHARPNESS_PRECISION,
    Likelihood,
    Mechanisms,
    cell_terms,
)

# Sweeps of EM that separate responders from escapers before everything is fitted jointly.
STARTING_SWEEPS = 12
STARTING_FRACTION = 0.7
# With the programs fixed a sweep is cheap, and a weak perturbation's fraction needs many.
FINAL_SWEEPS = 100
# The least variance of a new mechanism, against 1 for the old; a few cells could otherwise be fitted exactly.
MIN_VARIANCE = 0.01


def _own_step(model: Mechanisms, which: Index, read: Vector, probability: Vector) -> Mechanisms:
    """Each perturbation's best sharpness, shift and fraction, given `read = h . x` and who responded."""
    cells = np.bincount(which)
    responders = np.bincount(which, probability)
    centre = np.bincount(which, probability * read) / (responders + np.finfo(float).eps)
    squares = np.bincount(which, probability * (read - centre[which]) ** 2)
    sharpness = np.sqrt((responders + SHARPNESS_PRECISION) / (squares + SHARPNESS_PRECISION))
    fraction = (responders + RESPONDING_PRIOR) / (cells + RESPONDING_PRIOR + ESCAPING_PRIOR)
    return replace(model, log_sharpness=np.log(sharpness), shift=sharpness * centre, log_odds=logit(fraction))


def responses(
    model: Mechanisms, node: Index, which: Index, old: Vector, read: Vector
) -> tuple[Vector, Vector]:
    """With the programs held fixed, each perturbation's responder fraction and each cell's probability.

    The perturbations need not be those that the model was fitted on. node: (perturbations,), their
    programs. which: (cells,), each cell's perturbation. old, read: (cells,), from `Mechanisms.project`.
    """
    probability = np.full(len(which), STARTING_FRACTION)
    for _ in range(FINAL_SWEEPS):
        model = _own_step(model, which, read, probability)
        probability = cell_terms(model, node, which, old, read).probability
    return np.bincount(which, probability) / np.bincount(which), probability


def changed_direction(x: Matrix, which: Index, weight: Vector) -> Vector:
    """The unit `a` along which white controls must change to explain the weighted cells best.

    It maximises `a' S a + log a' C^-1 a`, with S their second moment and C their covariance within
    perturbations, from the best of S's and C's extreme axes. So a change of variance alone is found too.
    """
    k, sizes = x.shape[1], np.bincount(which, weight) + np.finfo(float).eps
    sums = np.array([np.bincount(which, weight * column) for column in x.T])
    second = (x.T * weight @ x + k * np.eye(k)) / (weight.sum() + k)
    precision = np.linalg.inv(second - sums / sizes @ sums.T / (weight.sum() + k))
    starts = np.array([np.linalg.eigh(matrix)[1][:, -1] for matrix in (second, precision)])
    for _ in range(STARTING_SWEEPS):
        sharp = starts @ precision
        starts = starts @ second + sharp / (sharp * starts).sum(axis=1, keepdims=True)
        starts /= np.linalg.norm(starts, axis=1, keepdims=True)
    gain = (starts @ second * starts).sum(axis=1) + np.log((starts @ precision * starts).sum(axis=1))
    return starts[gain.argmax()]


def _start_program(x: Matrix, which: Index) -> Mechanisms:
    """EM for one program with the controls held at white. which: (cells,), its perturbations from 0."""
    k, probability = x.shape[1], np.full(len(x), STARTING_FRACTION)
    node, log_sharpness = np.zeros(which.max() + 1, int), np.zeros(which.max() + 1)
    for _ in range(STARTING_SWEEPS):
        a = changed_direction(x, which, probability)
        old, weight = x @ a, probability * np.exp(2 * log_sharpness)[which]
        table = np.column_stack([x - np.outer(old, a), old])
        sums = np.array([np.bincount(which, probability * column) for column in table.T])
        table -= (sums / (np.bincount(which, probability) + np.finfo(float).eps)).T[which]
        products = table.T * weight @ table
        h = a - np.linalg.solve(products[:k, :k] + np.eye(k), products[:k, k])
        h /= np.sqrt(np.average((table @ np.r_[h - a, 1]) ** 2, weights=probability) + MIN_VARIANCE)
        model = Mechanisms(np.zeros(k), np.eye(k), a[None], h[None], *np.zeros((3, len(node))))
        model = _own_step(model, which, x @ h, probability)
        log_sharpness = model.log_sharpness
        probability = cell_terms(model, node, which, old, x @ h).probability
    return model


def starting_mechanisms(likelihood: Likelihood) -> Mechanisms:
    """Fit each program apart, with the controls held at white."""
    k, own = len(likelihood.total), np.zeros((3, len(likelihood.node)))
    directions, readings = [], []
    for i, perturbation in enumerate(np.split(likelihood.perturbation, likelihood.ends)):
        members = np.flatnonzero(likelihood.node == i)
        part = _start_program(likelihood.blocks[i], np.searchsorted(members, perturbation))
        own[:, members] = part.log_sharpness, part.shift, part.log_odds
        directions.append(part.direction[0])
        readings.append(part.reading[0])
    return Mechanisms(np.zeros(k), np.eye(k), np.array(directions), np.array(readings), *own)
