"""The screens in a folder, told from what else gathers there."""

import re
from itertools import islice
from pathlib import Path

from crl_core.errors import InputError
from crlflow.batch.index import printable
from crlflow.batch.jobs import Batch, Job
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
from crlflow.data.readers.tables import SNIFFED_LINES, text_lines
from crlflow.data.results.outputs import SUMMARY

# Hidden files, which include rsync's unfinished ones, and the locks of Office.
UNSEEN = (".", "~$")
NUMBER = re.compile(r"(?<![\w.-])[-+]?\d[\d.]*(?:[eE][-+]?\d+)?(?![\w.-])")
# Sample sheets, labels and notes have fewer numbers in a row than a table of measurements.
FEWEST_NUMBERS = 3
RAW = re.compile(r"raw(?=_\w+_bc_matri)")


def read_folder(batch: Batch) -> tuple[list[Job], dict[str, str]]:
    """The folder's screens, and what was passed over, each with the reason. Subfolders are not searched."""
    own = {path.resolve() for path in (batch.out, batch.shared.cache, batch.config) if path}
    own |= {path.resolve() for path in batch.shared.files}
    paths = sorted(path for path in batch.source.iterdir() if not path.name.startswith(UNSEEN))
    reasons = {path: _why_not(path) for path in paths if path.resolve() not in own}
    for path in [path for path, reason in reasons.items() if not reason and path.is_file()]:
        for companion in files_read(path)[1:]:
            if (beside := batch.source / companion.name) in reasons:
                reasons[beside] = f"It is read with {path.name}."
    screens = [path for path, reason in reasons.items() if not reason]
    jobs = [batch.job(printable(_name(path)), {"inputs": [path]}) for path in screens]
    return jobs, {printable(path.name): printable(reason) for path, reason in reasons.items() if reason}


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
        return _why_not_folder(path) if path.is_dir() else _why_not_file(path)
    except (OSError, InputError):
        return "It is not a table." if extension(path) == ".txt" else ""


def _why_not_folder(path: Path) -> str:
    if path.suffix.lower() == ".zarr" or is_zarr(path) or find_matrices(path) or holds_arrays(path):
        return ""
    if (path / SUMMARY).exists():
        return "It holds results."
    return (
        "It is not a Zarr store, Cell Ranger's output or a folder of pictures. Name its screens in a sheet."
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
