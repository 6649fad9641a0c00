"""The files in and beside an input that are read. Cache keys use this, so it imports nothing heavy."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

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
PICTURE_TYPES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".gif", ".webp")
# Pictures may be sorted into folders, as in train/control. Deeper than that, the input is some other folder.
PICTURE_DEPTH = 2


@dataclass(frozen=True)
class Sample:
    """A sample of `cellranger multi` that has cells in some matrix."""

    name: str
    cells: Path | None  # the file that lists them; None if the matrix is the sample's own
    calls: Path | None


def files_read(path: Path) -> list[Path]:
    """Everything whose content decides how `path` is read, which leaves out Cell Ranger's BAM file."""
    if path.is_dir() and not is_zarr(path):
        if matrices := find_matrices(path):
            return [file for matrix in matrices for file in files_read(matrix)]
        # The pictures' names matter too, and a folder's digest covers them.
        return [path] if any(find_pictures(path)) else []
    found = [path, beside(path, CALLS), find_reference(path)]
    found += [file for sample in find_samples(path) for file in (sample.cells, sample.calls)]
    if MATRIX_FILE.fullmatch(path.name):
        found += [beside(path, name) for name in ("barcodes.tsv", "features.tsv", "genes.tsv")]
    return [file for file in dict.fromkeys(found) if file]


def names_read(path: Path) -> list[str]:
    """The names of folders that are read as data, and so belong in a cache key: those of the samples."""
    matrices = find_matrices(path) if path.is_dir() and not is_zarr(path) else [path]
    return [sample.name for matrix in matrices for sample in find_samples(matrix)]


def is_zarr(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("zarr.json", ".zgroup", ".zarray"))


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


def find_matrices(folder: Path) -> list[Path]:
    """The matrix files of the best kind that a folder, the `outs` in it, or each of its samples holds."""
    roots = [folder] if folder.resolve().name == SAMPLES else [folder / SAMPLES, folder / "outs" / SAMPLES]
    samples = (sample for root in roots for sample in _subfolders(root))
    return (
        _best(folder, FILTERED)
        or [matrix for sample in samples for matrix in find_matrices(sample)]
        or _best(folder, UNFILTERED)
    )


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
