"""Tests of edges between learned latents.

A learned encoder leaves errors that do not shrink as fast as sampling error, so with enough samples a plain
test calls every pair. Each test here is therefore of whether a dependence exceeds a margin.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import chdtri
from scipy.stats import ncx2

from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.environments import Environments
from crl_core.fits import EdgeKind
from crl_core.graphs import select_acyclic
from crl_core.inference.calling import EdgeTests, call_edges
from crl_core.methods.gscale.checks import heterogeneity
from crl_core.methods.gscale.order import causal_order
from crl_core.methods.gscale.smoother import Smoother
from crl_core.methods.lscale.nonlinear_edges import dependence_probes

# Samples of one regression. Beyond these it is the margin that decides, not sampling.
TEST_SAMPLES = 40_000
# Half of the weakest edge that the authors' scripts allow, and about the most that a good fit's errors feign.
LEAST_MARGIN = 0.01


def direct_edges(latents: Environments, margin: float, fdr: float) -> EdgeTests:
    """Test each node's predecessors where it is left alone, the latest first, dropping those that fail.

    margin: the share of a node's residual variance that a source must be seen to explain.
    """
    rng, order = np.random.default_rng(0), causal_order(latents)
    pairs, p_values = [], []
    for position, target in enumerate(order):
        z, inputs = _left_alone(latents, target, rng), order[:position]
        for source in inputs[::-1]:
            others = inputs[inputs != source]
            statistic, degrees = _covariance_measure(z[:, target], z[:, source], z[:, others], rng)
            pairs.append((source, target))
            p_values.append(ncx2.sf(statistic, degrees, margin * len(z)))
            if p_values[-1] > fdr:
                inputs = others
    return _called(latents.nodes, pairs, p_values, fdr)


def ancestral_edges(latents: Environments, margin: float, fdr: float) -> EdgeTests:
    """Test whether intervening on one node changes the mean or spread of another: only a descendant's can.

    margin: the share of the source's own change that a leak between the latents could pass on.
    Of a pair's two directions, the one with the larger change is tested.
    """
    n = latents.nodes
    p_values, changes = np.ones((n, n)), np.zeros((n, n))
    for source in range(n):
        groups = [latents.samples(m) for m in latents.present if not m or latents.node[m - 1] == source]
        statistics, size = heterogeneity(groups), sum(map(len, groups))
        feigned = LEAST_MARGIN * size + margin * statistics[source]
        p_values[source] = ncx2.sf(statistics, 2 * (len(groups) - 1), feigned)
        changes[source] = statistics / size
    pairs = np.argwhere(changes > changes.T)
    tests = _called(n, pairs, p_values[tuple(pairs.T)], fdr)
    return replace(tests, edges=select_acyclic(tests.edges, changes))


def edge_weights(latents: Environments, edges: Mask, kind: EdgeKind) -> Matrix:
    """Each edge's root mean square slope, signed as its mean, (n, n). It is also the refit for a resample.

    A direct edge's slope is taken where its target is left alone; an ancestor's where it is intervened on.
    """
    rng, weights = np.random.default_rng(0), np.zeros(edges.shape)
    if kind == "direct":
        for target in np.flatnonzero(edges.any(axis=0)):
            z = _left_alone(latents, int(target), rng)
            weights[edges[:, target], target] = _slopes(
                z[:, np.flatnonzero(edges[:, target])], z[:, target], rng
            )
        return weights
    for source, target in np.argwhere(edges):
        z = _chosen(latents, np.r_[False, latents.node == source], rng)
        weights[source, target] = _slopes(z[:, [source]], z[:, target], rng)[0]
    return weights


def _called(nodes: int, pairs: ArrayLike, p_values: ArrayLike, fdr: float) -> EdgeTests:
    """`call_edges` on the statistics of one degree of freedom that have these p-values."""
    statistics = chdtri(1, np.maximum(p_values, np.finfo(float).tiny))
    index = np.array(pairs, dtype=int).reshape(-1, 2)
    return call_edges(nodes, index, statistics, np.ones(len(index)), fdr)


def _left_alone(latents: Environments, node: int, rng: np.random.Generator) -> Matrix:
    return _chosen(latents, np.r_[True, latents.node != node], rng)


def _chosen(latents: Environments, environments: Mask, rng: np.random.Generator) -> Matrix:
    rows: Index = rng.permutation(np.flatnonzero(environments[latents.environment]))[:TEST_SAMPLES]
    return np.asarray(latents.values[rows], dtype=float)


def _covariance_measure(
    target: Vector, source: Vector, inputs: Matrix, rng: np.random.Generator
) -> tuple[float, int]:
    """Shah and Peters' statistic for independence given `inputs`, and its degrees of freedom.

    Over the number of samples, it is about the share of the target's residual that the source explains.
    """
    smoother = Smoother(inputs, target, rng)
    probes = dependence_probes(smoother.residual(source), inputs)[0]
    products = smoother.residual(probes) * smoother.residual(target)[:, None]
    score = products.sum(axis=0)
    return float(score @ np.linalg.lstsq(products.T @ products, score)[0]), len(score)


def _slopes(x: Matrix, y: Vector, rng: np.random.Generator) -> Vector:
    slopes = Smoother(x, y, rng).slopes(y)
    return np.copysign(np.sqrt((slopes**2).mean(axis=0)), slopes.mean(axis=0))
