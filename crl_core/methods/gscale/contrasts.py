"""How two samples differ: along which direction most, and by how much in all others."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import eigh
from scipy.special import expit, log_expit, rel_entr

from crl_core.arrays import Matrix, Vector

# In white coordinates. It keeps a covariance invertible.
FLOOR = 1e-6
# The log ratio is fitted as a quadratic in at most this many directions, with this many samples a term.
MOST_DIRECTIONS, SAMPLES_PER_TERM = 10, 20
# Newton's steps of that logistic regression, and its penalty in nats, which matters if the samples separate.
STEPS, PENALTY = 6, 1.0
# The curvature's direction is kept unless another gains this much more: a close child gains nearly as much.
PREFERENCE = 1.1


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
