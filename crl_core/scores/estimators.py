"""The interface that score-difference estimators share, and their registry.

The score difference of environment m is d_m(x) = grad log p_m(x) - grad log p_0(x). Unlike a score it
involves only the intervened node and its parents, and it adds up over interventions on different nodes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from crl_core.arrays import Matrix, Stack, Vector
from crl_core.environments import Environments
from crl_core.errors import InputError
from crl_core.neural.training import Training

Arrays = Mapping[str, NDArray[Any]]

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

    def arrays(self) -> Arrays:
        """Everything that the estimator's `restore` needs to rebuild this."""


class Estimator(Protocol):
    """A way to estimate score differences."""

    @property
    def joint(self) -> bool:
        """Whether all environments are trained at once. If not, they can be estimated apart, in parallel."""

    def estimate(self, data: Environments, training: Training) -> Sequence[ScoreDifference]:
        """One score difference for each of environments 1..m."""

    def restore(self, arrays: Arrays) -> ScoreDifference:
        """The score difference whose `arrays()` these are."""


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
