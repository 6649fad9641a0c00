"""effects.h5ad: every perturbation by every gene, written a few rows at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
from anndata.io import write_elem

from crl_core.arrays import Index
from crl_core.effects.tables import GeneEffects

FILE_NAME = "effects.h5ad"


@contextmanager
def writing_effects(
    path: Path, n_rows: int, genes: Sequence[str]
) -> Iterator[Callable[[Index, GeneEffects], None]]:
    """A function that fills some ascending rows. The others stay NaN. `label_effects` completes the file."""
    with h5py.File(path, "w") as file:
        file.attrs.update({"encoding-type": "anndata", "encoding-version": "0.1.0"})
        write_elem(file, "layers", {})
        write_elem(file, "var", pd.DataFrame(index=list(genes)))
        names, shape = ("X", "layers/se", "layers/q_value"), (n_rows, len(genes))
        tables = [file.create_dataset(name, shape, np.float32, fillvalue=np.nan) for name in names]
        for table in tables:
            table.attrs.update({"encoding-type": "array", "encoding-version": "0.2.0"})

        def write(rows: Index, effects: GeneEffects) -> None:
            for table, values in zip(tables, (effects.change, effects.error, effects.q_value), strict=True):
                table[rows] = values.astype(np.float32)

        yield write


def label_effects(path: Path, obs: pd.DataFrame) -> None:
    with h5py.File(path, "r+") as file:
        write_elem(file, "obs", obs)
