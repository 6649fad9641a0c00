"""From the statistics of an `Ancestry` to tested edges. Every (n, n) array is indexed [source, target].

The edges' weights are in standard deviations of the programs' own noises.
"""

from dataclasses import replace

import numpy as np
from scipy.special import stdtr

from crl_core.arrays import Mask, Matrix, Vector
from crl_core.edges import EdgeKind, Edges
from crl_core.graphs import complete_dag, select_acyclic, topological_order
from crl_core.inference.calling import call_edges
from crl_core.inference.elimination import TWO_ERRORS, by_conditioning
from crl_core.responders.ancestry import Uncertainty

# An effect must be significantly larger than a margin, in standard deviations of the target's own noise:
# counts are never exactly as modelled, and with enough cells any slight misfit is significant. The least
# margin is above what the count model leaves under simulated shifts.
MIN_MARGIN = 0.05
# The correction for noise that grows in responders is first-order; this share of it widens the margin.
CORRECTION_DOUBT = 0.5
# Directions with a cosine significantly above this are not separate programs' own; the theory says 0.
MAX_OVERLAP = 0.25
# The level at which an assumption counts as contradicted.
MISFIT_LEVEL = 1e-3
# Gauss-Newton steps from the inverse of the total effects; the residual is nearly linear there.
STEPS = 6


def among(matrix: Matrix, chosen: Mask, fill: float) -> Matrix:
    """Lay a matrix over the chosen nodes into one over all nodes."""
    whole = np.full((len(chosen), len(chosen)), fill)
    whole[np.ix_(chosen, chosen)] = matrix
    return whole


def beyond(estimate: Matrix, error: Matrix, margin: Matrix | float, freedom: Matrix | float) -> Matrix:
    """The p-value against `|true value| <= margin`."""
    size, error = np.abs(estimate), np.maximum(error, np.finfo(float).eps)
    return stdtr(freedom, (margin - size) / error) + stdtr(freedom, (-margin - size) / error)


def square(values: Vector, n: int, diagonal: float = 0.0) -> Matrix:
    """The first n (n - 1) values laid out off the diagonal."""
    matrix = np.full((n, n), diagonal)
    matrix[~np.eye(n, dtype=bool)] = values[: n * (n - 1)]
    return matrix


def _called(p_values: Matrix, effects: Matrix, kind: EdgeKind, fdr: float) -> Edges:
    """Every ordered pair is tested, so no test stands for its reverse."""
    pairs = ~np.eye(len(effects), dtype=bool)
    edges = call_edges(len(effects), np.argwhere(pairs), p_values[pairs], fdr, directions=1)
    return replace(edges.having(weight=effects), kind=kind)


def _errors(spread: Uncertainty) -> Vector:
    """The larger of the two standard errors: the sandwich alone runs low with few cells."""
    return np.sqrt(np.maximum(np.diag(spread.nominal), np.diag(spread.robust)))


def overlapping(statistics: Vector, spread: Uncertainty, n: int) -> Mask:
    """The pairs whose directions are too alike for each perturbation to have hit one program only."""
    pairs = np.zeros((n, n), bool)
    p_values = beyond(statistics, _errors(spread), MAX_OVERLAP, spread.freedom)
    pairs[np.triu_indices(n, 1)] = p_values[n * (n - 1) :] < MISFIT_LEVEL
    return pairs | pairs.T


def misfit_margin(statistics: Vector, allowed: Mask) -> float:
    """The root mean square of the allowed pairs' overlaps, or the least margin.

    The theory makes the overlaps zero, so they show how far a statistic strays in these very data.
    """
    n = len(allowed)
    overlaps = statistics[n * (n - 1) :][(allowed | allowed.T)[np.triu_indices(n, 1)]]
    return max(float(np.sqrt(overlaps @ overlaps / max(len(overlaps), 1))), MIN_MARGIN)


