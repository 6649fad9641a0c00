"""From tests to called edges, with control of the false-discovery rate.

In backward elimination each edge that is found absent is dropped, which sharpens the tests of the others.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy
from numpy.typing import ArrayLike

from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.edges import Edges
from crl_core.graphs import complete_dag
from crl_core.inference import rates

# Where the causal order was chosen from the same data, each test also stands for its reverse.
DIRECTIONS = 2
# A chi-squared statistic of one degree of freedom that lies two standard errors from zero.
TWO_ERRORS = 4.0


class ChiSquared(NamedTuple):
    """One test or several. margin: the noncentrality that the null hypothesis allows."""

    statistic: Vector | float
    degrees: Vector | float = 1
    margin: Vector | float = 0

    @property
    def p_value(self) -> Vector:
        return np.asarray(scipy.stats.ncx2.sf(*self))

    def power(self, level: float) -> Vector:
        """The chance of a p-value under `level`, if the true effect is the observed one."""
        bar = scipy.stats.ncx2.isf(level, self.degrees, self.margin)
        # chndtr fails on vast noncentralities; the power is 1 long before this cap.
        return 1 - scipy.special.chndtr(bar, self.degrees, np.clip(self.statistic, 0, 100 * bar))


# Tests one source of a given target, beside that target's other inputs.
SourceTest = Callable[[int, Index], ChiSquared]


def call_edges(
    nodes: int,
    pairs: ArrayLike,
    p_values: Vector,
    fdr: float,
    power: Callable[[float], Vector] | None = None,
    directions: int = DIRECTIONS,
) -> Edges:
    """Benjamini-Hochberg. pairs: (tests, 2); an edge with several tests takes the best. NaN counts as 1.

    power: of each test at a given level. Its value at the level that the calls had to pass is the support.
    """
    ends, p_values = tuple(np.array(pairs, dtype=int).reshape(-1, 2).T), np.fmin(p_values, 1)
    q_values = np.minimum(directions * rates.q_values(np.ravel(p_values)), 1)
    (p, q), support = np.ones((2, nodes, nodes)), np.full((nodes, nodes), np.nan)
    np.minimum.at(p, ends, p_values)
    np.minimum.at(q, ends, q_values)
    if power and len(p_values):
        np.fmax.at(support, ends, power(fdr * max((q_values <= fdr).sum(), 1) / (directions * len(p_values))))
    tested = np.zeros((nodes, nodes), dtype=bool)
    tested[ends] = True
    return Edges.of(q <= fdr, tested=tested, support=support, p_value=p, q_value=q)


def by_conditioning(
    estimates: Vector, covariance: Matrix, bar: Callable[[int], float]
) -> tuple[Vector, Mask]:
    """The last Wald statistic of each jointly Gaussian estimate, and which estimates are kept.

    While the weakest is under the `bar` for as many as are left, it is set to zero, and the others are
    conditioned on that.
    """
    statistics, kept = np.zeros(len(estimates)), np.ones(len(estimates), dtype=bool)
    while kept.any():
        statistics[kept] = estimates[kept] ** 2 / np.diag(covariance)[kept].clip(min=np.finfo(float).tiny)
        weakest = np.flatnonzero(kept)[statistics[kept].argmin()]
        if statistics[weakest] > bar(kept.sum()):
            break
        gain = covariance[weakest] / covariance[weakest, weakest]
        estimates = estimates - gain * estimates[weakest]
        covariance = covariance - np.outer(gain, covariance[weakest])
        kept[weakest] = False
    return statistics, kept


def by_refitting(
    order: Index, statistic: Callable[[int, int, Index], float], bar: float, fdr: float
) -> Edges:
    """Test all of each node's predecessors, and again without the weakest while that is under the `bar`.

    statistic(source, target, others): chi-squared with one degree of freedom.
    """
    allowed = complete_dag(order)
    statistics = np.zeros(allowed.shape)
    for target, own in enumerate(statistics.T):
        sources = np.flatnonzero(allowed[:, target])
        while len(sources):
            own[sources] = [statistic(each, target, sources[sources != each]) for each in sources.tolist()]
            if own[sources].min() > bar:
                break
            sources = np.delete(sources, own[sources].argmin())
    tests = ChiSquared(statistics[allowed])
    return call_edges(len(order), np.argwhere(allowed), tests.p_value, fdr, tests.power)


def latest_first(
    order: Index, targets: Index, prepare: Callable[[int, Index], SourceTest], fdr: float
) -> Edges:
    """Test each target's predecessors once, the latest first, dropping those whose p-value is above `fdr`.

    targets: all the nodes. `order` may hold hidden variables too, which are inputs and are not tested.
    prepare(target, predecessors): the test of that target's sources.
    """
    pairs, results = [], []
    for target in targets:
        inputs = order[: order.tolist().index(target)]
        test = prepare(target, inputs)
        for source in inputs[inputs < len(targets)][::-1]:
            pairs.append((source, target))
            results.append(test(source, others := inputs[inputs != source]))
            if results[-1].p_value > fdr:
                inputs = others
    tests = ChiSquared(*np.array(results).reshape(-1, 3).T)
    return call_edges(len(targets), pairs, tests.p_value, fdr, tests.power)
