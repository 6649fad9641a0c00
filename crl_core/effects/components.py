"""Does a perturbation change the mean or the covariance of the components?

Both questions are Hotelling's test, on the components and on their products. Single cells have heavy
tails, so the components are first made marginally normal and each cell's length is capped, by a map
that never sees a label and so leaves controls and unaffected cells exchangeable.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import scipy
from scipy.special import chdtrc, chdtri, fdtrc, ndtri

from crl_core.arrays import Index, Matrix, Vector
from crl_core.linalg import Frame, matrix_power
from crl_core.preprocessing.normalisation import group_means
from crl_core.preprocessing.nuisance import Regressors, VarianceTrend, orthonormal_basis
from crl_core.preprocessing.units import Excess, Probes, deflate_together, fit_excess, inflation

# These define the map to normal scores, which bounds them at 2.8.
QUANTILES = (np.arange(200) + 0.5) / 200
# The share of Gaussian cells whose length is capped before products are taken.
CAPPED_SHARE = 0.2
# Controls needed for each feature. With fewer, the F distribution leans too hard on normality.
CONTROLS_PER_MEAN = 4
CONTROLS_PER_PRODUCT = 10
# Products of more components than this spread the test too thin.
MOST_PAIRED = 10
# Cells a side in the test of spread, whose ranks are sorted anew for each perturbation.
MOST_RANKED = 10_000
# With fewer controls a dimension than this, their correlations are shrunk towards none.
CONTROLS_PER_DIMENSION = 5
# So little that only a direction in which no control varies notices it, and is kept.
LEAST_SHRINKAGE = 1e-8


@dataclass(frozen=True)
class Baseline:
    """The controls' regression of some features on the nuisance design."""

    basis: Matrix  # (regressors, rank): makes these controls' regressors orthonormal
    coefficients: Matrix  # (rank, features)
    scatter: Matrix  # (features, features), of the residuals
    freedom: int
    excesses: list[Excess] = field(default_factory=list)  # of each kind of unit, in whitened features

    def residuals(self, features: Matrix, rows: Matrix) -> Matrix:
        return features - rows @ self.basis @ self.coefficients

    @cached_property
    def whiten(self) -> Matrix:
        """The whitening that moves the features least."""
        return matrix_power(_ridged(self.scatter / self.freedom), -0.5)

    def with_units(self, probes: list[Probes], cells: Index, features: Matrix, rows: Matrix) -> "Baseline":
        """Learn what each kind of unit adds, from the features and regressors of the probes' `cells`."""
        whitened = self.residuals(features, rows) @ self.whiten
        probed = ((kind.weights @ group_means(whitened, kind.plot[cells]), kind.load) for kind in probes)
        return replace(self, excesses=[fit_excess(values, load) for values, load in probed])


@dataclass(frozen=True)
class Comparison:
    p_value: float
    distance: float  # squared Mahalanobis distance from the controls, less what chance gives
    strength: Vector  # each cell's place along the group's shift, with a mean of 1
    spread: float  # their variance along it, over that of the controls
    inflation: float = 1.0  # of the mean's variance, by the units


def fit_baseline(features: Matrix, rows: Matrix) -> Baseline:
    """features: (controls, features). rows: (controls, regressors)."""
    basis = orthonormal_basis(rows.T @ rows)
    q = rows @ basis
    coefficients = q.T @ features
    residuals = features - q @ coefficients
    return Baseline(basis, coefficients, residuals.T @ residuals, max(len(q) - q.shape[1], 1))


def hotelling(
    baseline: Baseline, features: Matrix, rows: Matrix, load: Vector | None = None, *, pooled: bool = True
) -> Comparison:
    """Test a group's mean residual `r`: `T^2 = r' S^-1 r / (1/n + |mean q|^2)`.

    A pooled S tests whether anything differs. Otherwise each side keeps its own covariance, as in Welch's
    test, and a change of variance alone is no evidence. With the group's `load`, what its units add is
    taken out.
    """
    n, k = features.shape
    residuals = baseline.residuals(features, rows)
    mean = residuals.mean(axis=0)
    spread = 1 / n + np.sum((rows.mean(axis=0) @ baseline.basis) ** 2)
    freedom = baseline.freedom + n - 1
    centred = residuals - mean
    # Few cells give a singular covariance, so theirs is always filled up with 2k cells' worth of controls'.
    weight = (n - 1) / freedom if pooled else (n - 1) / (n - 1 + 2 * k) / (n * spread)
    covariance = weight * centred.T @ centred / (n - 1) + (1 - weight) * baseline.scatter / baseline.freedom
    statistic = mean @ np.linalg.solve(_ridged(covariance), mean) / spread
    remaining = max(freedom - k + 1, 1)
    along = np.linalg.solve(_ridged(baseline.scatter / baseline.freedom), mean)
    squared = max(float(mean @ along), float(np.finfo(np.float32).tiny))
    excess, strength = squared * max(1 - (k + 1) / baseline.freedom, 0), residuals @ along / squared
    shape = strength, float(strength.var() * squared)
    ratio = statistic * remaining / (k * freedom)
    if load is None or not baseline.excesses:
        return Comparison(float(fdtrc(k, remaining, ratio)), float(excess - k * spread), *shape)
    stands, terms, known = deflate_together(mean @ baseline.whiten / np.sqrt(spread), baseline.excesses, load)
    factor = float(inflation(baseline.excesses, load[None])[0].mean())
    p_value = fdtrc(terms, 1 / (1 / remaining + 1 / known), ratio * stands)
    return Comparison(float(p_value), float(excess - k * spread * factor), *shape, factor)


