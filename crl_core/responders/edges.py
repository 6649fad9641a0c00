"""From the statistics of an `Ancestry` to tested edges. Every (n, n) array is indexed [source, target]."""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtr

from crl_core.arrays import Mask, Matrix, Vector
from crl_core.graphs import complete_dag, select_acyclic, topological_order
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
# An edge within this many standard errors of zero is set to zero, which sharpens the others.
PRUNING_Z = 2.0
# Gauss-Newton steps from the inverse of the total effects; the residual is nearly linear there.
STEPS = 6


@dataclass(frozen=True)
class Calls:
    """Tested edges. `effects` are in standard deviations of the programs' own noises."""

    edges: Mask
    effects: Matrix
    errors: Matrix
    p_values: Matrix
    q_values: Matrix

    @classmethod
    def untested(cls, n: int) -> "Calls":
        return cls(np.zeros((n, n), bool), np.zeros((n, n)), *np.ones((3, n, n)))

    def among(self, tested: Mask) -> "Calls":
        """The same calls in a larger graph, whose other nodes have no edges."""
        ones = (among(matrix, tested, 1.0) for matrix in (self.errors, self.p_values, self.q_values))
        return Calls(among(self.edges, tested, False), among(self.effects, tested, 0.0), *ones)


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


def _q_values(p_values: Matrix) -> Matrix:
    """Benjamini and Hochberg's adjustment over all ordered pairs."""
    from scipy.stats import false_discovery_control

    n = len(p_values)
    return square(false_discovery_control(np.minimum(p_values[~np.eye(n, dtype=bool)], 1)), n, 1.0)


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
) -> Calls:
    """Call j an ancestor of i if `C[j, i]` is beyond the margin, strongest first and without cycles.

    correction: what the noise that grows in responders took off each statistic.
    """
    n = len(allowed)
    effects, errors = square(statistics, n), square(_errors(spread), n, 1.0)
    margin = misfit_margin(statistics, allowed) + CORRECTION_DOUBT * np.abs(square(correction, n))
    p_values = np.where(allowed, beyond(effects, errors, margin, square(spread.freedom, n, 1.0)), 1.0)
    q_values = _q_values(p_values)
    found = q_values <= fdr
    # Evidence of like size for both directions fits no acyclic graph.
    contested = found.T & (2 * np.abs(effects.T) > np.abs(effects))
    edges = select_acyclic(found & ~contested, np.abs(effects) / errors)
    return Calls(edges, effects, errors, p_values, q_values)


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


def constraint_step(statistics: Vector, spread: Uncertainty, weight: Matrix, calls: Calls) -> Vector:
    """The change of the model's parameters that makes them agree with the direct effects, to first order."""
    return -spread.cross @ weight @ _residual_and_slopes(statistics, calls.effects, calls.edges)[0]


def _pruned(direct: Matrix, covariance: Matrix, graph: Mask) -> Mask:
    """Drop the least significant edge, condition the others on its being zero, and repeat."""
    estimate, kept = direct[graph], np.ones(graph.sum(), bool)
    while kept.any():
        z = np.abs(estimate[kept]) / np.sqrt(np.diag(covariance)[kept])
        if z.min() > PRUNING_Z:
            break
        weakest = np.flatnonzero(kept)[z.argmin()]
        gain = covariance[weakest] / covariance[weakest, weakest]
        estimate, covariance = (
            estimate - gain * estimate[weakest],
            covariance - np.outer(gain, covariance[weakest]),
        )
        kept[weakest] = False
    pruned = graph.copy()
    pruned[graph] = kept
    return pruned


def distance_weight(statistics: Vector, spread: Uncertainty, n: int) -> Matrix:
    """The statistics' inverse covariance; zero for the overlaps if the data deny that they vanish."""
    changes = n * (n - 1)
    if not overlapping(statistics, spread, n).any():
        return np.linalg.pinv(spread.nominal, hermitian=True)
    weight = np.linalg.pinv(spread.nominal[:changes, :changes], hermitian=True)
    return np.pad(weight, (0, len(statistics) - changes))


def call_direct(
    statistics: Vector, spread: Uncertainty, weight: Matrix, ancestors: Calls, allowed: Mask, fdr: float
) -> Calls:
    """Under hard interventions, test the direct effects along the order that the ancestors give."""
    n = len(allowed)
    evidence = np.abs(ancestors.effects) / ancestors.errors
    graph = select_acyclic(~np.eye(n, dtype=bool), evidence + evidence.max() * ancestors.edges)
    direct = fit_direct(statistics, weight, graph)
    slopes = _residual_and_slopes(statistics, direct, graph)[1]
    graph = _pruned(direct, np.linalg.inv(slopes.T @ weight @ slopes), graph)

    direct = fit_direct(statistics, weight, graph)
    slopes = _residual_and_slopes(statistics, direct, graph)[1]
    solution = np.linalg.solve(slopes.T @ weight @ slopes, slopes.T @ weight)
    errors = np.ones((n, n))
    errors[graph] = np.sqrt(
        np.maximum(*[(solution @ v * solution).sum(axis=1) for v in (spread.nominal, spread.robust)])
    )
    source_spread = np.linalg.norm(total_effects(direct), axis=0)[:, None]
    p_values = np.where(
        graph & allowed,
        beyond(
            direct, errors, misfit_margin(statistics, allowed) / source_spread, square(spread.freedom, n, 1.0)
        ),
        1.0,
    )
    q_values = _q_values(p_values)
    return Calls(q_values <= fdr, direct, errors, p_values, q_values)
