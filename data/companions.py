"""The files in and beside an input that are read. Cache keys use this, so it imports nothing heavy."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

# GEO puts a sample's name before each of Cell Ranger's file names.
MATRIX_FILE = re.compile(r"(.*?)(?:matrix)?\.mtx(?:\.gz)?")
HDF5_FILE = re.compile(r"(.*?)(?:(?:sample_)?(?:filtered|raw)_\w+_bc_matri\w+)?\.h5")
MATRIX_FOLDER = re.compile(r".*(?:filtered|raw)_\w+_bc_matri\w+")
# The output of `cellranger count` and of `cellranger multi`, seen from the folders that users name.
PLACES = ("", "outs/", "count/", "per_sample_outs/*/count/", "outs/per_sample_outs/*/count/")
# Where the matrix lies in a folder, best first: in Cell Ranger's output, or in a folder that is the matrix.
MATRIX_PATTERNS = (
    "*filtered_*_bc_matri*.h5",
    "*filtered_*_bc_matri*/matrix.mtx*",
    "*.mtx",
    "*.mtx.gz",
    "*raw_*_bc_matri*.h5",
    "*raw_*_bc_matri*/matrix.mtx*",
)
PICTURE_TYPES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".gif", ".webp")
# Pictures may be sorted into folders, as in train/control. Deeper than that, the input is some other folder.
PICTURE_DEPTH = 2


def files_read(path: Path) -> list[Path]:
    """Everything whose content decides how `path` is read, which leaves out Cell Ranger's BAM file."""
    if path.is_dir() and not is_zarr(path):
        if matrices := find_matrices(path):
            return [file for matrix in matrices for file in files_read(matrix)]
        # The pictures' names matter too, and a folder's digest covers them.
        return [path] if any(find_pictures(path)) else []
    found = [path, beside(path, "protospacer_calls_per_cell.csv"), beside(path, "feature_reference.csv")]
    if MATRIX_FILE.fullmatch(path.name):
        found += [beside(path, name) for name in ("barcodes.tsv", "features.tsv", "genes.tsv")]
    return [file for file in found if file]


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
    """The matrix files of the best kind that a folder, or the `outs` in it, holds."""
    found = (sorted(folder.glob(place + name)) for place in PLACES for name in MATRIX_PATTERNS)
    return next(filter(None, found), [])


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
