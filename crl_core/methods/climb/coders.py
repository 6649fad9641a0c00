"""The encoder and decoder that CLIMB is built around: what one must offer, and the pair for vectors."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor, nn

from crl_core.neural.descent import Schedule

# The slope of every leaky ReLU. A stored model depends on it.
LEAK = 0.2
# Axes beyond those kept, and power iterations, for the randomised SVD (Halko et al. 2011 advise 10 and 2).
OVERSAMPLING, POWER_ITERATIONS = 10, 3
# On features of about unit variance: it only stops near-copies from taking vast weights.
RIDGE = 1e-4


class Coder(nn.Module, ABC):
    """Built as `Class(latents, outputs, **sizes)`. It learns on prepared rows y, whose noise is isotropic.

    batch: the rows of a minibatch. schedule: that of an end-to-end fit, as published or of a baseline.
    style: the default number of style latents.
    """

    batch: ClassVar[int]
    schedule: ClassVar[Schedule]
    style: ClassVar[int]

    @abstractmethod
    def adapt(self, x: Tensor) -> None:
        """Take what `prepare` needs from the observations (rows, d)."""

    @abstractmethod
    def start(self, y: Tensor) -> None:
        """Improve on the random starting weights, using PyTorch's random numbers."""

    @abstractmethod
    def prepare(self, x: Tensor) -> Tensor:
        """The fixed map from observations (rows, d) to y (rows, k)."""

    @abstractmethod
    def restore(self, y: Tensor) -> Tensor:
        """The observations that y stands for."""

    @abstractmethod
    def infer(self, y: Tensor) -> Tensor:
        """(rows, outputs): the posterior mean of the code in the first `latents` columns, then its spread."""

    @abstractmethod
    def generate(self, code: Tensor) -> Tensor:
        """The mean of y given the code (rows, latents)."""


class SkipNetwork(nn.Module):
    """Leaky-ReLU layers, whose output is read together with the input by one linear layer."""

    def __init__(self, inputs: int, hidden: int, depth: int, outputs: int) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for width in [inputs] + [hidden] * (depth - 1):
            self.layers.extend([nn.Linear(width, hidden), nn.LeakyReLU(LEAK)])
        self.head = nn.Linear(inputs + hidden, outputs)

    def features(self, x: Tensor) -> Tensor:
        """What the last layer reads, (rows, inputs + hidden)."""
        return torch.cat([x, self.layers(x)], dim=-1)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.features(x))

    @torch.no_grad()
    def make_linear(self, matrix: Tensor) -> None:
        """Make the first outputs `matrix @ x`, and the others 0."""
        self.head.weight.zero_()
        self.head.bias.zero_()
        self.head.weight[: matrix.shape[0], : matrix.shape[1]] = matrix

    @torch.no_grad()
    def regress(self, x: Tensor, targets: Tensor) -> None:
        """Make the first outputs the ridge regression of `targets` on the features of x."""
        features = self.features(x)
        centred, count = (features - features.mean(dim=0)).double(), targets.shape[1]
        gram = centred.T @ centred + RIDGE * len(x) * torch.eye(centred.shape[1]).to(centred)
        self.head.weight[:count] = torch.linalg.solve(gram, centred.T @ targets.double()).T
        self.head.bias[:count] = targets.mean(dim=0) - self.head.weight[:count] @ features.mean(dim=0)


class VectorCoder(Coder):
    """Skip networks on the leading `kept` principal components of the standardised columns."""

    batch, schedule, style = 192, Schedule(learning_rate=0.015, anneal=12, clip=100.0), 0
    centre: Tensor
    scale: Tensor
    axes: Tensor

    def __init__(self, latents: int, outputs: int, columns: int, kept: int, hidden: int) -> None:
        super().__init__()
        self.latents = latents
        self.register_buffer("centre", torch.zeros(columns))
        self.register_buffer("scale", torch.ones(columns))
        self.register_buffer("axes", torch.zeros(columns, kept))
        self.encoder = SkipNetwork(kept, hidden, 2, outputs)
        self.decoder = SkipNetwork(latents, hidden, 1, kept)

    def adapt(self, x: Tensor, standardise: bool = True) -> None:
        """The scale also gives the leading `latents` components a mean variance of 1."""
        spread, self.centre = torch.std_mean(x, dim=0)
        spread = torch.where((x.amax(dim=0) > x.amin(dim=0)) & standardise, spread, 1)
        kept = self.axes.shape[1]
        sketch = min(kept + OVERSAMPLING, *x.shape)
        _, singular, axes = torch.svd_lowrank((x - self.centre).div_(spread), sketch, POWER_ITERATIONS)
        self.axes = axes[:, :kept].contiguous()
        self.scale = spread * (singular[: self.latents].square().mean() / len(x)).sqrt()

    def start(self, y: Tensor) -> None:
        """Whitened PCA of randomly weighted columns, rotated at random, so that seeds start apart."""
        loadings = self.axes * y.std(dim=0) * torch.empty(len(self.axes), 1).exponential_().sqrt()
        leading = torch.linalg.svd(loadings, full_matrices=False).Vh[: self.latents]
        self.project(y, torch.linalg.qr(torch.randn(self.latents, self.latents)).Q @ leading)

    def project(self, y: Tensor, directions: Tensor) -> None:
        """Make the code the whitened y along orthonormal `directions` (latents, kept); decode it linearly."""
        spread = y.std(dim=0).clamp(min=torch.finfo(y.dtype).eps ** 0.5)
        self.encoder.make_linear(directions / spread)
        self.decoder.make_linear((directions * spread).T)

    @torch.no_grad()
    def imitate(self, y: Tensor, codes: Tensor, kinks: Tensor) -> None:
        """Map y to its `codes` and back, with the decoder's first units at `kinks` (units, latents + 1)."""
        weight, bias = self.decoder.layers[0].parameters()
        weight[: len(kinks)], bias[: len(kinks)] = kinks[:, :-1], kinks[:, -1]
        self.decoder.regress(codes, y)
        self.encoder.regress(y, codes)

    def prepare(self, x: Tensor) -> Tensor:
        return (x - self.centre) @ (self.axes / self.scale[:, None])

    def restore(self, y: Tensor) -> Tensor:
        return self.centre + y @ (self.axes.T * self.scale)

    def infer(self, y: Tensor) -> Tensor:
        return self.encoder(y)

    def generate(self, code: Tensor) -> Tensor:
        return self.decoder(code)
