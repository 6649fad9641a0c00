"""Encoders and decoders of vectors: one linear or tanh layer, a general network, and an invertible one."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from crl_core.arrays import Matrix
from crl_core.environments import Environments
from crl_core.methods.gscale.reduction import Reduction
from crl_core.neural.descent import in_blocks
from crl_core.neural.frozen import Frozen, freeze

# Each unit's activation first bends at this many evenly spaced knots, out to REACH standard deviations.
KNOTS, REACH = 10, 2.5
# How sharply, in bends for each standard deviation; neighbouring bends then just overlap.
SHARPNESS = 4.0
# Halvings of the interval that holds an activation's inverse: enough for float32 at slopes a million apart.
BISECTIONS = 48
# A slope is a sum of differences, which rounding could take below zero.
LEAST_SLOPE = 1e-6
# Hidden units in each of the general network's two layers.
WIDTH = 64
# Latents beyond the nodes, for causes that no intervention reaches.
MOST_HIDDEN = 4


class Bend(nn.Module):
    """y -> A^-1 g(A y), where g raises each coordinate by an increasing function. It starts as the identity.

    The slope of g passes smoothly from one positive level to the next at each knot.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.axes = nn.Parameter(torch.linalg.qr(torch.randn(size, size)).Q.contiguous())
        self.knots = nn.Parameter(torch.linspace(-REACH, REACH, KNOTS).repeat(size, 1)[..., None])
        self.log_slopes = nn.Parameter(torch.zeros(size, 1, KNOTS + 1))

    def forward(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """For y of shape (size, cells), the output and the log determinant of the Jacobian, (cells,)."""
        bent, slope = self._activate(self.axes @ y)
        return torch.linalg.inv(self.axes) @ bent, slope.log().sum(dim=0)

    def inverse(self, output: Tensor) -> Tensor:
        """By bisection; g(0) = 0 and g's least slope bound the answer."""
        wanted = self.axes @ output
        step, units = wanted.abs() * (-self.log_slopes.amin(dim=2)).exp(), torch.zeros_like(wanted)
        for _ in range(BISECTIONS):
            step = step / 2
            units = units + step * torch.sign(wanted - self._activate(units)[0])
        return torch.linalg.inv(self.axes) @ units

    def _activate(self, units: Tensor) -> tuple[Tensor, Tensor]:
        """g and its slope, both (size, cells)."""
        slopes, offsets = self.log_slopes.exp(), -SHARPNESS * self.knots
        lowest, steps = slopes[..., :1], slopes.diff()
        beyond = torch.add(offsets, units[:, None], alpha=SHARPNESS)
        straight = lowest * units[:, None]
        bent = torch.baddbmm(straight, steps, softplus(beyond) - softplus(offsets), alpha=1 / SHARPNESS)
        return bent[:, 0], torch.baddbmm(lowest, steps, torch.sigmoid(beyond))[:, 0].clamp(min=LEAST_SLOPE)


class Invertible(nn.Module):
    """A fixed whitening, `depth` bends, and a linear map. It starts as the identity.

    It is invertible whatever its weights, so that its likelihood cannot be raised by folding.
    """

    centre: Tensor
    whiten: Tensor

    def __init__(self, size: int, depth: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(size))
        self.register_buffer("whiten", torch.eye(size))
        self.bends = nn.ModuleList(Bend(size) for _ in range(depth))
        self.rows = nn.Parameter(torch.eye(size))

    @classmethod
    def around(cls, values: Matrix) -> "Invertible":
        """The network without bends that only centres samples like `values` (cells, size)."""
        network = cls(values.shape[1], 0)
        root = torch.as_tensor(np.linalg.cholesky(np.atleast_2d(np.cov(values.T))))
        network.centre.copy_(torch.as_tensor(values.mean(axis=0)))
        network.whiten.copy_(torch.linalg.inv(root))
        network.rows.data.copy_(root)
        return network

    def deepened(self, depth: int) -> "Invertible":
        """The same map, with `depth` more bends to train."""
        network = deepcopy(self)
        network.bends.extend(Bend(len(self.rows)) for _ in range(depth))
        return network

    def forward(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The output (..., size), and the mean log determinant of the Jacobian, less the whitening's."""
        y, volume = self.whiten @ (values - self.centre).flatten(0, -2).T, torch.linalg.slogdet(self.rows)[1]
        for bend in self.bends:
            y, change = bend(y)
            volume = volume + change.mean()
        return (y.T @ self.rows.T).reshape(values.shape), volume

    def inverse(self, output: Tensor) -> Tensor:
        y = torch.linalg.inv(self.rows) @ output.T
        for bend in reversed(self.bends):
            assert isinstance(bend, Bend)
            y = bend.inverse(y)
        values: Tensor = (torch.linalg.inv(self.whiten) @ y).T + self.centre
        return values

    def remix(self, mixing: Matrix) -> None:
        """From now on, give `mixing @ output`."""
        self.rows.data = torch.as_tensor(mixing).to(self.rows) @ self.rows.data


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
