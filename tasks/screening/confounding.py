"""Perturbations whose cells differ from the controls in batch or depth, which limits what can be said."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from crl_core.arrays import Index, Mask, Vector
from crl_core.programs.checks import CHECK_Z, lopsided
from crlflow.data.vocabulary import Screen
from crlflow.tasks.preprocess import Prepared

# Beyond this ratio, what the regression leaves of depth moved the components of thinned cells.
DEPTH_RATIO = 1.25


def confounding(screen: Screen, prepared: Prepared) -> tuple[list[tuple[str, str, str]], Mask]:
    """The flagged rows (perturbation, check, detail), and the singles that only their genes can judge.

    The components have lost batch and depth, so they cannot show how much of either is left in a single.
    """
    code = pd.Index(prepared.singles).get_indexer(prepared.condition)
    by_batch = dict(_batch_details(screen, prepared, code))
    by_depth = dict(_depth_details(prepared, code)) if prepared.depth_removed else {}
    checks = [
        (prepared.singles[single], f"confounded with {cause}", detail)
        for cause, details in (("batch", by_batch), ("depth", by_depth))
        for single, detail in details.items()
    ]
    return checks, prepared.variation.apart | np.isin(np.arange(len(prepared.singles)), list(by_depth))


def _batch_details(screen: Screen, prepared: Prepared, code: Index) -> Iterator[tuple[int, str]]:
    batch, names = pd.factorize(screen.cells["batch"].astype(str), sort=True)
    controls = np.bincount(batch[prepared.design.reference], minlength=len(names))
    counts = np.zeros((len(prepared.singles), len(names)))
    np.add.at(counts, (code[code >= 0], batch[code >= 0]), 1)
    for single, cells in enumerate(counts):
        if detail := _batch_detail(cells, controls, names):
            yield single, detail


def _batch_detail(cells: Vector, controls: Vector, names: pd.Index) -> str:
    if stranded := cells[controls == 0].sum() / cells.sum():
        return (
            f"{stranded:.0%} of its cells are in batches without controls, so only what stands out from the "
            "differences between batches is called."
        )
    if not lopsided(cells, controls):
        return ""
    worst = np.argmax(cells / cells.sum() - controls / controls.sum())
    return (
        f"{cells[worst] / cells.sum():.0%} of its cells are in batch {names[worst]}, against "
        f"{controls[worst] / controls.sum():.0%} of the controls. It was compared with the controls of its "
        "own batches, and its effect may not hold in others."
    )


def _depth_details(prepared: Prepared, code: Index) -> Iterator[tuple[int, str]]:
    design, cells = prepared.design, np.flatnonzero(code >= 0)
    raw = design.group_means(cells, code[cells])
    gap = (raw - design.matched(raw))[:, design.levels.shape[1]]
    error = pd.Series(design.terms[cells, 0]).groupby(code[cells]).sem().to_numpy()
    for single in np.flatnonzero(np.abs(gap) > np.maximum(np.log(DEPTH_RATIO), CHECK_Z * error)):
        detail = (
            f"Its cells have {np.exp(gap[single]):.2f} times the depth of the controls in its batches, so "
            "only changes in single genes that depth cannot explain count as its effect."
        )
        yield int(single), detail
