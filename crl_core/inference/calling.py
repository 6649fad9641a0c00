"""From tests to called edges, with control of the false-discovery rate."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy  # scipy.stats takes half a second to import, and so is loaded only when an edge is tested.
from numpy.typing import ArrayLike

from crl_core.arrays import Vector
from crl_core.edges import Edges

# Where the causal order was chosen from the same data, each test also stands for its reverse.
DIRECTIONS = 2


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
    q_values = np.minimum(directions * scipy.stats.false_discovery_control(p_values), 1)
    (p, q), support = np.ones((2, nodes, nodes)), np.full((nodes, nodes), np.nan)
    np.minimum.at(p, ends, p_values)
    np.minimum.at(q, ends, q_values)
    if power and len(p_values):
        np.fmax.at(support, ends, power(fdr * max((q_values <= fdr).sum(), 1) / (directions * len(p_values))))
    tested = np.zeros((nodes, nodes), dtype=bool)
    tested[ends] = True
    return Edges.of(q <= fdr, tested=tested, support=support, p_value=p, q_value=q)
