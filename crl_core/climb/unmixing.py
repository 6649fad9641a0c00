"""The noise u: the linear readout under which every component of the mixture has independent coordinates.

Let features f lie on a surface with tangents T = df/dh. The density of u = W f on that surface is
mixture(W f) |det W T|. With the mixture profiled out, minus its log is

    sum_k weight_k sum_i log(w_i' S_k w_i) / 2  -  mean log |det W T|,

with S_k a component's covariance of f. Where f is h itself this is Pham's joint diagonalisation. With more
features than latents it also undoes the bends that an autoencoder leaves in h.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import eigh
from scipy.optimize import minimize

from crl_core.arrays import Index, Matrix, Stack
from crl_core.climb.mixtures import Mixture, weighted_mixture

# Added to T T' in whitened features, so that a fold of the surface is no barrier to the optimiser.
THICKNESS = 1e-3
# The memberships and the readout are improved in turn.
ALTERNATIONS, STEPS, SWEEPS = 6, 12, 5


@dataclass(frozen=True)
class Readout:
    """u = rows @ (features - centre), with unit variance; and the diagonal mixture that u follows."""

    rows: Matrix
    centre: Matrix
    mixture: Mixture


def diagonalise(mixture: Mixture) -> Matrix:
    """Rows (n, n) under which the components' covariances are most nearly diagonal, all at once."""
    pooled = np.tensordot(mixture.weights, mixture.covariances, 1)
    # This has the sought rows as eigenvectors if any rows do the job exactly.
    contrast = np.tensordot(
        mixture.weights, mixture.covariances @ np.linalg.solve(pooled, mixture.covariances), 1
    )
    start = eigh(contrast, pooled)[1].T
    return _descend(np.eye(len(start)), mixture.project(start), np.eye(len(start))[None], 200) @ start


def straighten(
    features: Matrix, tangents: Stack, start: Matrix, memberships: Matrix, labels: Index | None
) -> Readout:
    """The best readout of features (rows, f), from one that imitates `start` (rows, n).

    tangents: (some rows, f, n). memberships: (k, rows), a first guess.
    """
    centre = features.mean(axis=0)
    spectrum, axes = np.linalg.eigh(np.atleast_2d(np.cov(features, rowvar=False)))
    whiten = (axes / np.sqrt(spectrum.clip(min=0) + 1e-6 * spectrum[-1])).T
    white, tangents = (features - centre) @ whiten.T, whiten @ tangents
    rows = start.T @ white / len(white)
    for _ in range(ALTERNATIONS):
        rows = _descend(rows, weighted_mixture(white, memberships), tangents, STEPS)
        noise = white @ rows.T
        for _ in range(SWEEPS):
            mixture = weighted_mixture(noise, memberships).diagonal()
            memberships = mixture.memberships(noise, labels)
    return Readout(rows @ whiten, centre, mixture)


def profile_loss(rows: Matrix, mixture: Mixture, tangents: Stack) -> tuple[float, Matrix]:
    """The loss at the top of this file, and its gradient."""
    pulled = rows @ mixture.covariances
    variances = (pulled * rows).sum(axis=2)
    images = rows @ tangents
    grams = images @ images.transpose(0, 2, 1) + THICKNESS * rows @ rows.T
    inverses = np.linalg.inv(grams)
    loss = mixture.weights @ np.log(variances).sum(axis=1) - np.linalg.slogdet(grams)[1].mean()
    spread = np.tensordot(mixture.weights, pulled / variances[:, :, None], 1)
    volume = np.tensordot(inverses @ images, tangents, ([0, 2], [0, 2])) / len(tangents)
    return float(loss / 2), spread - volume - THICKNESS * inverses.mean(axis=0) @ rows


def _descend(rows: Matrix, mixture: Mixture, tangents: Stack, steps: int) -> Matrix:
    def loss(flat: Matrix) -> tuple[float, Matrix]:
        value, gradient = profile_loss(flat.reshape(rows.shape), mixture, tangents)
        return value, gradient.ravel()

    found = minimize(loss, rows.ravel(), jac=True, method="L-BFGS-B", options={"maxiter": steps})
    best = found.x.reshape(rows.shape)
    return best / np.linalg.norm(best, axis=1, keepdims=True)
