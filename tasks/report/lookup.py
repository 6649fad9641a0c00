"""What the page looks things up in: its tables, and each perturbation's genes."""

import base64
import gzip
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from crl_core.arrays import Index, Mask, Vector
from crl_core.tables import row_blocks
from crlflow.tasks.figures.effects import LEAST_Q, EffectFigures

# These keep the page under 25 MB. A screen within the first has every entry, changed or not.
WHOLE_ENTRIES, MOST_ENTRIES, MOST_ROWS = 600_000, 1_500_000, 20_000
# Else one unchanged gene stands for each cell of this grid. Without tests, the largest stay.
GRID, LARGEST = (24, 6), 200
# Numbers keep four digits, which compresses well.
PRECISION = np.uint32(0xFFFFFE00)


def packed(content: bytes) -> str:
    """As the page's script unpacks it."""
    return base64.b64encode(gzip.compress(content, 1, mtime=0)).decode()


def table(frame: pd.DataFrame) -> dict[str, Any]:
    """Its first rows, with None for what is missing and six digits, as in its CSV file."""
    shown = frame.head(MOST_ROWS)
    columns = [
        [
            float(f"{value:.6g}") if np.isfinite(value) else None
            for value in column.to_numpy(float, na_value=np.nan)
        ]
        if column.dtype.kind == "f"
        else json.loads(column.to_json(orient="values"))
        for _, column in shown.items()
    ]
    return {"columns": list(frame.columns), "values": columns, "total": len(frame)}


def entries(figures: EffectFigures) -> tuple[list[Mapping[str, Any]], bool, str]:
    """For each row of effects.h5ad some of its genes, the changed ones first and the clearest of those first.

    Returns each row's counts, whether every gene is there, and the packed genes, changes and -log10 q-values.
    """
    effects, counts, parts = figures.effects, [], []
    shape, targets = (len(effects.obs), len(effects.genes)), effects.obs["perturbation"].to_numpy()
    is_whole, elsewhere = shape[0] * shape[1] <= WHOLE_ENTRIES, _changed_in_any_context(figures)
    for block in row_blocks(shape):
        change, q = effects.rows(np.r_[block])
        for row, x, own, changed in zip(
            np.r_[block], change, q, figures.changed(np.r_[block], q), strict=True
        ):
            y, first = -np.log10(np.maximum(own, LEAST_Q, dtype=float)), np.flatnonzero(changed)
            rest = np.flatnonzero(np.isfinite(x) & ~changed)
            if not is_whole:
                rest = np.union1d(
                    _thinned(x, y, rest), np.intersect1d(elsewhere.get(targets[row], rest[:0]), rest)
                )
            genes = np.concatenate([each[np.lexsort((-np.abs(x[each]), -y[each]))] for each in (first, rest)])
            parts.append((genes.astype(np.uint32), x[genes], y[genes].astype(np.float32)))
            counts.append({"changed": len(first), "tested": int(np.isfinite(own).sum())})
    sizes = np.array([len(genes) for genes, _, _ in parts])
    sizes = np.minimum(sizes, _fair_share(sizes))
    kept = [
        np.concatenate([part[n][:size] for part, size in zip(parts, sizes, strict=True)]) for n in range(3)
    ]
    content = np.concatenate([kept[0], *(each.view(np.uint32) & PRECISION for each in kept[1:])])
    return (
        [each | {"size": int(size)} for each, size in zip(counts, sizes, strict=True)],
        is_whole,
        packed(content.astype("<u4").tobytes()),
    )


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


def _fair_share(sizes: Index) -> int:
    """The largest limit on a row under which all rows fit into `MOST_ENTRIES`."""
    ranked = np.sort(sizes)
    return int(np.max((MOST_ENTRIES - np.cumsum(ranked) + ranked) // np.arange(len(ranked), 0, -1)))
