"""The score difference of two Gaussians, with shrinkage for environments of few cells."""

from dataclasses import dataclass

import numpy as np

from crl_core.arrays import Matrix, Vector
from crl_core.environments import Environments
from crl_core.linalg import Frame
from crl_core.neural.training import Training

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

    @classmethod
    def of(cls, frame: Frame, mean: Vector, covariance: Matrix) -> "GaussianDifference":
        """A Gaussian against the controls, given in the `frame` that whitens them."""
        precision, rows = np.linalg.inv(covariance), frame.rows
        return cls(
            centre=frame.centre,
            curvature=rows.T @ (precision - np.eye(len(rows))) @ rows,
            slope=mean @ precision @ rows,
            constant=float(np.linalg.slogdet(precision)[1] - mean @ precision @ mean) / 2,
        )

    def log_ratio(self, x: Matrix) -> Vector:
        y = x - self.centre
        return self.constant + ((self.slope - y @ self.curvature / 2) * y).sum(axis=1)

    def difference(self, x: Matrix) -> Matrix:
        return self.slope - (x - self.centre) @ self.curvature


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


class GaussianEstimator:
    """Exact for linear mechanisms with Gaussian noise, and needs no training."""

    def estimate(self, data: Environments, training: Training) -> list[GaussianDifference]:
        frame, controls = Frame.of(data.samples(0)), data.counts[0]
        white = (frame(data.samples(m + 1)) for m in range(len(data.node)))
        return [GaussianDifference.of(frame, y.mean(axis=0), shrunk_covariance(y, controls)) for y in white]


ESTIMATOR = GaussianEstimator()
