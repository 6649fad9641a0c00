"""The score difference of a perturbation that only some cells respond to.

In whitened coordinates p_m = (1 - fraction) N(0, I) + fraction N(shift, covariance).
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtri, expit

from crl_core.arrays import Matrix, Vector
from crl_core.environments import Environments
from crl_core.linalg import Frame
from crl_core.neural.training import Training
from crl_core.scores.gaussian import GaussianDifference

# EM crawls where the two components overlap, and there the split hardly changes the density.
SWEEPS = 40
# A response is looked for only when the mean differs from the controls' at this level.
SHIFT_LEVEL = 1e-3
# A component needs this many cells for its mean to be more than noise.
FEWEST_RESPONDERS = 10
# The log likelihood that escapers must add: half the 1% point of chi-squared on one degree of freedom.
ESCAPER_EVIDENCE = 3.3


@dataclass(frozen=True)
class Response:
    """The share of cells that respond, and their mean (k,) and covariance (k, k) in whitened coordinates."""

    fraction: float
    shift: Vector
    covariance: Matrix

    def responsibility(self, white: Matrix) -> Vector:
        """The probability that each cell (cells, k) responded."""
        return _in_white(self).responsibility(white)

    def against(self, frame: Frame) -> "MixtureDifference":
        """The score difference from the controls, which `frame` whitens."""
        return MixtureDifference(self.fraction, GaussianDifference.of(frame, self.shift, self.covariance))


@dataclass(frozen=True)
class MixtureDifference:
    """ratio = 1 - fraction + fraction * the responders' ratio."""

    fraction: float
    responders: GaussianDifference

    def log_ratio(self, x: Matrix) -> Vector:
        escapers = np.log1p(-self.fraction) if self.fraction < 1 else -np.inf
        return np.logaddexp(escapers, np.log(self.fraction) + self.responders.log_ratio(x))

    def responsibility(self, x: Matrix) -> Vector:
        """The probability that each cell responded."""
        odds = np.log(self.fraction / (1 - self.fraction)) if self.fraction < 1 else np.inf
        return expit(odds + self.responders.log_ratio(x))

    def difference(self, x: Matrix) -> Matrix:
        return self.responsibility(x)[:, None] * self.responders.difference(x)


def denoised_gaussian(white: Matrix, controls: int, weights: Vector | None = None) -> Response:
    """One Gaussian for the weighted samples (cells, k), without what sampling alone would produce.

    An intervention changes the variance in few directions. Sampling spreads log eigenvalues over
    +-2 sqrt(k / cells + k / controls), so those inside that band become 0 and the others lose it in squares.
    """
    weights = np.ones(len(white)) if weights is None else weights
    cells, k = weights.sum(), white.shape[1]
    shift = weights @ white / cells
    centred = white - shift
    prior = k * min(1.0, k / cells)  # keeps the covariance invertible for any number of cells
    spectrum, axes = np.linalg.eigh(((centred.T * weights) @ centred + prior * np.eye(k)) / (cells + prior))
    logs = np.log(spectrum)
    logs = np.sign(logs) * np.sqrt(np.maximum(logs**2 - 4 * k * (1 / cells + 1 / controls), 0))
    return Response(1.0, shift, (axes * np.exp(logs)) @ axes.T)


def fit_response(white: Matrix, controls: int) -> Response:
    """The mixture by EM, or one Gaussian where escapers explain no more. white: (cells, k)."""
    cells, k = white.shape
    whole = denoised_gaussian(white, controls)
    shifted = whole.shift @ whole.shift > chdtri(k, SHIFT_LEVEL) * (1 / cells + 1 / controls)
    if not shifted or cells < 2 * FEWEST_RESPONDERS:
        return whole
    along = white @ whole.shift
    weights = np.where(along > np.quantile(along, 0.4), 0.95, 0.05)
    for _ in range(SWEEPS):
        part = denoised_gaussian(white, controls, weights)
        mixture = Response(float(weights.mean()), part.shift, part.covariance)
        previous, weights = weights, mixture.responsibility(white)
        if weights.sum() < FEWEST_RESPONDERS:
            return whole
        if np.abs(weights - previous).mean() < 2e-4:
            break
    gain = (_in_white(mixture).log_ratio(white) - _in_white(whole).log_ratio(white)).sum()
    return mixture if gain > ESCAPER_EVIDENCE else whole


def _in_white(response: Response) -> MixtureDifference:
    k = len(response.shift)
    return response.against(Frame(np.zeros(k), np.eye(k)))


class MixtureEstimator:
    """For screens, where a single Gaussian takes escaping cells for a change of mechanism."""

    def estimate(self, data: Environments, training: Training) -> list[MixtureDifference]:
        frame = Frame.of(data.samples(0))
        white = (frame(data.samples(m + 1)) for m in range(len(data.node)))
        return [fit_response(y, data.counts[0]).against(frame) for y in white]


ESTIMATOR = MixtureEstimator()
