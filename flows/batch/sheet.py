"""The screens of a sheet: a row for each, with its name, its input and any settings."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from crl_core.errors import InputError
from crl_core.wording import suggestion
from crlflow.batch.jobs import Batch, Job
from crlflow.data.readers.column_names import plain
from crlflow.data.readers.tables import read_table
from crlflow.settings.job import Settings
from crlflow.settings.loading import holds_paths
from crlflow.settings.sections import Section

SHEET_TYPES = (".csv", ".tsv", ".txt")
# Ten thousand rows of long paths. A larger file is a screen that was given by mistake.
LARGEST_SHEET_BYTES = 10_000_000
# Columns for people, like those whose name starts with #.
REMARKS = {"note", "notes", "comment", "comments", "remark", "remarks"}
# Settings that take a list, whose items may hold commas.
SPLIT_AT_SEMICOLONS = {"inputs", "labels", "where"}
# A blank cell sets nothing, so this stands for the empty value, as in --batch "".
EMPTY = '""'
# 0,05 is a fraction wherever it was typed, but 1,500 and 1.500 are each 1500 in some countries.
DECIMAL_COMMA = re.compile(r"\d+,\d+([eE][-+]?\d+)?")
MAYBE_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


def read_sheet(batch: Batch) -> list[Job]:
    """A fault in the header is raised. A fault in a row is that screen's problem."""
    sheet = batch.source
    if sheet.suffix.lower() not in SHEET_TYPES or sheet.stat().st_size > LARGEST_SHEET_BYTES:
        raise InputError(
            f"{sheet} is neither a folder of screens nor a CSV sheet with the columns name,input. Save a "
            "workbook as CSV, or analyse a single screen with `crlflow run`."
        )
    table = read_table(sheet, ("name", "input"))
    columns = _columns(sheet, list(table.columns))
    rows = zip(table.index, table.to_dict("records"), strict=True)
    return [
        _job(batch, number, {setting: row[column] for setting, column in columns.items() if row[column]})
        for number, row in rows
        if not row["name"].startswith("#") and any(row[column] for column in columns.values())
    ]


def _columns(sheet: Path, header: list[str]) -> dict[str, str]:
    """For each setting that the sheet holds, its column. `steps` of `[sampler]` is "sampler.steps"."""
    known = ["name", "config", *_annotations()]
    spellings = {plain(name): name for name in known if name not in ("inputs", "out")} | {"input": "inputs"}
    columns: dict[str, str] = {}
    for column in header:
        if column.startswith("#") or plain(column) in REMARKS:
            continue
        if plain(column) == "out":
            raise InputError(f"{sheet} has a column {column!r}, but results go to DIR/name. Remove it.")
        if (setting := spellings.get(plain(column))) is None:
            raise InputError(
                f"{sheet} has a column {column!r}, which is not a setting."
                f"{suggestion(column, spellings.values())} Start its name with # to have it ignored."
            )
        if (other := columns.setdefault(setting, column)) != column:
            raise InputError(f"{sheet} has the columns {other!r} and {column!r}, which are one. Remove one.")
    return columns


def _annotations() -> dict[str, Any]:
    """The type of every setting."""
    types: dict[str, Any] = {}
    for name, field in Settings.model_fields.items():
        if isinstance(section := field.default, Section):
            types |= {f"{name}.{inner}": own.annotation for inner, own in type(section).model_fields.items()}
        else:
            types[name] = field.annotation
    return types


def _job(batch: Batch, number: int, cells: dict[str, str]) -> Job:
    folder, types = batch.source.parent, _annotations()
    name, config = cells.pop("name", ""), cells.pop("config", None)
    own: dict[str, Any] = {}
    try:
        for setting, text in cells.items():
            section, _, inner = setting.rpartition(".")
            (own.setdefault(section, {}) if section else own)[inner] = _value(setting, text, types, folder)
        if not own.get("inputs"):
            raise InputError("The screen has no input. Fill it in.")
        job = batch.job(name, own, _path(config, folder) if config else None)
    except InputError as error:
        job = Job(name, (), problem=str(error))
    return replace(job, problem=f"{batch.source.name}, line {number}: {job.problem}") if job.problem else job


def _value(setting: str, text: str, types: Mapping[str, Any], folder: Path) -> Any:
    kind = types[setting]
    if setting in SPLIT_AT_SEMICOLONS:
        parts = [part.strip() for part in text.split(";") if part.strip() not in ("", EMPTY)]
        return [_path(part, folder) for part in parts] if holds_paths(kind) else parts
    if text == EMPTY:
        return ""
    if {int, float} & {kind, *get_args(kind)}:
        if MAYBE_THOUSANDS.fullmatch(text):
            raise InputError(f"The {setting} {text!r} is unclear. Write it without a thousands separator.")
        return text.replace(",", ".") if DECIMAL_COMMA.fullmatch(text) else text
    return _path(text, folder) if holds_paths(kind) else text


def _path(text: str, folder: Path) -> Path:
    """From the sheet's folder. The sheet may come from Windows, whose "Copy as path" also adds quotes."""
    return folder / os.path.expanduser(text.strip('"').replace("\\", "/"))  # noqa: PTH111
