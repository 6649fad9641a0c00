"""Whether the fitted mechanisms hold in every environment, as an edge between them needs.

Under the model each latent's residual is its own noise. In every environment the residuals then have mean
zero and unit variance, and are uncorrelated. Feedback, an intervention on several variables, two nodes for
one variable and a mechanism of the wrong form all break that.
"""

import numpy as np
from scipy.special import chdtrc

from crl_core.arrays import Mask, Matrix, Vector
from crl_core.environments import Environments
from crl_core.graphs import touching

# The chance that data from the model are found to depart from it, with each of the two tests.
LEVEL = 1e-3
# A residual's mean may move by a tenth of its deviation between environments, which a basis can explain.
LARGEST_DEPARTURE = 0.1
# A departure can make a false edge of about its own size, so an edge must be this many times larger.
CLEARANCE = 2.0
# A mechanism with this share of its node's largest variance leaves only the encoder's error as a residual.
CONSTANT = 1e-4


def departures(residuals: Environments, counts: Vector) -> Vector:
    """Each node's largest significant departure, of its residual or under its interventions, else 0.

    residuals: (cells, d), each from the mechanism that holds in its cell; hidden variables come last.
    counts: (m + 1,), how many independent samples each environment is worth.
    """
    n, values = residuals.nodes, _standardised(residuals)
    level, found = LEVEL / len(counts), np.zeros(n)
    for m, count in enumerate(counts):
        sizes, variances = _moments(values[residuals.environment == m])
        squares, tests = count * sizes**2 / variances, np.tril(sizes != 0).sum()
        marked = sizes * (chdtrc(1, squares) < level / tests)
        found = np.maximum(found, marked[1 : n + 1].max(axis=1))
        diffuse = sizes.flat[squares.argmax()] * (chdtrc(tests, np.tril(squares).sum()) < level)
        # Every node stands on the controls, so what is spread all over them counts against all.
        if m:
            found[residuals.node[m - 1]] = max(found[residuals.node[m - 1]], marked.max(), diffuse)
        elif not marked.any():
            found = np.maximum(found, diffuse)
    return found


def contradicted(departure: Vector, weights: Matrix) -> Mask:
    """The pairs (n, n) with an end that departs grossly, or with a weight that a departure could explain.

    The latents are fitted jointly, so a departure anywhere counts for the second.
    """
    return touching(departure > LARGEST_DEPARTURE) | (np.abs(weights) < CLEARANCE * departure.max())


def _standardised(residuals: Environments) -> Matrix:
    """Mean 0 and variance 1 over the samples of each mechanism, or 0 if it holds its variable constant."""
    values, acted = residuals.values.astype(float), np.r_[-1, residuals.node][residuals.environment]
    for node, column in enumerate(values.T):
        regime = np.where(acted == node, residuals.environment, 0)
        counts = np.bincount(regime)[regime]
        column -= np.bincount(regime, column)[regime] / counts
        variances = np.bincount(regime, column**2)[regime] / counts
        column /= np.where(variances > CONSTANT * variances.max(), np.sqrt(variances), np.inf)
    return values


def _moments(values: Matrix) -> tuple[Matrix, Matrix]:
    """How far the second moments of (1, values) are from the identity, and their variances in one sample.

    A square is scaled to the variance of a product. Heavy tails raise the variances, so they are no misfit.
    """
    x = np.c_[np.ones(len(values)), values]
    second, scale = x.T @ x / len(x), 1 + np.eye(x.shape[1])
    variances = ((x**2).T @ x**2 / len(x) - second**2) / scale
    return np.abs(second - np.diag(x.any(axis=0))) / np.sqrt(scale), np.maximum(variances, 1)
