"""Program activities in the results: the scorer's file, and the keys under which an AnnData holds them.

The file is laid out as `model.zarr.zip` is. The field names of `StoredScorer` and of the dataclasses inside
it are the format: add fields only with a default, and never rename or remove one.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from crl_core.activities import Scorer
from crl_core.arrays import Matrix
from crl_core.errors import InputError
from crlflow.data.cache.records import load_stored, save_file
from crlflow.data.labels.lanes import unique_names
from crlflow.data.results.outputs import read_summary

if TYPE_CHECKING:
    from anndata import AnnData

FILE_NAME = "activities.zarr.zip"
FORMAT_VERSION = 1
# The start of each program's column in `obs`, the matrix in `obsm`, and the table of programs in `uns`.
PREFIX, MATRIX, TABLE = "crl_activity_", "X_crl_activity", "crl_activities"
# Enough to recognise a pathway by.
NAMED_GENES = 5


@dataclass(frozen=True)
class StoredScorer:
    genes: list[str]
    programs: list[str]
    signs: list[int]  # each activity's direction against its column of programs.csv
    scorer: Scorer
    depth: float | None  # the median of the run's depth column, if that gave the sizes

    def table(self) -> pd.DataFrame:
        """A row for each program, with its column in `obs` and the genes that raise its activity most."""
        shares = (self.scorer.weights * np.abs(self.scorer.loadings)).T
        leading = [[gene for gene in np.argsort(-row)[:NAMED_GENES] if row[gene] > 0] for row in shares]
        keys = [PREFIX + re.sub(r"[^\w.-]+", "_", name).strip("_") for name in self.programs]
        genes = [" ".join(self.genes[gene] for gene in row) for row in leading]
        return pd.DataFrame(
            {"program": self.programs, "key": unique_names(keys), "sign": self.signs, "genes": genes}
        )


def save_scorer(folder: Path, stored: StoredScorer) -> None:
    save_file(folder / FILE_NAME, stored, FORMAT_VERSION)


def load_scorer(folder: Path) -> StoredScorer:
    """The scorer in a folder of results, or else the reason why it has none."""
    summary = read_summary(folder)
    if FILE_NAME in summary["files"]:
        return load_stored(folder / FILE_NAME, StoredScorer, FORMAT_VERSION)
    if summary["input"]["summary"]:
        cause = "it read a condition summary, which does not show how cells vary. Run on the cells"
    elif summary["input"].get("image"):
        cause = "it read images, which have no genes. Their latent values are X_crl in cells.h5ad"
    elif any(stage["name"] == "activities" for stage in summary["stages"]):
        cause = "it found no program"
    else:
        cause = f"an earlier crlflow wrote it, without {FILE_NAME}. Run the analysis again"
    raise InputError(f"No cells can be scored with the run in {folder}: {cause}.")


def add_activities(cells: "AnnData", table: pd.DataFrame, values: Matrix) -> None:
    """values: (cells, programs), in the order of the `table`."""
    columns = pd.DataFrame(values, cells.obs_names, list(table["key"]), np.float32)
    cells.obs = pd.concat([cells.obs.drop(columns=columns.columns, errors="ignore"), columns], axis=1)
    cells.obsm[MATRIX], cells.uns[TABLE] = columns.to_numpy(copy=True), table.rename(index=str)
