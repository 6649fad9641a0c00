"""Dense and sparse matrices in HDF5 or Zarr, in the layout that AnnData and Cell Ranger share."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import zarr
from scipy import sparse

from crl_core.arrays import Index, Mask
from crl_core.errors import InputError
from crlflow.data.limits import check_size
from crlflow.data.readers.rows import SAMPLE_VALUES, Block, Entries, Rows, Scattered, block_rows, stack
from crlflow.data.tables import readable

# A sample is drawn from this many places, because files are often sorted by condition or by lane.
SAMPLE_PLACES = 8
# Values in a chunk of a converted matrix: 4 MB, so that a block of cells wastes little at its two ends.
STORED_CHUNK = 2**20


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """The root of a Zarr folder or an HDF5 file, for reading only."""
    if path.is_dir():
        with readable(path, "a Zarr store"):
            yield zarr.open_group(path, mode="r")
    else:
        with readable(path, "an HDF5 file"), h5py.File(path, "r") as file:
            yield file


def is_array(node: Any) -> bool:
    return isinstance(node, h5py.Dataset | zarr.Array)


def matrix_shape(node: Any) -> tuple[int, int] | None:
    """The shape of a dense or sparse matrix of numbers, and None for anything else."""
    shape = node.shape if is_array(node) else node.attrs.get("shape", node.attrs.get("h5sparse_shape"))
    if (
        shape is None
        or len(shape) != 2
        or (node if is_array(node) else node["data"]).dtype.kind not in "biuf"
    ):
        return None
    return int(shape[0]), int(shape[1])


def stored_rows(path: Path, root: Any, key: str) -> Rows:
    """The matrix at `key`, of which only the header is read."""
    node = root[key]
    if (shape := matrix_shape(node)) is None:
        raise InputError(f"{key} in {path} is not a matrix of numbers. Store cells x genes there.")
    cells, genes = shape
    check_size(str(path), cells=cells, genes=genes)
    if is_array(node):
        return Stored(path, key, (cells, genes), cells * genes)
    if "csc" in str(node.attrs.get("encoding-type", node.attrs.get("h5sparse_format"))):
        return Scattered((cells, genes), node["data"].shape[0], partial(_by_gene, path, key, (genes, cells)))
    return Stored(path, key, (cells, genes), node["data"].shape[0])


@dataclass(frozen=True)
class Stored:
    """A dense or CSR matrix, any of whose rows can be read directly. It pickles as a handle."""

    path: Path
    key: str
    shape: tuple[int, int]
    n_values: int

    def read(self, start: int, stop: int) -> Block:
        with opened(self.path) as root:
            node = root[self.key]
            if is_array(node):
                return np.asarray(node[start:stop], np.float32)
            return _compressed(node, start, stop, self.shape[1])

    def take(self, rows: Index) -> Block:
        """The given rows, in the given order, reading only the spans of the blocks that hold them."""
        wanted, back = np.unique(rows, return_inverse=True)
        if not len(wanted):
            return self.read(0, 0)
        parts = []
        for run in np.split(wanted, np.flatnonzero(np.diff(wanted // block_rows(self.shape[1]))) + 1):
            span = self.read(int(run[0]), int(run[-1]) + 1)
            parts.append(span if len(run) == span.shape[0] else span[run - run[0]])
        block = parts[0] if len(parts) == 1 else stack(parts)
        return block if np.array_equal(wanted, rows) else block[back]

    def blocks(self) -> Iterator[Block]:
        cells, step = self.shape[0], block_rows(self.shape[1])
        return (self.read(start, min(start + step, cells)) for start in range(0, cells, step))

    def sample(self, keep: Mask) -> Block:
        run = max(16, SAMPLE_VALUES * self.shape[0] // max(1, self.n_values) // SAMPLE_PLACES)
        parts = np.array_split(np.flatnonzero(keep), SAMPLE_PLACES)
        return self.take(
            np.concatenate([part[part < part[0] + 4 * run][:run] for part in parts if len(part)])
        )


def _compressed(node: Any, start: int, stop: int, width: int) -> sparse.csr_array:
    """Rows of a CSR group, checked, since SciPy's kernels trust the indices."""
    offsets = np.asarray(node["indptr"][start : stop + 1], np.int64)
    if len(offsets) != stop - start + 1:
        raise ValueError("the sparse matrix has fewer rows than its header says")
    span = slice(int(offsets[0]), int(offsets[-1]))
    indices = node["indices"][span].astype(np.int32, copy=False)
    parts = (
        node["data"][span].astype(np.float32, copy=False),
        indices,
        (offsets - offsets[0]).astype(np.int32),
    )
    block = sparse.csr_array(parts, shape=(stop - start, width))
    block.check_format(full_check=True)
    block.sum_duplicates()
    return block


def _by_gene(path: Path, key: str, shape: tuple[int, int]) -> Iterator[Entries]:
    with opened(path) as root:
        node = root[key]
        starts = np.flatnonzero(np.diff(node["indptr"][: shape[0]] // SAMPLE_VALUES, prepend=-1)).tolist()
        for start, stop in zip(starts, [*starts[1:], shape[0]], strict=True):
            genes = _compressed(node, start, stop, shape[1]).tocoo()
            yield genes.col, genes.row + start, genes.data


def copied(blocks: Iterable[Block], store: Path, key: str, shape: tuple[int, int]) -> Iterator[Block]:
    """Pass the blocks on, writing them into a Zarr store as one CSR matrix."""
    attributes = {"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": list(shape)}
    group = zarr.create_group(store / key, attributes=attributes)
    codec = zarr.codecs.BloscCodec(cname="lz4", clevel=3, shuffle="shuffle")
    create = partial(group.create_array, shape=(0,), chunks=(STORED_CHUNK,), compressors=codec)
    data, indices = create("data", dtype="float32"), create("indices", dtype="int32")
    lengths = [np.zeros(1, np.int64)]
    for block in blocks:
        rows = sparse.csr_array(block)
        rows.sum_duplicates()
        data.append(rows.data)
        indices.append(rows.indices)
        lengths.append(np.diff(rows.indptr))
        yield block
    group.create_array("indptr", data=np.cumsum(np.concatenate(lengths)), chunks=(STORED_CHUNK // 16,))


@dataclass(frozen=True)
class ScreenMatrix:
    """A screen's values for all genes, with a row for each row of `Screen.cells`. It pickles as a handle."""

    stored: Stored
    rows: Index

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.stored.shape[1]

    def slices(self) -> list[slice]:
        """The rows of each chunk."""
        cells, step = self.shape[0], block_rows(self.shape[1])
        return [slice(start, min(start + step, cells)) for start in range(0, cells, step)]

    def read(self, rows: slice) -> Block:
        return self.stored.take(self.rows[rows])

    def chunks(self) -> Iterator[tuple[slice, Block]]:
        return ((rows, self.read(rows)) for rows in self.slices())

    def take(self, rows: Index) -> Block:
        """The given rows, in the given order."""
        return self.stored.take(self.rows[rows])
