"""First coordinates for data that lie near a curved surface."""

import numpy as np
from scipy.linalg import eigh

from crl_core.arrays import Matrix
from crl_core.environments import whitener

# Random kinks for each coordinate found so far, and the ridge on them: enough for a smooth trend, and no more.
KINKS, RIDGE = 20, 1e-4


def unrolled(y: Matrix, width: int, noise: float, rng: np.random.Generator) -> Matrix:
    """White linear coordinates (rows, width) of y (rows, k), each the one least predicted by those before.

    PCA would spend a coordinate on the bend of a long direction before it reached a short one. Here whatever
    is a nonlinear function of the earlier coordinates is first taken away. A direction is judged by the
    variance left in it, over its whole variance plus `noise`: with a vast `noise`, by the first alone.
    """
    y = y - y.mean(axis=0)
    metric = y.T @ y / len(y) + noise * np.eye(y.shape[1])
    left, directions = y, np.zeros((y.shape[1], 0))
    for found in range(1, width + 1):
        directions = np.c_[directions, eigh(left.T @ left, metric)[1][:, -1]]
        chart = y @ directions
        chart = chart @ whitener(chart.T @ chart / len(y)).T
        normals = rng.standard_normal((chart.shape[1], KINKS * found)) / np.sqrt(found)
        basis = np.c_[np.ones(len(y)), chart, np.abs(chart @ normals + rng.standard_normal(KINKS * found))]
        gram = basis.T @ basis + RIDGE * len(y) * np.eye(basis.shape[1])
        left = y - basis @ np.linalg.solve(gram, basis.T @ y)
        left -= chart @ (chart.T @ left) / len(y)
    return chart
