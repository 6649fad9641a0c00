"""The true score differences of a simulation, with the noise of the paper's Section 7.6 as an option."""

from dataclasses import dataclass, field

import numpy as np

from crl_core.arrays import Matrix, Vector
from crl_core.causal_models import CausalModel, Intervention
from crl_core.environments import Environments
from crl_core.errors import InputError
from crl_core.neural.training import Training
from crl_core.preprocessing.squashing import slope, unsquash


@dataclass(frozen=True)
class Truth:
    """What an oracle knows. The latents of coordinates x are z = encoder x + offset, with encoder (n, k).

    mixing: (d, n), G. interventions: one for each environment.
    noise: sigma^2 in equation 112: each entry of each score of G z is multiplied by 1 + N(0, sigma^2).
    layers: if any, the observations are tanh(layers[-1] ... tanh(layers[0] x)) of those coordinates.
    """

    model: CausalModel
    interventions: list[Intervention]
    mixing: Matrix
    encoder: Matrix
    offset: Vector
    noise: float = 0.0
    layers: list[Matrix] = field(default_factory=list)


@dataclass(frozen=True)
class ExactDifference:
    """One of the truth's interventions. The noise is fixed by `seed`, and `log_ratio` is free of it."""

    truth: Truth
    environment: int
    seed: int

    def log_ratio(self, x: Matrix) -> Vector:
        z = self._unmixed(x)[0]
        return self.truth.model.log_ratio(z, self.truth.interventions[self.environment])[0]

    def difference(self, x: Matrix) -> Matrix:
        truth, (z, slopes) = self.truth, self._unmixed(x)
        difference = truth.model.log_ratio(z, truth.interventions[self.environment])[1]
        if truth.noise:
            control = truth.model.score(z)
            difference = self._noisy(control + difference, self.environment + 1) - self._noisy(control, 0)
        difference = difference @ truth.encoder
        for layer, gate in zip(truth.layers, slopes, strict=True):
            difference = difference @ np.linalg.pinv(layer) / gate
        return difference

    def _unmixed(self, x: Matrix) -> tuple[Matrix, list[Matrix]]:
        """The latents, and the slope of each layer's tanh."""
        slopes = []
        for layer in reversed(self.truth.layers):
            slopes.append(slope(x))
            x = unsquash(x, layer.T)
        return x @ self.truth.encoder.T + self.truth.offset, slopes[::-1]

    def _noisy(self, score: Matrix, stream: int) -> Matrix:
        """A latent score, disturbed as a score of the observations."""
        observed = score @ np.linalg.pinv(self.truth.mixing)
        factors = np.random.default_rng([self.seed, stream]).normal(1, self.truth.noise**0.5, observed.shape)
        return observed * factors @ self.truth.mixing


@dataclass(frozen=True)
class ExactEstimator:
    """The oracle. The registered one has no truth, and says where to get one."""

    truth: Truth | None = None

    def estimate(self, data: Environments, training: Training) -> list[ExactDifference]:
        if self.truth is None:
            raise InputError(
                "Exact scores need a simulation's truth, which only a file from `crlflow simulate` holds. "
                "Analyse that file, or choose another estimator."
            )
        return [ExactDifference(self.truth, m, training.seed) for m in range(len(data.node))]


ESTIMATOR = ExactEstimator()
