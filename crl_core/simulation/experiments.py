"""The score-based paper's experiments on vectors: linear mixing, X = G Z, and layers of tanh."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral
from typing import Literal

import numpy as np

from crl_core.arrays import Index, Matrix
from crl_core.causal_models import CausalModel, Intervention, Mechanisms, random_model
from crl_core.environments import Environments
from crl_core.errors import InputError, check_choices
from crl_core.graphs import random_dag
from crl_core.scores.exact import Truth

# The paper's interventions scale the noise variance by these; the soft one also halves the mechanism.
VARIANCE_FACTORS = {"linear": 0.25, "quadratic": 5.0, "mlp": 5.0}
GAINS = {"hard": 0.0, "soft": 0.5}
# The paper has no shifts; this one, in noise standard deviations, is about as easy to detect as the others.
SHIFT = 1.5
# The next two are from the authors' scripts.
LARGEST_CONDITION = 10.0
WEAKEST_EDGE = 0.02
# The paper's two interventions scale the noise variance by these: Section 7.2.1, then Section 7.2.2.
SINGLE_LAYER_FACTORS, DEEP_FACTORS = (4.0, 9.0), (0.25, 4.0)
# The paper does not say how it draws deep layers. Here each is a rotation with gains in this range.
LAYER_GAINS = (0.7, 1.3)


@dataclass(frozen=True)
class Design:
    """An experiment; the defaults are those of Section 7.1 and Appendix E of the paper.

    samples: in each environment. dimension: of the observations. density: the chance of each edge.
    weakest_edge: see `random_model`; 0 keeps every draw.
    """

    mechanisms: Mechanisms = "linear"
    intervention: Literal["hard", "soft", "shift"] = "hard"
    nodes: int = 5
    dimension: int = 100
    samples: int = 5000
    density: float = 0.5
    weakest_edge: float = WEAKEST_EDGE

    def __post_init__(self) -> None:
        check_choices(self)
        if not all(isinstance(size, Integral) for size in (self.nodes, self.dimension, self.samples)):
            raise InputError("The nodes, dimension and samples must be integers, such as 5000 and not 5e3.")
        if not 1 <= self.nodes <= self.dimension:
            raise InputError(
                f"{self.nodes} nodes cannot be mixed into {self.dimension} columns. "
                "Use at least one node, and at least as many columns as nodes."
            )
        if self.samples < 2 or not 0 <= self.density <= 1:
            raise InputError("An environment needs 2 samples or more, and the density must be from 0 to 1.")


@dataclass(frozen=True)
class Simulation:
    """Data with its truth. latents: (cells, n). mixing: (d, n), or the identity where there are `layers`.

    layers: of tanh, their matrices in the order applied, all (n, n) but the last, (d, n).
    """

    data: Environments
    latents: Matrix
    mixing: Matrix
    model: CausalModel
    interventions: list[Intervention]
    layers: list[Matrix] = field(default_factory=list)

    def truth(self, noise: float = 0.0) -> Truth:
        """What `ExactEstimator` needs for `data`."""
        encoder, offset = np.linalg.pinv(self.mixing), np.zeros(len(self.model.graph))
        return Truth(self.model, self.interventions, self.mixing, encoder, offset, noise, self.layers)

    def shuffled(self, rng: np.random.Generator) -> "Simulation":
        """The environments in a random order, so that their numbers say nothing of their pairs."""
        order = rng.permutation(len(self.interventions))
        environment = np.r_[0, np.argsort(order) + 1][self.data.environment]
        data = replace(self.data, environment=environment, node=self.data.node[order])
        return replace(self, data=data, interventions=[self.interventions[m] for m in order])


def seeded(seed: int) -> np.random.Generator:
    if seed < 0:
        raise InputError(f"The seed must be 0 or more, not {seed}.")
    return np.random.default_rng(seed)


def draw_environments(
    draw: Callable[[list[Intervention]], Matrix], interventions: list[Intervention]
) -> tuple[Matrix, Index]:
    """The latents that `draw` gives under no intervention and then under each, and each row's environment."""
    parts = [draw([]), *(draw([change]) for change in interventions)]
    return np.concatenate(parts), np.repeat(np.arange(len(parts)), list(map(len, parts)))


def random_mixing(dimension: int, nodes: int, rng: np.random.Generator) -> Matrix:
    """G of shape (dimension, nodes), as in the authors' scripts: a random square matrix with a condition
    number of at most 10, set in a random subspace, each column then scaled to a largest entry of 1.
    """
    left, spectrum, right = np.linalg.svd(rng.uniform(-1, 1, (nodes, nodes)))
    square = (left * spectrum.clip(min=spectrum[0] / LARGEST_CONDITION)) @ right
    mixing = np.linalg.qr(rng.standard_normal((dimension, nodes))).Q @ square
    return mixing / np.abs(mixing).max(axis=0)


def simulate(design: Design, seed: int) -> Simulation:
    """Draw a graph, its mechanisms, a mixing matrix and the samples. Environment i + 1 acts on node i."""
    rng = seeded(seed)
    graph = random_dag(design.nodes, design.density, rng)
    model = random_model(graph, design.mechanisms, rng, design.weakest_edge)
    interventions = [
        Intervention(node, gain=1, shift=SHIFT * float(np.sqrt(model.variances[node])))
        if design.intervention == "shift"
        else Intervention(node, GAINS[design.intervention], VARIANCE_FACTORS[design.mechanisms])
        for node in range(design.nodes)
    ]
    latents, environment = draw_environments(partial(model.sample, design.samples, rng), interventions)
    mixing = random_mixing(design.dimension, design.nodes, rng)
    data = Environments(latents @ mixing.T, environment, np.arange(design.nodes))
    return Simulation(data, latents, mixing, model, interventions)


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
    layer = np.linalg.qr(rng.standard_normal((width, n))).Q * rng.uniform(*LAYER_GAINS, n)
    return strength * layer / (controls @ layer.T).std(axis=0)[:, None]
