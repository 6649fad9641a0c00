"""What every reader returns: one file's cells and matrices, not yet interpreted."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from crl_core.arrays import Mask
from crl_core.errors import InputError
from crl_core.wording import listed
from crlflow.data.labels.column_names import among, as_text
from crlflow.data.readers.rows import Rows, pick_columns
from crlflow.data.screen.record import ImageShape

MAIN = "X"
RAW = ".raw"
# The column that says which sample of `cellranger multi` a cell is from.
SAMPLE = "sample"
EXPRESSION_TYPE = "Gene Expression"
GUIDE_TYPE = "CRISPR Guide Capture"


@dataclass(frozen=True)
class Values:
    """A matrix and the table that describes its columns."""

    rows: Rows
    var: pd.DataFrame

    def only(self, columns: Mask) -> "Values":
        return Values(pick_columns(self.rows, np.flatnonzero(columns)), self.var[columns])


@dataclass(frozen=True)
class Guides:
    """Counts of each guide in each of `cells`."""

    counts: Values
    cells: pd.Index


@dataclass(frozen=True)
class Source:
    """One input."""

    format: str
    obs: pd.DataFrame
    matrices: dict[str, Values]  # MAIN, RAW and the layers
    guides: Guides | None = None
    calls: tuple[Path, ...] = ()  # the tables of guide calls that were found beside the input
    targets: dict[str, str] = field(default_factory=dict)  # guide -> target, as far as the input says
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    in_place: bool = False  # later stages can read a dense or CSR matrix from the input itself
    image: ImageShape | None = None  # the matrices' columns are then pixels, as they are stored
    eight_bit: bool = False  # the pixels are stored as bytes


def split_features(values: Values) -> tuple[Values, Values | None]:
    """The genes and the guides of a matrix that has Cell Ranger's feature types. Other types are left out."""
    columns = among(values.var.columns, ["featuretypes", "featuretype"])
    types = as_text(values.var[columns[0]]).to_numpy() if columns else np.array([], object)
    genes, guides = types == EXPRESSION_TYPE, types == GUIDE_TYPE
    if guides.any() and not genes.any():
        return values, values
    return values.only(genes) if genes.any() else values, values.only(guides) if guides.any() else None


def guide_table_targets(var: pd.DataFrame) -> dict[str, str]:
    """Each guide's target, under its identifier and its name, from a table with a row for each guide."""
    names = ["targetgenename", "intendedtargetname", "targetgene", "genetarget", "target"]
    columns = among(var.columns, names)
    if not columns:
        return {}
    targets = as_text(var[columns[0]]).fillna("")
    keys = [var[column] for column in among(var.columns, ["name"])] + [var.index]
    return {
        str(key): target for guides in keys for key, target in zip(guides, targets, strict=True) if target
    }


def check_shape(path: Path, key: str, rows: Rows, cells: int, genes: int) -> None:
    if rows.shape != (cells, genes):
        raise InputError(
            f"{path} names {cells:,} cells and {genes:,} genes, but its matrix {listed([key])} is "
            f"{rows.shape[0]:,} x {rows.shape[1]:,}. Export it again."
        )
