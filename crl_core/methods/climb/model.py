"""CLIMB's generative model and its posterior. Results folders store it, so its sizes and weights are fixed.

    u ~ mixture,  c_i = g_i(f_i(parents), u_i),  z ~ mixture,  x ~ N(decoder(c, z), sigma^2 I)

The coder works on a code h. The latents (c, z) = frame (h - origin) are an affine function of it, so that
they can be rotated without touching the coder.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from crl_core.arrays import Matrix, Vector
from crl_core.methods.climb.coders import Coder, VectorCoder
from crl_core.methods.climb.flows import Flow, NodeFlows
from crl_core.methods.climb.images.coder import ImageCoder
from crl_core.methods.climb.mixtures import Mixture

# A stored model names its coder, never a class.
CODERS: dict[str, type[Coder]] = {"vectors": VectorCoder, "images": ImageCoder}
LOG_ROOT_2PI = math.log(2 * math.pi) / 2
Posterior = Literal["full", "diagonal", "gibbs"]
# The encoder's spread outputs count in this unit, so the posterior starts narrow, near a plain autoencoder.
SPREAD_UNIT = 0.1


class MixturePrior(nn.Module):
    """The prior of u, and of z (equation 2): p(u) = sum_k weight_k N(u; mean_k, diag(scale_k^2))."""

    def __init__(self, components: int, width: int) -> None:
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(components))
        self.means = nn.Parameter(torch.randn(components, width) / 2)
        self.log_scales = nn.Parameter(torch.zeros(components, width))

    def log_joint(self, u: Tensor) -> Tensor:
        """log p(u, k), (rows, components)."""
        standard = (u[:, None] - self.means) * (-self.log_scales).exp()
        constants = self.logits.log_softmax(dim=0) - (self.log_scales + LOG_ROOT_2PI).sum(dim=1)
        return constants - standard.square().sum(dim=2) / 2

    def log_density(self, u: Tensor, labels: Tensor | None = None) -> Tensor:
        """log p(u), (rows,); or log p(u, k) where `labels` give each row's component."""
        joint = self.log_joint(u)
        return joint.logsumexp(dim=1) if labels is None else joint.gather(1, labels[:, None])[:, 0]

    @torch.no_grad()
    def assign(self, mixture: Mixture) -> None:
        """Take the weights, means and variances of a fitted mixture."""
        self.logits.copy_(torch.tensor(mixture.weights).log())
        self.means.copy_(torch.tensor(mixture.means))
        self.log_scales.copy_(torch.tensor(mixture.variances).log() / 2)


def standard_log_density(u: Tensor) -> Tensor:
    """log N(u; 0, I), (rows,)."""
    return -(u.square() / 2 + LOG_ROOT_2PI).sum(dim=1)


@dataclass(frozen=True)
class Draw:
    """One sample from the posterior of each row, with the terms of the bound that need no prior.

    latents: (rows, factors + style). log_likelihood: log p(x | latents). entropy: that of the posterior.
    """

    latents: Tensor
    log_likelihood: Tensor
    entropy: Tensor


