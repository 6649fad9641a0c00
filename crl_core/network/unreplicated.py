"""One row for each of many perturbations. Most leave a given gene alone, and so show its noise."""

import numpy as np
from scipy.special import ndtr, ndtri

from crl_core.arrays import Index, Matrix, Vector
from crl_core.effects.samples import variance_prior
from crl_core.effects.summaries import MEDIAN_SIZE
from crl_core.effects.tables import GeneEffects, from_student

# With fewer perturbations, those that act on a gene could be most of them.
FEWEST_ROWS = 20
# Rows beyond this many standard deviations are no noise. The rest have this share of a normal's variance.
TRIM = 3.0
TRIMMED = 1 - 2 * TRIM * np.exp(-(TRIM**2) / 2) / np.sqrt(2 * np.pi) / (2 * ndtr(TRIM) - 1)
# The trimmed variance is as steady as a plain one of this share of the rows.
EFFICIENCY = 0.8
ROUNDS = 5
# The score of the smallest tail that a float holds.
LARGEST_Z = -ndtri(np.finfo(float).tiny)


def steadying_power(values: Matrix) -> float:
    """The power under which noise no longer grows with a gene's level (Taylor 1961); 1 for signed values."""
    level = np.median(values, axis=0)
    spread = np.median(np.abs(values - level), axis=0)
    seen = (level > 0) & (spread > 0)
    if values.min() < 0 or seen.sum() < FEWEST_ROWS:
        return 1.0
    return float(np.clip(1 - np.polyfit(np.log(level[seen]), np.log(spread[seen]), 1)[0], 1 / 3, 1))


def against_the_rest(
    rows: Matrix, control: Vector, n_controls: float, own_gene: Index, is_measurement: bool
) -> GeneEffects:
    """rows: (perturbations, genes). control: the mean of `n_controls` rows like them.

    Expression that is not measured in most rows has no spread there, so a gene's is at least the median's.
    """
    power = steadying_power(rows) if is_measurement else 1.0
    values, first = rows**power, np.maximum(control, 0) ** power if power < 1 else control
    others = own_gene[:, None] != np.arange(rows.shape[1])
    centre, sd = first, np.nanmedian(np.where(others, np.abs(values - first), np.nan), axis=0) / MEDIAN_SIZE
    for _ in range(ROUNDS):
        quiet = others & (np.abs(values - centre) <= TRIM * sd)
        n = quiet.sum(axis=0)
        centre = (np.sum(values * quiet, axis=0) + n_controls * first) / (n + n_controls)
        sd = np.sqrt(np.sum((values - centre) ** 2 * quiet, axis=0) / np.maximum(n - 1, 1) / TRIMMED)
    order, prior, freedom = np.argsort(centre), np.empty(len(sd)), EFFICIENCY * n
    prior[order], borrowed = variance_prior(sd[order] ** 2, max(int(np.median(freedom)), 1))
    sd, freedom = np.sqrt((borrowed * prior + freedom * sd**2) / (borrowed + freedom)), borrowed + freedom
    sd = sd if is_measurement else np.maximum(sd, np.median(sd))
    t = (values - centre) / np.where(sd > 0, sd * np.sqrt(1 + 1 / (n + n_controls)), np.nan)
    freedom, change = freedom * np.ones(t.shape), rows - centre ** (1 / power)
    z = np.clip(from_student(t, freedom), -LARGEST_Z, LARGEST_Z)
    return GeneEffects(change, np.abs(change / np.where(t == 0, np.nan, t)), z, 1 / freedom)
