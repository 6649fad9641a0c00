"""Which reader an input needs."""

from collections.abc import Collection
from itertools import islice
from pathlib import Path

from crl_core.errors import InputError
from crl_core.layout import MIN_CELLS
from crl_core.wording import listed
from crlflow.data.cache.digests import check_exists, contents
from crlflow.data.readers.annotated import read_anndata, read_mudata
from crlflow.data.readers.cellranger import read_hdf5, read_market
from crlflow.data.readers.extensions import HDF5, NUMPY, PARQUET, TEXT, extension
from crlflow.data.readers.grids import ParquetGrid, TextGrid
from crlflow.data.readers.input_files import (
    PICTURE_TYPES,
    find_matrices,
    find_pictures,
    find_samples,
    is_zarr,
)
from crlflow.data.readers.samples import join_samples
from crlflow.data.readers.source import Source
from crlflow.data.readers.stored import is_array, opened
from crlflow.data.readers.tabular import read_grid

FORMATS = (
    "crlflow reads .h5ad, .h5mu, AnnData Zarr, Cell Ranger output, CSV, TSV or Parquet tables, NumPy or Zarr "
    "arrays, and folders of pictures."
)
REMEDIES = {
    ".rds": "Export the Seurat object as .h5ad.",
    ".h5seurat": "Export the Seurat object as .h5ad.",
    ".xlsx": "Save the sheet as CSV.",
    ".xls": "Save the sheet as CSV.",
    ".zip": "Unpack it first.",
    ".tar": "Unpack it first.",
    **dict.fromkeys(PICTURE_TYPES, "Give the folder of pictures as the input."),
}


def holds_arrays(path: Path) -> bool:
    """Whether an input is arrays or pictures, which `images` opens, and names no genes."""
    if not path.is_dir():
        return extension(path) in NUMPY
    if is_zarr(path):
        return not ((path / "var").exists() or (path / "mod").exists())
    # A few pictures are the figures in some other folder.
    return not find_matrices(path) and len(list(islice(find_pictures(path), MIN_CELLS))) == MIN_CELLS


def open_source(path: Path, named: Collection[str] = (), labelled_cells: Collection[str] = ()) -> Source:
    """Read an input's header and its tables of cells and genes. The other arguments help with tables."""
    check_exists(path)
    if holds_arrays(path):
        raise InputError(
            f"{path} holds arrays or pictures, which cannot be joined to a file of another kind. Give them "
            "as the only inputs, and their labels as a table."
        )
    if path.is_dir():
        return _folder(path)
    if (kind := extension(path)) in HDF5:
        if path.suffix.lower() == ".gz":
            raise InputError(f"{path} cannot be read in parts while it is gzipped. Unpack it with gunzip.")
        return _container(path)
    if kind == ".mtx":
        return read_market(path)
    if kind in TEXT + PARQUET:
        return read_grid((TextGrid if kind in TEXT else ParquetGrid).open(path), named, labelled_cells)
    remedy = REMEDIES.get(kind, "If it is one of these, give it the usual extension.")
    raise InputError(f"Cannot read {path}. {FORMATS} {remedy}")


def _folder(path: Path) -> Source:
    if is_zarr(path):
        return _container(path)
    if len(matrices := find_matrices(path)) == 1:
        return open_source(matrices[0])
    samples = {sample.name for matrix in matrices for sample in find_samples(matrix) if not sample.cells}
    if len(samples) == len(matrices) > 1:
        return join_samples(path, [open_source(matrix) for matrix in matrices])
    raise InputError(
        f"The folder {path} is not one Zarr store or one Cell Ranger output, nor has it {MIN_CELLS} "
        f"pictures. It holds {contents(path)}. "
        "Give the file of counts as the input, or several for several lanes, and any file of guide calls "
        "with --labels."
    )


def _container(path: Path) -> Source:
    with opened(path) as root:
        if "mod" in root:
            return read_mudata(path, root)
        if "obs" in root and "var" in root:
            return read_anndata(path, root)
        keys = [key for key in root if not is_array(root[key]) and {"barcodes", "indptr"} <= set(root[key])]
        if len(keys) == 1 and not path.is_dir():
            return read_hdf5(path, root, keys[0])
        raise InputError(f"{path} is not a screen: it holds {listed(root)}. {FORMATS}")
