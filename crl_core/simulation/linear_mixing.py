"""Simulated experiments with linear mixing, X = G Z, and one intervention on each node."""

from dataclasses import dataclass
from numbers import Integral
from typing import Literal

import numpy as np

from crl_core.arrays import Matrix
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
    """Data with its truth. Environment i + 1 acts on node i. mixing: (d, n). latents: (cells, n)."""

    data: Environments
    latents: Matrix
    mixing: Matrix
    model: CausalModel
    interventions: list[Intervention]

    def truth(self, noise: float = 0.0) -> Truth:
        """What `ExactEstimator` needs for `data`."""
        encoder = np.linalg.pinv(self.mixing)
        return Truth(self.model, self.interventions, self.mixing, encoder, np.zeros(len(encoder)), noise)


def random_mixing(dimension: int, nodes: int, rng: np.random.Generator) -> Matrix:
    """G of shape (dimension, nodes), as in the authors' scripts: a random square matrix with a condition
    number of at most 10, set in a random subspace, each column then scaled to a largest entry of 1.
    """
    left, spectrum, right = np.linalg.svd(rng.uniform(-1, 1, (nodes, nodes)))
    square = (left * spectrum.clip(min=spectrum[0] / LARGEST_CONDITION)) @ right
    mixing = np.linalg.qr(rng.standard_normal((dimension, nodes))).Q @ square
    return mixing / np.abs(mixing).max(axis=0)


def simulate(design: Design, seed: int) -> Simulation:
    """Draw a graph, its mechanisms, a mixing matrix and the samples of every environment."""
    if seed < 0:
        raise InputError(f"The seed must be 0 or more, not {seed}.")
    rng = np.random.default_rng(seed)
    graph = random_dag(design.nodes, design.density, rng)
    model = random_model(graph, design.mechanisms, rng, design.weakest_edge)
    interventions = [
        Intervention(node, gain=1, shift=SHIFT * float(np.sqrt(model.variances[node])))
        if design.intervention == "shift"
        else Intervention(node, GAINS[design.intervention], VARIANCE_FACTORS[design.mechanisms])
        for node in range(design.nodes)
    ]
    regimes = [[], *([change] for change in interventions)]
    latents = np.concatenate([model.sample(design.samples, rng, under) for under in regimes])
    mixing = random_mixing(design.dimension, design.nodes, rng)
    environment = np.repeat(np.arange(design.nodes + 1), design.samples)
    data = Environments(latents @ mixing.T, environment, np.arange(design.nodes))
    return Simulation(data, latents, mixing, model, interventions)
