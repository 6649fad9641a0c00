"""Cell Ranger's matrices, as HDF5 or Matrix Market, with the guide files and the samples of `multi`."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.io

from crl_core.errors import InputError
from crlflow.data.readers.input_files import (
    CALLS,
    Sample,
    beside,
    find_reference,
    find_samples,
    readable,
    unpacked,
)
from crlflow.data.readers.rows import SAMPLE_VALUES, Entries, Rows, scattered, stacked
from crlflow.data.readers.source import (
    MAIN,
    SAMPLE,
    Guides,
    Source,
    Values,
    check_shape,
    check_size,
    guide_table_targets,
    split_features,
)
from crlflow.data.readers.stored import Stored, opened
from crlflow.data.readers.tables import read_table, text_lines

APART = "They are not from one run: give each sample's folder as an input of its own."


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
    stored = Stored(path, key, (cells, genes), group["data"].shape[0])
    rows = Rows(stored.shape, stored.n_values, stored.blocks, stored.sample)
    return _source("Cell Ranger HDF5", path, Values(rows, var), pd.Index(group["barcodes"].asstr()[:]))


def read_market(path: Path) -> Source:
    """A Matrix Market file, with the lists of barcodes and features beside it."""
    barcodes = beside(path, "barcodes.tsv")
    features = beside(path, "features.tsv") or beside(path, "genes.tsv")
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
    rows = scattered(shape, n_values, partial(_entries, path, (height, width), n_values, by_cell))
    return _source("Cell Ranger matrix folder", path, Values(rows, var), cells)


def join_samples(folder: Path, sources: list[Source]) -> Source:
    """The samples of a run that has no matrix of all its cells, as before Cell Ranger 10."""
    sources = [source for source in sources if len(source.obs)] or sources[:1]
    first, obs = sources[0], pd.concat(source.obs for source in sources)
    if obs.index.has_duplicates:
        raise InputError(f"The samples in {folder} share barcodes. {APART}")
    counts = [source.guides.counts for source in sources if source.guides]
    return replace(
        first,
        obs=obs,
        matrices={MAIN: _stacked(folder, [source.matrices[MAIN] for source in sources])},
        guides=Guides(_stacked(folder, counts), obs.index) if len(counts) == len(sources) else None,
        calls=tuple(file for source in sources for file in source.calls),
        targets={guide: target for source in sources for guide, target in source.targets.items()},
    )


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
    return Source(kind, _sample_table(cells, samples), {MAIN: genes}, counts, tuple(calls), targets, notes)


def _entries(path: Path, shape: tuple[int, int], n_values: int, by_cell: bool) -> Iterator[Entries]:
    """The entries a piece at a time; SciPy's own reader would hold them all."""
    seen = 0
    with unpacked(path, "a Matrix Market file") as file:
        while (line := file.readline()) and (line.startswith(b"%") or not line.strip()):
            pass
        types = {"row": "int64", "column": "int64", "value": "float32"}
        for piece in pd.read_csv(file, sep=r"\s+", names=list(types), dtype=types, chunksize=SAMPLE_VALUES):
            row, column = piece["row"].to_numpy() - 1, piece["column"].to_numpy() - 1
            if ((row < 0) | (row >= shape[0]) | (column < 0) | (column >= shape[1])).any():
                raise ValueError("an entry lies outside the matrix")
            seen += len(piece)
            cell, gene = (row, column) if by_cell else (column, row)
            yield cell, gene, piece["value"].to_numpy()
        if seen != n_values:
            raise ValueError(f"its header promises {n_values:,} entries and it has {seen:,}")


def _sample_table(cells: pd.Index, samples: list[Sample]) -> pd.DataFrame:
    """The cells with their samples, if there are any. A cell that no sample has is in none."""
    names = np.full(len(cells), None, object)
    for sample in samples:
        inside = cells.isin(_listed_cells(sample.cells)) if sample.cells else np.ones(len(cells), bool)
        if others := set(names[inside]) - {None}:
            raise InputError(f"The samples {min(others)!r} and {sample.name!r} share barcodes. {APART}")
        names[inside] = sample.name
    return pd.DataFrame({SAMPLE: names} if names.any() else {}, index=cells)


def _stacked(folder: Path, parts: list[Values]) -> Values:
    if not all(part.var.index.equals(parts[0].var.index) for part in parts):
        raise InputError(f"The samples in {folder} list different features. {APART}")
    return Values(stacked([part.rows for part in parts]), parts[0].var)


def _listed_cells(path: Path) -> list[str]:
    """The barcodes of a matrix, or all the fields of a list, which may have a genome's name before each."""
    if path.suffix != ".h5":
        return [field for _, line in text_lines(path) for field in re.split(r'[\s,;"]+', line)]
    with opened(path) as root:
        return list(root["matrix/barcodes"].asstr()[:])
