"""A user's files: their kinds, those in and beside an input that are read, and opening them.

Cache keys use this, so it imports nothing heavy.
"""

import csv
import gzip
import json
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from crl_core.errors import InputError
from crl_core.wording import listed
from crlflow.data.readers.lockless import check_hdf5_locks
from crlflow.data.readers.parse_files import ParseFiles, find_parse_matrices

# The kinds of file that are read, by the end of their names.
HDF5 = (".h5ad", ".h5mu", ".h5", ".hdf5")
TEXT = (".csv", ".tsv", ".txt", ".tab")
PARQUET = (".parquet", ".pq")
NUMPY = (".npy", ".npz")
TABLES = TEXT + PARQUET
PICTURE_TYPES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".gif", ".webp")
# GEO puts a sample's name before each of Cell Ranger's file names.
MATRIX_FILE = re.compile(r"(.*?)(?:matrix)?\.mtx(?:\.gz)?")
HDF5_FILE = re.compile(r"(.*?)(?:(?:sample_)?(?:filtered|raw)_\w+_bc_matri\w+)?\.h5")
MATRIX_FOLDER = re.compile(r".*(?:filtered|raw)_\w+_bc_matri\w+")
# Where Cell Ranger's files lie, seen from the folders that users name. From version 10 there is no `count`.
PLACES = ("", "outs/", "count/")
# Where the matrix lies in a folder, best first: in Cell Ranger's output, or in a folder that is the matrix.
FILTERED = ("*filtered_*_bc_matri*.h5", "*filtered_*_bc_matri*/matrix.mtx*", "*.mtx", "*.mtx.gz")
UNFILTERED = ("*raw_*_bc_matri*.h5", "*raw_*_bc_matri*/matrix.mtx*")
# `cellranger multi` keeps each sample's cells and guide calls in a folder of the sample's name, under this.
SAMPLES = "per_sample_outs"
CALLS, REFERENCE = "protospacer_calls_per_cell.csv", "feature_reference.csv"
# What lists a sample's cells, smallest first.
CELL_LISTS = ("*filtered_barcodes.csv*", "*filtered_*_bc_matri*/barcodes.tsv*", FILTERED[0])
# Pictures may be sorted into folders, as in train/control. Deeper than that, the input is some other folder.
PICTURE_DEPTH = 2
# What the libraries raise for a file that is damaged, or of another kind.
READ_ERRORS = (
    OSError,
    EOFError,
    ValueError,
    KeyError,
    RuntimeError,
    OverflowError,
    zlib.error,
    csv.Error,
    BadZipFile,
)


@dataclass(frozen=True)
class Sample:
    """A sample of `cellranger multi` that has cells in some matrix."""

    name: str
    cells: Path | None  # the file that lists them; None if the matrix is the sample's own
    calls: Path | None


def extension(path: Path) -> str:
    """The file's extension in lower case, looking past .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def files_read(path: Path) -> list[Path]:
    """Everything whose content decides how `path` is read, which leaves out Cell Ranger's BAM file."""
    if is_folder(path):
        if matrices := find_matrices(path):
            return [file for matrix in matrices for file in files_read(matrix)]
        # The pictures' names matter too, and a folder's digest covers them.
        return [path] if any(find_pictures(path)) else []
    if parse := ParseFiles.of(path):
        return parse.read
    found = [path, beside(path, CALLS), find_reference(path)]
    found += [file for sample in find_samples(path) for file in (sample.cells, sample.calls)]
    if MATRIX_FILE.fullmatch(path.name):
        found += [beside(path, name) for name in ("barcodes.tsv", "features.tsv", "genes.tsv")]
    return [file for file in dict.fromkeys(found) if file]


def names_read(path: Path) -> list[str]:
    """The names of folders that are read as data, and so belong in a cache key: those of the samples."""
    matrices = find_matrices(path) if is_folder(path) else [path]
    return [sample.name for matrix in matrices for sample in find_samples(matrix)]


def is_zarr(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("zarr.json", ".zgroup", ".zarray"))


def is_folder(path: Path) -> bool:
    """Whether it is a folder of files, and no Zarr store."""
    return path.is_dir() and not is_zarr(path)


def find_pictures(folder: Path, depth: int = PICTURE_DEPTH) -> Iterator[str]:
    """The paths of a folder's pictures, relative to it. Hidden files, as macOS adds them, are passed over."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith((".", "__MACOSX")):
                continue
            if entry.name.lower().endswith(PICTURE_TYPES) and not entry.is_dir():
                yield entry.name
            elif depth and entry.is_dir() and os.access(entry, os.R_OK):
                yield from (f"{entry.name}/{name}" for name in find_pictures(Path(entry), depth - 1))


def find_tables(folder: Path) -> list[Path]:
    """The tables in a folder of pictures, which are searched for their labels."""
    files = (path for path in sorted(folder.iterdir()) if path.is_file() and not path.name.startswith("."))
    return [path for path in files if extension(path) in TABLES]


def find_matrices(folder: Path) -> list[Path]:
    """The matrix files of the best kind that a folder, the `outs` in it, or each of its samples holds."""
    roots = [folder] if folder.resolve().name == SAMPLES else [folder / SAMPLES, folder / "outs" / SAMPLES]
    samples = (sample for root in roots for sample in _subfolders(root))
    found = (
        _best(folder, FILTERED)
        or [matrix for sample in samples for matrix in find_matrices(sample)]
        or _best(folder, UNFILTERED)
    )
    return (find_parse_matrices(folder) or found) if all(map(ParseFiles.of, found)) else found


def find_samples(matrix: Path) -> list[Sample]:
    """The sample that a matrix of `cellranger multi` belongs to, or all that the run's own matrix pools."""
    run, own = _place_in_run(matrix)
    if own:
        return [Sample(own.name, None, beside(matrix, CALLS) or _sample_calls(own))]
    folders = _subfolders(run / SAMPLES) if run else []
    lists = ((folder, next(iter(_best(folder, CELL_LISTS)), _sample_calls(folder))) for folder in folders)
    return [Sample(folder.name, cells, _sample_calls(folder)) for folder, cells in lists if cells]


