"""Tests of edges between learned latents.

A learned encoder leaves errors that do not shrink as fast as sampling error, so with enough samples a plain
test calls every pair. Each test here is therefore of whether a dependence exceeds a margin.
"""

from dataclasses import replace

import numpy as np

from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.edges import EdgeKind, Edges, typical_slope
from crl_core.environments import Environments
from crl_core.graphs import select_acyclic
from crl_core.inference.calling import ChiSquared, SourceTest, call_edges, latest_first
from crl_core.mechanisms.basis import adapted_smoother, dependence_probes
from crl_core.methods.gscale.checks import causal_order, heterogeneity

# Samples of one regression. Beyond these it is the margin that decides, not sampling.
TEST_SAMPLES = 40_000
# Half of the weakest edge that the authors' scripts allow, and about the most that a good fit's errors feign.
LEAST_MARGIN = 0.01


def direct_edges(latents: Environments, margin: float, fdr: float) -> Edges:
    """Test each node's predecessors where it is left alone, the latest first.

    margin: the share of a node's residual variance that a source must be seen to explain.
    """
    rng, order = np.random.default_rng(0), causal_order(latents)

    def prepare(target: int, _: Index) -> SourceTest:
        z = _left_alone(latents, target, rng)
        return lambda source, others: _covariance_measure(
            z[:, target], z[:, source], z[:, others], margin, rng
        )

    return latest_first(order, order, prepare, fdr)


def ancestral_edges(latents: Environments, margin: float, fdr: float) -> Edges:
    """Test whether intervening on one node changes the mean or spread of another: only a descendant's can.

    margin: the share of the source's own change that a leak between the latents could pass on.
    Of a pair's two directions, the one with the larger change is tested.
    """
    n = latents.nodes
    statistics, degrees, sizes = np.zeros((n, n)), np.zeros(n), np.zeros(n)
    for node in range(n):
        groups = [latents.samples(m) for m in latents.present if not m or latents.node[m - 1] == node]
        statistics[node] = heterogeneity(groups)
        degrees[node], sizes[node] = 2 * (len(groups) - 1), sum(map(len, groups))
    changes, feigned = statistics / sizes[:, None], LEAST_MARGIN * sizes + margin * np.diag(statistics)
    source, target = np.nonzero(changes > changes.T)
    tests = ChiSquared(statistics[source, target], degrees[source], feigned[source])
    edges = call_edges(n, np.c_[source, target], tests.p_value, fdr, tests.power)
    return replace(edges.having(called=select_acyclic(edges.graph, changes)), kind="ancestral")


def edge_weights(latents: Environments, edges: Mask, kind: EdgeKind) -> Matrix:
    """Each edge's typical slope, (n, n). It is also the refit for a resample.

    A direct edge's slope is taken where its target is left alone; an ancestor's where it is intervened on.
    """
    rng, weights = np.random.default_rng(0), np.zeros(edges.shape)
    if kind == "direct":
        for target in np.flatnonzero(edges.any(axis=0)):
            z, parents = _left_alone(latents, int(target), rng), np.flatnonzero(edges[:, target])
            weights[parents, target] = _slopes(z[:, parents], z[:, target], rng)
        return weights
    for source, target in np.argwhere(edges):
        z = _chosen(latents, np.r_[False, latents.node == source], rng)
        weights[source, target] = _slopes(z[:, [source]], z[:, target], rng)[0]
    return weights


def _left_alone(latents: Environments, node: int, rng: np.random.Generator) -> Matrix:
    return _chosen(latents, np.r_[True, latents.node != node], rng)


def _chosen(latents: Environments, environments: Mask, rng: np.random.Generator) -> Matrix:
    rows: Index = rng.permutation(np.flatnonzero(environments[latents.environment]))[:TEST_SAMPLES]
    return np.asarray(latents.values[rows], dtype=float)


def _covariance_measure(
    target: Vector, source: Vector, inputs: Matrix, margin: float, rng: np.random.Generator
) -> ChiSquared:
    """Shah and Peters' test of independence given `inputs`.

    Its statistic for each sample is about the share of the target's residual that the source explains.
    """
    smoother = adapted_smoother(inputs, target, rng)
    probes = dependence_probes(smoother.residual(source), inputs)[0]
    products = smoother.residual(probes) * smoother.residual(target)[:, None]
    score = products.sum(axis=0)
    return ChiSquared(
        score @ np.linalg.lstsq(products.T @ products, score)[0], len(score), margin * len(target)
    )


def _slopes(x: Matrix, y: Vector, rng: np.random.Generator) -> Vector:
    return typical_slope(adapted_smoother(x, y, rng).slopes(y))
