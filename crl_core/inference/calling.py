"""From test statistics to called edges, with control of the false-discovery rate."""

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc, chdtri, chndtr

from crl_core.arrays import Index, Mask, Matrix, Vector

# The causal order was chosen from the same data, so each test also stands for its reverse.
DIRECTIONS = 2


@dataclass(frozen=True)
class EdgeTests:
    """(n, n) arrays indexed [source, target], as in `Fit`."""

    edges: Mask
    p_values: Matrix
    q_values: Matrix
    support: Matrix


@dataclass(frozen=True)
class Estimate:
    """What an algorithm found, before it is put into words.

    encoder: (n, d). slopes: the edges' weights if the mechanisms are nonlinear, else None.
    confounded: a hidden variable drives some node.
    departures: (n,), where the data contradict the model; see `misfit.departures`.
    converged, refitted: whether the fit that was tested did, and the one on the called graph.
    doubtful: (n, n), the edges that some order which fits about as well does not call.
    """

    encoder: Matrix
    tests: EdgeTests
    slopes: Matrix | None = None
    confounded: bool = False
    departures: Vector | float = 0.0
    converged: bool = True
    refitted: bool = True
    doubtful: Mask | bool = False

    @property
    def misfit(self) -> bool:
        return bool(np.any(self.departures))


def call_edges(nodes: int, pairs: Index, statistics: Vector, degrees: Vector, fdr: float) -> EdgeTests:
    """Benjamini-Hochberg on chi-squared statistics. pairs: (tests, 2); an edge may have several tests.

    The support is the power of the test at the observed effect: how often a resample passes the same bar.
    """
    p = chdtrc(degrees, statistics)
    ranking = np.argsort(p)
    scaled = p[ranking] * DIRECTIONS * len(p) / np.arange(1, len(p) + 1)
    q = np.minimum.accumulate(scaled[::-1])[::-1][np.argsort(ranking)]
    bar = chdtri(degrees, fdr * max((q <= fdr).sum(), 1) / max(DIRECTIONS * len(p), 1))
    # chndtr fails on vast noncentralities; the power is 1 long before this cap.
    power = 1 - chndtr(bar, degrees, np.minimum(statistics, 100 * bar))
    p_values, q_values, support = np.ones((nodes, nodes)), np.ones((nodes, nodes)), np.zeros((nodes, nodes))
    np.minimum.at(p_values, tuple(pairs.T), p)
    np.minimum.at(q_values, tuple(pairs.T), q)
    np.maximum.at(support, tuple(pairs.T), power)
    return EdgeTests(q_values <= fdr, p_values, q_values, support)


def stepwise_wald(estimates: Vector, covariance: Matrix, fdr: float) -> Vector:
    """Wald statistics by backward elimination, one degree of freedom each.

    While the weakest coefficient fails its Benjamini-Hochberg bar it is set to zero, and the others are
    conditioned on that. Every absent edge pins down the encoder, which sharpens the remaining tests.
    """
    estimates, covariance = estimates.copy(), covariance.copy()
    statistics, alive = np.zeros(len(estimates)), np.arange(len(estimates))
    while len(alive):
        statistics[alive] = estimates[alive] ** 2 / np.diag(covariance)[alive].clip(min=np.finfo(float).tiny)
        weakest = alive[statistics[alive].argmin()]
        if chdtrc(1, statistics[weakest]) <= fdr * len(alive) / (DIRECTIONS * len(estimates)):
            break
        gain = covariance[weakest] / covariance[weakest, weakest]
        estimates -= gain * estimates[weakest]
        covariance -= np.outer(gain, covariance[weakest])
        alive = alive[alive != weakest]
    return statistics
