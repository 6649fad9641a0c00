"""Additive-noise causal models, with samples, densities and exact scores (Varici et al., Section 7.1)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from crl_core.arrays import Mask, Matrix, Stack, Vector
from crl_core.errors import InputError
from crl_core.graphs import topological_order

Mechanisms = Literal["linear", "quadratic", "mlp"]

# The next three are the paper's.
WEIGHT_SIZES = (0.5, 1.5)
NOISE_VARIANCES = (0.5, 1.5)
HIDDEN_UNITS = 32
# The authors' scripts keep the square root of each quadratic form this far from singular.
SMALLEST_SINGULAR_VALUE = 0.1
# Enough to judge an edge's strength to about 10%.
PROBE_SAMPLES = 500
REDRAWS = 20_000


@dataclass(frozen=True)
class Intervention:
    """Replaces z = f(parents) + e at one node by z = gain f(parents) + sqrt(variance) e + shift.

    gain 0 is a hard intervention; gain 1 with variance 1 is a pure shift. A shift may be given for each cell.
    """

    node: int
    gain: float = 0.0
    variance: float = 1.0
    shift: float | Vector = 0.0


@dataclass(frozen=True)
class CausalModel:
    """z_i = f_i(z) + N(0, variances[i]). With u = z weights[i] + biases[i], f_i is

    linear: the sum of u.  quadratic: the length of u.  mlp: relu(u) . readouts[i].

    graph: (n, n), [source, target]. weights: (n, n, h), zero off the parents. biases, readouts: (n, h).
    """

    mechanisms: Mechanisms
    graph: Mask
    weights: Stack
    biases: Matrix
    readouts: Matrix
    variances: Vector

    def link(self, node: int, z: Matrix) -> Vector:
        """f_node(z). z: (cells, n)."""
        units = z @ self.weights[node] + self.biases[node]
        if self.mechanisms == "quadratic":
            return np.linalg.norm(units, axis=1)
        return (np.maximum(units, 0) if self.mechanisms == "mlp" else units) @ self.readouts[node]

    def slopes(self, node: int, z: Matrix) -> Matrix:
        """The gradient of f_node, (cells, n)."""
        units = z @ self.weights[node] + self.biases[node]
        if self.mechanisms == "quadratic":
            outer = units / np.maximum(np.linalg.norm(units, axis=1, keepdims=True), np.finfo(float).tiny)
        else:
            outer = (units > 0 if self.mechanisms == "mlp" else np.ones_like(units)) * self.readouts[node]
        return outer @ self.weights[node].T

    def sample(self, cells: int, rng: np.random.Generator, under: Sequence[Intervention] = ()) -> Matrix:
        """(cells, n) draws under the given interventions, at most one on each node."""
        return self.propagate(rng.standard_normal((cells, len(self.graph))) * np.sqrt(self.variances), under)

    def propagate(self, noise: Matrix, under: Sequence[Intervention] = ()) -> Matrix:
        """The variables (cells, n) that have this noise, as it is before any intervention."""
        z, changes = np.zeros_like(noise), {change.node: change for change in under}
        for node in topological_order(self.graph):
            change = changes.get(node, Intervention(node, gain=1))
            z[:, node] = (
                change.gain * self.link(node, z) + np.sqrt(change.variance) * noise[:, node] + change.shift
            )
        return z

    def mechanism_density(self, z: Matrix, change: Intervention) -> tuple[Vector, Matrix]:
        """log p(z_node | parents) under `change`, (cells,), and its gradient, (cells, n)."""
        variance = change.variance * self.variances[change.node]
        residual = z[:, change.node] - change.gain * self.link(change.node, z) - change.shift
        direction = change.gain * self.slopes(change.node, z)
        direction[:, change.node] -= 1
        log_density = -(residual**2 / variance + np.log(2 * np.pi * variance)) / 2
        return log_density, direction * (residual / variance)[:, None]

    def score(self, z: Matrix) -> Matrix:
        """The gradient of the observational log density, (cells, n)."""
        parts = [self.mechanism_density(z, Intervention(node, gain=1))[1] for node in range(len(self.graph))]
        return np.sum(parts, axis=0)

    def log_ratio(self, z: Matrix, change: Intervention) -> tuple[Vector, Matrix]:
        """The log density ratio of an intervention and its gradient, the score difference."""
        new = self.mechanism_density(z, change)
        old = self.mechanism_density(z, Intervention(change.node, gain=1))
        return new[0] - old[0], new[1] - old[1]


def random_model(
    graph: Mask, mechanisms: Mechanisms, rng: np.random.Generator, weakest_edge: float = 0.0
) -> CausalModel:
    """The paper's random mechanisms on `graph`.

    A mechanism is redrawn until each of its edges has a mean squared slope, over the noise variance,
    of `weakest_edge` or more. That is the edge's mean squared score difference under a hard intervention.
    """
    n = len(graph)
    width = {"linear": 1, "quadratic": n, "mlp": HIDDEN_UNITS}[mechanisms]
    variances = rng.uniform(*NOISE_VARIANCES, n)
    model = CausalModel(
        mechanisms, graph, np.zeros((n, n, width)), np.zeros((n, width)), np.ones((n, width)), variances
    )
    probe = rng.standard_normal((PROBE_SAMPLES, n)) * np.sqrt(variances)
    for node in topological_order(graph):
        if graph[:, node].any():
            _draw_visible_mechanism(model, node, probe, weakest_edge, rng)
            probe[:, node] += model.link(node, probe)
    return model


def _draw_visible_mechanism(
    model: CausalModel, node: int, probe: Matrix, weakest_edge: float, rng: np.random.Generator
) -> None:
    parents = model.graph[:, node]
    for _ in range(REDRAWS):
        _draw_mechanism(model, node, rng)
        if (model.slopes(node, probe)[:, parents] ** 2).mean(axis=0).min() >= (
            weakest_edge * model.variances[node]
        ):
            return
    raise InputError(
        f"No {model.mechanisms} mechanism with {parents.sum()} parents had every edge as strong as "
        f"{weakest_edge}. Use fewer nodes, a sparser graph or a lower bound."
    )


def _draw_mechanism(model: CausalModel, node: int, rng: np.random.Generator) -> None:
    parents = model.graph[:, node]
    k = int(parents.sum())
    if model.mechanisms == "linear":
        model.weights[node, parents, 0] = rng.choice([-1, 1], k) * rng.uniform(*WEIGHT_SIZES, k)
    elif model.mechanisms == "quadratic":
        root = rng.uniform(-1, 1, (k, k))
        while np.linalg.norm(root, ord=-2) < SMALLEST_SINGULAR_VALUE:
            root = rng.uniform(-1, 1, (k, k))
        model.weights[node, parents, :k] = root
    else:  # PyTorch's initialisation of a linear layer: uniform within 1 / sqrt(inputs)
        model.weights[node, parents] = rng.uniform(-1, 1, (k, HIDDEN_UNITS)) / np.sqrt(k)
        model.biases[node] = rng.uniform(-1, 1, HIDDEN_UNITS) / np.sqrt(k)
        model.readouts[node] = rng.uniform(-1, 1, HIDDEN_UNITS) / np.sqrt(HIDDEN_UNITS)
