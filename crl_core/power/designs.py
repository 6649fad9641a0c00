"""A screen's design, and the variances and critical values that its tests would have."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import fdtri, ndtri

from crl_core.arrays import Index, Matrix, Vector
from crl_core.effects.components import CONTROLS_PER_MEAN
from crl_core.effects.noise import JointTest, Noise, lasting
from crl_core.preprocessing.units import Excess, inflation, joint_freedom, with_doubt

# A gene's skew and its critical shift depend on each other, and settle to a thousandth in this many rounds.
ROUNDS = 3


@dataclass(frozen=True)
class Design:
    """The vectors have an entry for each single. Controls get guides and replicates in proportion."""

    n_cells: Vector
    n_controls: float
    guides: Vector | None
    replicates: Vector | None

    @classmethod
    def of(cls, noise: Noise) -> "Design":
        """That of the screen itself."""
        return cls(noise.n_cells, noise.n_controls, noise.guides, noise.replicates)

    def scaled(self, factor: float) -> "Design":
        """With more cells or fewer, of the same guides and replicates."""
        return replace(self, n_cells=self.n_cells * factor, n_controls=self.n_controls * factor)


@dataclass(frozen=True)
class Errors:
    """Of some `rows` of singles under a design. Matrices are (rows, 1), or (rows, genes) if given genes.

    Variances and shifts are in units of one cell's variance and standard deviation.
    """

    noise: Noise
    design: Design
    rows: Index

    @cached_property
    def own(self) -> Matrix:
        return 1 / self.design.n_cells[self.rows, None]

    @cached_property
    def shared(self) -> Matrix:
        return self._of_controls(self.noise.shared)

    @cached_property
    def efficacy(self) -> Matrix:
        """The relative variance that dropping guides, or adding some, gives a target's mean effect."""
        if self.noise.guides is None or self.design.guides is None:
            return np.zeros(self.own.shape)
        return self.noise.efficacy * np.abs(1 / self.design.guides - 1 / self.noise.guides)[self.rows, None]

    def of_units(self, genes: Index) -> Matrix:
        """The variance that guides and replicates add."""
        each = zip(self.noise.units, self._load.T, strict=True)
        added = sum((load[:, None] * kind.rho[genes] for kind, load in each), np.zeros(self.own.shape))
        return added * (self.own + self.shared)

    def sampling(self, genes: Index, shift: Matrix) -> Matrix:
        """The variance of a shift as it is measured. Counting noise grows and falls with a gene's level."""
        relative = np.ones(shift.shape)
        if self.noise.mean is not None:
            mean = self.noise.mean[genes]
            relative = np.maximum(1 + shift * self.noise.sd[genes] / mean * np.exp(-mean), 0)
        return relative * self.own + self.shared + self.of_units(genes)

    def of_scale(self, genes: Index, shift: Matrix) -> Matrix:
        """What the doubt in a standard error adds to the variance of a shift that is measured by it."""
        return self._inflation(genes)[1] * shift**2 / 2

    def shift_at(self, genes: Index, score: Matrix) -> Matrix:
        """The shift that gets this normal score. It undoes `normal_scores`, `unskew` and `expression_z`."""
        (factor, doubt), variance = self._inflation(genes), self.own + self.shared
        squared = (score * (8 + 3 * doubt) / (8 + doubt)) ** 2
        z = np.sqrt(factor * np.expm1(np.minimum(doubt * squared, 100)) / doubt)
        if self.noise.mean is None or self.noise.skewness is None:
            return np.sign(score) * z * np.sqrt(variance)
        slope = (score > 0) * self.shared / variance * self.noise.sd[genes] / self.noise.mean[genes]
        lean = np.sign(score) * self.noise.skewness[genes] * (self.own - self.shared) / np.sqrt(variance)
        shift = np.zeros(z.shape)
        for _ in range(ROUNDS):
            skew = np.maximum(lean, 0) / np.sqrt(1 + slope * shift)
            root = 1 + skew * (z - skew / 6) / 6
            spread = np.maximum(z, (z - skew / 6) * (root**2 + root + 1) / 3) ** 2 * variance
            shift = spread * slope / 2 + np.sqrt((spread * slope / 2) ** 2 + spread)
        return np.sign(score) * shift

    def critical(self, genes: Index, level: float, sign: Matrix) -> Matrix:
        """The size of the shift, of that sign, whose two-sided p-value is `level`."""
        return np.abs(self.shift_at(genes, np.where(sign < 0, 1, -1) * ndtri(level / 2)))

    def joint(self, test: JointTest, spread: Matrix) -> tuple[Matrix, Matrix]:
        """The variance of a feature's mean, and that along the shift, for cells of that `spread`."""
        plain = self.own + self._of_controls(test.shared)
        variance = plain * inflation(self._joint_excesses(test), self._load_of(test))[0].mean(axis=1)[:, None]
        return variance, variance + (spread - 1) * self.own

    def joint_critical(self, test: JointTest, level: float, spread: Matrix) -> tuple[Matrix, Matrix]:
        """The length of a shift that Hotelling's test gives the p-value `level`, and its variance.

        The statistic is the squared length along the shift plus the noise in all other features, so it is
        a test of one feature against a bar that this noise moves.
        """
        controls, cells = self.design.n_controls, 1 / self.own
        k = self._n_features(test)
        terms, doubt = joint_freedom(k, self._joint_excesses(test), self._load_of(test))
        left, variance = controls + cells - k - 1, self.joint(test, spread)[0]
        ratio = fdtri(terms[:, None], 1 / (1 / left + doubt[:, None]), 1 - level)
        bar = np.maximum(k * ratio - (k - 1), 1)
        others = 2 * (k - 1) * k / terms[:, None] + 2 * (k * ratio) ** 2 / left
        # The cells' own spread is in the pooled covariance.
        variance = variance * (1 + (spread - 1) * cells / (cells + controls))
        return np.sqrt(bar * variance), others / (4 * bar) * variance

    def kept(self, test: JointTest) -> Matrix:
        """The share of a shift's length that the design's own components would hold."""
        if test.axes is None:
            return np.ones(self.own.shape)
        cells = self.design.n_cells.sum() + self.design.n_controls
        return np.sqrt(test.axes.kept(cells, self._n_features(test)))[self.rows, None]

    def _n_features(self, test: JointTest) -> int:
        return int(np.clip(self.design.n_controls // CONTROLS_PER_MEAN, 1, test.n_features))

    def _of_controls(self, shared: Vector) -> Matrix:
        return shared[self.rows, None] * np.nan_to_num(self.noise.n_controls / self.design.n_controls, nan=1)

    @cached_property
    def _fewer(self) -> list[Vector]:
        """For each kind of unit, the screen's number over the design's."""
        noise, design = self.noise, self.design
        counts = (
            (noise.guides, design.guides) if kind.are_guides else (noise.replicates, design.replicates)
            for kind in noise.units
        )
        return [np.divide(*each) for each in counts]  # type: ignore[arg-type]

    @cached_property
    def _load(self) -> Matrix:
        """(rows, kinds), as `units.loads` would have it."""
        each = [
            (kind.exposure * fewer)[self.rows]
            for kind, fewer in zip(self.noise.units, self._fewer, strict=True)
        ]
        return np.reshape(each, (-1, len(self.rows))).T / (self.own + self.shared)

    def _load_of(self, test: JointTest) -> Matrix:
        return self._load[:, : len(test.excesses)]

    def _gene_excesses(self, genes: Index) -> list[Excess]:
        return [
            _grown(replace(e, variance=e.variance[genes], freedom=e.freedom[genes]), kind.rho[genes], growth)
            for kind, growth in zip(self.noise.units, self._growth, strict=True)
            for e in [kind.excess]
        ]

    def _joint_excesses(self, test: JointTest) -> list[Excess]:
        return [
            _grown(each, lasting(each), by) for each, by in zip(test.excesses, self._growth, strict=False)
        ]

    @cached_property
    def _growth(self) -> list[float]:
        return [float(np.median(self.design.n_cells / self.noise.n_cells * fewer)) for fewer in self._fewer]

    def _inflation(self, genes: Index) -> tuple[Matrix, Matrix]:
        """The factor by which units raise a variance, and one over that variance's degrees of freedom."""
        factor, doubt = with_doubt(self._gene_excesses(genes), self._load)
        return factor, doubt + self._doubt(genes)

    def _doubt(self, genes: Index) -> Matrix | float:
        """One over the degrees of freedom of a cell's variance."""
        if not self.noise.student:
            return 0.0
        design = self.design
        if self.noise.borrowed is None:
            return 1 / np.maximum(np.fmin(1 / self.own, design.n_controls) - 1, 1)
        pooled = np.sum(design.n_cells - 1) + np.nan_to_num(design.n_controls - 1)
        return 1 / np.maximum(self.noise.borrowed[genes] + pooled, 1)


def _grown(excess: Excess, rho: Matrix, growth: float) -> Excess:
    """What the probes would show if their units held `growth` times the cells."""
    variance = excess.variance + rho * excess.load * (growth - 1)
    return replace(excess, variance=variance, load=excess.load * growth)
