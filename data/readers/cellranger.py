"""Cell Ranger's matrices, as HDF5 or Matrix Market, with the guide files beside them."""

import gzip
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
import scipy.io

from crl_core.errors import InputError
from crlflow.data.readers.input_files import CALLS, beside, find_reference, find_samples
from crlflow.data.readers.limits import check_size
from crlflow.data.readers.rows import SAMPLE_VALUES, Entries, Scattered
from crlflow.data.readers.samples import sample_table
from crlflow.data.readers.source import (
    MAIN,
    Guides,
    Source,
    Values,
    check_shape,
    guide_table_targets,
    split_features,
)
from crlflow.data.readers.stored import Stored
from crlflow.data.readers.tables import read_table, readable, text_lines


def read_hdf5(path: Path, root: Any, key: str) -> Source:
    """The genes x cells CSC matrix at `key`, which read by rows is cells x genes CSR."""
    group = root[key]
    genes, cells = map(int, group["shape"][:])
    check_size(str(path), cells=cells, genes=genes)
    if "features" in group:
        features = group["features"]
        names = [name for name in ("id", "name", "feature_type", "target_gene_name") if name in features]
        var = pd.DataFrame({name: features[name].asstr()[:] for name in names}).set_index("id")
    else:
        var = pd.DataFrame({"name": group["gene_names"].asstr()[:]}, index=group["genes"].asstr()[:])
    rows = Stored(path, key, (cells, genes), group["data"].shape[0])
    return _source("Cell Ranger HDF5", path, Values(rows, var), pd.Index(group["barcodes"].asstr()[:]))


def read_market(path: Path) -> Source:
    """A Matrix Market file, with the lists of barcodes and features beside it."""
    barcodes, features = (
        beside(path, "barcodes.tsv"),
        beside(path, "features.tsv") or beside(path, "genes.tsv"),
    )
    if not barcodes or not features:
        raise InputError(
            f"{path} needs barcodes.tsv and features.tsv beside it, gzipped or not. Copy them there."
        )
    with readable(path, "a Matrix Market file"):
        height, width, n_values, layout, field, symmetry = scipy.io.mminfo(path)
        if (layout, symmetry) != ("coordinate", "general") or field not in ("integer", "real"):
            raise ValueError(f"it is {layout} {field} {symmetry}, not a general list of entries")
    check_size(str(path), cells=max(height, width), genes=min(height, width))
    cells = pd.Index([line.split("\t")[0].strip() for _, line in text_lines(barcodes)])
    var = pd.DataFrame([line.rstrip("\n").split("\t")[:3] for _, line in text_lines(features)])
    var = var.rename(columns={0: "id", 1: "name", 2: "feature_type"}).set_index("id") if len(var) else var
    by_cell = (height, width) != (len(var), len(cells)) and height == len(cells)
    shape = (height, width) if by_cell else (width, height)
    check_size(str(path), genes=shape[1])
    rows = Scattered(shape, n_values, partial(_entries, path, (height, width), n_values, by_cell))
    return _source("Cell Ranger matrix folder", path, Values(rows, var), cells)


def _source(kind: str, path: Path, values: Values, cells: pd.Index) -> Source:
    check_shape(path, path.name, values.rows, len(cells), len(values.var))
    genes, guides = split_features(values)
    targets = guide_table_targets(guides.var) if guides else {}
    notes = []
    if reference := find_reference(path):
        targets |= guide_table_targets(read_table(reference, ["id"]).set_index("id"))
        notes.append("Guides are matched to their targets by feature_reference.csv.")
    if left := len(values.var) - len(genes.var):
        notes.append(f"{left:,} features that are not genes, such as guides and antibodies, are set aside.")
    samples = find_samples(path)
    # For a sample without a call, Cell Ranger writes only the header.
    calls = [file for sample in samples if (file := sample.calls) and list(islice(text_lines(file), 1, 2))]
    if not any(sample.calls for sample in samples) and (file := beside(path, CALLS)):
        calls = [file]
    counts = Guides(guides, cells) if guides else None
    return Source(kind, sample_table(cells, samples), {MAIN: genes}, counts, tuple(calls), targets, notes)


def _entries(path: Path, shape: tuple[int, int], n_values: int, by_cell: bool) -> Iterator[Entries]:
    """The entries a piece at a time; SciPy's own reader would hold them all."""
    opener = gzip.open if path.suffix == ".gz" else open
    seen = 0
    with readable(path, "a Matrix Market file"), opener(path, "rb") as file:
        while (line := file.readline()) and (line.startswith(b"%") or not line.strip()):
            pass
        types = {"row": "int64", "column": "int64", "value": "float32"}
        for piece in pd.read_csv(file, sep=r"\s+", names=list(types), dtype=types, chunksize=SAMPLE_VALUES):
            row, column = piece["row"].to_numpy() - 1, piece["column"].to_numpy() - 1
            if ((row < 0) | (row >= shape[0]) | (column < 0) | (column >= shape[1])).any():
                raise ValueError("an entry lies outside the matrix")
            seen += len(piece)
            yield (
                (row, column, piece["value"].to_numpy())
                if by_cell
                else (column, row, piece["value"].to_numpy())
            )
        if seen != n_values:
            raise ValueError(f"its header promises {n_values:,} entries and it has {seen:,}")
