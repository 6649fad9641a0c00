"""The tests that a condition summary allows, with variances and without."""

import numpy as np
from scipy.special import ndtr, stdtr

from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.effects.tables import GeneEffects, from_student
from crl_core.inference.rates import q_values
from crl_core.inference.units import moderated
from crl_core.preprocessing.reduction import leading_directions

# Each single is judged by those outside its fold.
FOLDS = 10
# The patterns among the other singles that a change may follow.
PATTERNS = 10
# The most singles from which the patterns and the genes' spread are learned.
MOST_OTHERS = 500
# The median size of a standard normal variable.
MEDIAN_SIZE = 0.6745
# Denoising must also keep this share of an active single's squared change: half of its length.
KEPT = 0.25


def compare_means(
    means: Matrix, variances: Matrix | None, cells: Vector | None, unit: float, singles: Index
) -> GeneEffects:
    """Some singles against the first row, which is the controls'. unit: what a change is multiplied by.

    These are t tests with the larger of the two variances: a rare gene's is often zero in a few cells.
    """
    change = means[1 + singles] - means[0]
    if variances is None or cells is None:
        return GeneEffects(change * unit, *np.full((3, *change.shape), np.nan))
    own = cells[1 + singles, None]
    error = np.sqrt(np.maximum(variances[1 + singles], variances[0]) * (1 / own + 1 / cells[0]))
    error[(error == 0) | (np.ptp(means, axis=0) == 0)] = np.nan
    freedom = np.maximum(np.minimum(own, cells[0]) - 1, 1) * np.ones(change.shape)
    z = from_student(change / error, freedom)
    return GeneEffects(np.where(np.isnan(error), np.nan, change * unit), error * unit, z, 1 / freedom)


def stand_out(means: Matrix, changes: Matrix, raw: Vector, denoised: Vector, fdr: float) -> Mask:
    """The active singles, where there are no variances. raw, denoised: the lengths of whitened changes.

    A row of few cells is far from the controls in every gene, and the controls' own noise is in every change.
    Its size is then no evidence, and only its shape is tested.
    """
    varies = np.ptp(means, axis=0) > 0
    shaped = q_values(shape_p_values(changes[:, varies], means[0, varies])) <= fdr
    return shaped & (denoised**2 > KEPT * raw**2)


def shape_p_values(changes: Matrix, control: Vector) -> Vector:
    """For each row of (singles, genes), the p-value against noise that is independent between genes.

    A change stands out if it follows a pattern in which other singles differ from each other, or if some
    genes move far more than its typical gene does.
    """
    p_values, fold = np.ones(len(changes)), np.arange(len(changes)) % FOLDS
    for number in np.unique(fold):
        others = changes[fold != number][:MOST_OTHERS].astype(float)
        if len(others) < 2 or not (others := others - others.mean(axis=0)).any():
            continue
        variance, freedom = moderated(np.mean(_scaled(others) ** 2, axis=0), len(others) - 1, control, 0)
        sd = np.sqrt(np.maximum(variance, 1e-12 * variance.max()))
        own, patterns = _scaled(changes[fold == number] / sd), leading_directions(others / sd, PATTERNS, 1e-6)
        # A sum over the root of its squared terms has normal tails or lighter, whatever each gene's noise.
        along = own @ patterns / np.sqrt(own**2 @ patterns**2 + np.finfo(float).tiny)
        follows = 2 * ndtr(-np.abs(along).max(axis=1)) * patterns.shape[1]
        outlying = 2 * stdtr(freedom, -np.abs(own)).min(axis=1) * len(sd)
        p_values[fold == number] = np.minimum(2 * np.minimum(follows, outlying), 1)
    return p_values


def _scaled(rows: Matrix) -> Matrix:
    """Each row in units of its typical entry, or of a thousandth of its largest if most are zero."""
    sizes = np.abs(rows)
    typical = np.maximum(np.median(sizes, axis=1) / MEDIAN_SIZE, 1e-3 * sizes.max(axis=1))
    return rows / np.maximum(typical, np.finfo(float).tiny)[:, None]
