"""The rows (perturbation, check, detail) that say what limits the reading of an effect."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from crl_core.arrays import Vector
from crl_core.effects.calling import GeneCalls
from crl_core.effects.checks import compare_shares, depth_ratios, lopsided
from crl_core.layout import cross_table
from crl_core.preprocessing.strata import stratify
from crlflow.data.labels.groupings import CELL_TYPE
from crlflow.data.screen.record import Screen
from crlflow.tasks.preprocess import Prepared, groups_of, layout_of

Check = tuple[str, str, str]


def confounded(screen: Screen, prepared: Prepared) -> Iterator[Check]:
    batch, names = pd.factorize(screen.cells["batch"].astype(str), sort=True)
    controls, *singles = cross_table(prepared.layout.code, batch)
    for name, cells in zip(prepared.singles, singles, strict=True):
        if detail := _batch_detail(cells, controls, names):
            yield name, "confounded with batch", detail
    for name, ratio in zip(prepared.singles, depth_ratios(prepared), strict=True):
        if ratio != 1:
            detail = (
                f"Its cells have {ratio:.2f} times the depth of the controls in its batches, so only changes "
                "in single genes that depth cannot explain count as its effect."
            )
            yield name, "confounded with depth", detail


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


def mix_changes(screen: Screen, prepared: Prepared, fdr: float) -> Iterator[Check]:
    """The singles under which a type's share differs from that among the controls.

    Cells of a type that no control has count too, although the other tests leave them out.
    """
    columns = [name for name in screen.groupings.populations if CELL_TYPE.search(name)]
    if not (columns := columns + prepared.filtering.types) or not screen.singles:
        return
    layout, groups = layout_of(screen), groups_of(screen)
    others = {name: codes for name, codes in groups.populations.items() if name not in columns}
    batch = stratify(others, groups.samples, layout.control, layout.kept)[0]
    types = pd.get_dummies(screen.groupings.table[columns[-1]].astype(str), dtype=np.float32)
    shares, expected, q = compare_shares(
        replace(layout, batch=batch, units=prepared.layout.units), types.to_numpy()
    )
    for single in np.flatnonzero(q <= fdr):
        most = np.argmax(shares[single] - expected[single])
        detail = (
            f"{columns[-1]} {types.columns[most]} holds {shares[single, most]:.0%} of its cells, against "
            f"{max(expected[single, most], 0):.0%} of the controls (q = {q[single]:.1g}). Its effect and its "
            "genes are only what changes within the types that the controls have."
        )
        yield layout.singles[single], "changes the mix of cell types", detail


def unmoved_targets(singles: list[str], calls: list[GeneCalls]) -> Iterator[Check]:
    for name, each in zip(singles, calls, strict=True):
        if each.unmoved_target is not None:
            detail = (
                f"Its own gene's log2 fold change, {each.unmoved_target:+.2f}, is within chance. The guides "
                "may have failed, the gene may be too rare to measure, or a knockout may have left the "
                "transcript."
            )
            yield name, "own gene did not move", detail