def _ridged(covariance: Matrix) -> Matrix:
    return covariance + np.diag(1e-9 * np.diag(covariance) + np.finfo(np.float32).tiny)


class Features:
    """The label-blind map from components to the features of the two tests."""

    def __init__(self, sample: Matrix, n_controls: int) -> None:
        """sample: (cells, components), drawn without regard to labels."""
        n_means = min(sample.shape[1], max(n_controls // CONTROLS_PER_MEAN, 1))
        affordable = int((np.sqrt(1 + 8 * n_controls / CONTROLS_PER_PRODUCT) - 1) / 2)
        self.knots = np.quantile(sample[:, :n_means], QUANTILES, axis=0)
        # The leading components whose products are tested.
        self.n_paired = max(min(n_means, affordable, MOST_PAIRED), 1)

    def normal(self, components: Matrix) -> Matrix:
        scores = ndtri(QUANTILES)
        return np.column_stack([np.interp(components[:, j], at, scores) for j, at in enumerate(self.knots.T)])

    def products(self, normal: Matrix) -> Matrix:
        """Squares and products of the leading normal scores, once each cell's length is capped."""
        x = normal[:, : self.n_paired]
        longest = chdtri(self.n_paired, CAPPED_SHARE) if self.n_paired > 2 else np.inf
        x = x / np.sqrt(np.maximum(np.sum(x**2, axis=1, keepdims=True) / longest, 1))
        first, second = np.triu_indices(self.n_paired)
        return x[:, first] * x[:, second]


def whitening(controls: Matrix) -> Matrix:
    """W such that `controls @ W` has unit covariance. controls: (cells, d)."""
    (n, d), variance = controls.shape, controls.var(axis=0, dtype=float)
    shrinkage = max(1 - n / (CONTROLS_PER_DIMENSION * d), LEAST_SHRINKAGE)
    towards = np.diag(np.where(variance > 0, variance, 1))
    return Frame.of(controls, shrinkage=shrinkage, towards=towards).rows.T


def variance_direction(cells: Matrix) -> Vector:
    """The whitened direction whose variance differs from the controls' by the largest factor."""
    n, d = cells.shape
    centred = cells - cells.mean(axis=0)
    # As many imagined controls as dimensions keep the smallest variances of few cells away from zero.
    values, vectors = np.linalg.eigh((centred.T @ centred + d * np.eye(d)) / (n + d))
    return vectors[:, np.abs(np.log(values)).argmax()]


class SpreadTest:
    """A test for a change of variance in any one direction, also among the components that are not paired.

    Half of the cells pick the direction and the other half test it, by ranks (Fligner and Killeen).
    """

    def __init__(self, rng: np.random.Generator, controls: Matrix) -> None:
        picking, held_out = np.array_split(rng.permutation(controls)[:MOST_RANKED], 2)
        self.whiten = whitening(picking)
        self.held_out = held_out @ self.whiten

    def p_value(self, rng: np.random.Generator, cells: Matrix, inflation: float = 1.0) -> float:
        picking, held_out = np.array_split(rng.permutation(cells)[:MOST_RANKED] @ self.whiten, 2)
        direction = variance_direction(picking)
        statistic = scipy.stats.fligner(held_out @ direction, self.held_out @ direction).statistic
        return float(chdtrc(1, np.nan_to_num(statistic) / inflation))


class Leveller:
    """Gives every unaffected cell's components the same variance, whatever its depth, batch or role."""

    def __init__(self, design: Regressors, cells: Index, components: Matrix) -> None:
        self.design = design
        raw, squares = design.raw(cells), self._studentised(cells, components) ** 2
        relative = squares / np.maximum(squares.mean(axis=0), np.finfo(np.float32).tiny)
        self.trend = VarianceTrend.fit(raw, (raw - raw.mean(axis=0)).T @ relative)

    def __call__(self, cells: Index, components: Matrix) -> Matrix:
        return self._studentised(cells, components) / np.sqrt(self.trend.at(self.design.raw(cells)))

    def _studentised(self, cells: Index, components: Matrix) -> Matrix:
        """Undo the fit, which scales the variance of its own cells by `1 - h` and of others by `1 + h`."""
        leverage = np.sum(self.design.rows(cells) ** 2, axis=1)
        variance = np.where(self.design.reference[cells], 1 - leverage, 1 + leverage)
        return components / np.sqrt(np.maximum(variance, 1e-3))[:, None]
