"""Read the responder model as causal effects, with the measurement noise taken out, and test them as edges.

Let `e` be the programs' own noises, so that the true state is `sum_i e_i a_i` plus nuisance. An
intervention on i makes `e_i` depend on its ancestors' noises, with coefficients `-C[:, i]`. A pure
shift gives `C = 0`. A hard intervention gives the total effects: the latents are `z = e (I + C)`.

Every (n, n) array is indexed [source, target]. Weights are in standard deviations of the own noises.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import expit, stdtr

from crl_core.arrays import Mask, Matrix, Vector
from crl_core.edges import EdgeKind, Edges
from crl_core.environments import Noise
from crl_core.graphs import complete_dag, select_acyclic, topological_order
from crl_core.inference.calling import TWO_ERRORS, by_conditioning, call_edges
from crl_core.inference.units import inflation
from crl_core.linalg import map_spectrum
from crl_core.responders.model import DIFFERENCE_STEP, Likelihood, Mechanisms

# No direction is taken to hold less signal than this share of its variance, so that the correction
# for noise cannot amplify sampling error more than tenfold.
MIN_RELIABILITY = 0.1
# A parameter is at most this many times less certain than a rough count of cells suggests.
MAX_INFLATION = 1e3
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


@dataclass(frozen=True)
class Ancestry:
    """What the mechanisms say of the programs. Both matrices are (programs, programs)."""

    change: Matrix  # C, [source, target], in units of the directions' length
    precision: Matrix  # of `e` in the controls; the theory makes it diagonal

    @property
    def spread(self) -> Vector:
        """The standard deviation of each program's own noise, given the others'."""
        return np.diag(self.precision) ** -0.5

    @property
    def overlap(self) -> Matrix:
        """The cosines between the programs' directions, in the metric of the controls' signal."""
        return self.precision * np.outer(self.spread, self.spread)

    def statistics(self, spread: Vector) -> Vector:
        """C per standard deviation `spread`, off the diagonal; then the overlaps above the diagonal."""
        n = len(spread)
        change = self.change * spread[:, None] / spread
        return np.r_[change[~np.eye(n, dtype=bool)], self.overlap[np.triu_indices(n, 1)]]


@dataclass(frozen=True)
class Evidence:
    """The `Ancestry.statistics` of n programs, with their covariances and that of the flat parameters."""

    n: int
    statistics: Vector
    nominal: Matrix  # from the information matrix
    robust: Matrix  # the sandwich, which also holds for cells that are not Gaussian
    freedom: Vector  # (statistics,): of their variances, which include that between guides and samples
    root: Matrix  # a square root of the parameters' covariance
    cross: Matrix  # (parameters, statistics)

    @property
    def errors(self) -> Vector:
        """The larger of the two standard errors: the sandwich alone runs low with few cells."""
        return np.sqrt(np.maximum(np.diag(self.nominal), np.diag(self.robust)))

    @property
    def overlapping(self) -> Mask:
        """The pairs whose directions are too alike for each perturbation to have hit one program only."""
        n, pairs = self.n, np.zeros((self.n, self.n), bool)
        p_values = beyond(self.statistics, self.errors, MAX_OVERLAP, self.freedom)
        pairs[np.triu_indices(n, 1)] = p_values[n * (n - 1) :] < MISFIT_LEVEL
        return pairs | pairs.T

    @cached_property
    def weight(self) -> Matrix:
        """The statistics' inverse covariance; zero for the overlaps if the data deny that they vanish."""
        used = self.n * (self.n - 1) if self.overlapping.any() else len(self.nominal)
        weight = np.linalg.pinv(self.nominal[:used, :used], hermitian=True)
        return np.pad(weight, (0, len(self.nominal) - used))


def signal_precision(model: Mechanisms, noise: Noise) -> Matrix:
    """The inverse covariance of the controls' true state, in whitened coordinates. Returns (k, k)."""
    shares = model.whitening @ noise.control @ model.whitening.T
    return map_spectrum(shares, lambda share: 1 / np.maximum(1 - share, MIN_RELIABILITY))


def read_ancestry(model: Mechanisms, likelihood: Likelihood, noise: Noise) -> Ancestry:
    """Regress each program's noise on the true state across it, in responders against controls.

    In responders `a . x` has covariance `-(h / (h . a) - a)` with the measured state. Without the
    noise's share that is `-v`, and with `P` the signal's precision and `P_i` the same across `a_i`,
    `C[j, i] = a_j' P_i v_i`.
    """
    axis, precise = model.axis, signal_precision(model, noise)
    responders = np.bincount(likelihood.node, likelihood.sizes * expit(model.log_odds))
    fraction = responders / np.bincount(likelihood.node, likelihood.sizes)
    extra = np.einsum("ikl,il->ik", noise.extra, axis @ model.whitening) @ model.whitening.T
    dependence = model.reading / model.gain[:, None] + extra / fraction[:, None]
    precision, pull = axis @ precise @ axis.T, axis @ precise @ dependence.T
    return Ancestry(pull - precision * np.diag(pull) / np.diag(precision), precision)


