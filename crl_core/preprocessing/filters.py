"""Which cells go into the analysis, why the others do not, and which clusters are cell types.

Cells must be compared within types. Other clusters are cuts through one population, or what a perturbation
did to it. Within those real effects shrink, and false ones appear.
"""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.special import chdtrc

from crl_core.arrays import Block, Index, Mask, Matrix, Vector
from crl_core.errors import InputError
from crl_core.layout import CONTROL, MIN_CELLS, Layout, cells_by, cross_table
from crl_core.preprocessing.assay import Assay
from crl_core.preprocessing.normalisation import dense, group_means, group_sums, uncapped
from crl_core.preprocessing.strata import (
    CULTURES,
    GUIDES,
    CellGroups,
    find_units,
    is_replicated,
    lacks_controls,
    stratify,
)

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
# Barcodes this far below their batch's median depth are mostly debris and ambient RNA.
LOW_DEPTH_SHARE = 0.1
# The customary limit for dying cells. Some cell lines and panels lie above it, hence twice the median.
MITO_LIMIT = 0.2
# The default filters take a few percent of a screen. A loss of this share selects among a label's cells.
HEAVY_LOSS = 0.25
UNMATCHED = (
    "What the perturbations do cannot be told from that difference, so the design needs controls or "
    "replicates there. If you know it to be harmless, --batch '' ignores every column that groups the "
    "cells (in crl_core, give no batch or replicate), and a covariate can be dropped."
)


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


@dataclass(frozen=True)
class Filtering:
    """What the filters did."""

    dropped: dict[str, int]  # reason -> cells
    unmatched: dict[str, int]  # those of them that had no controls like them
    thinned: list[str]  # the conditions that lost heavily to the rules, the worst first
    scarce: list[str]  # the singles that were left with too few cells
    strata: list[str]  # the columns that make the batches
    types: list[str]  # the column of clusters that were kept apart as cell types, if any


@dataclass
class _Sieve:
    layout: Layout
    dropped: dict[str, int] = field(default_factory=dict)

    def drop(self, reason: str, cells: Mask) -> None:
        if count := int(np.sum(cells & self.layout.kept)):
            self.layout, self.dropped[reason] = self.layout.without(cells), count


def filter_cells(
    layout: Layout,
    assay: Assay,
    groups: CellGroups,
    types: dict[str, Index],
    min_depth: float | None,
    max_mito: float | None,
) -> tuple[Layout, Filtering]:
    """The cells that are left, with their strata as batches and with their units.

    Defaults are set from controls and single perturbations only. types: kept apart like the populations.
    """
    sieve, conditions = _Sieve(layout), np.array([CONTROL, *layout.singles])

    def left(dropped: dict[str, int], remedy: str) -> Index:
        """The cells of each condition, if they are enough for any comparison."""
        sizes = np.bincount(layout.code[sieve.layout.code >= 0], minlength=len(conditions))
        if sizes[0] < MIN_CELLS or (layout.singles and sizes[1:].max() < MIN_CELLS):
            raise InputError(
                f"The cell filters leave fewer than {MIN_CELLS} cells of the controls or of every "
                f"perturbation ({losses(dropped)}). {remedy}"
            )
        return sizes

    rules = _depth_rule(layout, assay, min_depth) | _mito_rule(layout, assay, max_mito)
    for reason, cells in rules.items():
        sieve.drop(reason, cells)
    sizes = left(sieve.dropped, "Lower --min-depth or raise --max-mito.")
    lost = 1 - sizes / np.bincount(layout.code + 1)[1:]
    thinned = conditions[np.argsort(-lost, kind="stable")[: np.sum(lost > HEAVY_LOSS)]].tolist()

    good = sieve.layout
    batch, strata = stratify(groups.populations | types, groups.samples, good.control, good.code >= 0)
    sieve.layout = replace(good, batch=batch)
    _drop_without_controls(sieve, assay, groups)
    sieve.layout = with_units = replace(sieve.layout, units=find_units(sieve.layout, groups))
    _drop_without_replicates(sieve)
    unmatched = {reason: count for reason, count in sieve.dropped.items() if reason not in rules}
    few = left(unmatched, UNMATCHED) < MIN_CELLS
    sieve.drop(f"perturbation left with fewer than {MIN_CELLS} cells", np.append(few, False)[layout.code])
    if sieve.layout is not with_units:
        # A kind of unit may have left with its cells.
        sieve.layout = replace(sieve.layout, units=find_units(sieve.layout, groups))
    scarce = conditions[few].tolist()
    return sieve.layout, Filtering(sieve.dropped, unmatched, thinned, scarce, strata, [*types])


