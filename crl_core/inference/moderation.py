"""Many variances, each from few degrees of freedom, that borrow from each other."""

import numpy as np
from scipy.special import fdtrc, gammaln

from crl_core.arrays import Vector

# The prior variance follows a curve in expression, with one term for this many genes, up to a cubic.
GENES_PER_TERM, MOST_TERMS = 40, 4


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
