"""Predicted cells, means or counterfactuals as an AnnData, in memory or written a block at a time."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.io import write_elem

from crl_core.arrays import Matrix
from crl_core.errors import InputError
from crlflow.data.results.ownership import Target

# The key in `uns` of the table with a row for each predicted combination.
MARK = "combinations"
# Called after the last block, so that it can report on all of them.
Notes = Callable[[], dict[str, Any]]


@dataclass(frozen=True)
class Rows:
    """obs: with the column `perturbation`. values and each layer: (rows, genes)."""

    obs: pd.DataFrame
    values: Matrix
    layers: dict[str, Matrix] = field(default_factory=dict)


def to_anndata(genes: Sequence[str], blocks: Iterable[Rows], notes: Notes) -> AnnData:
    parts = list(blocks)
    layers = {
        name: np.vstack([part.layers[name] for part in parts], dtype=np.float32) for name in parts[0].layers
    }
    values = np.vstack([part.values for part in parts], dtype=np.float32)
    obs = _obs([part.obs for part in parts])
    return AnnData(values, obs=obs, var=pd.DataFrame(index=list(genes)), layers=layers, uns=notes())


def write_h5ad(path: Path, genes: Sequence[str], blocks: Iterable[Rows], notes: Notes) -> None:
    """The file that `to_anndata` would give."""
    with h5py.File(path, "w") as file:
        file.attrs.update({"encoding-type": "anndata", "encoding-version": "0.1.0"})
        write_elem(file, "layers", {})
        tables = []
        for block in blocks:
            tables.append(block.obs)
            _append(file, "X", block.values)
            for name, values in block.layers.items():
                _append(file["layers"], name, values)
        write_elem(file, "obs", _obs(tables))
        write_elem(file, "var", pd.DataFrame(index=list(genes)))
        write_elem(file, "uns", notes())


def check_target(target: Target) -> None:
    """Refuse a path that is no h5ad file, or at which something would be lost."""
    if target.path.suffix != ".h5ad" or target.path.is_dir():
        raise InputError(
            f"{target.what.capitalize()} are written as one h5ad file, which {target.path} is not. "
            "Name a FILE.h5ad."
        )
    target.check()


def _append(group: h5py.Group, name: str, values: Matrix) -> None:
    if name not in group:
        genes = values.shape[1]
        created = group.create_dataset(
            name,
            (0, genes),
            np.float32,
            maxshape=(None, genes),
            chunks=(max(1, 2**16 // genes), genes),
            compression="lzf",
        )
        created.attrs.update({"encoding-type": "array", "encoding-version": "0.2.0"})
    dataset = group[name]
    dataset.resize(len(dataset) + len(values), axis=0)
    dataset[-len(values) :] = values


def _obs(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Rows are numbered, unless their index has a name."""
    obs = pd.concat(tables, ignore_index=not tables[0].index.name).astype({"perturbation": "category"})
    return obs.set_axis(obs.index.astype(str))