def filter_crowded(layout: Layout, passed: Layout, filtering: Filtering) -> tuple[Layout, Filtering]:
    """A crowded layout with the cells and batches of `passed`, less the targets that are left scarce."""
    layout = replace(layout, batch=passed.batch).without(~passed.kept)
    enough = layout.carries.sum(axis=0) >= MIN_CELLS
    if not enough.any():
        raise InputError(
            f"The cell filters leave fewer than {MIN_CELLS} cells of every perturbation "
            f"({losses(filtering.dropped)}). Lower --min-depth or raise --max-mito."
        )
    names = np.array(layout.perturbations)
    layout = replace(layout, perturbations=names[enough].tolist(), carries=layout.carries[:, enough])
    return layout, replace(filtering, thinned=[], scarce=names[~enough].tolist())


def losses(dropped: dict[str, int]) -> str:
    return "; ".join(f"{count:,} cells: {reason}" for reason, count in dropped.items())


def _depth_rule(layout: Layout, assay: Assay, least: float | None) -> dict[str, Mask]:
    """The cells that are too shallow, under the rule in words."""
    if not assay.counted and (assay.scale == "continuous" or not assay.has_depth):
        if least:
            raise InputError("--min-depth needs counts, or log values with a --depth column. Leave it out.")
        return {}
    if least is not None:
        reason = f"a depth below {least:g}" if least else "no depth"
        return {reason: (assay.depth < least) | (assay.depth <= 0)}
    shallow = assay.depth <= 0
    for cells in cells_by(layout.batch):
        if len(typical := cells[layout.code[cells] >= 0]):
            shallow[cells] |= assay.depth[cells] < LOW_DEPTH_SHARE * np.median(assay.depth[typical])
    whose = "their batch's" if np.ptp(layout.batch) else "the"
    return {f"a depth below a tenth of {whose} median": shallow}


def _mito_rule(layout: Layout, assay: Assay, most: float | None) -> dict[str, Mask]:
    if not assay.counted:
        if most is not None and most < 1:
            raise InputError("--max-mito needs raw counts. Name their --layer, or leave it out.")
        return {}
    # With a depth column the matrix may be a panel, whose own total overstates the share.
    mito = assay.mito * np.minimum(assay.molecules / np.where(assay.depth > 0, assay.depth, np.inf), 1)
    limit = max(MITO_LIMIT, 2 * np.median(mito[layout.code >= 0])) if most is None else most
    return {f"a mitochondrial share above {limit:.0%}": mito > limit} if mito.any() and limit < 1 else {}


def _drop_without_controls(sieve: _Sieve, assay: Assay, groups: CellGroups) -> None:
    batch, control = sieve.layout.batch, sieve.layout.control
    for name, population in groups.populations.items():
        sieve.drop(f"no controls with the same {name}", lacks_controls(population, control))
    for name, values in assay.covariates.items():
        seen = np.full(batch.max() + 1, np.nan)
        seen[batch[control]] = values[control]
        if not (unseen := values != seen[batch])[control].any():
            sieve.drop(f"no controls with the same {name}", unseen)
    lacking, condition = lacks_controls(batch, sieve.layout.control), sieve.layout.conditions[1] + 1
    elsewhere = np.bincount(condition, ~lacking)[condition] >= MIN_CELLS
    sieve.drop("in a batch without controls", lacking & elsewhere)


def _drop_without_replicates(sieve: _Sieve) -> None:
    for kind, unit in sieve.layout.units.items():
        if kind not in (GUIDES, CULTURES) and not is_replicated(sieve.layout, kind):
            alone = ~np.isin(unit, unit[sieve.layout.control])
            sieve.drop(f"in {kind} without controls or replicates", alone)
