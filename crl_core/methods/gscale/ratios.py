"""Density ratios of all environments, in the form that hard interventions give them, on any latents.

An intervention m on node i replaces one mechanism, so its ratio to the observational density is

    q_m(z_i) / p_i(z_i | parents),

whatever the mixing. The two interventions on a node share p_i, so their ratio depends on z_i alone: the
sparsity that GSCALE-I asks of score differences holds by construction.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import log_softmax, logsigmoid, silu

from crl_core.arrays import Mask
from crl_core.environments import Environments
from crl_core.neural.descent import Split, seeded
from crl_core.neural.training import Training

# Hidden units of each mechanism, as many as the paper's MLP mechanisms have.
UNITS = 32
# A start by least squares: samples of each environment, and a ridge worth this many samples.
START_SAMPLES, RIDGE = 2000, 1.0
# As a share of a latent's spread. It lets an intervention hold its variable constant.
LEAST_DEVIATION = 1e-3
# Where cells can escape an intervention, about 80% are first taken to respond.
RESPONDING_LOG_ODDS = 1.5
# Rows of a minibatch and of a validation, over all environments.
BATCH, VALIDATION = 512, 12_000
# A screen has few cells, and a choice between fits needs more of them than a tenth.
HELD_OUT = 0.2


class Samples(Split):
    """The vectors that every phase of a fit trains on. values: on the device. few: enough for a start."""

    fewest = 8

    def __init__(self, data: Environments, training: Training) -> None:
        super().__init__(data.environment, training, HELD_OUT, VALIDATION // len(data.present) + 1)
        self.values = torch.as_tensor(data.values, dtype=torch.float32, device=self.device)
        self.few = data.capped(START_SAMPLES, np.random.default_rng(training.seed))


class Ratios(nn.Module):
    """q_m is Gaussian, and p_i is Gaussian around a small network of the other latents.

    latents: samples to start from; the nodes, then any hidden ones, which mechanisms may read too.
    parents: (latents, n), what each mechanism reads until `release`.
    escapes: only some share of an environment's samples may have responded.
    Latents z have the shape (environments, cells, latents), with the observational row first, if any.
    """

    acts: Tensor
    reads: Tensor
    centre: Tensor
    spread: Tensor

    def __init__(self, latents: Environments, parents: Mask, seed: int, escapes: bool = False) -> None:
        super().__init__()
        (size, n), m = parents.shape, len(latents.node)
        few = latents.capped(START_SAMPLES, np.random.default_rng(0))
        z = torch.as_tensor(few.values).float()
        self.register_buffer("acts", torch.eye(n)[:, latents.node])
        self.register_buffer("reads", torch.as_tensor(parents).float())
        self.register_buffer("centre", z.mean(dim=0))
        self.register_buffer("spread", z.std(dim=0))
        with seeded(seed):
            self.first = nn.Parameter(torch.randn(size, n, UNITS))
            self.bias = nn.Parameter(torch.randn(n * UNITS))
        self.last = nn.Parameter(torch.zeros(n, UNITS))
        self.linear = nn.Parameter(torch.zeros(size, n))
        self.old = nn.Parameter(torch.zeros(2, n))  # intercept and log deviation of each p
        self.new = nn.Parameter(torch.zeros(2, m))  # mean and log deviation of each q
        self.constants = nn.Parameter(torch.zeros(m))
        self.responding = nn.Parameter(torch.full((m,), RESPONDING_LOG_ODDS)) if escapes else None
        self._start(few, z)

    def forward(self, z: Tensor) -> Tensor:
        """The cross-entropy of telling the environments apart by their ratios."""
        return self.entropies(z).mean()

    def entropies(self, z: Tensor) -> Tensor:
        """That of each column of samples, (cells,)."""
        logits = nn.functional.pad(self.log_ratios(z), (1, 0))[..., -len(z) :]
        return -log_softmax(logits, dim=2).diagonal(dim1=0, dim2=2).mean(dim=1)

    def log_ratios(self, z: Tensor) -> Tensor:
        """log p_m(z) - log p_0(z), (..., m)."""
        acted_on = z[..., : len(self.acts)] @ self.acts
        ratios = _log_normal(acted_on, *self.new) - self._log_mechanisms(z) @ self.acts
        if self.responding is not None:
            ratios = torch.logaddexp(logsigmoid(-self.responding), logsigmoid(self.responding) + ratios)
        return ratios + self.constants

    def surprise(self, z: Tensor) -> Tensor:
        """Minus the mean log density of the samples, each in its own environment. `reads` must be acyclic."""
        old, acts = self._log_mechanisms(z), self.acts.T[..., None]
        new = _log_normal((z[-len(acts) :] @ acts)[..., 0].T, *self.new)
        return ((old[-len(acts) :] @ acts).sum() - old.sum() - new.sum()) / z[..., 0].numel()

    @torch.no_grad()
    def _start(self, few: Environments, z: Tensor) -> None:
        """Set everything by least squares. z: the values of the `few` samples."""
        acts = np.r_[-1, few.node][few.environment]
        self.first.div_(self.reads.sum(dim=0).clamp(min=1).sqrt()[:, None])
        for m, node in enumerate(few.node):
            own = z[few.environment == m + 1, node]
            self.new[:, m] = torch.stack([own.mean(), _log_deviation(own, self.spread[node])])
        inputs, units = self._features(z)
        for node in range(few.nodes):
            rows = torch.as_tensor(acts != node if (acts != node).any() else acts == node)
            read = torch.cat([inputs[rows] * self.reads[:, node], units[rows, node]], dim=1)
            features = nn.functional.pad(read, (0, 1), value=1).double()
            gram = features.T @ features + RIDGE * torch.eye(features.shape[1], device=z.device)
            solution = torch.linalg.solve(gram, features.T @ z[rows, node].double())
            self.linear[:, node], self.last[node], self.old[0, node] = solution.split(
                [len(z.T), len(self.last.T), 1]
            )
            self.old[1, node] = _log_deviation(z[rows, node] - features @ solution, self.spread[node])

    @torch.no_grad()
    def release(self) -> None:
        """Let every mechanism read all other latents. A ratio needs no order: only parents enter it."""
        self.first.mul_(self.reads[..., None])
        self.linear.mul_(self.reads)
        self.reads = 1 - torch.eye(*self.reads.shape).to(self.reads)

    def _features(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """The standardised latents, and each mechanism's hidden units (..., n, units)."""
        inputs = (z - self.centre) / self.spread
        units = nn.functional.linear(inputs, (self.first * self.reads[..., None]).flatten(1).T, self.bias)
        return inputs, silu(units).unflatten(-1, self.last.shape)

    def _log_mechanisms(self, z: Tensor) -> Tensor:
        """log p_i(z_i | parents), (..., n)."""
        inputs, units = self._features(z)
        means = units.flatten(-2) @ _block_columns(self.last) + inputs @ (self.linear * self.reads)
        return _log_normal(z[..., : len(self.last)] - means, *self.old)


def _block_columns(rows: Tensor) -> Tensor:
    """(n, h) to (n h, n), with row i down block i of column i. One product then serves all mechanisms."""
    return (rows[..., None] * torch.eye(len(rows), device=rows.device)[:, None]).flatten(0, 1)


def _log_normal(values: Tensor, mean: Tensor, log_deviation: Tensor) -> Tensor:
    """Without its constant."""
    return -0.5 * ((values - mean) * torch.exp(-log_deviation)).square() - log_deviation


def _log_deviation(values: Tensor, spread: Tensor) -> Tensor:
    return (values.std() + LEAST_DEVIATION * spread).log()
