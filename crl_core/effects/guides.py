"""Each guide beside its siblings: how far it lowers its target, and whether it does what they do."""

import numpy as np

from crl_core.arrays import Index, Mask, Vector
from crl_core.blocks import Store
from crl_core.effects.cells import control_cells
from crl_core.effects.components import whitening
from crl_core.preprocessing.genes import PSEUDO_COUNT
from crl_core.preprocessing.normalisation import group_sums
from crl_core.preprocessing.preparation import Preparation

# Two shifts can be compared once their squared lengths are this many standard errors above noise.
CLEAR_SHIFT = 3.0
# With fewer cells, a guide's figures are mostly noise.
FEWEST_CELLS = 5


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


def agreement(
    prepared: Preparation, store: Store, guide: Index, n_guides: int, active: Mask, seed: int
) -> Vector:
    """The concordance `2 a.b / (a.a + b.b)` of each guide's shift with its siblings', less sampling noise.

    It is 1 if they do the same, 0.8 if one does half as much, and 0 if one does nothing or something else.
    It is NaN unless the target is `active` and the cells can tell. guide: of each row of `prepared`, or -1.
    """
    matrix, found = store.matrix("components"), np.full(n_guides, np.nan)
    if not n_guides or not active.any():
        return found
    whiten = whitening(matrix.take(control_cells(prepared.layout, np.random.default_rng(seed))))
    for _, cells, components in prepared.by_single(matrix, np.flatnonzero(active).tolist()):
        own, code = np.unique(guide[cells], return_inverse=True)
        if len(own) < 2:
            continue
        x, sizes = components @ whiten, np.bincount(code)
        sums, others, d = group_sums(x, code, len(own)), len(x) - sizes, x.shape[1]
        shifts, siblings = sums / sizes[:, None], (sums.sum(axis=0) - sums) / others[:, None]
        # Both sides are measured against one fit of the controls, whose error is in every product.
        of_fit = d * np.sum(prepared.design.rows(cells).mean(axis=0) ** 2)
        noise = x.var(axis=0).sum() * (1 / sizes + 1 / others) + 2 * of_fit
        energy = np.sum(shifts**2 + siblings**2, axis=1) - noise
        shared = 2 * (np.sum(shifts * siblings, axis=1) - of_fit)
        usable = (own >= 0) & (sizes >= FEWEST_CELLS) & (energy > CLEAR_SHIFT * np.sqrt(2 / d) * noise)
        found[own[usable]] = np.clip(shared[usable] / energy[usable], -1, 1)
    return found
