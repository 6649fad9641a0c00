"""Encoders and decoders of vectors: one linear or tanh layer, or a general network beside it."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from crl_core.arrays import Matrix
from crl_core.environments import Environments
from crl_core.methods.gscale.invertible import Invertible
from crl_core.methods.gscale.reduction import Reduction
from crl_core.neural.descent import in_blocks
from crl_core.neural.frozen import Frozen, freeze

# Hidden units in each of the general network's two layers.
WIDTH = 64


def passed(network: Callable[[Tensor], Tensor], data: Environments) -> Environments:
    """The samples after a network that is on the CPU."""
    return replace(data, values=in_blocks(network, torch.as_tensor(data.values).float()), noise=None)


class Map(nn.Module):
    """A linear map, plus a network with two hidden layers of `width`, if any, that starts at zero."""

    def __init__(self, inputs: int, outputs: int, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, outputs)
        sizes = [(inputs, width), (width, width), (width, outputs)] if width else []
        self.layers = nn.ModuleList(nn.Linear(*size) for size in sizes)
        for weight in self.layers[-1:].parameters():
            nn.init.zeros_(weight)

    def forward(self, y: Tensor) -> Tensor:
        hidden, output = y, self.linear(y)
        if not self.layers:
            return output
        for layer in self.layers[:-1]:
            hidden = nn.functional.silu(layer(hidden))
        return output + self.layers[-1](hidden)

    def with_jacobian(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """The output (cells, outputs) and the transposed Jacobian (cells or 1, inputs, outputs)."""
        output, jacobian = self.linear(y), self.linear.weight.T[None]
        if not self.layers:
            return output, jacobian
        first, second, last = cast(list[nn.Linear], self.layers)
        hidden, gate = _silu(first(y))
        tangents = (gate[:, None] * first.weight.T) @ second.weight.T
        hidden, gate = _silu(second(hidden))
        return output + last(hidden), jacobian + (gate[:, None] * tangents) @ last.weight.T

    def set_linear(self, weight: Matrix, bias: Matrix | float = 0.0) -> None:
        with torch.no_grad():
            self.linear.weight.copy_(torch.as_tensor(weight))
            self.linear.bias.copy_(torch.as_tensor(bias))


def _silu(units: Tensor) -> tuple[Tensor, Tensor]:
    """The activation and its derivative."""
    opening = torch.sigmoid(units)
    hidden = units * opening
    return hidden, torch.addcmul(opening, hidden, 1 - opening)


class Coder(nn.Module):
    """Observations to the coordinates of a `Reduction`, these to latents, and back.

    With `squashed` and a `width` of 0 it is the paper's single layer, z = H arctanh(x) (equation 109).
    The `hidden` further latents stand for variables that no intervention reaches. The nodes' own pass
    last through an invertible network with `depth` bends. The reduction is in double precision, which some
    devices lack, so only `encoder` and `decoder` are moved there for training.
    """

    centre: Tensor
    axes: Tensor

    def __init__(
        self, columns: int, rank: int, nodes: int, hidden: int, width: int, squashed: bool, depth: int = 0
    ) -> None:
        super().__init__()
        self.nodes, self.hidden, self.width, self.squashed = nodes, hidden, width, squashed
        self.encoder, self.decoder = Map(rank, nodes + hidden, width), Map(nodes + hidden, rank, width)
        self.finish = Invertible(nodes, depth)
        self.register_buffer("centre", torch.zeros(columns, dtype=torch.float64))
        self.register_buffer("axes", torch.zeros(rank, columns, dtype=torch.float64))

    @classmethod
    def starting(cls, reduction: Reduction, rows: Matrix, nodes: int, width: int) -> "Coder":
        """The coder whose latents are `rows @ y`. rows: (nodes + hidden, k)."""
        coder = cls(
            len(reduction.centre), len(reduction.axes), nodes, len(rows) - nodes, width, reduction.squashed
        )
        coder.centre, coder.axes = torch.tensor(reduction.centre), torch.tensor(reduction.axes)
        coder.encoder.set_linear(rows)
        coder.decoder.set_linear(np.linalg.pinv(rows))
        return coder

    def widened(self, width: int) -> "Coder":
        """A linear coder's map, with networks beside it to train."""
        coder = deepcopy(self)
        coder.width = width
        for part in (coder.encoder, coder.decoder):
            part.layers = Map(part.linear.in_features, part.linear.out_features, width).layers
        return coder

    def encode(self, x: Tensor) -> Tensor:
        """(cells, columns) to (cells, nodes)."""
        return self._from_reduced(self._located(x))

    def decode(self, z: Tensor, like: Tensor) -> Tensor:
        """The observations `like`, moved as the decoder moves when their latents are replaced by z."""
        own = self.encoder(y := self._located(like))
        moved = torch.cat([self.finish.inverse(z), own[:, self.nodes :]], dim=1)
        move = self.decoder(moved) - self.decoder(own)
        if not self.squashed:
            return like + move @ self.axes.to(like)
        return torch.tanh(self.centre + (y + move).double() @ self.axes).to(like)

    def frozen(self) -> Frozen:
        rank, columns = self.axes.shape
        sizes = {"columns": columns, "rank": rank, "nodes": self.nodes, "hidden": self.hidden}
        shape = {"width": self.width, "squashed": self.squashed, "depth": len(self.finish.bends)}
        return freeze(self, "gscale", columns, sizes | shape)

    def latents(self, located: Environments) -> Environments:
        """The encoder's output, hidden latents included, for samples in the reduction's coordinates."""
        return passed(self.encoder, located)

    def finished(self, located: Environments) -> Environments:
        """The nodes' final latents, for the same."""
        return passed(self._from_reduced, located)

    def _from_reduced(self, y: Tensor) -> Tensor:
        latents: Tensor = self.finish(self.encoder(y)[:, : self.nodes])[0]
        return latents

    def _located(self, x: Tensor) -> Tensor:
        reduction = Reduction(self.centre.cpu().numpy(), self.axes.cpu().numpy(), self.squashed)
        return torch.as_tensor(reduction(x.detach().cpu().numpy())).to(x)
