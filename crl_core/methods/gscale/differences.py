"""Score differences between environments, as GSCALE-I reads them."""

from dataclasses import dataclass

import numpy as np

from crl_core.arrays import Index, Matrix, Stack
from crl_core.environments import Environments
from crl_core.methods.gscale.coordinates import Chart
from crl_core.neural.training import Training
from crl_core.scores.estimators import ESTIMATORS, Estimator, find_estimator

# Expectations are taken over this many samples. The paper takes 200 to 500, with none to validate on.
POINTS = 4000


@dataclass(frozen=True)
class Scores:
    """points: (cells, k). values: (cells, m + 1, k), each environment's score less that of the points' own.

    The points are observational samples or, if there are none, those of the first environment.
    """

    points: Matrix
    values: Stack
    node: Index

    @property
    def couples(self) -> Index:
        """(2, n): each node's first two environments, or its only one and the observational one."""
        owned = (np.flatnonzero(self.node == node) + 1 for node in range(self.node.max() + 1))
        return np.array([np.r_[own, 0][:2] for own in owned]).T

    @property
    def changes(self) -> Stack:
        """(cells, n, k): the score difference between each node's two interventions."""
        return self.values[:, self.couples[0]] - self.values[:, self.couples[1]]


def estimate_scores(
    data: Environments, located: Environments, chart: Chart, estimator: Estimator, training: Training
) -> Scores:
    """The scores in the chart's coordinates.

    An oracle, or another estimator that brings knowledge of its own, is asked about the observations
    themselves, and its answers are pulled back.
    """
    rows = np.random.default_rng(training.seed).permutation(
        np.flatnonzero(data.environment == data.present[0])
    )
    x, points = data.values[rows[:POINTS]].astype(float), located.values[rows[:POINTS]]
    if any(estimator is find_estimator(name) for name in ESTIMATORS if name != "exact"):
        found = [score.difference(points) for score in estimator.estimate(located.referenced(), training)]
    else:
        found = [chart.pull_back(x, score.difference(x)) for score in estimator.estimate(data, training)]
    zeros = [np.zeros(points.shape)] * (len(data.node) + 1 - len(found))
    return Scores(points, np.stack(zeros + found, axis=1), data.node)
