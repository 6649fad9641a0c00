"""Read the responder model as causal effects, with the measurement noise taken out.

Let `e` be the programs' own noises, so that the true state is `sum_i e_i a_i` plus nuisance. An
intervention on i makes `e_i` depend on its ancestors' noises, with coefficients `-C[:, i]`. A pure
shift gives `C = 0`. A hard intervention gives the total effects: the latents are `z = e (I + C)`.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from crl_core.arrays import Matrix, Vector
from crl_core.environments import Noise
from crl_core.inference.units import inflation
from crl_core.responders.model import DIFFERENCE_STEP, Likelihood, Mechanisms

# No direction is taken to hold less signal than this share of its variance, so that the correction
# for noise cannot amplify sampling error more than tenfold.
MIN_RELIABILITY = 0.1
# A parameter is at most this many times less certain than a rough count of cells suggests.
MAX_INFLATION = 1e3


@dataclass(frozen=True)
class Ancestry:
    """What the mechanisms say of the programs. Both matrices are (programs, programs)."""

    change: Matrix  # C, [source, target], in units of the directions' length
    precision: Matrix  # of `e` in the controls; the theory makes it diagonal

    @property
    def spread(self) -> Vector:
        """The standard deviation of each program's own noise, given the others'."""
        return np.diag(self.precision) ** -0.5

    @property
    def overlap(self) -> Matrix:
        """The cosines between the programs' directions, in the metric of the controls' signal."""
        return self.precision * np.outer(self.spread, self.spread)

    def statistics(self, spread: Vector) -> Vector:
        """C per standard deviation `spread`, off the diagonal; then the overlaps above the diagonal."""
        n = len(spread)
        change = self.change * spread[:, None] / spread
        return np.r_[change[~np.eye(n, dtype=bool)], self.overlap[np.triu_indices(n, 1)]]


@dataclass(frozen=True)
class Uncertainty:
    """Covariances of `Ancestry.statistics` and of the model's flat parameters."""

    nominal: Matrix  # from the information matrix
    robust: Matrix  # the sandwich, which also holds for cells that are not Gaussian
    freedom: Vector  # (statistics,): of their variances, which include that between guides and samples
    root: Matrix  # a square root of the parameters' covariance
    cross: Matrix  # (parameters, statistics)


def signal_precision(model: Mechanisms, noise: Noise) -> Matrix:
    """The inverse covariance of the controls' true state, in whitened coordinates. Returns (k, k)."""
    shares, axes = np.linalg.eigh(model.whitening @ noise.control @ model.whitening.T)
    return axes / np.maximum(1 - shares, MIN_RELIABILITY) @ axes.T


def read_ancestry(model: Mechanisms, likelihood: Likelihood, noise: Noise) -> Ancestry:
    """Regress each program's noise on the true state across it, in responders against controls.

    In responders `a . x` has covariance `-(h / (h . a) - a)` with the measured state. Without the
    noise's share that is `-v`, and with `P` the signal's precision and `P_i` the same across `a_i`,
    `C[j, i] = a_j' P_i v_i`.
    """
    axis, precise = model.axis, signal_precision(model, noise)
    responders = np.bincount(likelihood.node, likelihood.sizes * expit(model.log_odds))
    fraction = responders / np.bincount(likelihood.node, likelihood.sizes)
    extra = np.einsum("ikl,il->ik", noise.extra, axis @ model.whitening) @ model.whitening.T
    dependence = model.reading / model.gain[:, None] + extra / fraction[:, None]
    precision, pull = axis @ precise @ axis.T, axis @ precise @ dependence.T
    return Ancestry(pull - precision * np.diag(pull) / np.diag(precision), precision)


def uncertainty(model: Mechanisms, likelihood: Likelihood, noise: Noise) -> Uncertainty:
    """Carry the uncertainty of every parameter, the encoder's too, to the statistics (delta method)."""
    flat, errors = model.flat(), likelihood.rough_errors(model)
    information, axes = np.linalg.eigh(likelihood.curvature(model) * np.outer(errors, errors))
    root = errors[:, None] * axes / np.sqrt(np.maximum(np.abs(information), MAX_INFLATION**-2))

    spread = read_ancestry(model, likelihood, noise).spread

    def statistics(parameters: Vector) -> Vector:
        return read_ancestry(model.like(parameters), likelihood, noise).statistics(spread)

    steps = DIFFERENCE_STEP * errors
    slopes = (np.array([statistics(flat + step) for step in np.diag(steps)]) - statistics(flat)) / steps[
        :, None
    ]
    half = root.T @ slopes
    cross = root @ half
    influences, data = likelihood.influences(model, cross), likelihood.data
    shared = inflation(data, lambda m: influences[data.environment == m])
    widened = np.sqrt(np.outer(shared.overall, shared.overall))
    nominal, robust = widened * (half.T @ half), widened * (influences.T @ influences)
    return Uncertainty(nominal, robust, shared.freedom, root, cross * np.sqrt(shared.overall))
