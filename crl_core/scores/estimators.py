"""The interface that score-difference estimators share, their registry, and which suits the data.

The score difference of environment m is d_m(x) = grad log p_m(x) - grad log p_0(x). Unlike a score it
involves only the intervened node and its parents, and it adds up over interventions on different nodes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Protocol

import numpy as np
from scipy.special import chdtrc

from crl_core.arrays import Matrix, Stack, Vector
from crl_core.environments import Environments
from crl_core.errors import InputError
from crl_core.linalg import Frame
from crl_core.neural.training import Training

# Of the test for Gaussian data. A false alarm costs only time: the fit tests for nonlinearity itself.
LEVEL = 1e-3
# Mechanisms are learned without a model only in few dimensions and from many samples.
LARGEST_RANK, FEWEST_SAMPLES = 12, 1000
# Named, not imported, so that choosing one estimator never loads another's libraries.
ESTIMATORS = {
    "gaussian": "crl_core.scores.gaussian:ESTIMATOR",
    "mixture": "crl_core.scores.mixture:ESTIMATOR",
    "ratio": "crl_core.scores.networks:STRUCTURED_RATIO",
    "plain-ratio": "crl_core.scores.networks:PLAIN_RATIO",
    "ssm": "crl_core.scores.networks:SLICED_MATCHING",
    "exact": "crl_core.scores.exact:ESTIMATOR",
}
# A second moment is known to about 1% from this many samples.
SUMMARY_SAMPLES = 20_000


class ScoreDifference(Protocol):
    """One environment against the observational one. x: (cells, d)."""

    def log_ratio(self, x: Matrix) -> Vector:
        """log p_m(x) - log p_0(x), (cells,)."""

    def difference(self, x: Matrix) -> Matrix:
        """The gradient of `log_ratio`, (cells, d)."""


class Estimator(Protocol):
    """A way to estimate score differences."""

    def estimate(self, data: Environments, training: Training) -> Sequence[ScoreDifference]:
        """One score difference for each of environments 1..m."""


@dataclass(frozen=True)
class ScoreSummary:
    """All that LSCALE-I reads of the scores.

    correlations: (m, d, d), R_m = E[d_m(x) d_m(x)'] over observational samples (the paper's equation 45).
    """

    estimator: str
    correlations: Stack


# What a method is given of the scores: their summary, the estimator that the user chose, or nothing.
Scores = ScoreSummary | Estimator | None


def find_estimator(name: str) -> Estimator:
    """The estimator registered under `name`."""
    if name not in ESTIMATORS:
        raise InputError(f"There is no score estimator {name!r}. Choose from: {', '.join(ESTIMATORS)}.")
    estimator: Estimator = resolve_name(ESTIMATORS[name])
    return estimator


def summarise(estimator: str, differences: Sequence[ScoreDifference], data: Environments) -> ScoreSummary:
    """Second moments of the score differences over evenly spaced observational samples."""
    rows = np.flatnonzero(data.environment == 0)
    samples = np.asarray(data.values[rows[:: -(-len(rows) // SUMMARY_SAMPLES)]], dtype=float)
    correlations = np.empty((len(differences), samples.shape[1], samples.shape[1]))
    for m, score in enumerate(differences):
        values = score.difference(samples)
        correlations[m] = values.T @ values / len(values)
    return ScoreSummary(estimator, correlations)


def suitable_estimator(data: Environments) -> str:
    """The structured ratio if the data are not Gaussian and are enough to learn it, else "gaussian"."""
    if data.counts.min() < FEWEST_SAMPLES:
        return "gaussian"
    whiten = Frame.of(data.samples(0)).rows
    if len(whiten) > LARGEST_RANK:
        return "gaussian"
    return "gaussian" if gaussian_p_value(data.project(whiten)) > LEVEL else "ratio"


def gaussian_p_value(data: Environments) -> float:
    """Mardia's tests of skewness and kurtosis, summed over environments and joined by Bonferroni."""
    tests = [_mardia(data.samples(m)) for m in range(len(data.node) + 1)]
    skewness, kurtosis, degrees = np.sum(tests, axis=0)
    return float(min(1, 2 * chdtrc(degrees, skewness), 2 * chdtrc(len(tests), kurtosis)))


def _mardia(samples: Matrix) -> tuple[float, float, float]:
    """Two chi-squared statistics, and the degrees of freedom of the first; the second has one."""
    white = Frame.of(samples)(samples) / np.sqrt(1 - 1 / len(samples))
    cells, k = white.shape
    third = sum((((white.T * column) @ white / cells) ** 2).sum() for column in white.T)
    fourth = ((white**2).sum(axis=1) ** 2).mean() - k * (k + 2) * (cells - 1) / (cells + 1)
    return cells * third / 6, cells * fourth**2 / (8 * k * (k + 2)), k * (k + 1) * (k + 2) / 6
