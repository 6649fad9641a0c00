"""The graph of factors that are read from pictures, and whether those are mixtures of the true ones.

A reading is some rising function of its factor, and a direction that rests on that function is an artefact:
with additive noise on the true scales, MorphoMNIST's edge fits better reversed. So orders are compared on
normal scores, which no such function changes. That comparison takes each factor as a function of its parents
plus independent noise, so the noise is tested too.

The pictures give the coordinates of a part that moves in several ways only up to a rotation. Principal axes
are uncorrelated whatever the factors do, so that is no evidence, and if one property of the part drives
another they are mixtures. Evidence must come from outside the part. Where other factors drive each movement,
they leave a second covariance, of the movements' own noise, and only the right axes make both diagonal.
"""

from collections.abc import Sequence
from functools import cache
from itertools import combinations, permutations

import numpy as np
from scipy.special import chdtri, ndtri
from scipy.stats import rankdata, zscore

from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.edges import Edges
from crl_core.graphs import complete_dag
from crl_core.inference.calling import TWO_ERRORS, by_refitting
from crl_core.methods.climb.structure import CLEAR_DIRECTION

# Two variances can be told apart if they differ by this factor.
DISTINCT = 1.5

ALIKE = "one part moves in two ways of like extent, and any mixture of the two would fit as well"
UNDRIVEN = (
    "one part changes in several ways, and nothing outside it drives each of them, so they cannot be told "
    "from mixtures of properties that cause one another"
)
ENTANGLED = (
    "the movements of one part depend on each other beyond what the other factors explain, so they may be "
    "mixtures of properties that cause one another"
)
# Every order is tried: 40,320 of them for this many factors.
MOST_ORDERED = 8
# More rows add only time, since the allowances below outweigh the sampling error.
MOST_ROWS = 4000
# In nats a row. No mechanism is quite additive on normal scores, so an order must also win by this much.
# Misfit alone gives a wrong order of colour MorphoMNIST nearly 0.03; Pendulum wins by about 0.1.
MISFIT = 0.04
# A mechanism has a hinge at these quantiles of each parent, and of each two parents' sum and difference.
KNOTS = (0.1, 0.3, 0.5, 0.7, 0.9)
# Readings have errors, through which a grandparent shows. They look like a partial correlation of about this
# size, so it is added to every standard error.
LEAKAGE = 0.1
# The spread of a noise depends on the parents if they explain this share of it, beyond what chance gives at
# this level. Errors of reading give Pendulum up to 0.05; where the noise feigned an edge, it was 0.1 or more.
UNEVEN, LEVEL = 0.06, 0.01


def find_graph(factors: Matrix, labels: Index | None, fdr: float) -> tuple[Edges, Mask]:
    """The edges that pass their test, and those of them that an order about as good as the best reverses.

    factors: (rows, n), standardised and in random order. labels: (rows,); each may shift every factor.
    """
    factors, shifts = with_shifts(factors, labels)
    orders = good_orders(ndtri((rankdata(factors, axis=0) - 0.5) / len(factors)), shifts)

    def statistic(source: int, target: int, others: Index) -> float:
        return dependence(factors[:, target], factors[:, source], factors[:, others], shifts)

    tests = by_refitting(orders[0], statistic, TWO_ERRORS, fdr)
    return tests, tests.graph & np.any([complete_dag(order).T for order in orders], axis=0)


def with_shifts(factors: Matrix, labels: Index | None) -> tuple[Matrix, Matrix]:
    """The rows that are tested, and an indicator of each label."""
    labels = np.zeros(len(factors)) if labels is None else labels
    return factors[:MOST_ROWS], (labels[:MOST_ROWS, None] == np.unique(labels[:MOST_ROWS])).astype(float)


def misfitting(factors: Matrix, labels: Index | None, edges: Mask) -> Mask:
    """(n,): the factors whose noise varies in spread with their parents, as additive noise does not."""
    factors, shifts = with_shifts(factors, labels)
    found = np.zeros(len(edges), dtype=bool)
    for node in np.flatnonzero(edges.any(axis=0)):
        parents = factors[:, edges[:, node]]
        spread = rankdata(np.abs(unexplained(factors[:, node], parents, shifts)))
        share = 1 - unexplained(spread, parents, shifts).var() / _residuals(spread, shifts).var()
        found[node] = share > UNEVEN + chdtri(hinges(parents)[0].shape[1], LEVEL) / len(factors)
    return found


