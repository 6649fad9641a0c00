"""The formats of results: CSV that no spreadsheet takes for formulas, h5ad, and HTML."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2
import pandas as pd
from pandas.api.types import infer_dtype, is_numeric_dtype

from crlflow.data.process import process_wide
from crlflow.data.readers.text import spelt_out, without_nul

if TYPE_CHECKING:
    from anndata import AnnData

# A leading apostrophe makes a spreadsheet read the cell as text. Names that already have one
# before such a character get another, so that reading the file back is exact.
FORMULA = re.compile(r"^(?='*\s*[=+\-@\t\r])")
GUARD = re.compile(r"^'(?='*\s*[=+\-@\t\r])")
# Columns of names, which stay text even when every name is a number or "NA".
NAME_COLUMNS = (
    "perturbation",
    "gene",
    "program",
    "source",
    "target",
    "combination",
    "first",
    "second",
    "gene_set",
    "guide",
    "context",
    "genes",
    "dominant",
    "pathway",
    "column",
    *(f"single_{place}" for place in range(1, 9)),  # of up to eight members
)
# HDF5 would take a slash in a column's name for a path.
SLASH = "\N{DIVISION SLASH}"
# Values of a long table that are turned into text at a time.
WRITTEN_VALUES = 2**21


def write_csv(table: pd.DataFrame, path: Path) -> None:
    guarded = _map_text(table, lambda text: FORMULA.sub("'", spelt_out(text)))
    guarded.to_csv(path, index=False, float_format="%.6g", lineterminator="\n")


def write_long_csv(table: pd.DataFrame, path: Path) -> None:
    """The same for a row a cell, many times quicker. Text is always quoted, and numbers keep their digits."""
    import pyarrow
    from pyarrow import csv

    def arrow(column: pd.Series) -> pyarrow.Array:
        if is_numeric_dtype(column):
            return pyarrow.array(column, from_pandas=True)
        code, texts = pd.factorize(column)
        return pyarrow.array([FORMULA.sub("'", text) for text in texts], pyarrow.string()).take(code)

    names, step = [FORMULA.sub("'", name) for name in table], 1 + WRITTEN_VALUES // table.shape[1]
    with path.open("wb") as file:
        for start in range(0, max(len(table), 1), step):
            part = pyarrow.table(
                [arrow(column) for _, column in table.iloc[start : start + step].items()], names
            )
            csv.write_csv(part, file, csv.WriteOptions(include_header=not start))


def read_csv(path: Path, names: Sequence[str] = NAME_COLUMNS) -> pd.DataFrame:
    """What `write_csv` wrote. Only an empty field is missing: a gene may be called `nan`."""
    table = pd.read_csv(path, dtype=dict.fromkeys(names, str), keep_default_na=False, na_values=[""])
    return _map_text(table, lambda text: GUARD.sub("", text))


def _map_text(table: pd.DataFrame, change: Callable[[str], str]) -> pd.DataFrame:
    table = table.copy()
    for column in table.select_dtypes(exclude=["number", "bool"]):
        table[column] = (
            table[column].astype(object).map(lambda cell: change(cell) if isinstance(cell, str) else cell)
        )
    return table.rename(columns=change)


def write_h5ad(data: "AnnData", path: Path) -> None:
    """Write `data`, and leave it as it is."""
    with _nullable_strings():
        data.write_h5ad(path, convert_strings_to_categoricals=False)


@process_wide
def _nullable_strings() -> Iterator[None]:
    import anndata

    with anndata.settings.override(allow_write_nullable_strings=True):
        yield


def storable(table: pd.DataFrame) -> pd.DataFrame:
    """A copy in which whatever is neither numbers nor text is text. Missing values stay missing."""
    names = without_nul(pd.Series([str(name).replace("/", SLASH) for name in table], dtype=object))
    columns = {name: _column(table.iloc[:, at]).array for at, name in enumerate(names)}
    name = table.index.name
    name = spelt_out(name) if isinstance(name, str) and name not in columns else None
    return pd.DataFrame(columns, index=pd.Index(without_nul(pd.Series(table.index.astype(str)))).rename(name))


def _column(values: pd.Series) -> pd.Series:
    if values.dtype == object:
        values = values.infer_objects()
    kinds = values.cat.categories if isinstance(values.dtype, pd.CategoricalDtype) else values
    if is_numeric_dtype(kinds):
        return values
    if infer_dtype(kinds, skipna=False) == "string" and not kinds.hasnans:
        return without_nul(values)
    return without_nul(values.astype(object).map(str, na_action="ignore")).astype("category")


@cache
def open_templates(folder: Path) -> jinja2.Environment:
    """The templates of HTML pages. Users' text is escaped, and a missing value is an error."""
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
