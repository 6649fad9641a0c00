"""Each guide or replicate beside its siblings: whether it moves its target, and does what they do."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtr, ndtri

from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.blocks import Store
from crl_core.effects.cells import control_cells
from crl_core.effects.components import whitening
from crl_core.effects.tables import two_sided
from crl_core.inference.rates import q_values
from crl_core.layout import cells_by
from crl_core.preprocessing.genes import PSEUDO_COUNT
from crl_core.preprocessing.normalisation import group_sums
from crl_core.preprocessing.preparation import Preparation

# Two shifts can be compared once their squared lengths are this many standard errors above noise.
CLEAR_SHIFT = 3.0
# With fewer cells, a guide's figures are mostly noise.
FEWEST_CELLS = 5
# For a verdict, this many. A concordance of 1 then lies three standard errors above a half.
SURE_SHIFT = 6.0
# A target's own gene has moved if it changes by a fifth, which is a convention, at the usual rate of errors.
LEAST_CHANGE, MOVED_FDR = 0.2, 0.05
# A rise that nobody said was intended must be a doubling. Knockouts and chance in depth give smaller ones.
UNASKED_RISE = 1.0
# A change of this many standard errors is found four times in five.
SEEN_Z = 2.8


def knockdown(expression: Vector, n_cells: Vector, target: Index, own_change: Vector) -> Vector:
    """The share of the targeted gene's expression that each guide's cells lack; negative if they have more.

    expression: that gene's mean in each guide's cells. own_change: each target's log2 fold change in it.
    """
    known = (target >= 0) & (n_cells > 0) & ~np.isnan(expression)
    if not known.any():
        return np.full(len(target), np.nan)
    cells, sums = (
        np.bincount(target[known], each[known], len(own_change)) for each in (n_cells, n_cells * expression)
    )
    # The fold change has half a molecule on both sides.
    matched = ((sums + PSEUDO_COUNT) / 2**own_change - PSEUDO_COUNT) / np.maximum(cells, 1)
    usable = known & (n_cells >= FEWEST_CELLS) & (matched[target] > 0)
    return 1 - np.divide(expression, matched[target], out=np.full(len(target), np.nan), where=usable)


def own_gene_moved(change: Vector, error: Vector, way: Index) -> tuple[Mask, Mask]:
    """The targets whose own gene moved, and those in which a halving would have shown or a change did.

    change: a log2 fold change. way: -1 or 1 where it should fall or rise, and 0 where either counts.

    >>> [m.tolist() for m in own_gene_moved(np.array([-2, 2, 0, 0.0]), np.r_[0.1, 0.1, 0.1, 1], -np.ones(4))]
    [[True, False, False, False], [True, True, True, False]]
    """
    is_clear = q_values(two_sided(change / np.maximum(error, np.finfo(np.float32).tiny))) <= MOVED_FDR
    is_large = np.abs(change) >= np.where((way == 0) & (change > 0), UNASKED_RISE, -np.log2(1 - LEAST_CHANGE))
    return is_clear & is_large & (way * change >= 0), is_clear | (SEEN_Z * error <= 1)


def sure_among(n_units: int) -> float:
    """`SURE_SHIFT` for the lowest of several concordances, so that chance fails it no more often than one.

    >>> round(sure_among(1), 1), round(sure_among(300), 1)
    (6.0, 8.9)
    """
    return float(-2 * ndtri(ndtr(-SURE_SHIFT / 2) / n_units))


@dataclass(frozen=True)
class Likeness:
    """The whitened shift `a` of each unit of each single, beside that of its siblings together, `b`.

    A unit is a guide or a replicate. All but the last two have sampling noise taken out.
    """

    single: Index
    unit: Index
    n_cells: Index
    shared: Vector  # 2 a.b
    energy: Vector  # a.a + b.b
    of_cells: Vector  # the standard error of `energy - shared` from the cells, where the two shifts are equal
    of_fit: Vector  # and from the fit of the controls, which all singles share

    def take(self, rows: Mask | Index) -> "Likeness":
        return replace(self, **{name: each[rows] for name, each in vars(self).items()})

    def pooled(self, group: Index, size: int, clear: float = SURE_SHIFT) -> Vector:
        """Each group's concordance, in which a unit weighs by its precision. NaN unless that is `clear`.

        Singles whose units are sure weigh alike, or one strong positive control would speak for a library.
        """
        weight = 1 / (self.of_cells + self.of_fit)
        sureness = np.bincount(self.single, self.energy * weight) / np.bincount(self.single).clip(1)
        weight /= np.maximum(sureness / SURE_SHIFT, 1)[self.single]
        terms = (
            self.shared * weight,
            self.energy * weight,
            (self.of_cells * weight) ** 2,
            self.of_fit * weight,
        )
        shared, energy, of_cells, of_fit = (np.bincount(group, each, size) for each in terms)
        is_clear = energy > clear * (np.sqrt(of_cells) + of_fit)
        return np.divide(shared, energy, out=np.full(size, np.nan), where=is_clear).clip(-1, 1)

    def heard(self, active: Mask) -> "Likeness":
        """Without the singles that do nothing in any unit.

        Units that disagree keep their single from being `active`, so a large shift of any of them counts too.
        """
        large = self.take(self.n_cells >= FEWEST_CELLS)
        return self.take((active | ~np.isnan(large.pooled(large.single, len(active))))[self.single])


def compare_units(
    prepared: Preparation,
    store: Store,
    units: Sequence[Index],
    singles: Sequence[int],
    seed: int,
    within: Index | None = None,
) -> list[Likeness]:
    """For each kind of unit, in one pass over the components. A unit without siblings is left out.

    units: of each row of `prepared`, or -1. within: each row's population, in which its siblings are.
    """
    matrix, found = store.matrix("components"), [[np.empty((7, 0))] for _ in units]
    whiten = whitening(matrix.take(control_cells(prepared.layout, np.random.default_rng(seed))))
    for single, cells, components in prepared.by_single(matrix, singles):
        values, raw = components @ whiten, prepared.design.raw(cells)
        for rows in [slice(None)] if within is None else cells_by(within[cells]):
            for unit, own in zip(units, found, strict=True):
                own += _beside_siblings(
                    single, unit[cells[rows]], values[rows], raw[rows], prepared.design.basis
                )
    tables = map(np.hstack, found)
    return [Likeness(*each[:3].astype(int), *each[3:]).take(each[1] >= 0) for each in tables]


def _beside_siblings(single: int, unit: Index, x: Matrix, raw: Matrix, basis: Matrix) -> Iterator[Matrix]:
    """The fields of `Likeness`, if there are several units. raw, basis: the cells' regressors."""
    own, code, sizes = np.unique(unit, return_inverse=True, return_counts=True)
    if len(own) < 2:
        return

    def sides(sums: Matrix) -> tuple[Matrix, Matrix]:
        return sums / sizes[:, None], (sums.sum(axis=0) - sums) / (len(x) - sizes)[:, None]

    # A mean with the regressors q has the controls' fit in it, whose error adds d q.q' to any product.
    (a, b), (p, q), d = (
        sides(group_sums(x, code, len(own))),
        sides(group_sums(raw, code, len(own)) @ basis),
        x.shape[1],
    )
    of_cells = x.var(axis=0, ddof=1).sum() * (1 / sizes + 1 / (len(x) - sizes))
    shared = 2 * (np.vecdot(a, b) - d * np.vecdot(p, q))
    energy = np.vecdot(a, a) + np.vecdot(b, b) - of_cells - d * (np.vecdot(p, p) + np.vecdot(q, q))
    errors = np.sqrt(2 / d) * np.array([of_cells + np.finfo(np.float32).tiny, d * np.vecdot(p - q, p - q)])
    yield np.array([np.full(len(own), single), own, sizes, shared, energy, *errors])


def agreement(
    prepared: Preparation, store: Store, guide: Index, n_guides: int, active: Mask, seed: int
) -> Vector:
    """The concordance `2 a.b / (a.a + b.b)` of each guide's shift with its siblings', less sampling noise.

    It is 1 if they do the same, 0.8 if one does half as much, and 0 if one does nothing or something else.
    It is NaN unless the target is `active` and the cells can tell. guide: of each row of `prepared`, or -1.
    """
    if not n_guides or not active.any():
        return np.full(n_guides, np.nan)
    (found,) = compare_units(prepared, store, [guide], np.flatnonzero(active).tolist(), seed)
    found = found.take(found.n_cells >= FEWEST_CELLS)
    return found.pooled(found.unit, n_guides, CLEAR_SHIFT)
