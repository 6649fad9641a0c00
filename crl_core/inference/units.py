"""How much less certain a statistic is because cells share a guide or a sample.

Each unit moves the mean of its cells by a random amount. Control units differ from each other by that
alone, and so do the units of one perturbation, so both show how large it is. Environments with a single
unit borrow what the others show. The result is Kish's design effect.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from scipy.special import fdtrc, gammaln

from crl_core.arrays import Index, Matrix, Vector
from crl_core.environments import Environments

# The prior variance follows a curve in expression, with one term for this many genes, up to a cubic.
GENES_PER_TERM, MOST_TERMS = 40, 4
# Each cell's terms (cells, statistics) in an environment's statistics, given the environment's number.
Terms = Callable[[int], Matrix]


def moderated(variance: Vector, freedom: float, level: Vector | None, least: float) -> tuple[Vector, Vector]:
    """Variances shrunk to their trend by empirical Bayes (Smyth 2004), and their degrees of freedom.

    The prior is fitted to cube roots, which are close to normal and, unlike logarithms, survive a zero.
    level: what the trend follows, if there is one. No variance is truly below `least`.
    """
    root, n = np.cbrt(variance), len(variance)
    mean, square = (
        np.exp(gammaln(freedom / 2 + power) - gammaln(freedom / 2)) * (2 / freedom) ** power
        for power in (1 / 3, 2 / 3)
    )
    trend = np.full(n, root.mean())
    if level is not None and (degree := min(n // GENES_PER_TERM, MOST_TERMS, len(np.unique(level))) - 1) > 0:
        trend = np.polynomial.Polynomial.fit(level, root, degree)(level)
    trend, chance = np.maximum(trend, max(mean * np.cbrt(least), root.mean() / 10)), square / mean**2 - 1
    # Only the upper half counts, since a gene that is never seen does no harm. One standard error is added.
    between = max(2 * np.mean(np.maximum(root / trend - 1, 0) ** 2) - chance, 0) + chance * np.sqrt(5 / n)
    prior, prior_freedom = (trend / mean) ** 3, 2 / (9 * between)
    # A feature that the prior cannot explain stands on its own (as in Phipson et al. 2016).
    borrowed = prior_freedom * np.minimum(n * fdtrc(freedom, prior_freedom, variance / prior), 1)
    return (borrowed * prior + freedom * variance) / (borrowed + freedom), borrowed + freedom


@dataclass(frozen=True)
class Inflation:
    """What the units do to the variance of sums over cells.

    by_environment: (m + 1, statistics), the factor on the variance of each environment's sum.
    overall: (statistics,), that on the sum of all. freedom: (statistics,), its degrees of freedom.
    """

    by_environment: Matrix
    overall: Vector
    freedom: Vector


def members_of(codes: Index) -> sparse.csr_array:
    """(units, cells), 1 where the cell is in the unit. Cells of no known unit may all share one."""
    unit = np.unique(codes, return_inverse=True)[1]
    return sparse.csr_array((np.ones(len(unit)), (unit, np.arange(len(unit)))))


def _kinds(data: Environments, environment: int) -> Iterator[sparse.csr_array]:
    if data.units is not None:
        yield from map(members_of, data.units[data.environment == environment].T)


def _between(terms: Matrix, members: sparse.csr_array) -> Matrix:
    """An analysis of variance of centred terms. Returns (4, statistics).

    The rows are the squares between units over the variance within, their degrees of freedom, what a
    correlation of 1 would add to them, and the number of other cells in a typical cell's unit.
    """
    sizes, cells = members.sum(axis=1), len(terms)
    between, typical = (1 / sizes) @ (members @ terms) ** 2, sizes @ sizes / cells
    within = ((terms**2).sum(axis=0) - between) / max(cells - len(sizes), 1)
    seen = (within > np.finfo(float).eps * between) & (cells > len(sizes))
    rows = [between / np.where(seen, within, 1), len(sizes) - 1, cells - typical]
    return np.array([*(seen * row for row in rows), np.full(len(seen), typical - 1)])


def inflation(data: Environments, terms: Terms) -> Inflation:
    """The design effects of the kinds of unit, added; their degrees of freedom are Satterthwaite's."""
    variances, tables = [], []
    for m in range(len(data.counts)):
        centred = terms(m)
        centred = centred - centred.mean(axis=0)
        variances.append((centred**2).sum(axis=0))
        tables.append([_between(centred, members) for members in _kinds(data, m)])
    shares = np.array(variances) / np.sum(variances, axis=0).clip(min=np.finfo(float).tiny)
    factor, doubt = np.ones(shares.shape), np.full(shares.shape[1], np.finfo(float).eps)
    for kind in map(np.array, zip(*tables, strict=True)):
        squares, freedom, reach, _ = kind.sum(axis=0)
        if freedom.max():
            ratios, learned = moderated(squares / freedom.clip(min=1), freedom.max(), None, 1)
            added = kind[:, 3] * np.maximum(ratios - 1, 0) * freedom / reach.clip(min=1)
            factor, doubt = factor + added, doubt + (shares * added).sum(axis=0) ** 2 / learned
    overall = 1 + (shares * (factor - 1)).sum(axis=0)
    return Inflation(factor, overall, overall**2 / doubt)


def moment_inflation(data: Environments) -> tuple[Vector, Vector]:
    """The largest design effect of each environment's means, and of its covariances. Both are (m + 1,).

    data: whitened on the controls. Sibling guides differ in strength, which is no error, so what lies
    along an environment's own shift is left out.
    """
    if data.units is None:
        return np.ones(len(data.counts)), np.ones(len(data.counts))
    means, (row, column) = data.moments().means, np.triu_indices(data.values.shape[1])
    even = evened(data, 1.0)

    def across(m: int) -> Matrix:
        shift = (means[m] - means[0])[None]
        return data.samples(m) @ (np.eye(shift.size) - np.linalg.pinv(shift) @ shift)

    def products(m: int) -> Matrix:
        x = even.samples(m) - means[m]
        return x[:, row] * x[:, column]

    first, second = (inflation(data, terms).by_environment.max(axis=1) for terms in (across, products))
    return first, second


def evened(data: Environments, kept: float) -> Environments:
    """Every unit moved to its environment's mean, and that mean's shift from the controls' times `kept`."""
    if data.units is None:
        return data
    values, means = data.values.astype(float), data.moments().means
    for m, mean in enumerate(means):
        x = data.samples(m) - mean
        for members in _kinds(data, m):
            if 1 < (units := members.shape[0]) <= len(x) / 2:
                x = x - members.T @ (members @ x / members.sum(axis=1)[:, None])
                x *= np.sqrt((len(x) - 1) / (len(x) - units))
        values[data.environment == m] = x + means[0] + kept * (mean - means[0])
    return replace(data, values=values)