def find_reference(matrix: Path) -> Path | None:
    """The feature reference beside a matrix, or else the one that its run keeps for all samples."""
    run, _ = _place_in_run(matrix)
    shared = _best(run, (REFERENCE, f"multi/count/{REFERENCE}")) if run else []
    return beside(matrix, REFERENCE) or next(iter(shared), None)


def _place_in_run(matrix: Path) -> tuple[Path | None, Path | None]:
    """The `outs` of `cellranger multi` that a matrix lies in, and the sample's folder if it lies in one."""
    if MATRIX_FILE.fullmatch(matrix.name) or HDF5_FILE.fullmatch(matrix.name):
        # A link may lead into a run, or lead out of one to where a sample is kept.
        for home in (matrix.parent.resolve(), matrix.parent.absolute()):
            home = home.parent if MATRIX_FOLDER.fullmatch(home.name) else home
            home = home.parent if home.name == "count" else home
            if home.parent.name == SAMPLES:
                return home.parent.parent, home
            home = home.parent if home.name == "multi" and not (home / SAMPLES).is_dir() else home
            if (home / SAMPLES).is_dir():
                return home, None
    return None, None


def _sample_calls(folder: Path) -> Path | None:
    names = [f"{place}{CALLS}{end}" for place in ("crispr_analysis/", "") for end in ("", ".gz")]
    return next(iter(_best(folder, names)), None)


def _best(folder: Path, patterns: Sequence[str]) -> list[Path]:
    found = (sorted(folder.glob(place + pattern)) for place in PLACES for pattern in patterns)
    return next(filter(None, found), [])


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("[!.]*") if path.is_dir())


def beside(matrix: Path, name: str) -> Path | None:
    """The file called `name`, gzipped or not, that belongs to a Cell Ranger matrix file."""
    if not (match := MATRIX_FILE.fullmatch(matrix.name) or HDF5_FILE.fullmatch(matrix.name)):
        return None
    home = matrix.parent.resolve()
    prefixes = [match[1], f"{match[1]}_", f"{match[1]}."]
    # A file without the sample's name could be another sample's, unless there is no other.
    if len(list(home.glob("*.h5" if matrix.suffix == ".h5" else "*.mtx*"))) == 1:
        prefixes.append("")
    folders = [home, home.parent] if MATRIX_FOLDER.fullmatch(home.name) else [home]
    places = [place for folder in folders for place in (folder / "crispr_analysis", folder)]
    files = (place / f"{prefix}{name}{end}" for place in places for prefix in prefixes for end in ("", ".gz"))
    return next((file for file in files if file.is_file()), None)


def check_exists(path: Path) -> None:
    with opening():
        if not path.exists():
            folder = next(parent for parent in path.absolute().parents if parent.is_dir())
            # Only the first line goes into an index or a notice, whose readers may not see the folder.
            raise InputError(f"There is no file or folder {path}.\n{folder} holds {contents(folder)}.")


def contents(folder: Path) -> str:
    """The first names in a folder, for a message."""
    return listed(sorted(child.name for child in folder.iterdir() if not child.name.startswith(".")), 20)


@contextmanager
def opening(path: Path | None = None) -> Iterator[None]:
    """Turn the system's refusal to open a file into a message. `path` is named if the system names none."""
    try:
        yield
    except (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError) as error:
        raise InputError(f"Cannot open {error.filename or path}: {error.strerror}.") from None


@contextmanager
def readable(path: Path, kind: str) -> Iterator[None]:
    """Turn a library's failure to read `path` into a message for the user."""
    try:
        with opening(path):
            yield
    except InputError:
        raise
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV in the UTF-8 encoding.") from None
    except READ_ERRORS as error:
        check_hdf5_locks(error, path)
        cause = str(error).strip().partition("\n")[0][:200]
        raise InputError(
            f"Cannot read {path} as {kind} ({cause}). It may be truncated, still being copied, or another "
            "kind of file. Copy or export it again."
        ) from None


@contextmanager
def unpacked(path: Path, kind: str, mode: str = "rb", encoding: str | None = None) -> Iterator[Any]:
    """The open file, gzipped or not, which is `readable` during the block."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with readable(path, kind), opener(path, mode, encoding=encoding) as file:
        yield file


def read_object(path: Path) -> dict[str, Any]:
    """The object in a JSON file, which is empty if the file is missing, unreadable or something else."""
    with suppress(OSError, ValueError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    return {}
