"""A network that is invertible whatever its weights, so that its likelihood cannot be raised by folding."""

from copy import deepcopy

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from crl_core.arrays import Matrix

# Each unit's activation first bends at this many evenly spaced knots, out to REACH standard deviations.
KNOTS, REACH = 10, 2.5
# How sharply, in bends for each standard deviation; neighbouring bends then just overlap.
SHARPNESS = 4.0
# Halvings of the interval that holds an activation's inverse: enough for float32 at slopes a million apart.
BISECTIONS = 48
# A slope is a sum of differences, which rounding could take below zero.
LEAST_SLOPE = 1e-6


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
    """A fixed whitening, `depth` bends, and a linear map. It starts as the identity."""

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