def call_ancestors(
    statistics: Vector, correction: Vector, spread: Uncertainty, allowed: Mask, fdr: float
) -> Edges:
    """Call j an ancestor of i if `C[j, i]` is beyond the margin, strongest first and without cycles.

    correction: what the noise that grows in responders took off each statistic.
    """
    n = len(allowed)
    effects, errors = square(statistics, n), square(_errors(spread), n, 1.0)
    margin = misfit_margin(statistics, allowed) + CORRECTION_DOUBT * np.abs(square(correction, n))
    p_values = np.where(allowed, beyond(effects, errors, margin, square(spread.freedom, n, 1.0)), 1.0)
    edges = _called(p_values, effects, "ancestral", fdr)
    # Evidence of like size for both directions fits no acyclic graph.
    contested = edges.graph.T & (2 * np.abs(effects.T) > np.abs(effects))
    return edges.having(called=select_acyclic(edges.graph & ~contested, np.abs(effects) / errors))


def total_effects(direct: Matrix) -> Matrix:
    """`I + C = inverse(I - B)`."""
    return np.linalg.inv(np.eye(len(direct)) - direct)


def _residual_and_slopes(statistics: Vector, direct: Matrix, graph: Mask) -> tuple[Vector, Matrix]:
    """The statistics minus what the direct effects imply, and the implied values' derivatives in them."""
    n, total = len(graph), total_effects(direct)
    off, (source, target) = ~np.eye(n, dtype=bool), np.nonzero(graph)
    overlaps = len(statistics) - n * (n - 1)
    slopes = (total[:, None, source] * total.T[None, :, target])[off]
    return statistics - np.pad(total[off], (0, overlaps)), np.pad(slopes, ((0, overlaps), (0, 0)))


def fit_direct(statistics: Vector, weight: Matrix, graph: Mask) -> Matrix:
    """The direct effects B on `graph` whose total effects are nearest the statistics.

    Minimum distance with the inverse covariance as `weight` is as efficient as refitting the likelihood.
    """
    n = len(graph)
    forward = complete_dag(topological_order(graph))
    direct = graph * (np.eye(n) - np.linalg.inv(np.eye(n) + forward * square(statistics, n)))
    for _ in range(STEPS):
        residual, slopes = _residual_and_slopes(statistics, direct, graph)
        weighted = slopes.T @ weight
        direct[graph] += np.linalg.solve(weighted @ slopes, weighted @ residual)
    return direct


def constraint_step(statistics: Vector, spread: Uncertainty, weight: Matrix, edges: Edges) -> Vector:
    """The change of the model's parameters that makes them agree with the direct effects, to first order."""
    return -spread.cross @ weight @ _residual_and_slopes(statistics, edges.matrix("weight"), edges.graph)[0]


def distance_weight(statistics: Vector, spread: Uncertainty, n: int) -> Matrix:
    """The statistics' inverse covariance; zero for the overlaps if the data deny that they vanish."""
    changes = n * (n - 1)
    if not overlapping(statistics, spread, n).any():
        return np.linalg.pinv(spread.nominal, hermitian=True)
    weight = np.linalg.pinv(spread.nominal[:changes, :changes], hermitian=True)
    return np.pad(weight, (0, len(statistics) - changes))


def call_direct(
    statistics: Vector, spread: Uncertainty, weight: Matrix, ancestors: Edges, allowed: Mask, fdr: float
) -> Edges:
    """Under hard interventions, test the direct effects along the order that the ancestors give."""
    n = len(allowed)
    evidence = np.abs(square(statistics, n)) / square(_errors(spread), n, 1.0)
    graph = select_acyclic(~np.eye(n, dtype=bool), evidence + evidence.max() * ancestors.graph)
    direct = fit_direct(statistics, weight, graph)
    slopes = _residual_and_slopes(statistics, direct, graph)[1]
    covariance = np.linalg.inv(slopes.T @ weight @ slopes)
    graph[graph] = by_conditioning(direct[graph], covariance, lambda _: TWO_ERRORS)[1]

    direct = fit_direct(statistics, weight, graph)
    slopes = _residual_and_slopes(statistics, direct, graph)[1]
    solution = np.linalg.solve(slopes.T @ weight @ slopes, slopes.T @ weight)
    errors = np.ones((n, n))
    errors[graph] = np.sqrt(
        np.maximum(*[(solution @ v * solution).sum(axis=1) for v in (spread.nominal, spread.robust)])
    )
    source_spread = np.linalg.norm(total_effects(direct), axis=0)[:, None]
    margin = misfit_margin(statistics, allowed) / source_spread
    p_values = np.where(graph & allowed, beyond(direct, errors, margin, square(spread.freedom, n, 1.0)), 1.0)
    return _called(p_values, direct, "direct", fdr)
