"""Labels from outside the matrix: a table of cells, a list of guide calls, or guide counts to call from."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

from crl_core.errors import InputError
from crlflow.data.barcodes import match_cells
from crlflow.data.columns import (
    BARCODE,
    BATCH_NAMES,
    CELL_NAMES,
    GUIDE_NAMES,
    SAMPLE_NAMES,
    TARGET_NAMES,
    among,
    as_text,
    describes_cells,
    match_column,
    plain,
    without_depth,
)
from crlflow.data.digests import check_exists
from crlflow.data.readers.formats import PARQUET, TEXT, extension, open_source
from crlflow.data.readers.grids import ParquetGrid, TextGrid
from crlflow.data.readers.source import MAIN, Guides, guide_table_targets
from crlflow.data.request import Request
from crlflow.data.tables import read_header, read_table

# Stray molecules rarely reach five UMIs, or in a deeply sequenced cell a twentieth of its own guide's.
MIN_GUIDE_UMIS = 5
MIN_SHARE_OF_TOP = 0.05
# Cell Ranger's name, so that lanes with and without its calls share one column.
CALLED = "feature_call"
RULE = (
    f"A guide is called in a cell where it has at least {MIN_GUIDE_UMIS} UMIs and at least "
    f"{MIN_SHARE_OF_TOP:.0%} of the UMIs of the cell's top guide."
)
# Filtering drops some called cells from a matrix; losing more than this is worth a warning.
MOST_UNMATCHED = 0.25


@dataclass(frozen=True)
class Calls:
    """Columns about cells, from a second file."""

    what: str
    table: pd.DataFrame  # indexed by unique cell names if `named`, else row for row with the matrix
    named: bool
    targets: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def cells(self) -> list[str]:
        return list(self.table.index) if self.named else []


def read_calls(path: Path, request: Request) -> Calls:
    """Read any kind of file that --labels takes."""
    check_exists(path)
    if path.is_dir() or extension(path) not in TEXT + PARQUET or _holds_counts(path, request):
        source = open_source(path)
        if _label_columns(source.obs.columns, request):
            return Calls(str(path), without_depth(source.obs), named=True)
        if source.calls:
            return replace(read_calls(source.calls, request), targets=source.targets)
        counts = (
            source.matrices.get("counts") or source.matrices.get(MAIN) or next(iter(source.matrices.values()))
        )
        calls = call_guides(source.guides or Guides(counts, source.obs.index), str(path))
        return replace(calls, targets=calls.targets | source.targets)
    table = read_label_table(path)
    if BARCODE.search(table.columns[0]):
        raise InputError(f"{path} has no header. Add a first row that names its columns, such as cell,guide.")
    if (key := _cell_column(table, request)) is None:
        note = "The labels name no cells, so they are matched by a column of numbers or else row for row."
        return Calls(str(path), table, named=False, notes=[note])
    table = table.drop(columns=key).set_axis(pd.Index(as_text(table[key]).fillna("").to_numpy()))
    return Calls(str(path), _one_row_a_cell(path, table, request), named=True)


def read_label_table(path: Path) -> pd.DataFrame:
    """A whole table of text or Parquet."""
    if extension(path) in PARQUET:
        grid = ParquetGrid.open(path)
        table = grid.frame(list(range(len(grid.names))))
        table.columns = pd.Index([name or f"Unnamed: {at}" for at, name in enumerate(grid.names)])
    else:
        table = read_table(path)
    if table.empty:
        raise InputError(f"{path} has no rows under its header. Check the step that wrote it.")
    return table


def call_guides(guides: Guides, what: str) -> Calls:
    """Call guides from their counts by `RULE`. A matrix of zeros and ones holds calls already."""
    counts = sparse.vstack([sparse.coo_array(block) for block in guides.counts.rows.blocks()], format="coo")
    if not (np.isfinite(counts.data) & (counts.data >= 0) & (counts.data == np.rint(counts.data))).all():
        raise InputError(
            f"Cannot call guides from {what}: its values are not whole counts. Give the raw guide counts, "
            "or a table of calls, with --labels."
        )
    top = counts.max(axis=1).toarray().ravel()
    is_binary = top.max(initial=0) == 1
    called = counts.data >= (
        1 if is_binary else np.maximum(MIN_GUIDE_UMIS, MIN_SHARE_OF_TOP * top[counts.row])
    )
    names = guides.counts.var.index.to_numpy(dtype=object)[counts.col[called]]
    joined = _joined(counts.row[called], names).reindex(range(len(top)))
    table = pd.DataFrame({CALLED: joined.to_numpy()}, index=guides.cells)
    note = "The guide matrix holds only zeros and ones, which are taken as calls." if is_binary else RULE
    return Calls(what, table, True, guide_table_targets(guides.counts.var), [note])


def with_calls(obs: pd.DataFrame, calls: Calls) -> tuple[pd.DataFrame, list[str]]:
    """`obs` with the second file's columns, which replace its own of the same name, and any warnings."""
    warnings = []
    if not calls.named:
        calls = _by_numbers(calls, obs.index)
    if not calls.named and len(calls.table) != len(obs):
        raise InputError(
            f"{calls.what} has {len(calls.table):,} rows and the matrix has {len(obs):,} cells, so they "
            "cannot be matched row for row. Add a column 'cell' with the cells' names."
        )
    positions = np.arange(len(obs))
    if calls.named and not calls.table.index.equals(obs.index):
        if calls.table.index.has_duplicates:
            raise InputError(
                f"Cell names repeat in {calls.what}. Make them unique, as they are in the matrix."
            )
        positions = match_cells(obs.index, calls.table.index, calls.what)
        if (lost := len(calls.table) - int((positions >= 0).sum())) > MOST_UNMATCHED * len(calls.table):
            warnings.append(f"{lost:,} of the {len(calls.table):,} cells with labels are not in the matrix.")
    added = calls.table.reset_index(drop=True).reindex(positions).set_axis(obs.index)
    return pd.concat([obs.drop(columns=[name for name in added if name in obs]), added], axis=1), warnings