def weigh_evidence(model: Mechanisms, likelihood: Likelihood, noise: Noise) -> Evidence:
    """Carry the uncertainty of every parameter, the encoder's too, to the statistics (delta method)."""
    flat, errors = model.flat(), likelihood.rough_errors(model)
    information, axes = np.linalg.eigh(likelihood.curvature(model) * np.outer(errors, errors))
    root = errors[:, None] * axes / np.sqrt(np.maximum(np.abs(information), MAX_INFLATION**-2))

    spread = read_ancestry(model, likelihood, noise).spread

    def statistics(parameters: Vector) -> Vector:
        return read_ancestry(model.like(parameters), likelihood, noise).statistics(spread)

    steps, found = DIFFERENCE_STEP * errors, statistics(flat)
    slopes = (np.array([statistics(flat + step) for step in np.diag(steps)]) - found) / steps[:, None]
    half = root.T @ slopes
    cross = root @ half
    influences, data = likelihood.influences(model, cross), likelihood.data
    shared = inflation(data, lambda m: influences[data.environment == m])
    widened = np.sqrt(np.outer(shared.overall, shared.overall))
    nominal, robust = widened * (half.T @ half), widened * (influences.T @ influences)
    return Evidence(data.nodes, found, nominal, robust, shared.freedom, root, cross * np.sqrt(shared.overall))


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


def misfit_margin(statistics: Vector, allowed: Mask) -> float:
    """The root mean square of the allowed pairs' overlaps, or the least margin.

    The theory makes the overlaps zero, so they show how far a statistic strays in these very data.
    """
    n = len(allowed)
    overlaps = statistics[n * (n - 1) :][(allowed | allowed.T)[np.triu_indices(n, 1)]]
    return max(float(np.sqrt(overlaps @ overlaps / max(len(overlaps), 1))), MIN_MARGIN)


def call_ancestors(evidence: Evidence, correction: Vector, allowed: Mask, fdr: float) -> Edges:
    """Call j an ancestor of i if `C[j, i]` is beyond the margin, strongest first and without cycles.

    correction: what the noise that grows in responders took off each statistic.
    """
    n, statistics = evidence.n, evidence.statistics
    effects, errors = square(statistics, n), square(evidence.errors, n, 1.0)
    margin = misfit_margin(statistics, allowed) + CORRECTION_DOUBT * np.abs(square(correction, n))
    p_values = np.where(allowed, beyond(effects, errors, margin, square(evidence.freedom, n, 1.0)), 1.0)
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


def constraint_step(evidence: Evidence, edges: Edges) -> Vector:
    """The change of the model's parameters that makes them agree with the direct effects, to first order."""
    residual = _residual_and_slopes(evidence.statistics, edges.matrix("weight"), edges.graph)[0]
    return -evidence.cross @ evidence.weight @ residual


def call_direct(evidence: Evidence, ancestors: Edges, allowed: Mask, fdr: float) -> Edges:
    """Under hard interventions, test the direct effects along the order that the ancestors give."""
    n, statistics, weight = evidence.n, evidence.statistics, evidence.weight
    strength = np.abs(square(statistics, n)) / square(evidence.errors, n, 1.0)
    graph = select_acyclic(~np.eye(n, dtype=bool), strength + strength.max() * ancestors.graph)
    direct = fit_direct(statistics, weight, graph)
    slopes = _residual_and_slopes(statistics, direct, graph)[1]
    covariance = np.linalg.inv(slopes.T @ weight @ slopes)
    graph[graph] = by_conditioning(direct[graph], covariance, lambda _: TWO_ERRORS)[1]

    direct = fit_direct(statistics, weight, graph)
    slopes = _residual_and_slopes(statistics, direct, graph)[1]
    solution = np.linalg.solve(slopes.T @ weight @ slopes, slopes.T @ weight)
    errors = np.ones((n, n))
    errors[graph] = np.sqrt(
        np.maximum(*[(solution @ v * solution).sum(axis=1) for v in (evidence.nominal, evidence.robust)])
    )
    source_spread = np.linalg.norm(total_effects(direct), axis=0)[:, None]
    margin = misfit_margin(statistics, allowed) / source_spread
    p_values = beyond(direct, errors, margin, square(evidence.freedom, n, 1.0))
    return _called(np.where(graph & allowed, p_values, 1.0), direct, "direct", fdr)
