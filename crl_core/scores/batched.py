"""One small network and one minibatch for each environment, stacked so that all train in the same step."""

import numpy as np
import torch
from torch import Tensor, nn

from crl_core.arrays import Stack
from crl_core.environments import Environments
from crl_core.errors import InputError
from crl_core.linalg import whitener
from crl_core.neural.descent import find_device
from crl_core.neural.memory import batch_size
from crl_core.neural.training import Training
from crl_core.scores.networks import NetworkDifference

# The width of the paper's MLP mechanisms.
WIDTH = 32
BATCH = 256
# Of each environment, this share is held out, and up to this many of those are used to validate.
HELD_OUT, VALIDATION_SAMPLES = 0.1, 4000
FEWEST_SAMPLES = 20


class Split:
    """Samples on the device, some held out. A draw has a row for each environment that has samples.

    validation: (environments, cells, k); the samples of small environments repeat.
    """

    def __init__(self, data: Environments, training: Training, held_out: float = HELD_OUT) -> None:
        self.device, counts = find_device(training.device), data.counts[data.present]
        shuffled = data.capped(len(data.values), np.random.default_rng(training.seed))
        self.values = torch.as_tensor(shuffled.values, dtype=torch.float32, device=self.device)
        held = np.minimum(held_out * counts, VALIDATION_SAMPLES).astype(int)[:, None]
        starts = (np.cumsum(counts) - counts)[:, None]
        self.validation = self.values[torch.as_tensor(starts + np.arange(held.max()) % held)]
        self._starts = torch.as_tensor(starts + held)
        self._sizes = torch.as_tensor(counts[:, None] - held)

    def draw(self, generator: torch.Generator, size: int = BATCH) -> Tensor:
        """(environments, size, k) training samples."""
        draws = torch.randint(2**62, (len(self._sizes), batch_size(size)), generator=generator)
        return self.values[self._starts + draws % self._sizes]


class Batches(Split):
    """The samples whitened on the controls."""

    def __init__(self, data: Environments, training: Training) -> None:
        if data.counts.min() < FEWEST_SAMPLES:
            raise InputError(
                f"An environment has only {data.counts.min()} samples, and a neural score estimator needs "
                f"{FEWEST_SAMPLES} in each. Use the gaussian estimator."
            )
        controls = data.samples(0)
        self.centre, self.whiten = controls.mean(axis=0), whitener(np.atleast_2d(np.cov(controls.T)))
        white = (data.values - self.centre) @ self.whiten.T
        super().__init__(Environments(white, data.environment, data.node), training)


class Networks(nn.Module):
    """`count` networks, laid out as in `NetworkDifference`. Each starts as the zero function."""

    def __init__(self, count: int, inputs: int, outputs: int, seed: int) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.first = nn.Parameter(torch.randn(count, inputs + 1, WIDTH, generator=generator) / inputs**0.5)
        self.second = nn.Parameter(torch.randn(count, WIDTH + 1, WIDTH, generator=generator) / WIDTH**0.5)
        self.last = nn.Parameter(torch.zeros(count, WIDTH + 1, outputs))
        self.skip = nn.Parameter(torch.zeros(count, inputs, outputs))
        self.constant = nn.Parameter(torch.zeros(count, 1))

    def forward(self, y: Tensor) -> Tensor:
        """(count, cells, k) to (count, cells, outputs)."""
        hidden = y
        for layer in (self.first, self.second):
            hidden = nn.functional.silu(torch.baddbmm(layer[:, -1:], hidden, layer[:, :-1]))
        return torch.baddbmm(self.last[:, -1:], hidden, self.last[:, :-1]) + y @ self.skip

    def export(self, chosen: list[int], batches: Batches, linear: Stack, squared: Stack) -> NetworkDifference:
        """The chosen networks, combined into a log ratio with the given coefficients."""
        layers = {
            name: value.detach().cpu().double().numpy()[chosen] for name, value in self.named_parameters()
        }
        layers["constant"] = layers["constant"][0]
        return NetworkDifference(batches.centre, batches.whiten, linear=linear, squared=squared, **layers)
