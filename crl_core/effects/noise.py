"""What a screen has learned of its own noise, in the parts that another design would change.

A comparison of `n` cells with the controls has the variance `1 / n + shared + sum(rho * exposure)`, in units
of one cell's, where the sum is over the kinds of unit. The results keep these records, so their field names
are a format: add fields only with a default, and never rename or remove one.
"""

from dataclasses import dataclass, field

import numpy as np

from crl_core.arrays import Index, Matrix, Vector
from crl_core.effects.tables import GeneEffects
from crl_core.preprocessing.units import CLEAR_Z, Excess

# The square of a guide's strength over its siblings' is seldom known better than this.
LEAST_DOUBT = 0.1


@dataclass(frozen=True)
class Units:
    """A kind of unit whose variation was learned: guides, or else replicates, wells or lanes."""

    are_guides: bool
    exposure: Vector  # (singles,)
    excess: Excess  # over all genes
    rho: Vector  # (genes,), from `lasting`


@dataclass(frozen=True)
class Axes:
    """Principal components that are learned from fewer cells point less truly, and lose some of a shift.

    From `n` cells, one keeps the share `1 / (1 + frailty / n)` of a squared length along it.
    """

    n_cells: int
    frailty: Vector  # (components,)
    shares: Matrix  # (singles, components): of each one's squared shift

    @classmethod
    def of(cls, variances: Vector, n_genes: int, n_cells: int, squares: Matrix) -> "Axes":
        """variances: of the components of standardised genes. squares: the shifts', less their noise.

        The frailty is the first order of the spiked covariance model's loss.
        """
        rest = max(n_genes - len(variances), 0)
        ratio, squares = rest / n_cells, np.maximum(squares, 1e-12)
        floor = min((n_genes - variances.sum()) / max(rest, 1), variances.min() / (1 + ratio**0.5) ** 2)
        above = variances / max(floor, 1e-6) - 1 - ratio
        spike = np.maximum(above + np.sqrt(np.maximum(above**2 - 4 * ratio, 0)), 1e-6) / 2
        frailty = (rest * (1 + spike) / spike**2)[: squares.shape[1]]
        return cls(n_cells, frailty, squares / squares.sum(axis=1, keepdims=True))

    def kept(self, n_cells: float, n_features: int) -> Vector:
        """The share of each single's squared shift in the first components of a screen that is no larger."""
        each = (1 + self.frailty / self.n_cells) / (1 + self.frailty / min(n_cells, self.n_cells))
        return self.shares[:, :n_features] @ each[:n_features]


@dataclass(frozen=True)
class JointTest:
    """Hotelling's test on some features. The vectors have an entry for each single."""

    share: float  # of the error rate
    n_features: int
    excesses: list[Excess]  # of each kind of unit, if any was learned
    shared: Vector
    distance: Vector  # squared, less what chance gives; NaN if the test does not count
    spread: Vector  # the variance of its cells along their own shift, over that of the controls
    axes: Axes | None = None  # if the features are principal components


@dataclass(frozen=True)
class Noise:
    """In one context. Of bulk samples, read sample for cell."""

    n_cells: Vector  # (singles,)
    n_controls: float  # NaN if the values are ratios to controls that are not seen
    shared: Vector  # (singles,): what the controls add to the variance of a gene's comparison
    sd: Vector  # (genes,): of one cell, as tested; NaN for a gene that is not
    reference: int  # a well-measured gene, for which sizes are stated
    gene_share: float = 1.0  # of the error rate
    # Of expression in cells, which is tested on log1p. Other values are tested in the unit of their changes.
    mean: Vector | None = None
    skewness: Vector | None = None
    # Without cells the tests are Student's. Bulk samples pool their freedom, and each gene borrows this much.
    student: bool = False
    borrowed: Vector | None = None
    tests: list[JointTest] = field(default_factory=list)  # that of the mean first
    units: list[Units] = field(default_factory=list)
    guides: Vector | None = None  # (singles,), where their variation was learned
    replicates: Vector | None = None
    efficacy: float = 0.0  # the variance of a guide's strength, over the square of its target's mean


def lasting(excess: Excess) -> Vector:
    """What a unit truly adds to each feature, over what a cell does.

    A test takes any excess that it sees at its word. More cells would multiply only what is not luck, so the
    features are drawn to their mean by as much as luck explains, unless one is far beyond it.
    """
    middle = np.median(excess.variance)
    luck = 2 * excess.n_probes * (middle / excess.freedom) ** 2
    usual = np.minimum(excess.variance, middle + CLEAR_Z * np.sqrt(luck))
    mean, apart = usual.mean(), excess.variance - usual.mean()
    kept = 1 - luck / np.maximum(np.maximum(apart**2 / CLEAR_Z**2, usual.var()), luck)
    return np.maximum(mean + kept * apart - 1, 0) / excess.load


def well_measured(level: Vector, sd: Vector) -> int:
    """The gene whose level stands further above its noise than that of nine in ten."""
    (tested,) = np.nonzero(~np.isnan(sd))
    return int(tested[np.argsort(-np.abs(level / sd)[tested])[len(tested) // 10]])


def noise_of_rows(
    effects: GeneEffects, rows: Index, n_rows: Vector, n_controls: float, level: Vector, freedom: int
) -> Noise | None:
    """That of a summary or of bulk samples, from the `effects` of some `rows`; None if they have no errors.

    level: each gene's, in the unit of its changes. freedom: the residual degrees of samples; 0 for a summary.
    """
    shared = np.full(len(n_rows), np.nan_to_num(1 / n_controls))

    def typical(values: Matrix) -> Vector:
        return np.ma.median(np.ma.masked_invalid(values), axis=0).filled(np.nan)

    sd = typical(effects.error / np.sqrt(1 / n_rows + shared)[rows, None])
    if np.isnan(sd).all():
        return None
    borrowed = np.fmax(1 / typical(effects.doubt) - freedom, 0) if freedom else None
    return Noise(n_rows, n_controls, shared, sd, well_measured(level, sd), student=True, borrowed=borrowed)


def strength_variance(strength: Vector, guide: Index) -> tuple[float, float]:
    """The variance among guides of their cells' mean `strength`, by moments, and that estimate's weight."""
    code = np.unique(guide, return_inverse=True)[1]
    sizes, n = np.bincount(code), len(code)
    if not 1 < len(sizes) < n:
        return 0.0, 0.0
    means = np.bincount(code, strength) / sizes
    within, freedom = np.sum((strength - means[code]) ** 2) / (n - len(sizes)), len(sizes) - 1
    each = (n - sizes @ sizes / n) / freedom
    between = sizes @ (means - strength.mean()) ** 2 / freedom
    return float((between - within) / each), float(freedom / (within / each + LEAST_DOUBT) ** 2)
