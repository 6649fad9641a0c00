"""The refined fit for nonlinear mechanisms: choose an order, maximise the likelihood, test, refit."""

from dataclasses import replace

import numpy as np
from scipy.special import chdtrc

from crl_core.arrays import Index, Mask, Matrix, Stack
from crl_core.edges import Edges, typical_slope
from crl_core.environments import Environments
from crl_core.graphs import complete_dag, surrounding, topological_order
from crl_core.linalg import residual_row, unit_variance
from crl_core.mechanisms.likelihood import NonlinearLikelihood, graph_likelihood, node_mechanisms
from crl_core.mechanisms.newton import minimise
from crl_core.mechanisms.ordering import check_directions, sift
from crl_core.methods.lscale.linear import CHECK_LEVEL, Estimate
from crl_core.methods.lscale.misfit import departures
from crl_core.methods.lscale.nonlinear_edges import FullFit, Solution, find_edges
from crl_core.methods.lscale.peeling import peel_scores, unchanged_directions
from crl_core.progress import report

# Samples of each environment: for the search, which only has to come near, for checks, and for the result.
SEARCH_SAMPLES, MIDDLE_SAMPLES, FINAL_SAMPLES = 4000, 16_000, 50_000
# In nats. Newton's last step is still taken, and leaves far less than it promised.
TOLERANCE = 5.0
STEPS, SWEEPS = 15, 3
# Rounds of testing the edges and trying them reversed. One is usual, and two if some edge was turned.
ATTEMPTS = 3
# Hidden variables are put first only if that gains this many nats a sample, as one weak edge would.
CONFOUNDING_GAIN = 0.01
# With non-Gaussian noise, the encoder's sampling error also looks like a bend. Halving leaves room for it.
BEND_ALLOWANCE = 2.0


def fit_nonlinear(
    data: Environments,
    correlations: Stack,
    hard: bool,
    fdr: float,
    inflation: float,
    rng: np.random.Generator,
) -> Estimate | None:
    """None if no mechanism bends, since a linear fit then identifies the graph by other means.

    data: whitened on the observational environment. correlations: (n, d, d), of each node's scores.
    inflation: what shared guides and samples multiply a statistic's variance by.
    """
    n, data, few = data.nodes, data.capped(FINAL_SAMPLES, rng), data.capped(SEARCH_SAMPLES, rng)
    report("refining", 0, 2)
    order, encoder = _search(few, correlations, hard, rng)
    report("refining", 1, 2)
    samples = [few, data.capped(MIDDLE_SAMPLES, rng), data]

    def test_edges(order: Index, dense: Solution) -> tuple[Edges, FullFit]:
        full = FullFit.of(order, dense, data.capped(MIDDLE_SAMPLES, rng), hard, rng)
        return find_edges(data, few, full, hard, fdr, inflation, rng), full

    for attempt in range(ATTEMPTS):
        graph = complete_dag(order)
        dense = _solve(data, graph, _unmix(few, encoder, graph) if attempt else encoder, hard, rng)
        if not _bends(dense.likelihood, dense.encoder, inflation):
            report("refining", 2, 2)
            return None
        tests, full = test_edges(order, dense)
        graph[:n, :n] = tests.graph
        encoder = full.encoder
        if not hard:
            encoder = _solve(few, graph, _sparsest_encoder(full, graph), hard, rng).encoder
        sparse = _solve(data, graph, encoder, hard, rng)
        directions = check_directions(samples, graph, sparse.encoder, hard, rng)
        if not directions.changed:
            break
        order, encoder = directions.order, directions.encoder
    others = []
    for turned, rows in directions.rivals + [(order, encoder)] * directions.changed:
        rival = _solve(data, complete_dag(turned), _unmix(few, rows, complete_dag(turned)), hard, rng)
        others.append(test_edges(turned, rival)[0].graph)
    report("refining", 2, 2)
    encoder = _unmix(data, sparse.encoder, surrounding(graph) & (not hard))
    return Estimate(
        encoder=encoder[:n],
        tests=tests.having(weight=_slopes(few, graph, encoder, rng)),
        nonlinear=True,
        confounded=bool(order[0] >= n),
        departures=departures(_residuals(data, dense), data.counts / inflation),
        converged=dense.converged,
        refitted=sparse.converged,
        doubtful=tests.graph & ~np.all(others, axis=0),
    )


def stays_linear(data: Environments, linear: Estimate, inflation: float, rng: np.random.Generator) -> bool:
    """Whether a linear fit leaves nothing to bend, as when only the noise is not Gaussian."""
    latents, identity = data.project(linear.encoder).capped(FINAL_SAMPLES, rng), np.eye(data.nodes)
    graph = complete_dag(topological_order(linear.tests.graph))
    return not _bends(graph_likelihood(latents, graph, identity, False, rng), identity, inflation)


