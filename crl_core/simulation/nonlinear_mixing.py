"""Simulated experiments with layers of tanh as the mixing, and two hard interventions on each node."""

from dataclasses import dataclass
from functools import partial
from numbers import Integral

import numpy as np

from crl_core.arrays import Matrix
from crl_core.causal_models import Intervention, Mechanisms, random_model
from crl_core.environments import Environments
from crl_core.errors import InputError
from crl_core.graphs import random_dag
from crl_core.simulation.linear_mixing import Design, Simulation, draw_environments, random_mixing, seeded

# The paper's two interventions scale the noise variance by these: Section 7.2.1, then Section 7.2.2.
SINGLE_LAYER_FACTORS, DEEP_FACTORS = (4.0, 9.0), (0.25, 4.0)
# The paper does not say how it draws deep layers. Here each is a rotation with gains in this range.
GAINS = (0.7, 1.3)


@dataclass(frozen=True)
class LayeredDesign(Design):
    """An experiment; the defaults are those of Section 7.2.1, X = tanh(G Z).

    layers: of tanh. With more than one, the interventions are those of Section 7.2.2.
    strength: the standard deviation of what enters each of several layers, in the observational samples.
    """

    mechanisms: Mechanisms = "quadratic"
    samples: int = 30_000
    layers: int = 1
    strength: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.intervention != "hard":
            raise InputError("The interventions behind layers of tanh are hard ones.")
        if not isinstance(self.layers, Integral) or self.layers < 1 or not 0 < self.strength < np.inf:
            raise InputError("Use a whole number of layers, one or more, and a strength above 0.")


THREE_LAYERS = LayeredDesign("linear", dimension=5, samples=10_000, layers=3)


def simulate_layers(design: LayeredDesign, seed: int) -> Simulation:
    """Draw a model, the layers and samples in float32. Environments i + 1 and n + i + 1 act on node i."""
    rng, n = seeded(seed), design.nodes
    model = random_model(random_dag(n, design.density, rng), design.mechanisms, rng, design.weakest_edge)
    factors = SINGLE_LAYER_FACTORS if design.layers == 1 else DEEP_FACTORS
    interventions = [Intervention(node, variance=factor) for factor in factors for node in range(n)]
    latents, environment = draw_environments(partial(model.sample, design.samples, rng), interventions)
    values, layers = latents, []
    for width in [n] * (design.layers - 1) + [design.dimension]:
        if design.layers == 1:
            layers.append(random_mixing(width, n, rng))
        else:
            layers.append(_deep_layer(values[: design.samples], width, design.strength, rng))
        values = values @ layers[-1].T
        np.tanh(values, out=values)
    data = Environments(values.astype(np.float32), environment, np.tile(np.arange(n), 2))
    return Simulation(data, latents, np.eye(n), model, interventions, layers)


def _deep_layer(controls: Matrix, width: int, strength: float, rng: np.random.Generator) -> Matrix:
    """A rotation with gains, (width, n), whose units each have the deviation `strength` in `controls`."""
    n = controls.shape[1]
    layer = np.linalg.qr(rng.standard_normal((width, n))).Q * rng.uniform(*GAINS, n)
    return strength * layer / (controls @ layer.T).std(axis=0)[:, None]