class Climb(nn.Module):
    """factors: n. style: the number of style latents. components, style_components: of their mixtures.

    posterior: a Gaussian with full or diagonal covariance; or, as published, a diagonal one over (u, z) whose
    u goes through the posterior flows. coder: a key of CODERS, built with `coder_sizes`.
    """

    graph: Tensor
    frame: Tensor
    unframe: Tensor
    origin: Tensor
    log_volume: Tensor

    def __init__(
        self,
        factors: int,
        style: int,
        components: int,
        style_components: int,
        flow: Flow,
        posterior: Posterior,
        coder: str,
        coder_sizes: dict[str, Any],
    ) -> None:
        super().__init__()
        self.sizes = {
            "factors": factors,
            "style": style,
            "components": components,
            "style_components": style_components,
            "flow": flow,
            "posterior": posterior,
            "coder": coder,
            "coder_sizes": coder_sizes,
        }
        self.factors, self.width = factors, factors + style
        outputs = self.width * (2 + self.width if posterior == "full" else 2)
        self.coder = CODERS[coder](self.width, outputs, **coder_sizes)
        self.mechanisms = NodeFlows(factors, flow)
        self.posterior_flows = NodeFlows(factors, flow) if posterior == "gibbs" else None
        self.noise_prior = MixturePrior(components, factors)
        self.style_prior = MixturePrior(style_components, style) if style else None
        self.log_sigma = nn.Parameter(torch.zeros(()))
        self.register_buffer("graph", torch.zeros(factors, factors))
        self.register_buffer("frame", torch.eye(self.width))
        self.register_buffer("unframe", torch.eye(self.width))
        self.register_buffer("origin", torch.zeros(self.width))
        self.register_buffer("log_volume", torch.zeros(()))

    def embed(self, x: Tensor) -> Tensor:
        """The factors and then the style, (rows, n + style), of observations (rows, d)."""
        return self.latents(self.coder.prepare(x))

    def encode(self, x: Tensor) -> Tensor:
        """The causal factors c, (rows, n), of observations (rows, d)."""
        return self.embed(x)[:, : self.factors]

    def decode(self, factors: Tensor, like: Tensor) -> Tensor:
        """The mean observation for these factors and the style of `like`."""
        style = self.embed(like)[:, self.factors :]
        return self.coder.restore(self.generate(torch.cat([factors, style], dim=1)))

    def noise(self, x: Tensor) -> Tensor:
        """Abduction: the exogenous noise u, (rows, n), that gives the factors of x."""
        return self.mechanisms.abduct(self.encode(x), self.graph)[0]

    def intervene(self, x: Tensor, chosen: Tensor, values: Tensor) -> Tensor:
        """The factors (rows, n) that x would have had with those `chosen` (rows, n; 0 or 1) set to `values`.

        Descendants are predicted from the same noise. Every other factor keeps its value to the last digit.
        """
        factors, acted = self.encode(x), chosen > 0
        moved = acted
        for _ in range(self.factors - 1):
            moved = moved | (moved.to(self.graph.dtype) @ self.graph > 0)
        noise = self.mechanisms.abduct(factors, self.graph)[0]
        return self.mechanisms.propagate(noise, self.graph, acted | ~moved, values.where(acted, factors))

    def responsibilities(self, x: Tensor) -> Tensor:
        """The probability of each mixture component given x, (rows, components)."""
        return self.noise_prior.log_joint(self.noise(x)).softmax(dim=1)

    def latents(self, y: Tensor) -> Tensor:
        """(c, z) at the centre of the posterior of prepared rows y."""
        return self._framed(self._swept(self.coder.infer(y)[:, : self.width])[0])

    def generate(self, latents: Tensor) -> Tensor:
        """The mean of the prepared row for each (c, z)."""
        return self.coder.generate(torch.addmm(self.origin, latents, self.unframe.T))

    def draw(self, y: Tensor, generator: torch.Generator) -> Draw:
        """h = mean + L e, with e standard normal from the CPU `generator`, and L lower triangular."""
        outputs, width = self.coder.infer(y), self.width
        mean, log_spread, lower = outputs.split([width, width, outputs.shape[1] - 2 * width], dim=1)
        e = torch.randn(mean.shape, generator=generator).to(mean)
        spread = SPREAD_UNIT * log_spread.exp()
        step = spread * e
        if lower.shape[1]:
            step = step + SPREAD_UNIT * (lower.unflatten(1, (width, width)).tril(-1) * e[:, None]).sum(dim=2)
        code, log_determinant = self._swept(mean + step)
        volume = self.log_volume + width * (LOG_ROOT_2PI + 0.5)
        squares = (y - self.coder.generate(code)).square().sum(dim=1)
        constant = y.shape[1] * (self.log_sigma + LOG_ROOT_2PI)
        return Draw(
            latents=self._framed(code),
            log_likelihood=squares * (-0.5 * (-2 * self.log_sigma).exp()) - constant,
            entropy=spread.log().sum(dim=1) + log_determinant + volume,
        )

    def log_prior(self, latents: Tensor, labels: Tensor | None, graph: Tensor | None = None) -> Tensor:
        """log p(c | graph) + log p(z), (rows,), by default on the model's own graph."""
        factors = latents[:, : self.factors]
        noise, log_determinant = self.mechanisms.abduct(factors, self.graph if graph is None else graph)
        return self.noise_prior.log_density(noise, labels) + self.log_style(latents) + log_determinant

    def log_style(self, latents: Tensor) -> Tensor | float:
        """log p(z), (rows,), of the latents (c, z)."""
        return self.style_prior.log_density(latents[:, self.factors :]) if self.style_prior else 0.0

    def on_device(self, values: Matrix) -> Tensor:
        """An array as a tensor that the model can take."""
        return torch.tensor(np.ascontiguousarray(values)).to(self.frame)

    @torch.no_grad()
    def turn(self, matrix: Matrix, centre: Vector) -> None:
        """Make the latents `matrix @ (latents - centre)`. The observations that they decode to stay."""
        self.origin += self.unframe @ self.on_device(centre)
        self.frame.copy_(self.on_device(matrix) @ self.frame)
        self.unframe.copy_(self.frame.inverse())
        self.log_volume.copy_(self.frame.slogdet().logabsdet)

    def _framed(self, code: Tensor) -> Tensor:
        return (code - self.origin) @ self.frame.T

    def _swept(self, code: Tensor) -> tuple[Tensor, Tensor | float]:
        if self.posterior_flows is None:
            return code, 0.0
        factors, log_determinant = self.posterior_flows.sweep(code[:, : self.factors])
        return torch.cat([factors, code[:, self.factors :]], dim=1), log_determinant
