"""The screens of a batch: the rows of a sheet, or those in a folder, told from what else gathers there."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from os.path import realpath
from pathlib import Path
from typing import Any, get_args

from crl_core.errors import InputError
from crl_core.wording import suggestion
from crlflow.batch import own_settings
from crlflow.batch.jobs import Batch, Job, folded
from crlflow.batch.screens import quiet_seconds
from crlflow.data.readers.column_names import plain
from crlflow.data.readers.formats import REMEDIES, holds_arrays
from crlflow.data.readers.input_files import (
    HDF5,
    MATRIX_FILE,
    NUMPY,
    PARQUET,
    TEXT,
    extension,
    files_read,
    find_matrices,
    is_zarr,
)
from crlflow.data.readers.parse_files import ParseFiles
from crlflow.data.readers.tables import SNIFFED_LINES, read_table, text_lines
from crlflow.data.readers.text import clean
from crlflow.data.results.outputs import SUMMARY
from crlflow.execution.failures import printable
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
# Hidden files, which include rsync's unfinished ones, and the locks of Office.
UNSEEN = (".", "~$")
NUMBER = re.compile(r"(?<![\w.-])[-+]?\d[\d.]*(?:[eE][-+]?\d+)?(?![\w.-])")
# Sample sheets, labels and notes have fewer numbers in a row than a table of measurements.
FEWEST_NUMBERS = 3
RAW = re.compile(r"raw(?=_\w+_bc_matri)|(?<=DGE_)unfiltered")
# Screens come in these forms too, which crlflow does not read.
FOREIGN = re.compile(r"(?i)\.(rds|rdata|rda|qs2?|h5seurat|loom|zip|tgz|7z|tar)(\.(gz|bz2|xz|zst))?$")
# What Cell Ranger leaves around a matrix.
SIDE_ARCHIVE = re.compile(r"(?i)analysis\.(tar|tgz|zip)")
AROUND_A_MATRIX = ("outs", "*barcodes.tsv*", "*_bc_matri*")
NO_MATRIX = "It looks like the output of Cell Ranger, but holds no matrix. Copy it again."
NO_SCREEN = "It has a screen's settings, but is none. Subfolders are not searched, so move its screen up."
# Text that cannot be read is taken for notes up to this size, and beyond it for a screen.
LARGEST_NOTES_BYTES = 100_000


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
    own, problems, file = dict[str, Any](), [], _path(config, folder) if config else None
    for setting, text in cells.items():
        section, _, inner = setting.rpartition(".")
        try:
            (own.setdefault(section, {}) if section else own)[inner] = _value(setting, text, types, folder)
        except InputError as error:
            problems.append(str(error))
    problems += ["The screen has no input. Fill it in."] * (not own.get("inputs"))
    job = batch.refused(name, own, file, problems[0]) if problems else batch.job(name, own, file)
    return replace(job, problem=f"{batch.source.name}, line {number}: {job.problem}") if job.problem else job


def _value(setting: str, text: str, types: Mapping[str, Any], folder: Path) -> Any:
    kind = types[setting]
    if setting in SPLIT_AT_SEMICOLONS:
        parts = [part.strip() for part in text.split(";") if part.strip() not in ("", EMPTY)]
        return [_path(part, folder) for part in parts] if holds_paths(kind) else parts
    if text == EMPTY:
        return ""
    if {int, float} & {kind, *get_args(kind)}:
        text = clean(text)
        if MAYBE_THOUSANDS.fullmatch(text):
            raise InputError(f"The {setting} {text!r} is unclear. Write it without a thousands separator.")
        return text.replace(",", ".") if DECIMAL_COMMA.fullmatch(text) else text
    return _path(text, folder) if holds_paths(kind) else text


def _path(text: str, folder: Path) -> Path:
    """From the sheet's folder. The sheet may come from Windows, whose "Copy as path" also adds quotes."""
    return folder / os.path.expanduser(text.strip('"').replace("\\", "/"))  # noqa: PTH111


def read_folder(batch: Batch) -> tuple[list[Job], dict[str, str]]:
    """The folder's screens, and what was passed over, each with the reason. Subfolders are not searched."""
    own = {
        realpath(path) for path in (batch.out, batch.shared.cache, batch.config, *batch.shared.files) if path
    }
    paths = sorted(path for path in batch.source.iterdir() if not path.name.startswith(UNSEEN))
    reasons = {path: _why_not(path) for path in paths if realpath(path) not in own}
    for path in [path for path, reason in reasons.items() if not reason and path.is_file()]:
        for companion in files_read(path)[1:]:
            if (beside := batch.source / companion.name) in reasons:
                reasons[beside] = f"It is read with {path.name}."
    jobs = _jobs(batch, reasons)
    return jobs, {printable(path.name): printable(reason) for path, reason in reasons.items() if reason}


