"""The sampling noise of the singles' means, as a factor for each condition times one for each gene."""

from dataclasses import dataclass

import numpy as np

from crl_core.arrays import Matrix, Vector
from crl_core.combinations.means import Means

# Signal only raises singular values, so the weakest tenth is the nearest to pure noise.
QUIET_SHARE = 0.1
# Genes of like expression share a noise level; this many pin it down to about 10%.
GENES_IN_BIN = 200
# A gene's own estimate has a degree of freedom for each weak direction, and its bin counts as this many:
# the weight at which genes of one bin differ in noise variance by a quarter.
BIN_WEIGHT = 32
# Signal left in the weakest directions inflates the level by 1 + this / singles. Measured on subsets of the
# singles of Wessels et al. (2023), whose variances are known; no pair was used.
SIGNAL_EXCESS = 2
# The median of chi-squared on one degree of freedom.
MEDIAN_SQUARE = 0.455


@dataclass(frozen=True)
class Noise:
    """var(mean of condition i, gene g) = conditions[i] * genes[g]; the controls come first."""

    conditions: Vector
    genes: Vector


def sampling_noise(means: Means) -> Noise:
    """From the cells' variances and numbers where they are known, else from the singles' own spectrum."""
    if means.variances is not None and means.cells is not None:
        pooled = np.einsum("i,ig->g", means.cells, means.variances) / means.cells.sum()
        return Noise(1 / means.cells, _positive(pooled))
    # Without counts, the controls are taken to be so many that their noise does not matter.
    conditions = np.r_[0.0, np.ones(len(means.values) - 1)] if means.cells is None else 1 / means.cells
    changes = (means.values[1:] - means.values[0]) / np.sqrt(conditions[1:, None])
    if means.variances is None:
        profile = _profile(changes, means.values[0])
    else:
        profile = _positive(means.variances.mean(axis=0))
    moving = changes.any(axis=0)
    level = _level(changes[:, moving] / np.sqrt(profile[moving])) if moving.any() else 0.0
    return Noise(conditions, _positive(profile * level / (1 + SIGNAL_EXCESS / len(changes))))


def _profile(changes: Matrix, control: Vector) -> Vector:
    """Relative noise, (genes,): the mean square of the weaker half of the spectrum, by expression level."""
    _, values, axes = np.linalg.svd(changes, full_matrices=False)
    weak = slice(len(values) // 2, None)
    energy, profile = values[weak] ** 2 @ axes[weak] ** 2, np.empty(len(control))
    bins = max(1, len(control) // GENES_IN_BIN) if np.ptp(control) else 1
    for genes in np.array_split(np.argsort(control, kind="stable"), bins):
        profile[genes] = energy[genes].mean()
    own = len(values[weak]) / (len(values[weak]) + BIN_WEIGHT)
    return _positive(own * energy + (1 - own) * profile)


def _level(changes: Matrix) -> float:
    """The variance at which a low quantile of the spectrum meets the Marchenko-Pastur law's.

    With few singles even the weakest direction is signal, so the median entry bounds the answer too.
    """
    short, long = sorted(changes.shape)
    spectrum = np.linalg.svd(changes, compute_uv=False)[::-1] ** 2 / long
    rank = int(QUIET_SHARE * short)
    root = np.sqrt(short / long)
    grid = np.linspace((1 - root) ** 2, (1 + root) ** 2, 2001)[1:-1]
    mass = np.cumsum(np.sqrt(((1 + root) ** 2 - grid) * (grid - (1 - root) ** 2)) / grid)
    expected = np.interp((rank + 0.5) / short, mass / mass[-1], grid)
    return float(min(spectrum[rank] / expected, np.median(changes**2) / MEDIAN_SQUARE))


def _positive(variances: Vector) -> Vector:
    """A gene that never varies must still be divided by."""
    return np.maximum(variances, 1e-12 * variances.max() + 1e-30)
