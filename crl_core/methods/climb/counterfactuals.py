"""Counterfactuals from a fit, and how sound they are (Monteiro et al. 2023).

Composition and reversibility need no truth, and a model that ignores interventions does well on both. Only
effectiveness, which needs the true counterfactuals, can tell it from a good one.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from crl_core.arrays import Index, Matrix, Vector
from crl_core.fits import Fit
from crl_core.metrics import match_latents

# The observations of the given rows had one factor been set to the given values, without measurement error.
TrueCounterfactual = Callable[[Index, int, Vector], Matrix]

# Rows that the measures are averaged over.
ROWS = 300


class Soundness(NamedTuple):
    """Root mean square distances from the observations, as shares of their spread. 0 is best.

    composition: after setting a factor to its own value. reversibility: after a change and its undoing.
    """

    composition: float
    reversibility: float


def intervened(fit: Fit, x: Matrix, held: Mapping[int, float | Vector]) -> Matrix:
    """The factors (rows, n) that x (rows, d) would have had with some `held` at given values.

    Both are in the units of `fit.encode`. Abduction finds each row's noise, action sets the factors, and
    prediction runs the flows forward.
    """
    assert fit.network
    chosen, values = np.zeros((2, len(x), len(fit.edges)))
    for node, value in held.items():
        chosen[:, node], values[:, node] = 1, value
    return (fit.network.call("intervene", x, chosen, fit.unscaled(values)) - fit.offset) @ fit.encoder.T


def counterfactual(fit: Fit, x: Matrix, node: int, values: Vector) -> Matrix:
    """What x (rows, d) would have been with one factor at `values`, in its own style."""
    return fit.decode(intervened(fit, x, {node: values}), x)


def soundness(fit: Fit, values: Matrix, seed: int, nodes: Index | None = None) -> Soundness:
    """Averaged over `nodes`, by default all. A change gives each row the factor's value in another row."""
    x = values[_some_rows(len(values), seed)]
    factors, squares = fit.encode(x), []
    for node in range(len(fit.edges)) if nodes is None else nodes:
        own = factors[:, node]
        back = counterfactual(fit, counterfactual(fit, x, node, np.roll(own, 1)), node, own)
        squares.append([((each - x) ** 2).mean() for each in (counterfactual(fit, x, node, own), back)])
    return Soundness(*np.sqrt(np.mean(squares, axis=0) / x.var(axis=0).mean()).tolist())


def effectiveness(fit: Fit, values: Matrix, factors: Matrix, truth: TrueCounterfactual, seed: int) -> float:
    """The share of the true change in the observations that the fit predicts: 1 - |error|^2 / |change|^2.

    1 is perfect, and predicting no change scores 0. Each true factor (`factors`: (rows, n)) is set to its
    value in another row, and the matching latent to its own value in that row, so their units need not agree.
    """
    rows, latents = _some_rows(len(values), seed), fit.encode(values)
    x, donors, shares = values[rows], np.roll(rows, 1), []
    unchanged = fit.decode(latents[rows], x)
    for factor, node in zip(*match_latents(factors, latents)[:2], strict=True):
        change = truth(rows, factor, factors[donors, factor]) - truth(rows, factor, factors[rows, factor])
        predicted = counterfactual(fit, x, node, latents[donors, node]) - unchanged
        shares.append(1 - ((predicted - change) ** 2).sum() / (change**2).sum())
    return float(np.mean(shares))


def _some_rows(count: int, seed: int) -> Index:
    return np.random.default_rng(seed).permutation(count)[:ROWS]
