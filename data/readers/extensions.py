"""The kinds of file that are read, by the end of their names."""

from pathlib import Path

HDF5 = (".h5ad", ".h5mu", ".h5", ".hdf5")
TEXT = (".csv", ".tsv", ".txt", ".tab")
PARQUET = (".parquet", ".pq")
NUMPY = (".npy", ".npz")


def extension(path: Path) -> str:
    """The file's extension in lower case, looking past .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix
