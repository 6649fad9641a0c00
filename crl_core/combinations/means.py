"""Each condition's mean, gene by gene, and its sampling noise."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from crl_core.arrays import Index, Matrix, Vector
from crl_core.preprocessing.reduction import leading_directions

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
# One pattern is taken out for this many rows. On the 127 rows of Wessels et al. (2023), what is left then
# correlates at over 0.9 with their known noise. No row is taken to be further than this from the median.
ROWS_IN_PATTERN, MOST_UNEVEN = 10, 20
# The median of chi-squared on one degree of freedom.
MEDIAN_SQUARE = 0.455


@dataclass(frozen=True)
class Means:
    """values: (conditions, genes), the controls first where there are any.

    variances: between cells, of the same shape. cells: (conditions,). A summary may lack either.
    offsets: (batches, genes), the batch effects that were taken out. A summary has none.
    freedom: (genes,), of variances that the conditions share, as those of bulk samples do.
    shared: (directions, genes), whose Gram matrix is the covariance between such samples.
    """

    values: Matrix
    variances: Matrix | None = None
    cells: Vector | None = None
    offsets: Matrix = field(default_factory=lambda: np.empty((0, 0)))
    freedom: Vector | None = None
    shared: Matrix | None = None

    def errors(self, usual: Vector | float = 0.0) -> Matrix | None:
        """The sampling variance of each mean, where it is known.

        usual: the variance between cells for a rare gene that happens to be zero in all of a condition's.
        """
        if self.variances is None or self.cells is None:
            return None
        return np.where(self.variances > 0, self.variances, usual) / self.cells[:, None]

    def take(self, rows: Index) -> "Means":
        variances, cells = (None if each is None else each[rows] for each in (self.variances, self.cells))
        return replace(self, values=self.values[rows], variances=variances, cells=cells)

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


def row_noise(changes: Matrix, control: Vector) -> Vector:
    """The relative noise of rows (conditions, genes) whose numbers of cells are unknown.

    It is the median square that the leading patterns leave of a row, corrected for its leverage on them.
    """
    noise, patterns = np.ones(len(changes)), min(len(changes) // ROWS_IN_PATTERN, changes.shape[1] // 2, 30)
    for _ in range(3):
        white = changes / np.sqrt(noise)[:, None]
        white /= np.sqrt(_profile(white[:: 1 + len(white) // 500], control))
        axes = leading_directions(white.T, patterns, 1e-9) if patterns else np.empty((len(white), 0))
        left = np.median((white - axes @ (axes.T @ white)) ** 2, axis=1)
        noise = _positive(noise * left / np.maximum(1 - np.sum(axes**2, axis=1), 0.1) ** 2)
        noise = np.clip(noise / np.median(noise), 1 / MOST_UNEVEN, MOST_UNEVEN)
    return noise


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

    With few singles even the weakest direction is signal, which unlike noise rests on some genes. So the
    median entry bounds the answer too, both that of the changes and that of this direction.
    """
    short, long = sorted(changes.shape)
    _, values, axes = np.linalg.svd(changes, full_matrices=False)
    rank = int(QUIET_SHARE * short)
    even = min(np.median(axes[-1 - rank] ** 2) * changes.shape[1] / MEDIAN_SQUARE, 1)
    root = np.sqrt(short / long)
    grid = np.linspace((1 - root) ** 2, (1 + root) ** 2, 2001)[1:-1]
    mass = np.cumsum(np.sqrt(((1 + root) ** 2 - grid) * (grid - (1 - root) ** 2)) / grid)
    expected = np.interp((rank + 0.5) / short, mass / mass[-1], grid)
    return float(min(even * values[-1 - rank] ** 2 / long / expected, np.median(changes**2) / MEDIAN_SQUARE))


def _positive(variances: Vector) -> Vector:
    """A gene that never varies must still be divided by."""
    return np.maximum(variances, 1e-12 * variances.max() + 1e-30)