def unexplained(values: Matrix, others: Matrix, shifts: Matrix) -> Matrix:
    """What the labels and a piecewise-linear function of the `others` leave of the values."""
    return _residuals(values, _known(others, shifts))


def good_orders(scores: Matrix, shifts: Matrix) -> Index:
    """The orders whose Gaussian likelihood is about as high as the best, the best first."""
    rows, n = scores.shape
    terms, reads = hinges(scores)
    products = (left := _residuals(terms, shifts)).T @ left

    @cache
    def costs(parents: frozenset[int]) -> Vector:
        """Of each node, given these."""
        used = reads[:, list(parents)].sum(axis=1) == reads.sum(axis=1)
        weights = np.linalg.lstsq(products[np.ix_(used, used)], products[used, :n], rcond=1e-10)[0]
        squares = np.diag(products[:n, :n] - products[:n, used] @ weights)
        return np.asarray(rows * np.log(squares.clip(min=np.finfo(float).eps)) / 2)

    orders = list(permutations(range(n)))
    totals = np.array([sum(costs(frozenset(order[:i]))[order[i]] for i in range(n)) for order in orders])
    close = totals < totals.min() + CLEAR_DIRECTION + MISFIT * rows
    return np.array(orders)[np.argsort(totals)[: close.sum()]]


def hinges(values: Matrix) -> tuple[Matrix, Mask]:
    """The columns and then their hinges, (rows, terms), and which columns each term reads."""
    axes = np.eye(values.shape[1])
    directions = np.vstack([axes, *(a + sign * b for a, b in combinations(axes, 2) for sign in (1, -1))])
    along = values @ directions.T
    bent = [np.maximum(along - knot, 0) for knot in np.quantile(along, KNOTS, axis=0)]
    return np.hstack([values, *bent]), np.vstack([axes, *[directions] * len(KNOTS)]) != 0


def dependence(child: Vector, parent: Vector, others: Matrix, shifts: Matrix) -> float:
    """What the parent's own part adds to the others, over its sampling error and the leakage.

    The whole parent would also add curves in the others that their hinges lack, and so pass for a cause.
    """
    known = _known(others, shifts)
    left, own = _residuals(np.c_[child, parent], known).T
    terms, reads = hinges(np.c_[others, own / (own.std() or 1)])
    spare = len(child) - known.shape[1]
    gain = np.log(left.var() / _residuals(left, np.hstack([known, terms[:, reads[:, -1]]])).var())
    return float(max(gain - 2 * (reads[:, -1].sum() - 1) / spare, 0) / (1 / spare + LEAKAGE**2))


def _known(others: Matrix, shifts: Matrix) -> Matrix:
    return np.hstack([shifts, hinges(others)[0]]) if others.size else shifts


def _residuals(values: Matrix, terms: Matrix) -> Matrix:
    return np.asarray(values - terms @ np.linalg.lstsq(terms.T @ terms, terms.T @ values, rcond=1e-10)[0])


def why_mixed(factors: Matrix, labels: Index | None, extents: Sequence[Vector]) -> str:
    """Why some part's movements may be mixtures of its factors, or "" if every part passes.

    factors: (rows, n), standardised, the parts' movements first. extents: as in `Start`.
    """
    factors, shifts = with_shifts(factors, labels)
    for end, extent in zip(np.cumsum([len(each) for each in extents]), extents, strict=True):
        if len(extent) == 1:
            continue
        part = np.arange(end - len(extent), end)
        noise = unexplained(factors[:, part], np.delete(factors, part, axis=1), shifts)
        left = noise.var(axis=0) / factors[:, part].var(axis=0)
        if left.max() > 1 / DISTINCT:
            return UNDRIVEN
        # Ranks, since a few poses are misread. Above 1, a dependence exceeds the readings' own error.
        pairs = combinations(zscore(rankdata(noise, axis=0)).T, 2)
        if any(dependence(one, other, noise[:, :0], shifts) > 1 for one, other in pairs):
            return ENTANGLED
        # That test could not have failed if the noise were round, or shaped like the movements themselves.
        if not all(map(_distinct, (extent, extent * left, left))):
            return ALIKE
    return ""


def _distinct(variances: Vector) -> bool:
    rising = np.sort(variances)
    return bool((rising[1:] >= DISTINCT * rising[:-1]).all())
