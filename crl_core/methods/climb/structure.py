"""The order and the edges of given factors, by the likelihood of the mixture.

With each row's shares in the components fixed, the likelihood is a sum over the nodes. Node i costs
rows * sum_k weight_k log var_k(c_i - w' parents) / 2: one linear mechanism serves all components, and its
noise has its own mean and variance in each. Those changing variances tell an edge from its reverse.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp, softmax

from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.edges import Edges
from crl_core.graphs import closure
from crl_core.inference.calling import TWO_ERRORS, by_refitting
from crl_core.inference.insertion import Insertion
from crl_core.methods.climb.mixtures import Mixture, weighted_mixture

# The factors are estimates, and a little of one leaks into another. Between standardised factors that looks
# like an edge of about this weight, so it is added to every standard error.
LEAKAGE = 0.04
# In nats, as for LSCALE-I: an edge that loses less than this when reversed has no clear direction.
CLEAR_DIRECTION = 20.0
REWEIGHTINGS, SWEEPS = 4, 40


@dataclass(frozen=True)
class Structure:
    """tests: the edges, with linear weights. doubtful: (n, n), those that fit as well reversed."""

    tests: Edges
    doubtful: Mask


@dataclass(frozen=True)
class _Mechanism:
    """cost: in nats. slopes: (n,), 0 off the parents."""

    cost: float
    slopes: Vector


class _Regressions:
    """Each node on any set of parents, remembered."""

    def __init__(self, factors: Matrix, memberships: Matrix) -> None:
        self.rows, self.nodes = factors.shape
        self.mixture = weighted_mixture(factors, memberships)
        self.known: dict[tuple[int, frozenset[int]], _Mechanism] = {}

    def __call__(self, node: int, parents: Iterable[int]) -> _Mechanism:
        key = node, frozenset(parents)
        if key not in self.known:
            slopes, variances = _regress(self.mixture, node, sorted(key[1]))
            self.known[key] = _Mechanism(self.rows * self.mixture.weights @ np.log(variances) / 2, slopes)
        return self.known[key]

    def statistic(self, source: int, target: int, others: Index) -> float:
        """weight^2 / (standard error^2 + LEAKAGE^2). The likelihood ratio stands for weight^2 / error^2."""
        full = self(target, [*others, source])
        ratio, squared = 2 * (self(target, others).cost - full.cost), full.slopes[source] ** 2
        return float(ratio * squared / (squared + ratio * LEAKAGE**2)) if ratio > 0 else 0.0

    def swap_gain(self, pair: Index, earlier: Index) -> float:
        """The nats gained by exchanging the pair, when both may depend on `earlier`."""
        first, second = pair
        forward = self(first, earlier).cost + self(second, [*earlier, first]).cost
        return forward - self(second, earlier).cost - self(first, [*earlier, second]).cost


def choose_graph(factors: Matrix, memberships: Matrix, fdr: float, labelled: bool = False) -> Structure:
    """The graph of standardised factors (rows, n).

    memberships: (components, rows), each row's shares. labelled: they are known, not estimated.
    """
    regress, n = _Regressions(factors, memberships), factors.shape[1]
    tests = by_refitting(_best_order(regress), regress.statistic, TWO_ERRORS, fdr)
    edges = tests.graph
    weights = np.array([regress(node, np.flatnonzero(edges[:, node])).slopes for node in range(n)]).T
    clear = edges & ~(edges @ closure(edges))  # A longer path implies the direction of the others.
    for a, b in np.argwhere(clear):
        if labelled:
            earlier = np.setdiff1d(np.flatnonzero(edges[:, a] | edges[:, b]), a)
            margin = -regress.swap_gain(np.array([a, b]), earlier)
        else:
            margin = _margin(factors - factors @ weights, memberships, a, b, weights[a, b])
        clear[a, b] = margin > CLEAR_DIRECTION
    return Structure(tests.having(weight=weights), edges & ~closure(clear))


def _regress(mixture: Mixture, node: int, parents: list[int]) -> tuple[Vector, Vector]:
    """The slopes (n,), and each component's variance around them: least squares, reweighted by those."""
    chosen = np.array([node, *parents])
    covariances, variances = mixture.covariances[:, chosen[:, None], chosen], np.ones(len(mixture.weights))
    slopes = np.zeros(mixture.means.shape[1])
    for _ in range(REWEIGHTINGS):
        pooled = np.einsum("k,kij->ij", mixture.weights / variances, covariances)
        slopes[parents] = np.linalg.solve(pooled[1:, 1:], pooled[1:, 0])
        contrast = np.append(-1, slopes[parents])
        variances = covariances @ contrast @ contrast
    return slopes, variances


def _best_order(regress: _Regressions) -> Index:
    """Move nodes, earlier or later, until no move gains a nat."""
    search = Insertion(lambda pair, earlier, _: (None, regress.swap_gain(pair, earlier)), least=1.0)
    order = np.arange(regress.nodes)
    while not np.array_equal(moved := search.sweep(order, None, regress.nodes)[0], order):
        order = moved
    return order


def _margin(noise: Matrix, memberships: Matrix, a: int, b: int, weight: float) -> float:
    """The nats by which a -> b beats b -> a, with the rows' components unknown.

    Fixed shares would overstate it: they cut even one Gaussian into pieces that favour a direction. So the
    pair is fitted by EM both ways, with the other noises' densities held.
    """
    mixture, others = weighted_mixture(noise, memberships), np.setdiff1d(np.arange(noise.shape[1]), [a, b])
    held = np.log(mixture.weights)[:, None] + _log_densities(noise, mixture, others)
    pair, likelihoods = np.c_[noise[:, a], noise[:, b] + weight * noise[:, a]], []
    for ordered in (pair, pair[:, ::-1]):
        shares = memberships
        for _ in range(SWEEPS):
            fitted = weighted_mixture(ordered, shares)
            unmixing = np.eye(2) - np.outer([0, 1], _regress(fitted, 1, [0])[0])
            joint = held + _log_densities(ordered @ unmixing.T, fitted.project(unmixing), np.arange(2))
            shares = softmax(joint, axis=0)
        likelihoods.append(logsumexp(joint, axis=0).sum())
    return float(likelihoods[0] - likelihoods[1])


def _log_densities(points: Matrix, mixture: Mixture, columns: Index) -> Matrix:
    """Of independent columns in each component, up to a constant: (components, rows)."""
    x, means, variances = points[:, columns].T, mixture.means[:, columns], mixture.variances[:, columns]
    constants = (np.log(variances) + means**2 / variances).sum(axis=1, keepdims=True)
    return (means / variances) @ x - ((1 / variances) @ x**2 + constants) / 2
