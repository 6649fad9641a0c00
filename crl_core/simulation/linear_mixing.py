"""Simulated experiments with linear mixing, X = G Z, and one intervention on each node."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral
from typing import Literal

import numpy as np

from crl_core.arrays import Index, Matrix
from crl_core.causal_models import CausalModel, Intervention, Mechanisms, random_model
from crl_core.environments import Environments
from crl_core.errors import InputError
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
        if self.mechanisms not in VARIANCE_FACTORS:
            raise InputError(f"The mechanisms must be linear, quadratic or mlp, not {self.mechanisms!r}.")
        if self.intervention not in (*GAINS, "shift"):
            raise InputError(f"The intervention must be hard, soft or shift, not {self.intervention!r}.")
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
