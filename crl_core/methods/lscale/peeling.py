"""A causal order and a first encoder, found one node at a time instead of among all n! orders.

Given the nodes found so far, an intervention on a node whose parents are all among them changes a
single direction of what is left. Any other intervention changes two or more.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.linalg import null_space

from crl_core.arrays import Index, Mask, Matrix, Stack, Vector
from crl_core.environments import Moments

# The search for a direction converges linearly, and only has to rank the candidates.
DIRECTION_STEPS = 4
# Added to a deviance that divides another, since with few degrees of freedom it can be near 0 by chance.
SLACK = 10.0


@dataclass(frozen=True)
class Peeling:
    """order: (n,), causes first. rows: (d, d); row i < n is node i's noise, the rest span what is left.

    margins: (n, n); [i, j] is j's deviance over i's when i was taken, or infinity if j was no rival.
    """

    order: Index
    rows: Matrix
    margins: Matrix


def peel_moments(
    moments: Moments, node: Index, upstream: Matrix | None = None, before: Mask | None = None
) -> Peeling:
    """Peel by Gaussian likelihood, which reads changes of mean as well as of covariance.

    node: (m,), each environment's. upstream: (k, d), hidden variables to put before every node.
    before: (n, n), acyclic; [i, j] makes j wait for i.
    """
    n, size = int(node.max()) + 1, moments.means.shape[1]
    waits, margins = np.zeros((n, n), dtype=bool) if before is None else before, np.full((n, n), np.inf)
    hidden = np.empty((0, size)) if upstream is None else upstream
    found, rest = hidden, np.eye(size) if upstream is None else null_space(upstream).T
    order: list[int] = []
    while len(order) < n:
        _, mean, covariance = moments.pool(np.r_[True, np.isin(node, order)])
        rest = _white_residual(rest, found, covariance)
        local = moments.project(np.vstack([rest, found]))
        centre = rest @ mean
        candidates = {
            int(i): _single_direction(local, np.flatnonzero(node == i) + 1, centre)
            for i in np.setdiff1d(node, order)
            if not np.delete(waits[:, i], order).any()
        }
        order.append(min(candidates, key=lambda i: candidates[i][0]))
        least, direction = candidates[order[-1]][0], candidates[order[-1]][1][None]
        for i, (deviance, _) in candidates.items():
            margins[order[-1], i] = deviance / (least + SLACK)
        found, rest = np.vstack([found, direction @ rest]), null_space(direction).T @ rest
    rest = _white_residual(rest, found, moments.pool(np.arange(len(node) + 1))[2])
    return Peeling(
        np.array(order), np.vstack([found[len(hidden) :][np.argsort(order)], hidden, rest]), margins
    )


def _white_residual(rows: Matrix, given: Matrix, covariance: Matrix) -> Matrix:
    """Rows that span `rows` modulo `given`, uncorrelated with `given` and with each other."""
    both = np.vstack([given, rows])
    return np.linalg.solve(np.linalg.cholesky(both @ covariance @ both.T), both)[len(given) :]


def _single_direction(local: Moments, chosen: Index, centre: Vector) -> tuple[float, Vector]:
    """The one direction that best explains the chosen environments, and the deviance it leaves.

    The first r coordinates are white where nothing acts on them. With W their second moment about `centre`
    and V their covariance given the others, the deviance a sample is tr W - r - log det V, and a unit
    vector a explains a'Wa - 1 - log a'Va of it. At the optimum a is an eigenvector of W - V / a'Va.
    """
    r, shares = len(centre), local.counts[chosen] / local.counts[chosen].sum()
    offsets = local.means[chosen, :r] - centre
    second = np.tensordot(shares, local.covariances[chosen, :r, :r], 1) + (offsets.T * shares) @ offsets
    given = np.linalg.inv(np.linalg.inv(local.covariances[chosen])[:, :r, :r])
    total = np.trace(second) - shares @ np.linalg.slogdet(given)[1]
    best = (np.inf, np.zeros(r))
    for variances in np.linalg.eigvalsh(given).T[[0, -1]]:
        for _ in range(DIRECTION_STEPS):
            direction = np.linalg.eigh(second - np.tensordot(shares / variances, given, 1))[1][:, -1]
            variances = given @ direction @ direction
        left = total - (r - 1) - direction @ second @ direction + shares @ np.log(variances)
        best = min(best, (float(left * local.counts[chosen].sum()), direction), key=lambda pair: pair[0])
    return best


def unchanged_directions(moments: Moments, node: Index) -> Matrix:
    """The (d - n, d) rows whose joint distribution no intervention changes: hidden variables' noise.

    In whitened coordinates an intervention adds a v' + v a' to the second moment, where a is its node's
    noise. That leaves a choice between a and v, made so that the noises are as orthogonal as can be.
    """
    pairs = []
    for m in np.unique(node, return_index=True)[1] + 1:
        offset = moments.means[m] - moments.means[0]
        change = moments.covariances[m] + np.outer(offset, offset) - moments.covariances[0]
        spectrum, axes = np.linalg.eigh(change)
        low, high = np.sqrt(np.abs(spectrum[[0, -1], None])) * axes.T[[0, -1]]
        pairs.append(np.array([high + low, high - low]) / np.linalg.norm(high + low))
    options, rows = np.array(pairs), np.array(pairs)[:, 0]
    for _, i in product(range(len(rows)), repeat=2):
        overlap = ((options[i] @ np.delete(rows, i, axis=0).T) ** 2).sum(axis=1)
        rows[i] = options[i, overlap.argmin()]
    return np.linalg.svd(rows)[2][len(rows) :]


def peel_scores(correlations: Stack, upstream: Matrix | None = None) -> tuple[Index, Matrix]:
    """Peel by the rank of score differences, for any mechanisms. correlations: (n, d, d), one a node.

    R_i spans node i and its parents (Lemma 3), so it has rank one once its parents are projected out.
    Returns the order and the rows of a `Peeling`.
    """
    size = correlations.shape[1]
    hidden = np.empty((0, size)) if upstream is None else upstream
    found: dict[int, Vector] = {}
    rest = np.eye(size) if upstream is None else null_space(upstream).T
    while waiting := [i for i in range(len(correlations)) if i not in found]:
        spectra, axes = np.linalg.eigh(rest @ correlations[waiting] @ rest.T)
        best = int(np.argmax(spectra[:, -1] / spectra.sum(axis=1).clip(min=np.finfo(float).tiny)))
        found[waiting[best]] = axes[best, :, -1] @ rest
        rest = axes[best, :, :-1].T @ rest
    return np.array(list(found)), np.vstack([*(found[i] for i in sorted(found)), hidden, rest])
