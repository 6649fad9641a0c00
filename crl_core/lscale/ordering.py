"""Mending a causal order by the nonlinear likelihood, where noisy scores got it wrong."""

import numpy as np

from crl_core.arrays import Index, Matrix
from crl_core.environments import Environments
from crl_core.lscale.newton import minimise
from crl_core.lscale.nonlinear_likelihood import NonlinearLikelihood, node_mechanisms

# In nats. Drawing the bases afresh moves the loss of a swap by up to about this much.
LEAST_GAIN = 20.0
# A node that has lost this much on its way forward has passed a parent, and goes no further.
HOPELESS = 200.0
STEPS, TOLERANCE = 5, 2.0


def sift(
    data: Environments, order: Index, encoder: Matrix, hard: bool, rng: np.random.Generator
) -> tuple[Index, Matrix]:
    """Move each node in turn to the earlier place that gains most: at most n (n - 1) / 2 swaps."""
    for node in order[order < data.nodes]:
        trial, rows, gain, best = order, encoder, 0.0, LEAST_GAIN
        for position in range(order.tolist().index(node), 0, -1):
            if trial[position - 1] >= data.nodes or gain < -HOPELESS:
                break
            trial, rows, change = _swap(data, trial, position, rows, hard, rng)
            if (gain := gain + change) > best:
                order, encoder, best = trial, rows, gain
    return order, encoder


def _swap(
    data: Environments, order: Index, position: int, encoder: Matrix, hard: bool, rng: np.random.Generator
) -> tuple[Index, Matrix, float]:
    """Exchange the node at `position` with the one before it. Only their own rows and mechanisms change."""
    pair, swapped = [position - 1, position], order.copy()
    swapped[pair] = order[pair[::-1]]

    def likelihood(nodes: Index) -> NonlinearLikelihood:
        mechanisms = [m for p in pair for m in node_mechanisms(data, nodes[p], nodes[:p], encoder, hard, rng)]
        return NonlinearLikelihood(mechanisms, len(data.values))

    free = np.zeros(encoder.shape, dtype=bool)
    free[np.ix_(order[pair], order[: position + 1])] = hard
    free[order[position], order[position - 1]] = True
    np.fill_diagonal(free, False)
    after = likelihood(swapped)
    rows = minimise(after, encoder, free, TOLERANCE, STEPS).encoder
    return swapped, rows, likelihood(order).loss(encoder) - after.loss(rows)
