"""Each condition's mean, gene by gene, and its sampling noise."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from crl_core.arrays import Matrix, Vector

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
class Means:
    """values: (conditions, genes), the controls first where there are any.

    variances: between cells, of the same shape. cells: (conditions,). A summary may lack either.
    offsets: (batches, genes), the batch effects that were taken out. A summary has none.
    """

    values: Matrix
    variances: Matrix | None = None
    cells: Vector | None = None
    offsets: Matrix = field(default_factory=lambda: np.empty((0, 0)))

    def errors(self) -> Matrix | None:
        """The sampling variance of each mean, where it is known."""
        return None if self.variances is None or self.cells is None else self.variances / self.cells[:, None]

    def added(self, combinations: Sequence[Sequence[int]]) -> Matrix:
        """Each combination's sum of its singles' changes, (combinations, genes). Single 0 is row 1."""
        control, singles = self.values[0], self.values[1:]
        return np.array([(singles[list(members)] - control).sum(axis=0) for members in combinations])


def sampling_noise(means: Means) -> tuple[Vector, Vector]:
    """A factor for each condition and one for each gene, whose product is the variance of their mean.

    From the cells' variances and numbers where they are known, else from the singles' own spectrum.
    """
    if means.variances is not None and means.cells is not None:
        pooled = np.einsum("i,ig->g", means.cells, means.variances) / means.cells.sum()
        return 1 / means.cells, _positive(pooled)
    # Without counts, the controls are taken to be so many that their noise does not matter.
    conditions = np.r_[0.0, np.ones(len(means.values) - 1)] if means.cells is None else 1 / means.cells
    changes = (means.values[1:] - means.values[0]) / np.sqrt(conditions[1:, None])
    if means.variances is None:
        profile = _profile(changes, means.values[0])
    else:
        profile = _positive(means.variances.mean(axis=0))
    moving = changes.any(axis=0)
    level = _level(changes[:, moving] / np.sqrt(profile[moving])) if moving.any() else 0.0
    return conditions, _positive(profile * level / (1 + SIGNAL_EXCESS / len(changes)))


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
