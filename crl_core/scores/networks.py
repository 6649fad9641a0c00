"""Trained networks as score differences, in NumPy, so that using one does not load PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pkgutil import resolve_name

from scipy.special import expit

from crl_core.arrays import Matrix, Stack, Vector
from crl_core.environments import Environments
from crl_core.neural.training import Training, explaining_memory


@dataclass(frozen=True)
class NetworkDifference:
    """log ratio = constant + linear . g + squared . g^2 / 2, for the outputs g of one or two networks.

    Each reads y = whiten (x - centre) through two SiLU layers, beside a linear path. The layers are stacked
    over networks, with biases as their last row: first (nets, k + 1, h), second (nets, h + 1, h),
    last (nets, h + 1, outputs) and skip (nets, k, outputs). linear, squared: (nets, 1, outputs).
    A stored predictor holds these fields by name.
    """

    centre: Vector
    whiten: Matrix
    first: Stack
    second: Stack
    last: Stack
    skip: Stack
    linear: Stack
    squared: Stack
    constant: Vector

    def log_ratio(self, x: Matrix) -> Vector:
        outputs = self._forward(x)[0]
        return self.constant + (outputs * (self.linear + self.squared * outputs / 2)).sum(axis=(0, 2))

    def difference(self, x: Matrix) -> Matrix:
        outputs, gates = self._forward(x)
        outer = inner = self.linear + self.squared * outputs
        for layer, gate in zip((self.last, self.second, self.first), (*gates[::-1], 1), strict=True):
            inner = inner @ layer[:, :-1].transpose(0, 2, 1) * gate
        return (inner + outer @ self.skip.transpose(0, 2, 1)).sum(axis=0) @ self.whiten

    def _forward(self, x: Matrix) -> tuple[Stack, list[Stack]]:
        """The outputs (nets, cells, outputs), and each hidden layer's derivative."""
        hidden = y = (x - self.centre) @ self.whiten.T
        gates = []
        for layer in (self.first, self.second):
            units = hidden @ layer[:, :-1] + layer[:, -1:]
            opening = expit(units)
            hidden = units * opening
            gates.append(opening + hidden * (1 - opening))
        return hidden @ self.last[:, :-1] + self.last[:, -1:] + y @ self.skip, gates


@dataclass(frozen=True)
class NeuralEstimator:
    """trainer: names the function that trains all environments' networks in one batch."""

    trainer: str

    @explaining_memory()
    def estimate(self, data: Environments, training: Training) -> Sequence[NetworkDifference]:
        differences: list[NetworkDifference] = resolve_name(self.trainer)(data, training)
        return differences


STRUCTURED_RATIO = NeuralEstimator("crl_core.scores.training:train_structured")
PLAIN_RATIO = NeuralEstimator("crl_core.scores.training:train_plain")
SLICED_MATCHING = NeuralEstimator("crl_core.scores.training:train_scores")
