"""Result tables as CSV in which a spreadsheet never takes a name for a formula."""

import re
from collections.abc import Callable
from pathlib import Path

import pandas as pd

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
)


def write_csv(table: pd.DataFrame, path: Path) -> None:
    guarded = _map_text(table, lambda text: FORMULA.sub("'", text))
    guarded.to_csv(path, index=False, float_format="%.6g", lineterminator="\n")


def read_csv(path: Path) -> pd.DataFrame:
    """What `write_csv` wrote. Only an empty field is missing: a gene may be called `nan`."""
    table = pd.read_csv(path, dtype=dict.fromkeys(NAME_COLUMNS, str), keep_default_na=False, na_values=[""])
    return _map_text(table, lambda text: GUARD.sub("", text))


def _map_text(table: pd.DataFrame, change: Callable[[str], str]) -> pd.DataFrame:
    table = table.copy()
    for column in table.select_dtypes(exclude=["number", "bool"]):
        table[column] = (
            table[column].astype(object).map(lambda cell: change(cell) if isinstance(cell, str) else cell)
        )
    return table.rename(columns=change)
