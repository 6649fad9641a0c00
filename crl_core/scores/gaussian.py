"""The score difference of two Gaussians, with shrinkage for environments of few cells."""

from dataclasses import dataclass

import numpy as np

from crl_core.arrays import Matrix, Vector
from crl_core.environments import Environments
from crl_core.linalg import whitener
from crl_core.neural.training import Training
from crl_core.scores.estimators import Arrays

# Both only keep logarithms finite: for a variable held constant, and for as few controls as columns.
SMALLEST_VARIANCE = 1e-12
LARGEST_ASPECT = 0.99


@dataclass(frozen=True)
class GaussianDifference:
    """log ratio = constant + slope . y - y' curvature y / 2, with y = x - centre.

    `curvature` (d, d) is the environment's precision minus the observational one.
    """

    centre: Vector
    curvature: Matrix
    slope: Vector
    constant: float

    def log_ratio(self, x: Matrix) -> Vector:
        y = x - self.centre
        return self.constant + ((self.slope - y @ self.curvature / 2) * y).sum(axis=1)

    def difference(self, x: Matrix) -> Matrix:
        return self.slope - (x - self.centre) @ self.curvature

    def arrays(self) -> Arrays:
        return {name: np.asarray(value) for name, value in vars(self).items()}


def shrunk_covariance(white: Matrix, controls: int) -> Matrix:
    """The covariance of whitened samples (cells, k), shrunk towards the controls' identity.

    An intervention changes few directions, while sampling alone spreads the eigenvalues between known
    edges (Wachter's law for the ratio of two sample covariances). Those inside become 1, and the rest
    move towards it: log l -> sqrt(log^2 l - log^2 edge). With k cells or fewer, no variance can fall.
    """
    cells, k = white.shape
    centred = white - white.mean(axis=0)
    spectrum, axes = np.linalg.eigh(centred.T @ centred / max(cells - 1, 1))
    own, reference = k / max(cells - 1, 1), min(k / controls, LARGEST_ASPECT)
    spread = np.sqrt(own + reference - own * reference)
    edges = (np.array([1 - spread, 1 + spread]) / (1 - reference)).clip(min=0) ** 2
    logs = np.log(spectrum.clip(min=SMALLEST_VARIANCE))
    limits = np.log(np.where(logs < 0, edges[0], edges[1]).clip(min=SMALLEST_VARIANCE))
    return (axes * np.exp(np.sign(logs) * np.sqrt((logs**2 - limits**2).clip(min=0)))) @ axes.T


def gaussian_difference(samples: Matrix, centre: Vector, whiten: Matrix, controls: int) -> GaussianDifference:
    """One environment against `controls` samples with mean `centre` (d,) and whitening rows (rank, d)."""
    white = (samples - centre) @ whiten.T
    mean, precision = white.mean(axis=0), np.linalg.inv(shrunk_covariance(white, controls))
    return GaussianDifference(
        centre=centre,
        curvature=whiten.T @ (precision - np.eye(len(whiten))) @ whiten,
        slope=mean @ precision @ whiten,
        constant=float(np.linalg.slogdet(precision)[1] - mean @ precision @ mean) / 2,
    )


class GaussianEstimator:
    """Exact for linear mechanisms with Gaussian noise, and needs no training."""

    joint = False

    def estimate(self, data: Environments, training: Training) -> list[GaussianDifference]:
        controls = data.samples(0)
        centre, whiten = controls.mean(axis=0), whitener(np.atleast_2d(np.cov(controls, rowvar=False)))
        return [
            gaussian_difference(data.samples(m + 1), centre, whiten, len(controls))
            for m in range(len(data.node))
        ]

    def restore(self, arrays: Arrays) -> GaussianDifference:
        return GaussianDifference(
            arrays["centre"], arrays["curvature"], arrays["slope"], float(arrays["constant"])
        )


ESTIMATOR = GaussianEstimator()