def _jobs(batch: Batch, reasons: dict[Path, str]) -> list[Job]:
    """The screens with their own settings, whose files, and those that they name, get their `reasons`."""
    beside = [path for path in reasons if own_settings.ENDING.search(path.name)]
    reasons |= dict.fromkeys(beside, "It holds settings, but no screen has its name.")
    jobs: dict[Path, Job] = {}
    named: dict[str, Path] = {}
    for path in [path for path, reason in reasons.items() if not reason]:
        files = own_settings.files_of(path, _name(path), beside)
        jobs[path] = own_settings.job_with(batch, printable(_name(path)), path, files)
        reasons |= dict.fromkeys(reasons.keys() & files, "")
        read_with = set(map(realpath, own_settings.named_in(files, batch.source)))
        named |= dict.fromkeys(read_with - {realpath(path)}, path)
    for path in reasons:
        # One with a settings file that is not its reader's is a screen too.
        if (reader := named.get(realpath(path))) and (
            path not in jobs or jobs[path].own_settings in (None, jobs[reader].own_settings)
        ):
            reasons[path] = f"It is read with {reader.name}."
    return [job for path, job in jobs.items() if not reasons[path]]


def find_unreadable(batch: Batch, jobs: Sequence[Job], passed_over: Mapping[str, str]) -> list[str]:
    """What was passed over though it looks like a screen, and has settled, and has no readable twin."""
    names = {folded(job.name) for job in jobs}
    found = []
    for name, reason in passed_over.items():
        path = batch.source / name
        is_foreign = FOREIGN.search(name) and not path.is_dir() and not SIDE_ARCHIVE.search(name)
        twins = {folded(FOREIGN.sub("", each)) for each in (name, RAW.sub("filtered", name))}
        if reason in (NO_MATRIX, NO_SCREEN) or (is_foreign and names.isdisjoint(twins)):
            with suppress(OSError):
                if not 0 <= quiet_seconds([path]) < batch.settle:
                    found.append(name)
    return found


def _name(path: Path) -> str:
    if match := MATRIX_FILE.fullmatch(path.name):
        return match[1].rstrip("_.") or "matrix"
    if path.is_dir() and path.suffix.lower() != ".zarr":
        return path.name
    return Path(re.sub(r"(?i)\.gz$", "", path.name)).stem


def _why_not(path: Path) -> str:
    """Why `path` is not a screen, or nothing if it may be. One that cannot be opened is left to fail."""
    filtered = path.with_name(RAW.sub("filtered", path.name))
    if filtered != path and filtered.exists():
        return f"It is the unfiltered twin of {filtered.name}."
    try:
        parse = [ParseFiles.of(matrix) for matrix in (find_matrices(path) if path.is_dir() else [path])]
        if parse and all(files and files.of_guides for files in parse):
            return "It holds only counts of guides. In a sheet, it can be a screen's labels."
        return _why_not_folder(path) if path.is_dir() else _why_not_file(path)
    except (OSError, InputError):
        return "It is not a table." if _may_be_notes(path) else ""


def _may_be_notes(path: Path) -> bool:
    with suppress(OSError):
        return extension(path) == ".txt" and path.stat().st_size <= LARGEST_NOTES_BYTES
    return False


def _why_not_folder(path: Path) -> str:
    if path.suffix.lower() == ".zarr" or is_zarr(path) or find_matrices(path) or holds_arrays(path):
        return ""
    if (path / SUMMARY).exists():
        return "It holds results."
    if any(any(path.glob(pattern)) for pattern in AROUND_A_MATRIX):
        return NO_MATRIX
    if (path / own_settings.INSIDE).exists():
        return NO_SCREEN
    return (
        "It is not a Zarr store, the output of Cell Ranger or Parse, or a folder of pictures. Name its "
        "screens in a sheet."
    )


def _why_not_file(path: Path) -> str:
    kind = extension(path)
    if path.name.endswith("molecule_info.h5"):
        return "It holds molecules, not a matrix."
    if kind in TEXT:
        counts = [len(NUMBER.findall(line)) for _, line in islice(text_lines(path), SNIFFED_LINES)]
        measured = 2 * sum(count >= FEWEST_NUMBERS for count in counts) > len(counts)
        return "" if measured else "It is not a table of measurements."
    if kind in (*HDF5, *PARQUET, *NUMPY, ".mtx"):
        return ""
    return f"It is not a kind of file that crlflow reads. {REMEDIES.get(kind, '')}".strip()
