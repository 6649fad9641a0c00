"""Which clusters are cell types. Others are cuts through one population, or what a perturbation did to it.

Cells must be compared within types. Within other clusters real effects shrink, and false ones appear.
"""

import numpy as np
import pandas as pd
from scipy.sparse.csgraph import connected_components

from crl_core.arrays import Index, Matrix
from crl_core.preprocessing.normalisation import Block, dense, group_sums, uncapped
from crl_core.programs.checks import differ
from crlflow.data.vocabulary import CONTROL, MIN_CELLS, Screen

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


def cluster_types(screen: Screen, sampled: Index, sample: Block) -> dict[str, pd.Series]:
    """Each cell's type, under the name of the finest clustering that shows types; nothing if none does."""
    if not screen.groupings.clusters:
        return {}
    condition = screen.cells["condition"].iloc[sampled]
    group = pd.factorize(condition.mask(condition == CONTROL))[0] + 1
    values = _standardised(screen, sampled, sample)
    for name in reversed(screen.groupings.clusters):
        cluster, names = pd.factorize(_standing(screen.groupings.table[name].astype(str), screen, sampled))
        distance = _distances(values, cluster[sampled])
        for least in (APART, ALIKE):
            count, joined = connected_components(distance < least, directed=False)
            kind = joined[cluster]
            if count > 1 and (least == APART or _only_shares_change(values, group, kind[sampled])):
                spelt = pd.Series(names).groupby(joined).agg("+".join).to_numpy()
                return {name: pd.Series(spelt[kind], index=screen.cells.index)}
    return {}


def _standing(cluster: pd.Series, screen: Screen, sampled: Index) -> pd.Series:
    """Clusters that perturbations bring about, or too small to judge, join the controls' commonest."""
    counts = pd.crosstab(screen.cells["condition"].to_numpy(), cluster.to_numpy())
    shares = counts.div(counts.sum(axis=1), axis=0)
    induced = shares.loc[screen.singles].max() > INDUCED * shares.loc[CONTROL]
    small = cluster.iloc[sampled].value_counts().reindex(induced.index, fill_value=0) < 2 * MIN_CELLS
    return cluster.mask(cluster.isin(induced.index[induced | small]), shares.loc[CONTROL].idxmax())


def _standardised(screen: Screen, sampled: Index, sample: Block) -> Matrix:
    depth = screen.cells["depth"].to_numpy()[sampled]
    logged = uncapped(screen.tested_scale, sample.shape[1]).logged(sample, depth / np.median(depth))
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
    counts = pd.crosstab(group, kind).to_numpy()
    sizes, shares = counts.sum(axis=1), counts / counts.sum(axis=1, keepdims=True)
    changed = np.flatnonzero([differ(cells, counts[0]) for cells in counts])
    if not len(changed):
        return False
    centres = (
        group_sums(values[group == 0], kind[group == 0], counts.shape[1]) / np.maximum(counts[0], 1)[:, None]
    )
    between, residuals = (shares - shares[0])[changed] @ centres, values - centres[kind]
    within = (group_sums(residuals, group, len(sizes)) / sizes[:, None])[changed]
    spread = 1 / sizes[changed] + np.sum(shares[changed] ** 2 / np.maximum(counts[0], 1), axis=1)
    along = np.sum(within * between, axis=1) + np.sqrt(spread) * (residuals @ between.T).std(axis=0)
    is_still = np.sum(within**2, axis=1) < STILL * spread * residuals.var(axis=0).sum()
    return bool(np.mean(is_still & (along < CONTINUUM * np.sum(between**2, axis=1))) >= 0.5)
