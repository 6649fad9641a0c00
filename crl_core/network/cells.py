"""What single cells add to the network: whether guides and replicates agree, and what the controls give."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from crl_core.arrays import Index, Matrix, Vector
from crl_core.blocks import Held, Store
from crl_core.layout import CONTROL, MIN_CELLS, Layout, crossed, indicator
from crl_core.network.building import Agreement
from crl_core.preprocessing.assay import Assay
from crl_core.preprocessing.gene_scores import score_genes
from crl_core.preprocessing.genes import add_sums
from crl_core.preprocessing.normalisation import dense, uncapped
from crl_core.preprocessing.preparation import Preparation
from crl_core.preprocessing.strata import CULTURES, GUIDES
from crl_core.preprocessing.units import deflate

SPLITS, MOST_SPLIT_CELLS, MOST_SPLIT_GENES = 20, 3000, 300
# With this many control guides, whole guides are dealt out, and two or more stay controls.
FEWEST_GUIDES = 6
# A guide or replicate with this many cells bears an edge out if it shows this share of the whole change.
FEWEST_CELLS, SHOWN = 10, 1 / 3
# An edge rests on one unit if that differs from the rest by the first score, and they stay below the second.
APART_Z, REST_Z = 3.0, 2.0


@dataclass(frozen=True)
class NodeCells:
    """The cells' values of the perturbed `genes`. store: the matrices of `prepared`."""

    prepared: Preparation
    store: Store
    assay: Assay
    genes: Index
    seed: int

    @cached_property
    def _column(self) -> Index:
        """Each gene's place among those whose values were kept, or -1."""
        kept = self.prepared.genes
        return np.where(np.isin(self.genes, kept), np.searchsorted(kept, self.genes), -1)

    @cached_property
    def _controls(self) -> tuple[Index, Matrix]:
        """Some cells in which nothing acts but by chance, and their values."""
        rng, reference = np.random.default_rng(self.seed), self.prepared.design.reference
        rows = np.sort(rng.permutation(np.flatnonzero(reference))[:MOST_SPLIT_CELLS])
        return rows, self.store.matrix("values").take(rows)

    def levels(self) -> Vector | None:
        """For measurements, every gene's mean in the controls, or its spread if some values are negative."""
        if self.assay.scale != "continuous":
            return None
        values, level = self._controls[1], np.ones(len(self.assay.genes))
        own = values.std(axis=0) if values.min() < 0 else values.mean(axis=0)
        level[self.prepared.genes] = np.where(own > 0, own, 1)
        return level

    def null_scores(self) -> Iterator[Vector]:
        """The scores of made-up targets in splits of the controls, by the test that real ones get."""
        rng, layout, known = np.random.default_rng(self.seed), self.prepared.layout, self._column >= 0
        (rows, values), chosen = self._controls, rng.permutation(np.flatnonzero(known))[:MOST_SPLIT_GENES]
        if len(rows) < 2 * MIN_CELLS or not len(chosen):
            return
        values, assay = values[:, self._column[chosen]], self.assay.take(rows)
        assay = replace(assay, genes=[""] * len(chosen), varies=np.ptp(values, axis=0) > 0, undo=None)
        if assay.scale == "counts":
            values = dense(self.assay.as_tested(self._controls[1]))[:, self._column[chosen]]
            assay = replace(assay, counted=True, has_depth=True, depth=self.prepared.size[rows])
        for _ in range(SPLITS if assay.varies.any() else 0):
            code, batch = self._dealt(rows, rng), layout.batch[rows]
            code[~np.isin(batch, batch[code == 0])] = -1
            names = [CONTROL, *map(str, range(code.max())), ""]
            split = Layout.of(names, code, {}, batch)
            units = {kind: np.where(split.kept, unit[rows], -1) for kind, unit in layout.units.items()}
            split = replace(split, units={kind: unit for kind, unit in units.items() if unit.max() > 0})
            kept = np.flatnonzero(split.kept)
            if split.singles:
                scores = score_genes(Held(values), split, assay, None, None, kept, values[kept], 0, add_sums)
                z, variation = scores.z[:, assay.varies], scores.variation
                yield deflate(
                    z * np.sqrt(variation.typical[:, None]), variation.excesses, variation.load
                ).ravel()

    def _dealt(self, rows: Index, rng: np.random.Generator) -> Index:
        """A third stay controls, with code 0. The rest make targets about as large as the real ones."""
        layout = self.prepared.layout
        guide = layout.units.get(GUIDES, np.zeros(len(layout.kept), int))[rows]
        unit = np.unique(guide, return_inverse=True)[1]
        unit = unit if unit.max() + 1 >= FEWEST_GUIDES else np.arange(len(rows))
        order = rng.permutation(unit.max() + 1)
        sizes = np.bincount(unit)[order]
        is_target = np.cumsum(sizes) - sizes >= max(len(rows) / 3, MIN_CELLS)
        before = np.cumsum(sizes * is_target) - sizes
        code = np.empty(len(order), int)
        code[order] = np.where(is_target, 1 + before // int(np.median(layout.members.sum(axis=0))), 0)
        code = code[unit]
        return np.where((np.bincount(code)[code] >= MIN_CELLS) | (code == 0), code, -1)

    def agreement(self, singles: Index, targets: Index) -> dict[str, Agreement]:
        """For some edges, how the guides and the replicates of each one's source bear it out."""
        entries = self.prepared.entries
        rows = entries.layout if entries else self.prepared.layout
        cell = entries.cell if entries else np.arange(len(rows.kept))
        word, sample = ("replicate", rows.units[CULTURES]) if CULTURES in rows.units else ("batch", None)
        kinds = {word: self.prepared.layout.batch[cell] if sample is None else sample}
        kinds |= {"guide": rows.units[GUIDES]} if GUIDES in rows.units else {}
        found, to_cells = {}, indicator(cell, len(self.prepared.size)).T.tocsr()
        columns, column = np.unique(self._column[targets], return_inverse=True)
        for kind, unit in kinds.items():
            studied = np.flatnonzero(np.isin(rows.single, singles) & (unit >= 0))
            plot = np.full(len(unit), -1)
            plot[studied] = crossed(rows.single[studied], unit[studied]) if len(studied) else 0
            owner = np.zeros(plot.max() + 1, int)
            owner[plot[studied]] = rows.single[studied]
            if len(owner) > len(np.unique(owner)):
                sums, sizes = (
                    self._residual_sums(to_cells @ indicator(plot), columns),
                    np.bincount(plot[studied]),
                )
                each = [
                    _agreement(sums[own, at], sizes[own]) if columns[at] >= 0 else (np.nan, False)
                    for own, at in zip((owner == single for single in singles), column, strict=True)
                ]
                found[kind] = Agreement(*map(np.array, zip(*each, strict=True)))
        return found

    def _residual_sums(self, plots: Matrix, columns: Index) -> Matrix:
        """Over the cells of (cells, plots), in standard deviations of a control, less what controls have."""
        design, values = self.prepared.design, self.store.matrix("values")
        transform, rank = uncapped(self.assay.scale, len(columns)), design.basis.shape[1]
        sums, regressors = np.zeros((plots.shape[1], len(columns))), np.zeros((plots.shape[1], rank))
        fit, squares = np.zeros((rank, len(columns))), np.zeros(len(columns))
        for part in values.slices():
            block = values.read(part)
            y = transform.tested(self.assay.as_tested(block)[:, columns], self.prepared.size[part]).astype(
                float
            )
            q, reference = design.rows(part), design.reference[part]
            sums, regressors = sums + plots[part].T @ y, regressors + plots[part].T @ q
            fit, squares = fit + q[reference].T @ y[reference], squares + np.sum(y[reference] ** 2, axis=0)
        variance = (squares - np.sum(fit**2, axis=0)) / design.reference.sum()
        return (sums - regressors @ fit) / np.sqrt(np.maximum(variance, 1e-12))


def _agreement(sums: Vector, sizes: Index) -> tuple[float, bool]:
    """The share of the units that show the change, and whether it rests on one of them."""
    sums, large = sums * np.sign(sums.sum()), sizes >= FEWEST_CELLS
    if large.sum() < 2:
        return np.nan, False
    means, top = sums / sizes, np.argmax(sums)
    others = sizes.sum() - sizes[top]
    rest = (sums.sum() - sums[top]) / others
    is_apart = means[top] - rest > APART_Z * np.sqrt(1 / sizes[top] + 1 / others)
    support = np.mean(means[large] >= SHOWN * sums.sum() / sizes.sum())
    return float(support), bool(is_apart and rest * np.sqrt(others) < REST_Z and rest < SHOWN * means[top])
