"""The order and the edges of given factors, by the likelihood of the mixture.

With each row's shares in the components fixed, the likelihood is a sum over the nodes. Node i costs
rows * sum_k weight_k log var_k(c_i - f_i(parents)) / 2: one mechanism serves all components, and its noise has
its own mean and variance in each. Those changing variances tell an edge from its reverse.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from crl_core.arrays import Index, Mask, Matrix
from crl_core.climb.mixtures import weighted_mixture
from crl_core.graphs import closure, complete_dag
from crl_core.lscale.edges import EdgeTests, call_edges

# The factors are estimates, and a little of one leaks into another. Between standardised factors that looks
# like an edge of about this weight, so it is added to every standard error.
LEAKAGE = 0.04
# In nats, as for LSCALE-I: an edge that loses less than this when reversed has no clear direction.
CLEAR_DIRECTION = 20.0
REWEIGHTINGS = 4
# A nonlinear mechanism has a hinge at these quantiles of each parent, and of each two parents' sum and
# difference if there are few enough factors.
KNOTS, MOST_PAIRED = (0.2, 0.5, 0.8), 8


@dataclass(frozen=True)
class Structure:
    """tests: the called edges. weights: (n, n), their linear parts. doubtful: those as good reversed."""

    tests: EdgeTests
    weights: Matrix
    doubtful: Mask


@dataclass(frozen=True)
class _Mechanism:
    """cost: in nats. left: the noise's variance within components. slopes: (n,). terms: how many were fitted."""

    cost: float
    left: float
    slopes: Matrix
    terms: int


class _Regressions:
    """Each node on any set of parents, from the components' covariances of all the terms."""

    def __init__(self, factors: Matrix, memberships: Matrix, nonlinear: bool) -> None:
        self.rows, self.nodes = factors.shape
        terms, self.reads = _terms(factors) if nonlinear else (factors, np.eye(self.nodes, dtype=bool))
        self.mixture = weighted_mixture(terms, memberships)
        self.known: dict[tuple[int, frozenset[int]], _Mechanism] = {}

    def __call__(self, node: int, parents: Iterable[int]) -> _Mechanism:
        key = node, frozenset(parents)
        if key not in self.known:
            self.known[key] = self._fit(*key)
        return self.known[key]

    def swap_gain(self, first: int, second: int, earlier: list[int]) -> float:
        """The nats gained by putting `second` before `first`, when both may depend on `earlier`."""
        forward = self(first, earlier).cost + self(second, [*earlier, first]).cost
        return forward - self(second, earlier).cost - self(first, [*earlier, second]).cost

    def _fit(self, node: int, parents: frozenset[int]) -> _Mechanism:
        """Least squares, with each component weighted by the inverse of its variance, in turns."""
        others = [other for other in range(self.nodes) if other not in parents]
        chosen = np.r_[node, np.flatnonzero(~self.reads[:, others].any(axis=1))]
        covariances, weights = self.mixture.covariances[:, chosen[:, None], chosen], self.mixture.weights
        variances = np.ones(len(weights))
        for _ in range(REWEIGHTINGS):
            pooled = np.tensordot(weights / variances, covariances, 1)
            contrast = np.r_[-1, np.linalg.solve(pooled[1:, 1:], pooled[1:, 0])]
            variances = covariances @ contrast @ contrast
        slopes = np.zeros(len(self.reads))
        slopes[chosen[1:]] = contrast[1:]
        cost = self.rows * weights @ np.log(variances) / 2
        return _Mechanism(cost, weights @ variances, slopes[: self.nodes], len(chosen) - 1)


def choose_graph(
    factors: Matrix, memberships: Matrix, fdr: float, *, nonlinear: bool = False, leakage: float = LEAKAGE
) -> Structure:
    """The graph of standardised factors (rows, n). memberships: (components, rows), each row's shares."""
    regress, n = _Regressions(factors, memberships, nonlinear), factors.shape[1]
    allowed = complete_dag(_best_order(regress))
    statistics = np.array([_statistics(regress, node, allowed[:, node], leakage) for node in range(n)]).T
    tests = call_edges(n, np.argwhere(allowed), statistics[allowed], np.ones(allowed.sum()), fdr)
    edges = tests.edges
    weights = np.array([regress(node, np.flatnonzero(edges[:, node])).slopes for node in range(n)]).T
    doubtful = np.zeros_like(edges)
    for pair in np.argwhere(edges & ~(edges @ closure(edges))):
        earlier = np.setdiff1d(np.flatnonzero(edges[:, pair].any(axis=1)), pair).tolist()
        doubtful[tuple(pair)] = regress.swap_gain(pair[0], pair[1], earlier) > -CLEAR_DIRECTION
    return Structure(tests, weights, doubtful)


def _best_order(regress: _Regressions) -> Index:
    """Move each node in turn to the place that gains most, until no move gains a nat."""
    order, moved = list(range(regress.nodes)), True
    while moved:
        moved = False
        for node in range(regress.nodes):
            rest = [other for other in order if other != node]
            gains = np.cumsum(
                [0, *(regress.swap_gain(node, other, rest[:i]) for i, other in enumerate(rest))]
            )
            if gains.max() > gains[order.index(node)] + 1:
                order, moved = [*rest[: gains.argmax()], node, *rest[gains.argmax() :]], True
    return np.array(order)


def _statistics(regress: _Regressions, node: int, candidates: Mask, leakage: float) -> Matrix:
    """A chi-squared statistic for each parent, (n,), by backward elimination of those below 2 sigma."""
    statistics, parents = np.zeros(regress.nodes), set(np.flatnonzero(candidates).tolist())
    while parents:
        for parent in parents:
            statistics[parent] = _statistic(regress, node, parent, parents - {parent}, leakage)
        weakest = min(parents, key=lambda parent: statistics[parent])
        if statistics[weakest] > 4:
            break
        parents.remove(weakest)
    return statistics


def _statistic(regress: _Regressions, node: int, parent: int, others: set[int], leakage: float) -> float:
    """weight^2 / (standard error^2 + leakage^2), where weight^2 / standard error^2 is the likelihood ratio's.

    The squared weight is the variance that the parent explains, over that which is its own.
    """
    full, without = regress(node, others | {parent}), regress(node, others)
    ratio = 2 * (without.cost - full.cost) - 2 * (full.terms - without.terms - 1)
    squared = (without.left - full.left) / regress(parent, others).left
    return 1 / (1 / ratio + leakage**2 / squared) if min(ratio, squared) > 0 else 0.0


def _terms(factors: Matrix) -> tuple[Matrix, Mask]:
    """The factors and their hinges (rows, terms), and which factors each term reads (terms, n)."""
    axes = np.eye(factors.shape[1])
    pairs = combinations(axes, 2) if len(axes) <= MOST_PAIRED else ()
    directions = np.array([*axes, *(a + sign * b for a, b in pairs for sign in (1, -1))])
    along = factors @ directions.T
    hinges = [np.maximum(along - knot, 0) for knot in np.quantile(along, KNOTS, axis=0)]
    return np.hstack([factors, *hinges]), np.vstack([axes, *[directions] * len(KNOTS)]) != 0
