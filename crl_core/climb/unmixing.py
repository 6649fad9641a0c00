"""The noise u: the coordinates in which every component of the mixture has independent entries."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import eigh
from scipy.optimize import minimize

from crl_core.arrays import Matrix, Vector
from crl_core.climb.mixtures import Mixture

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
    """A local minimum, with rows of unit length, of a loss that gives its gradient and ignores their lengths."""

    def flat_loss(flat: Vector) -> tuple[float, Vector]:
        value, gradient = loss(flat.reshape(start.shape))
        return value, gradient.ravel()

    found = minimize(flat_loss, start.ravel(), jac=True, method="L-BFGS-B", options={"maxiter": MOST_STEPS})
    rows = found.x.reshape(start.shape)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def rotation_errors(mixture: Mixture, rows: int) -> Matrix:
    """The standard error (n, n), in radians, of a rotation between each two coordinates of a diagonal mixture.

    It is infinite where their variances keep one ratio in all components, against the paper's assumption 4.
    The information about mixing j into i and i into j is rows [[a_ij, 1], [1, a_ji]], with a_ij the mean
    ratio of variances. Each ratio is first relieved of what sampling alone adds to it.
    """
    ratios = np.einsum("k,ki,kj->ij", mixture.weights, 1 / mixture.variances, mixture.variances)
    information = rows * (ratios * ratios.T - 1) - 4 * (len(mixture.weights) - 1)
    with np.errstate(divide="ignore"):
        errors = 1 / np.sqrt(information.clip(min=0))
    np.fill_diagonal(errors, 0)
    return errors


def divergences(mixture: Mixture) -> Vector:
    """How much each coordinate tells the components apart: log sd overall, less its mean within them."""
    offsets = mixture.means - mixture.weights @ mixture.means
    total = mixture.weights @ (mixture.variances + offsets**2)
    return (np.log(total) - mixture.weights @ np.log(mixture.variances)) / 2
