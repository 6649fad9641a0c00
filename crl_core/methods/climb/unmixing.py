"""The noise u: the coordinates in which every component of the mixture has independent entries."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import eigh
from scipy.optimize import minimize

from crl_core.arrays import Matrix, Vector
from crl_core.methods.climb.mixtures import Mixture

# Of L-BFGS, which needs a few tens here.
MOST_STEPS = 200


def diagonalise(mixture: Mixture) -> Matrix:
    """Rows (n, n) under which all the components' covariances are most nearly diagonal (Pham 2001)."""
    covariances = mixture.covariances
    # If any rows do the job exactly, they are the eigenvectors of this pair of matrices.
    contrast = np.tensordot(mixture.weights, covariances @ np.linalg.solve(mixture.pooled, covariances), 1)
    start = eigh(contrast, mixture.pooled)[1].T
    white = mixture.project(start)
    return best_rows(lambda rows: diagonality_loss(rows, white), np.eye(len(start))) @ start


def diagonality_loss(rows: Matrix, mixture: Mixture) -> tuple[float, Matrix]:
    """sum_k weight_k sum_i log(w_i' S_k w_i) / 2 - log |det W|, and its gradient.

    Up to a constant this is minus the log likelihood of a row, if W x is diagonal in each component.
    """
    pulled = rows @ mixture.covariances
    variances = (pulled * rows).sum(axis=2)
    loss = mixture.weights @ np.log(variances).sum(axis=1) / 2 - np.linalg.slogdet(rows)[1]
    return float(loss), np.tensordot(mixture.weights, pulled / variances[:, :, None], 1) - np.linalg.inv(
        rows
    ).T


def best_rows(loss: Callable[[Matrix], tuple[float, Matrix]], start: Matrix) -> Matrix:
    """A local minimum, with unit rows, of a loss that gives its gradient and ignores the rows' lengths."""

    def flat_loss(flat: Vector) -> tuple[float, Vector]:
        value, gradient = loss(flat.reshape(start.shape))
        return value, gradient.ravel()

    found = minimize(flat_loss, start.ravel(), jac=True, method="L-BFGS-B", options={"maxiter": MOST_STEPS})
    rows = found.x.reshape(start.shape)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def rotation_errors(mixture: Mixture, rows: int) -> Matrix:
    """A rough standard error (n, n), in radians, of the rotation between each two diagonalised coordinates.

    A row's information about it is a_ij a_ji - 1, with a_ij the mean over components of the ratio of their
    variances. That is 0 if the ratio never changes, against the paper's assumption 4. Correlations that are
    left in the components show noise or misfit, and count the rows down to as many as would leave them.
    """
    (k, n), variances = mixture.means.shape, mixture.variances
    squares = np.tensordot(
        mixture.weights, mixture.covariances**2 / variances[:, None] / variances[..., None], 1
    )
    left = (squares.sum() - n) / max(n * (n - 1) * (k - 2), 1)
    ratios = np.einsum("k,ki,kj->ij", mixture.weights, 1 / variances, variances)
    # Sampling alone gives each component's log ratio a variance of 4 k / rows.
    information = (ratios * ratios.T - 1) / max(left, 1 / rows) - 4 * (k - 1)
    errors = 1 / np.sqrt(information.clip(min=np.finfo(float).eps))
    return errors * (1 - np.eye(n))


def divergences(mixture: Mixture) -> Vector:
    """How much each coordinate tells the components apart: log sd overall, less its mean within them."""
    offsets = mixture.means - mixture.weights @ mixture.means
    total = mixture.weights @ (mixture.variances + offsets**2)
    return (np.log(total) - mixture.weights @ np.log(mixture.variances)) / 2
