"""Gaussian mixtures with full covariances, by EM."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp, softmax

from crl_core.arrays import Index, Matrix, Stack, Vector

# Each covariance is drawn towards the pooled one as if by this many rows, so that a rare label has one.
PRIOR_ROWS = 10.0
# No component is narrower than this share of the total variance, which keeps the likelihood bounded.
FLOOR = 1e-3
# Restarts run side by side for a few sweeps, on a sample, and the best is run on.
RESTARTS, RESTART_SWEEPS, RESTART_ROWS = 8, 20, 1000
SWEEPS, TOLERANCE, MOST_ROWS = 60, 5e-4, 5000


@dataclass(frozen=True)
class Mixture:
    """weights: (k,). means: (k, n). covariances: (k, n, n). Leading axes, if any, are restarts."""

    weights: Vector
    means: Matrix
    covariances: Stack

    @property
    def variances(self) -> Matrix:
        """(k, n)."""
        return np.diagonal(self.covariances, axis1=-2, axis2=-1)

    @property
    def pooled(self) -> Matrix:
        """The mean covariance within a component, (n, n)."""
        return np.tensordot(self.weights, self.covariances, 1)

    def project(self, rows: Matrix) -> Mixture:
        """The mixture of `rows @ x`."""
        return Mixture(self.weights, self.means @ rows.T, rows @ self.covariances @ rows.T)

    def log_joint(self, points: Matrix) -> Matrix:
        """log p(x, component), (k, rows)."""
        roots = np.linalg.inv(np.linalg.cholesky(self.covariances))
        white = roots @ points.T - roots @ self.means[..., None]
        volumes = np.log(np.diagonal(roots, axis1=-2, axis2=-1) / np.sqrt(2 * np.pi)).sum(axis=-1)
        return (np.log(self.weights) + volumes)[..., None] - np.einsum("...ir,...ir->...r", white, white) / 2

    def log_likelihood(self, points: Matrix) -> Vector:
        """The mean over the rows, for each restart."""
        return logsumexp(self.log_joint(points), axis=-2).mean(axis=-1)

    def memberships(self, points: Matrix, labels: Index | None = None) -> Matrix:
        """Each row's share in each component, (k, rows): its label's alone, if it has one."""
        return softmax(self.log_joint(points), axis=-2) if labels is None else _indicators(labels)


def weighted_mixture(points: Matrix, memberships: Matrix) -> Mixture:
    """The M step: each component's share, mean and covariance. points: (rows, n). memberships: (k, rows)."""
    counts = memberships.sum(axis=-1) + np.finfo(float).eps
    weights, means = counts / len(points), memberships @ points / counts[..., None]
    squares = np.array([(points.T * shares) @ points for shares in memberships.reshape(-1, len(points))])
    scatter = squares.reshape(*means.shape, -1) - np.einsum("...,...i,...j->...ij", counts, means, means)
    pooled = scatter.sum(axis=-3, keepdims=True) / len(points)
    covariances = (scatter + PRIOR_ROWS * pooled) / (counts + PRIOR_ROWS)[..., None, None]
    return Mixture(weights, means, covariances + FLOOR * np.diag(points.var(axis=0)))


def fit_mixture(
    points: Matrix,
    components: int,
    labels: Index | None,
    rng: np.random.Generator,
    guess: Matrix | None = None,
) -> Mixture:
    """The labels' moments, or else the best of several runs of EM. The points should be roughly white.

    guess: memberships (k, rows) from an earlier fit, which then competes with the restarts.
    """
    if labels is not None:
        return weighted_mixture(points, _indicators(labels))
    sample = rng.permutation(points)[:MOST_ROWS]
    few = sample[:RESTART_ROWS]
    starts = np.array([_scattered(few, components, rng) for _ in range(RESTARTS)])
    runs = _improve(weighted_mixture(few, starts), few, RESTART_SWEEPS)
    best = runs.log_likelihood(sample).argmax()
    rivals = [Mixture(runs.weights[best], runs.means[best], runs.covariances[best])]
    rivals += [] if guess is None else [weighted_mixture(points, guess)]
    return max(
        (_improve(each, sample, SWEEPS) for each in rivals), key=lambda m: m.log_likelihood(sample).item()
    )


def _improve(mixture: Mixture, points: Matrix, sweeps: int) -> Mixture:
    """EM, until the means stand still."""
    for _ in range(sweeps):
        previous, mixture = mixture, weighted_mixture(points, mixture.memberships(points))
        if np.abs(mixture.means - previous.means).mean() < TOLERANCE:
            break
    return mixture


def _indicators(labels: Index) -> Matrix:
    return (labels == np.arange(labels.max() + 1)[:, None]).astype(float)


def _scattered(points: Matrix, components: int, rng: np.random.Generator) -> Matrix:
    """Soft memberships around centres that are drawn as in k-means++."""
    distances = [((points - points[rng.integers(len(points))]) ** 2).sum(axis=1)]
    while len(distances) < components:
        nearest = np.min(distances, axis=0) + np.finfo(float).eps
        distances.append(((points - rng.choice(points, p=nearest / nearest.sum())) ** 2).sum(axis=1))
    return softmax(-np.array(distances), axis=0)
