"""results.xlsx: the tables as sheets, since Excel garbles a CSV file's letters outside ASCII."""

from collections.abc import Collection, Mapping
from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd
from xlsxwriter import Workbook

from crl_core import progress

FILE_NAME = "results.xlsx"
# A larger table takes seconds to write, and is left to its CSV file if Excel reads that rightly.
QUICK_CELLS = 50_000
MOST_ROWS, MOST_COLUMNS = 2**20 - 1, 2**14


def write_workbook(tables: Mapping[str, pd.DataFrame], path: Path, long: Collection[str] = ()) -> None:
    """Text is written as text, whatever it looks like. The first sheet says what each of the others holds.

    long: the tables that have a row a cell, which could take minutes whatever their letters.
    """
    notes, sheets = [], {}
    for name, table in tables.items():
        if table.size > QUICK_CELLS and name in long:
            note = f"Large: import {name}.csv as UTF-8, with names as text."
            cut = f" Excel shows only its first {MOST_ROWS:,} rows." * (len(table) > MOST_ROWS)
            notes.append((name, len(table), note + cut))
            continue
        if table.size > QUICK_CELLS and _is_ascii(table):
            notes.append(
                (name, len(table), f"Large, and all in plain letters: import {name}.csv, with names as text.")
            )
            continue
        sheets[name] = table.iloc[:MOST_ROWS, :MOST_COLUMNS]
        is_whole = sheets[name].shape == table.shape
        notes.append(
            (name, len(table), "" if is_whole else f"Cut at Excel's limit. {name}.csv has it all, in UTF-8.")
        )
    with Workbook(path, {"constant_memory": True, "tmpdir": str(path.parent)}) as book:
        # The same results give the same file.
        book.set_properties({"created": datetime(2000, 1, 1)})
        bold = book.add_format({"bold": True})
        for name, table in {
            "contents": pd.DataFrame(notes, columns=["table", "rows", "note"]),
            **sheets,
        }.items():
            sheet = book.add_worksheet(name)
            sheet.freeze_panes(1, 0)
            progress.report("sheets written", len(book.worksheets()) - 1, len(sheets) + 1)
            sheet.set_column(0, max(table.shape[1] - 1, 0), 18)
            for column, heading in enumerate(table):
                sheet.write_string(0, column, heading, bold)
            for row, values in enumerate(
                table.astype(object).where(table.notna(), "").itertuples(index=False), 1
            ):
                for column, value in enumerate(values):
                    if isinstance(value, bool | np.bool_):
                        sheet.write_boolean(row, column, value)
                    elif not isinstance(value, str) and np.isfinite(value):
                        sheet.write_number(
                            row, column, float(f"{value:.6g}") if isinstance(value, float) else value
                        )
                    elif value != "":
                        sheet.write_string(row, column, str(value))


def _is_ascii(table: pd.DataFrame) -> bool:
    texts = [
        table.columns,
        *(column.unique() for _, column in table.select_dtypes(exclude=["number", "bool"]).items()),
    ]
    return all(str(text).isascii() for each in texts for text in each)
