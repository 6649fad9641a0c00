"""The files beside an input that are read with it. Cache keys use this, so it imports nothing heavy."""

import re
from pathlib import Path

# GEO puts a sample's name before each of Cell Ranger's file names.
MATRIX_FILE = re.compile(r"(.*?)(?:matrix)?\.mtx(?:\.gz)?")
HDF5_FILE = re.compile(r"(.*?)(?:(?:sample_)?(?:filtered|raw)_\w+_bc_matri\w+)?\.h5")
MATRIX_FOLDER = re.compile(r".*(?:filtered|raw)_\w+_bc_matri\w+")


def companions(path: Path) -> list[Path]:
    """Every file outside `path` whose content decides how `path` is read."""
    if path.is_dir():
        matrices = sorted([*path.glob("*.mtx*"), *path.glob("*.h5")])
        return [
            file for matrix in matrices for file in companions(matrix) if path.resolve() not in file.parents
        ]
    found = [beside(path, "protospacer_calls_per_cell.csv"), beside(path, "feature_reference.csv")]
    if MATRIX_FILE.fullmatch(path.name):
        found += [beside(path, name) for name in ("barcodes.tsv", "features.tsv", "genes.tsv")]
    return [file for file in found if file]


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