def _by_numbers(calls: Calls, cells: pd.Index) -> Calls:
    """The calls under a column that turns out to hold the matrix's cell names, which are numbers."""
    for name, column in calls.table.items():
        numbers = pd.Index(as_text(column).fillna("").to_numpy())
        if numbers.is_unique and numbers.isin(cells).mean() > 0.5:
            return replace(calls, table=calls.table.drop(columns=name).set_axis(numbers), named=True)
    return calls


def _label_columns(columns: pd.Index | list[str], request: Request) -> list[str]:
    asked = (match_column(columns, name) for name in request.label_columns)
    return [*filter(None, asked), *among(columns, TARGET_NAMES + GUIDE_NAMES)]


def _holds_counts(path: Path, request: Request) -> bool:
    """Whether a table has no column of labels, and most of its columns are counts of guides."""
    grid = None if extension(path) in TEXT else ParquetGrid.open(path)
    names = (grid.names if grid else read_header(path))[1:]
    if len(names) < 2 or _label_columns(names, request) or 2 * sum(map(describes_cells, names)) >= len(names):
        return False
    numeric = (grid or TextGrid.open(path)).numeric
    return 2 * sum(numeric) > len(numeric)


def _cell_column(table: pd.DataFrame, request: Request) -> str | None:
    """The column that names the cells: by its own name, by its barcodes, or as text that rarely repeats."""
    free = [name for name in table if name not in _label_columns(table.columns, request)]
    texts = {name: as_text(table[name]).fillna("") for name in free}
    barcodes = [name for name in free if texts[name].head(20).str.contains(BARCODE).all()]
    varied = [
        name
        for name in free
        if 2 * texts[name].nunique() > len(table) and pd.to_numeric(texts[name], errors="coerce").isna().any()
    ]
    usual = among(free, CELL_NAMES)
    # A saved row number stands back for a column of real names.
    numbers = [name for name in usual if plain(name) in ("index", "id", "unnamed0")]
    return next(iter([name for name in usual if name not in numbers] + barcodes + varied + numbers), None)


def _one_row_a_cell(path: Path, table: pd.DataFrame, request: Request) -> pd.DataFrame:
    """Join the guides of a cell that has a row for each. Other columns stay if its rows agree on them."""
    if table.index.is_unique:
        return table
    labels = _label_columns(table.columns, request)
    grouped = table.groupby(level=0, sort=False)
    varying = [name for name in table if (grouped[name].nunique() > 1).any()]
    if lanes := among(varying, BATCH_NAMES + SAMPLE_NAMES):
        raise InputError(
            f"In {path} one cell name occurs under several values of {lanes[0]!r}, so it names different "
            "cells. Give each lane as an input of its own, with a --labels file for each."
        )
    result = grouped.first().drop(columns=[name for name in varying if name not in labels])
    joined = {
        name: _joined(table.index.to_numpy(), as_text(table[name]).fillna("").to_numpy()) for name in labels
    }
    return result.assign(**joined)


def _joined(cells: np.ndarray, names: np.ndarray) -> pd.Series:
    """Each cell's names, sorted and joined as Cell Ranger joins them."""
    found: dict[object, set[str]] = {}
    for cell, name in zip(cells.tolist(), names.tolist(), strict=True):
        found.setdefault(cell, set()).add(name)
    return pd.Series({cell: "|".join(sorted(guides)) for cell, guides in found.items()}, dtype=object)
