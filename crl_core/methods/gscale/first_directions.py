"""Where the encoder starts: for each node, the direction along which its environments differ most."""

from itertools import combinations

import numpy as np
from scipy.linalg import null_space

from crl_core.arrays import Matrix, Stack
from crl_core.environments import Environments, Noise
from crl_core.fits import FitOptions
from crl_core.methods.gscale.contrasts import contrast
from crl_core.responders.fitting import refine

# Two environments differ if they gain this many nats for each coordinate; sampling alone gains about one.
CLEAR_GAIN = 10.0
# Of a node's environments the first few are compared, on so many samples of each.
COMPARED, START_SAMPLES = 4, 20_000
# In white coordinates. It keeps a row short when an intervention holds its variable constant.
LEAST_VARIANCE = 1e-3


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
    assert data.noise is not None
    noise = Noise.uniform(data.noise.control, data.nodes)
    return _scaled(data, refine(data, noise, options).encoder)


def with_hidden(rows: Matrix, hidden: int) -> Matrix:
    """`rows`, then `hidden` directions that they leave out, as near to the leading coordinates as can be."""
    rest = null_space(rows)
    leading = np.linalg.eigh(rest.T * np.arange(len(rest)) @ rest)[1][:, :hidden]
    return np.vstack([rows, (rest @ leading).T])


def _scaled(data: Environments, rows: Matrix) -> Matrix:
    acts = np.r_[-1, data.node][data.environment]
    variances = np.array([(data.values[acts == node] @ row).var() for node, row in enumerate(rows)])
    return rows / np.sqrt(np.maximum(variances, LEAST_VARIANCE * (rows**2).sum(axis=1)))[:, None]
