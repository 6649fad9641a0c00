"""The refined fit for linear Gaussian mechanisms: peel, maximise the likelihood, test, refit."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import null_space
from scipy.special import chdtrc, chdtri

from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.edges import Edges
from crl_core.environments import Environments, Moments
from crl_core.graphs import closure, complete_dag, topological_order
from crl_core.inference.calling import DIRECTIONS, ChiSquared, by_conditioning, call_edges
from crl_core.mechanisms.newton import Optimum, minimise
from crl_core.methods.lscale.linear_likelihood import LinearLikelihood, linear_likelihood
from crl_core.methods.lscale.misfit import departures
from crl_core.methods.lscale.peeling import Peeling, peel_moments, unchanged_directions

# The level of every check of the model. Strict, since each one that fires weakens or qualifies the result.
CHECK_LEVEL = 1e-4
# An edge's direction is in doubt if its target's deviance was within this factor of its source's.
DOUBT = 3.0
# Orders tried again: this over n^2, and at least one. That bounds their cost as fits grow slower.
RETRY_BUDGET = 500

Solution = Optimum[LinearLikelihood]
# The fits in every order that was tried, the best first.
Ranking = list[Solution]


@dataclass(frozen=True)
class Estimate:
    """What one of LSCALE-I's algorithms found, before it is put into words.

    encoder: (n, d). tests: with weights only where those are the slopes of nonlinear mechanisms.
    confounded: a hidden variable drives some node.
    departures: (n,), where the data contradict the model; see `misfit.departures`.
    converged, refitted: whether the fit that was tested did, and the one on the called graph.
    doubtful: (n, n), the edges that some order which fits about as well does not call.
    """

    encoder: Matrix
    tests: Edges
    nonlinear: bool = False
    confounded: bool = False
    departures: Vector | float = 0.0
    converged: bool = True
    refitted: bool = True
    doubtful: Mask | bool = False

    @property
    def misfit(self) -> bool:
        return bool(np.any(self.departures))


def fit_linear(data: Environments, moments: Moments, hard: bool, fdr: float, rank: int) -> Estimate:
    """data: whitened on the observational environment. moments: its own, with the counts that it is worth.

    rank: of the data. If the moments' directions were picked from more, the checks count them all.
    """
    n, node, size = data.nodes, data.node, moments.means.shape[1]
    ranking = _ordered(moments, node, hard, fdr, rank)
    if size > n and misfit(moments, ranking[0], rank) < CHECK_LEVEL:
        ranking = _allow_hidden_causes(moments, node, ranking, hard, fdr, rank)
    full, *rivals = (fit for fit in ranking if fit.loss - ranking[0].loss < -np.log(fdr))
    tests, graph = _test_edges(full, n, fdr), full.likelihood.graph.copy()
    graph[:n, :n] = tests.graph if hard else closure(tests.graph)
    sparse = solve(moments, node, graph, full.encoder, hard)
    others = [_test_edges(rival, n, fdr).graph for rival in rivals]
    # Hidden directions were picked for how much they change, so they count only if all directions do.
    checked = size if misfit(moments, full, rank) < CHECK_LEVEL else n
    return Estimate(
        encoder=causal_rows(sparse, n),
        tests=tests,
        confounded=bool(graph[n:, :n].any()),
        departures=departures(_residuals(data, full).project(np.eye(checked, size)), moments.counts),
        converged=full.converged,
        refitted=sparse.converged,
        doubtful=tests.graph & ~np.all([edges if hard else closure(edges) for edges in others], axis=0),
    )


def refit_linear(
    moments: Moments, node: Index, guess: Matrix, edges: Mask, hard: bool, confounded: bool
) -> Matrix:
    """The encoder (n, d) on a given graph, from a `guess` at it."""
    rows, order = np.vstack([guess, null_space(guess).T]), topological_order(edges)
    if not hard:
        rows[order] = np.linalg.solve(np.linalg.cholesky(guess[order] @ guess[order].T), guess[order])
    graph = with_hidden(edges if hard else closure(edges), len(rows), confounded)
    return causal_rows(solve(moments, node, graph, rows, hard), len(guess))


def only_shifts(moments: Moments, rank: int) -> bool:
    """Whether one covariance fits every environment (Box's test)."""
    degrees = (len(moments.counts) - 1) * rank * (rank + 1) / 2
    pooled = np.average(moments.covariances, axis=0, weights=moments.counts)
    deviance = moments.counts @ (np.linalg.slogdet(pooled)[1] - np.linalg.slogdet(moments.covariances)[1])
    return bool(chdtrc(degrees, deviance * _bartlett(moments)) > CHECK_LEVEL)


def solve(moments: Moments, node: Index, graph: Mask, encoder: Matrix, hard: bool) -> Solution:
    """Maximise the likelihood from `encoder` (d, d). Scales, and mixing among hidden rows, change nothing."""
    hidden = np.arange(len(graph)) > node.max()
    free = ~np.eye(len(graph), dtype=bool) & ~np.outer(hidden, hidden)
    return minimise(linear_likelihood(moments, node, graph, hard), encoder, free)


def with_hidden(graph: Mask, size: int, confounded: bool) -> Mask:
    """Extend a graph on n nodes to `size`, with hidden variables that may depend on each other."""
    n = len(graph)
    extended = np.triu(np.ones((size, size), dtype=bool), k=1)
    extended[:n, :n], extended[:n, n:], extended[n:, :n] = graph, False, confounded
    return extended


def causal_rows(solution: Solution, n: int) -> Matrix:
    """Each node's row (n, d): what is independent of its ancestors in its largest environment."""
    likelihood, encoder = solution.likelihood, solution.encoder
    by_size = len(encoder) + np.argsort(-likelihood.counts[len(encoder) :], kind="stable")
    largest = by_size[np.unique(likelihood.nodes[by_size], return_index=True)[1][:n]]
    return likelihood.regressions(encoder).residuals[largest] @ encoder


def misfit(moments: Moments, solution: Solution, rank: int) -> float:
    """The likelihood-ratio test against a free Gaussian for each environment."""
    environments, size = moments.means.shape
    likelihood = solution.likelihood
    saturated = moments.counts @ np.linalg.slogdet(moments.covariances)[1] / 2
    parameters = solution.free.sum() + likelihood.parents.sum() + 2 * len(likelihood.nodes)
    degrees = (size * (size + 3) + (environments - 1) * rank * (rank + 3)) / 2 - parameters
    deviance = 2 * (solution.loss - saturated) * _bartlett(moments)
    return float(chdtrc(degrees, max(deviance, 0))) if degrees > 0 else 1.0


def _bartlett(moments: Moments) -> float:
    """Shrinks a deviance by a little more than few samples inflate it."""
    return max(float(1 - (moments.means.shape[1] + 3) / (2 * moments.counts.min())), 0.5)


def _residuals(data: Environments, solution: Solution) -> Environments:
    """Each sample's residuals (cells, d) from the mechanisms of its environment."""
    encoder = solution.encoder
    rows = solution.likelihood.regressions(encoder).residuals @ encoder
    values = data.values @ rows[: len(encoder)].T
    for m, (node, row) in enumerate(zip(data.node, rows[len(encoder) :], strict=True), 1):
        values[data.environment == m, node] = data.samples(m) @ row
    return replace(data, values=values)


def _ordered(
    moments: Moments, node: Index, hard: bool, fdr: float, rank: int, upstream: Matrix | None = None
) -> Ranking:
    """Peel and fit, then reverse each doubtful edge if the whole likelihood prefers that.

    Peeling sees one environment at a time, so it can take a weakly driven child for a root.
    upstream: see `peel_moments`.
    """
    n, peeling, confounded = int(node.max()) + 1, peel_moments(moments, node, upstream), upstream is not None
    best, rivals = _from_start(moments, node, peeling, hard, confounded), []
    edges, (tried, before) = _test_edges(best, n, fdr).graph, np.zeros((2, n, n), dtype=bool)
    for _ in range(max(RETRY_BUDGET // n**2, 1)):
        margins = np.where(edges & ~tried & ~closure(before), peeling.margins, np.inf)
        if margins.min() >= (np.inf if misfit(moments, best, rank) < CHECK_LEVEL else DOUBT):
            break
        source, target = divmod(int(margins.argmin()), n)
        wanted = before.copy()
        tried[source, target] = wanted[target, source] = True
        again = peel_moments(moments, node, upstream, wanted)
        rival = _from_start(moments, node, again, hard, confounded)
        if rival.loss < best.loss:
            best, rival, peeling, before = rival, best, again, wanted
            edges = _test_edges(best, n, fdr).graph
        rivals.append(rival)
    return _ranked([best, *rivals])


def _from_start(moments: Moments, node: Index, start: Peeling, hard: bool, confounded: bool) -> Solution:
    """Fit with every edge that the order allows. For hard interventions, unmix the noises first."""
    graph, rows = with_hidden(complete_dag(start.order), len(start.rows), confounded), start.rows.copy()
    if hard:
        noises = linear_likelihood(moments, node, graph, hard=False)
        first = len(rows) + np.unique(node, return_index=True)[1]
        rows[: len(first)] = noises.regressions(rows).residuals[first] @ rows
    return solve(moments, node, graph, rows, hard)


def _allow_hidden_causes(
    moments: Moments, node: Index, closed: Ranking, hard: bool, fdr: float, rank: int
) -> Ranking:
    """Let hidden variables drive the nodes, and keep that model if it fits significantly better."""
    n, old, size = int(node.max()) + 1, closed[0], moments.means.shape[1]
    opened = with_hidden(old.likelihood.graph[:n, :n], size, confounded=True)
    fits = _ordered(moments, node, hard, fdr, rank, unchanged_directions(moments, node))
    fits = _ranked([*fits, solve(moments, node, opened, old.encoder, hard)])
    added = (fits[0].likelihood.parents.sum() - old.likelihood.parents.sum()) * (rank - n) / (size - n)
    gain = max(old.loss - fits[0].loss, 0)
    return fits if chdtrc(added, 2 * gain) < CHECK_LEVEL else closed


def _ranked(fits: list[Solution]) -> Ranking:
    return sorted(fits, key=lambda fit: fit.loss)


def _test_edges(solution: Solution, n: int, fdr: float) -> Edges:
    """Wald tests, each kept while it passes its Benjamini-Hochberg bar. Absent edges pin down the encoder."""
    likelihood = solution.likelihood
    estimates, covariance = likelihood.coefficients(solution.encoder, solution.free, solution.covariance())
    mechanism, source = np.nonzero(likelihood.parents)
    pairs = np.c_[source, likelihood.nodes[mechanism]]
    tested = (pairs < n).all(axis=1)
    statistics, _ = by_conditioning(
        estimates[tested],
        covariance[np.ix_(tested, tested)],
        lambda left: chdtri(1, fdr * left / (DIRECTIONS * tested.sum())),
    )
    # Wallace's approximation turns a regression's t statistic into a normal one.
    samples, inputs = likelihood.counts[mechanism[tested]], likelihood.parents.sum(axis=1)[mechanism[tested]]
    tests = ChiSquared(np.maximum(samples - inputs - 1.5, 0) * np.log1p(statistics / samples))
    return call_edges(n, pairs[tested], tests.p_value, fdr, tests.power)
