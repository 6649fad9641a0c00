"""Which clusters are cell types. Others are cuts through one population, or what a perturbation did to it.

Cells must be compared within types. Within other clusters real effects shrink, and false ones appear.
"""

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.special import chdtrc

from crl_core.arrays import Block, Index, Matrix, Vector
from crl_core.layout import MIN_CELLS, Layout, cross_table
from crl_core.preprocessing.assay import Assay
from crl_core.preprocessing.normalisation import dense, group_means, group_sums, uncapped

# A cluster that is this many times as common under a perturbation as among the controls is its doing.
INDUCED = 20
# In standard deviations within them, the halves of a normal distribution lie 2.7 apart and those of a
# uniform one 3.5. Clusters beyond APART have a gap between them, and those within ALIKE hardly differ.
APART, ALIKE = 4.0, 1.0
# A type differs in many genes. A cluster that only this many set apart may be those genes' dropouts.
FEW_GENES = 5
# Cells that move along a continuum also move within its clusters, by about half as much as between them.
CONTINUUM = 0.3
# Or they move within the clusters in other genes, by more than this multiple of what chance gives.
STILL = 1.5
# The most variable genes, in which all this is judged.
MOST_GENES = 2000
# About one false difference in a thousand.
DIFFERENT_P = 1e-3


def cluster_types(
    layout: Layout, assay: Assay, clusters: dict[str, Index], sampled: Index, sample: Block
) -> dict[str, Index]:
    """Each cell's type, under the name of the finest clustering that shows types; nothing if none does."""
    if not clusters:
        return {}
    group = np.unique(layout.code[sampled], return_inverse=True)[1]
    values = _variable_genes(assay, sampled, sample)
    for name in reversed(clusters):
        cluster = _standing(clusters[name], layout, sampled)
        distance = _distances(values, cluster[sampled])
        for least in (APART, ALIKE):
            count, joined = connected_components(distance < least, directed=False)
            kind = joined[cluster]
            if count > 1 and (least == APART or _only_shares_change(values, group, kind[sampled])):
                return {name: kind}
    return {}


def differ(cells: Vector, controls: Vector) -> bool:
    """Whether two sets of counts have different shares, by Pearson's test."""
    table = np.array([cells, controls])[:, cells + controls > 0]
    expected = np.outer(table.sum(axis=1), table.sum(axis=0)) / table.sum()
    return bool(chdtrc(table.shape[1] - 1, np.sum((table - expected) ** 2 / expected)) < DIFFERENT_P)


def _standing(cluster: Index, layout: Layout, sampled: Index) -> Index:
    """Clusters that perturbations bring about, or too small to judge, join the controls' commonest."""
    counts = cross_table(layout.code, cluster)
    shares = counts / counts.sum(axis=1, keepdims=True)
    induced = shares[1:].max(axis=0, initial=0) > INDUCED * shares[0]
    small = np.bincount(cluster[sampled], minlength=len(induced)) < 2 * MIN_CELLS
    joined = np.where((induced | small)[cluster], shares[0].argmax(), cluster)
    return np.unique(joined, return_inverse=True)[1]


def _variable_genes(assay: Assay, sampled: Index, sample: Block) -> Matrix:
    depth = assay.depth[sampled]
    logged = uncapped(assay.scale, sample.shape[1]).logged(sample, depth / np.median(depth))
    spread = np.ravel((logged * logged).mean(axis=0)) - np.ravel(logged.mean(axis=0)) ** 2
    genes = np.argsort(-spread, kind="stable")[: min(MOST_GENES, np.count_nonzero(spread > 0))]
    return dense(logged[:, genes]) / np.sqrt(spread[genes])


def _distances(values: Matrix, cluster: Index) -> Matrix:
    """How far apart each two clusters are. Half of the cells give the direction, and the others measure."""
    halves = [(values[cluster == k][::2], values[cluster == k][1::2]) for k in range(cluster.max() + 1)]
    centres, distance = [half.mean(axis=0) for half, _ in halves], np.zeros((len(halves), len(halves)))
    for first, second in zip(*np.triu_indices(len(halves), 1), strict=True):
        direction = centres[first] - centres[second]
        direction[np.argsort(-np.abs(direction))[: min(FEW_GENES, len(direction) // 4)]] = 0
        one, other = halves[first][1] @ direction, halves[second][1] @ direction
        spread = np.sqrt((one.var() + other.var()) / 2) + np.finfo(np.float32).tiny
        distance[first, second] = distance[second, first] = (one.mean() - other.mean()) / spread
    return distance


def _only_shares_change(values: Matrix, group: Index, kind: Index) -> bool:
    """Whether the perturbations that move cells between kinds do nothing within them. Group 0: controls."""
    counts = cross_table(group, kind)
    sizes, shares = counts.sum(axis=1), counts / counts.sum(axis=1, keepdims=True)
    changed = np.flatnonzero([differ(cells, counts[0]) for cells in counts])
    if not len(changed):
        return False
    of_controls = np.where(group == 0, kind, -1)
    centres = group_sums(values, of_controls, counts.shape[1]) / np.maximum(counts[0], 1)[:, None]
    between, residuals = (shares - shares[0])[changed] @ centres, values - centres[kind]
    within = group_means(residuals, group)[changed]
    spread = 1 / sizes[changed] + np.sum(shares[changed] ** 2 / np.maximum(counts[0], 1), axis=1)
    along = np.sum(within * between, axis=1) + np.sqrt(spread) * (residuals @ between.T).std(axis=0)
    is_still = np.sum(within**2, axis=1) < STILL * spread * residuals.var(axis=0).sum()
    return bool(np.mean(is_still & (along < CONTINUUM * np.sum(between**2, axis=1))) >= 0.5)