def _slopes(data: Environments, graph: Mask, encoder: Matrix, rng: np.random.Generator) -> Matrix:
    """Each edge's typical slope where its target is left alone."""
    weights = np.zeros(graph.shape)
    for node, parents in enumerate(graph.T):
        mechanism = node_mechanisms(data, node, np.flatnonzero(parents), encoder, True, rng)[0]
        slopes = -mechanism.slopes(encoder, mechanism.regress(encoder).coefficients)[:, parents]
        weights[parents, node] = typical_slope(slopes)
    return weights


def _search(
    few: Environments, correlations: Stack, hard: bool, rng: np.random.Generator
) -> tuple[Index, Matrix]:
    """The order of all d latents, and their encoder, from the best start, mended by sifting."""

    def solve(graph: Mask, rows: Matrix) -> Solution:
        return _solve(few, graph, _unmix(few, rows, graph), hard, rng)

    hidden, (order, rows) = np.arange(few.nodes, few.values.shape[1]), peel_scores(correlations)
    starts = [(np.r_[order, hidden], rows, 0.0)]
    if len(hidden):
        order, rows = peel_scores(correlations, unchanged_directions(few.moments(), few.node))
        starts.append((np.r_[hidden, order], rows, CONFOUNDING_GAIN * len(few.values)))
    ends = []
    for order, rows, handicap in starts:
        optimum = solve(complete_dag(order), rows)
        ends.append((optimum.loss + handicap, order, optimum.encoder))
    _, order, encoder = min(ends, key=lambda end: end[0])
    return sift(few, order, encoder, hard, lambda graph, rows: solve(graph, rows).encoder, SWEEPS, rng)


def _solve(
    data: Environments, graph: Mask, encoder: Matrix, hard: bool, rng: np.random.Generator
) -> Solution:
    """Maximise over what the model identifies: without a hard intervention, not surrounding parents."""
    hidden = np.arange(len(graph)) >= data.nodes
    open_mixing = surrounding(graph).T & (hidden | (not hard))[:, None]
    free = ~(np.eye(len(graph), dtype=bool) | open_mixing | np.outer(hidden, hidden))
    return minimise(graph_likelihood(data, graph, encoder, hard, rng), encoder, free, TOLERANCE, STEPS)


def _unmix(data: Environments, encoder: Matrix, graph: Mask) -> Matrix:
    """Make each node uncorrelated with its parents in `graph` where it is intervened on, at unit variance."""
    moments, change = data.moments().project(encoder), np.eye(len(encoder))
    for node in range(data.nodes):
        change[node] = residual_row(moments.pool(np.r_[False, data.node == node])[2], node, graph[:, node])
    return unit_variance(change, moments.covariances[0]) @ encoder


def _sparsest_encoder(full: FullFit, graph: Mask) -> Matrix:
    """The encoder under which moving one latent disturbs only its children's mechanisms (Algorithm 2)."""
    later, decoder = complete_dag(full.order), np.eye(len(graph))
    for source, movable in enumerate(later & ~surrounding(graph)):
        form = full.sensitivities[later[source] & ~graph[source]].sum(axis=0)
        decoder[:, source] = residual_row(form, source, movable)
    return np.linalg.solve(decoder, full.encoder)


def _bends(likelihood: NonlinearLikelihood, encoder: Matrix, inflation: float) -> bool:
    """The Wald test that some ridge has a coefficient."""
    statistic, degrees = 0.0, 0
    for mechanism, fit in zip(likelihood.mechanisms, likelihood.regressions(encoder), strict=True):
        ridges = (np.linalg.cholesky(fit.gram).T @ fit.coefficients)[1 + len(mechanism.parents) :]
        statistic += len(mechanism.samples) * float(ridges @ ridges) / fit.squares
        degrees += len(ridges)
    return bool(degrees and chdtrc(degrees, statistic / (BEND_ALLOWANCE * inflation)) < CHECK_LEVEL)


def _residuals(data: Environments, solution: Solution) -> Environments:
    """Each sample's residuals (cells, d) from the mechanisms of its environment."""
    likelihood, encoder, values = solution.likelihood, solution.encoder, np.zeros(data.values.shape)
    fits = zip(likelihood.mechanisms, likelihood.regressions(encoder), strict=True)
    for node, column in enumerate(values.T):
        regime = data.environment * np.r_[False, data.node == node][data.environment]
        for m, (mechanism, fit) in zip(np.unique(regime), fits, strict=False):
            chunks = mechanism.chunks(encoder)
            column[regime == m] = np.concatenate([z[:, node] - f @ fit.coefficients for z, f in chunks])
    return replace(data, values=values)
