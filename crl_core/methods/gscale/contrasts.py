"""How two samples differ, and so where the encoder starts: along the direction in which they differ most."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy.linalg import eigh, null_space
from scipy.special import expit, log_expit, rel_entr

from crl_core.arrays import Matrix, Stack, Vector
from crl_core.environments import Environments
from crl_core.fits import FitOptions
from crl_core.responders.fitting import refine

# In white coordinates. It keeps a covariance invertible.
FLOOR = 1e-6
# The log ratio is fitted as a quadratic in at most this many directions, with this many samples a term.
MOST_DIRECTIONS, SAMPLES_PER_TERM = 10, 20
# Newton's steps of that logistic regression, and its penalty in nats, which matters if the samples separate.
STEPS, PENALTY = 6, 1.0
# The curvature's direction is kept unless another gains this much more: a close child gains nearly as much.
PREFERENCE = 1.1
# Two environments differ if they gain this many nats for each coordinate; sampling alone gains about one.
CLEAR_GAIN = 10.0
# Of a node's environments the first few are compared, on so many samples of each.
COMPARED, START_SAMPLES = 4, 20_000
# In white coordinates. It keeps a row short when an intervention holds its variable constant.
LEAST_VARIANCE = 1e-3


@dataclass(frozen=True)
class Contrast:
    """gain: the nats by which `direction` (k,) tells the samples apart. rest: those that the others add."""

    direction: Vector
    gain: float
    rest: float


def contrast(first: Matrix, second: Matrix) -> Contrast:
    """Fit the log ratio of two samples (cells, k) as a quadratic, and find the direction that tells most.

    For two Gaussian hard interventions on one node behind a linear mixing, the log ratio is a quadratic in
    that node alone, whatever the other mechanisms. Covariances would mislead: a descendant that is far from
    Gaussian can seem to differ more than the node itself.
    """
    rows, labels = _changing_rows(first, second), np.repeat([1.0, 0.0], [len(first), len(second)])
    x = np.r_[first, second] @ rows.T
    x -= x.mean(axis=0)
    slope, curvature, total = _quadratic_logit(x, labels)
    spectrum, axes = np.linalg.eigh(curvature)
    candidates = np.array([axes[:, np.abs(spectrum).argmax()], slope + FLOOR, np.eye(len(slope))[0]])
    candidates /= np.linalg.norm(candidates, axis=1, keepdims=True)
    gains = np.array([_quadratic_logit(x @ candidate[:, None], labels)[2] for candidate in candidates])
    best = np.argmax(gains * [PREFERENCE, 1, 1])
    return Contrast(candidates[best] @ rows, max(gains[best], 0.0), max(total - gains[best], 0.0))


def _changing_rows(first: Matrix, second: Matrix) -> Matrix:
    """White rows: the discriminant of the means, then the directions whose variances differ most."""
    k, cells = first.shape[1], len(first) + len(second)
    one, other = (np.atleast_2d(np.cov(x.T)) + FLOOR * np.eye(k) for x in (first, second))
    pooled = (len(first) * one + len(second) * other) / cells
    ratios, axes = eigh(
        *((len(x) * c + k * pooled) / (len(x) + k) for x, c in ((first, one), (second, other)))
    )
    size = int(np.clip(np.sqrt(2 * cells / SAMPLES_PER_TERM) - 1, 2, MOST_DIRECTIONS))
    discriminant = np.linalg.solve(pooled, first.mean(axis=0) - second.mean(axis=0))
    changing = axes[:, np.argsort(-np.abs(np.log(ratios)))]
    root = np.linalg.cholesky(pooled).T
    whitened = np.linalg.qr(root @ np.c_[discriminant, changing[:, : size - 1]]).Q
    return np.linalg.solve(root, whitened).T


def _quadratic_logit(x: Matrix, labels: Vector) -> tuple[Vector, Matrix, float]:
    """The slope (k,) and curvature (k, k) of a logistic regression, and its gain by Akaike's criterion."""
    k, (left, right) = x.shape[1], np.triu_indices(x.shape[1])
    features = np.vstack([np.ones(len(x)), x.T, x.T[left] * x.T[right]])
    coefficients, signs = np.zeros(len(features)), 2 * labels - 1

    def fit(coefficients: Vector) -> float:
        return float(
            log_expit(signs * (coefficients @ features)).sum() - PENALTY * coefficients @ coefficients / 2
        )

    reached = fit(coefficients)
    for _ in range(STEPS):
        chance = expit(coefficients @ features)
        weighted = features * np.sqrt(chance * (1 - chance))
        information = weighted @ weighted.T + PENALTY * np.eye(len(features))
        step = np.linalg.solve(information, features @ (labels - chance) - PENALTY * coefficients)
        while (proposed := fit(coefficients + step)) < reached - FLOOR:
            step /= 2
        coefficients, reached = coefficients + step, proposed
    curvature = np.zeros((k, k))
    curvature[left, right] = coefficients[1 + k :]
    null = rel_entr(np.array([labels.sum(), (1 - labels).sum()]), len(labels)).sum()
    return coefficients[1 : 1 + k], curvature + curvature.T, reached - null - len(features) / 2


def starting_rows(data: Environments) -> Matrix:
    """One row for each node, (n, k), scaled to unit variance where the node is intervened on.

    Two hard interventions on a node differ along that node alone. A node without two that clearly differ is
    set against the observational samples instead. data: white.
    """
    data, rows = data.capped(START_SAMPLES, np.random.default_rng(0)), []
    for node in range(data.nodes):
        own = [data.samples(m + 1) for m in np.flatnonzero(data.node == node)]
        pairs = [contrast(first, second) for first, second in combinations(own[:COMPARED], 2)]
        if not (clear := [pair for pair in pairs if pair.gain > CLEAR_GAIN * len(pair.direction)]):
            clear = [contrast(np.concatenate(own), data.samples(0))] if data.counts[0] else pairs
        rows.append(max(clear, key=lambda pair: pair.gain).direction)
    return _scaled(data, np.array(rows))


def score_rows(data: Environments, changes: Stack) -> Matrix:
    """The same from each node's score change (cells, n, k), which lies along the node's row."""
    return _scaled(data, np.linalg.eigh(np.einsum("cnk,cnl->nkl", changes, changes))[1][..., -1])


def responder_rows(data: Environments, options: FitOptions) -> Matrix:
    """The same from the linear model of screens, for data with `noise`.

    Its likelihood allows for noise and for cells that escape, which mislead a contrast of two samples.
    """
    return _scaled(data, refine(data, options).encoder)


def with_hidden(rows: Matrix, hidden: int) -> Matrix:
    """`rows`, then `hidden` directions that they leave out, as near to the leading coordinates as can be."""
    rest = null_space(rows)
    leading = np.linalg.eigh(rest.T * np.arange(len(rest)) @ rest)[1][:, :hidden]
    return np.vstack([rows, (rest @ leading).T])


def _scaled(data: Environments, rows: Matrix) -> Matrix:
    acts = np.r_[-1, data.node][data.environment]
    variances = np.array([(data.values[acts == node] @ row).var() for node, row in enumerate(rows)])
    return rows / np.sqrt(np.maximum(variances, LEAST_VARIANCE * (rows**2).sum(axis=1)))[:, None]
