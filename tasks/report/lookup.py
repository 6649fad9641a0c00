"""What the page looks things up in: its tables, and each perturbation's genes."""

import base64
import gzip
import json
from typing import Any

import numpy as np
import pandas as pd
from pydantic_core import to_json

from crl_core.arrays import Index, Mask, Vector
from crl_core.tables import row_blocks
from crlflow.tasks.figures.effects import LEAST_Q, EffectFigures
from crlflow.tasks.figures.graphs import FIRST_EDGES

# What the page may take in all, leaving room for its text, and what one table may take of that.
PAGE_BYTES, TABLE_BYTES = 22_000_000, 2_000_000
# A screen of this many entries has them all, changed or not. Packed, one takes at most so many bytes.
WHOLE_ENTRIES, ENTRY_BYTES = 600_000, 11
# Else one unchanged gene stands for each cell of this grid. Without tests, the largest stay.
GRID, LARGEST = (24, 6), 200
# Numbers keep four digits, which compresses well.
PRECISION = np.uint32(0xFFFFFE00)


def packed(content: bytes) -> str:
    """As the page's script unpacks it."""
    return base64.b64encode(gzip.compress(content, 1, mtime=0)).decode()


def table(frame: pd.DataFrame) -> dict[str, Any]:
    """Its columns, with None for what is missing and six digits, as in its CSV file.

    A long one keeps the first rows of each context and, if they are edges, of each node.
    """
    sample = frame.iloc[:: 1 + len(frame) // 200]
    most = TABLE_BYTES * len(sample) // max(len(to_json(_columns(sample))), 1)
    shown = frame
    if len(frame) > most:
        context = frame.get("context", pd.Series("", frame.index))
        keys = [[context, frame[end]] for end in ("source", "target") if end in frame] or [[context]]
        ranks = np.min([frame.groupby(key, observed=True).cumcount() for key in keys], axis=0)
        # The graphs draw on the first rows.
        ranks[frame.groupby(context, observed=True).cumcount().to_numpy() < FIRST_EDGES] = 0
        shown = frame.iloc[np.sort(np.argsort(ranks, kind="stable")[:most])]
    return {"columns": list(frame.columns), "values": _columns(shown), "total": len(frame)}


def _columns(frame: pd.DataFrame) -> list[list[Any]]:
    return [
        [float(f"{x:.6g}") if np.isfinite(x) else None for x in column.to_numpy(float, na_value=np.nan)]
        if column.dtype.kind == "f"
        else json.loads(column.to_json(orient="values"))
        for _, column in frame.items()
    ]


class Entries:
    """For each row of effects.h5ad its changed genes, then others. own_gene: each row's target, or -1.

    counts: for each row its genes that are `changed` and `tested`, and its `own` gene's change.
    """

    def __init__(self, figures: EffectFigures, own_gene: Index) -> None:
        effects, targets = figures.effects, figures.effects.obs["perturbation"].to_numpy()
        shape, elsewhere = (len(effects.obs), len(effects.genes)), _changed_in_any_context(figures)
        self.is_whole, self.is_tested = shape[0] * shape[1] <= WHOLE_ENTRIES, np.zeros(shape[1], bool)
        self.counts, self._rows = list[dict[str, Any]](), list[np.ndarray]()
        for rows in (np.r_[block] for block in row_blocks(shape)):
            change, q = effects.rows(rows)
            self.is_tested |= np.isfinite(q).any(axis=0)
            heights = -np.log10(np.maximum(q, LEAST_Q, dtype=float)).astype(np.float32)
            for row, x, y, changed in zip(rows, change, heights, figures.changed(rows, q), strict=True):
                parts = [np.flatnonzero(changed), np.flatnonzero(np.isfinite(x) & ~changed)]
                if not self.is_whole:
                    compared = np.isin(parts[1], elsewhere.get(targets[row], ()))
                    parts[1:] = parts[1][compared], _thinned(x, y, parts[1][~compared])
                genes = np.concatenate([each[np.lexsort((-np.abs(x[each]), -y[each]))] for each in parts])
                numbers = (np.array([x[genes], y[genes]]).view(np.uint32) + ~PRECISION // 2) & PRECISION
                self._rows.append(np.vstack([genes.astype(np.uint32), numbers]))
                own = float(x[own_gene[row]]) if own_gene[row] >= 0 else None
                self.counts.append(
                    {"changed": len(parts[0]), "tested": int(np.isfinite(y).sum()), "own": own}
                )

    def packed(self, room: int) -> str:
        """In `room` bytes: each row's number of entries, then their genes, changes and -log10 q-values."""
        if not self._rows:
            return ""
        sizes = np.array([each.shape[1] for each in self._rows])
        sizes = np.minimum(sizes, _fair_share(sizes, max(room, TABLE_BYTES) // ENTRY_BYTES))
        kept = np.hstack([each[:, :size] for each, size in zip(self._rows, sizes, strict=True)])
        return packed(np.r_[sizes, kept.ravel()].astype("<u4").tobytes())


def _changed_in_any_context(figures: EffectFigures) -> dict[str, Index]:
    """For each perturbation, so that its contexts can be compared on those genes."""
    obs = figures.effects.obs.reset_index(drop=True)
    groups = obs.groupby("perturbation", observed=True).indices if "context" in obs else {}
    return {
        name: np.flatnonzero(figures.changed(rows, figures.effects.rows(rows)[1]).any(axis=0))
        for name, rows in groups.items()
    }


def _thinned(x: Vector, y: Vector, genes: Index) -> Index:
    tested: Mask = np.isfinite(y[genes])
    if not tested.any():
        return genes[np.argsort(-np.abs(x[genes]), kind="stable")[:LARGEST]]
    genes = genes[tested]
    column, row = (
        ((each - each.min()) / (np.ptp(each) or 1) * (n - 1)).round().astype(int)
        for each, n in zip((x[genes], y[genes]), GRID, strict=True)
    )
    standing = np.full(GRID, -1)
    standing[column, row] = genes
    return standing[standing >= 0]


def _fair_share(sizes: Index, room: int) -> int:
    """The largest limit on a row under which all rows fit into the `room`."""
    ranked = np.sort(sizes)
    return int(np.max((room - np.cumsum(ranked) + ranked) // np.arange(len(ranked), 0, -1)))
