"""Matrices that are read a block of cells at a time, however they are laid out on disk."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Protocol, TypeAlias

import numpy as np
from scipy import sparse

from crl_core.arrays import Index, Mask, Vector
from crl_core.blocks import pieces

Block: TypeAlias = np.ndarray | sparse.csr_array  # float32, cells x genes
Entries: TypeAlias = tuple[Index, Index, Vector]  # cells, genes, values

# At most 64 MB of float32 when dense. It depends on the shape alone, so every format is cut alike.
BLOCK_VALUES = 2**24
# Enough values to judge a scale by, and read in a moment.
SAMPLE_VALUES = 2**20
ENTRY = np.dtype([("cell", np.int32), ("gene", np.int32), ("value", np.float32)])


class Rows(Protocol):
    """A cells x genes matrix on disk."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def n_values(self) -> int:
        """How many values are stored."""

    def blocks(self) -> Iterator[Block]:
        """All the cells, in order."""

    def sample(self, keep: Mask) -> Block:
        """Some values of some of the cells in `keep`, for little work. It has all the columns."""


def block_rows(genes: int) -> int:
    return max(1, BLOCK_VALUES // max(1, genes))


def stack(blocks: list[Block]) -> Block:
    if any(sparse.issparse(block) for block in blocks):
        return sparse.vstack([sparse.csr_array(block) for block in blocks], format="csr")
    return np.vstack(blocks)


def dense(block: Block) -> np.ndarray:
    return block if isinstance(block, np.ndarray) else block.toarray()


def kept_blocks(rows: Rows, keep: Mask) -> Iterator[Block]:
    """The blocks of `rows`, cut down to the cells in `keep`."""
    start = 0
    for block in rows.blocks():
        inside = keep[start : start + block.shape[0]]
        start += block.shape[0]
        if inside.any():
            yield block if inside.all() else block[inside]


@dataclass(frozen=True)
class Changed:
    """Another matrix, of which `change` gives each block `width` columns."""

    source: Rows
    width: int
    change: Callable[[Block], Block]

    @property
    def shape(self) -> tuple[int, int]:
        return self.source.shape[0], self.width

    @property
    def n_values(self) -> int:
        return min(self.source.n_values, prod(self.shape))

    def blocks(self) -> Iterator[Block]:
        return map(self.change, self.source.blocks())

    def sample(self, keep: Mask) -> Block:
        return self.change(self.source.sample(keep))


def pick_columns(rows: Rows, columns: Index) -> Rows:
    """Some columns of a matrix, in a given order."""
    if np.array_equal(columns, np.arange(rows.shape[1])):
        return rows
    return Changed(rows, len(columns), lambda block: block[:, columns])


@dataclass(frozen=True)
class Sliced:
    """A dense matrix of which `read` gives any run of rows. A sample is a run of `sampled` rows."""

    shape: tuple[int, int]
    read: Callable[[slice], np.ndarray]
    sampled: int

    @property
    def n_values(self) -> int:
        return prod(self.shape)

    def blocks(self) -> Iterator[Block]:
        return map(self.read, pieces(self.shape[0], block_rows(self.shape[1])))

    def sample(self, keep: Mask) -> Block:
        start = int(keep.argmax())
        rows = slice(start, start + self.sampled)
        return self.read(rows)[keep[rows]]


@dataclass(frozen=True)
class Stacked:
    """Matrices with the same columns, one under another."""

    parts: list[Rows]

    @property
    def shape(self) -> tuple[int, int]:
        return sum(part.shape[0] for part in self.parts), self.parts[0].shape[1]

    @property
    def n_values(self) -> int:
        return sum(part.n_values for part in self.parts)

    def blocks(self) -> Iterator[Block]:
        return (block for part in self.parts for block in part.blocks())

    def sample(self, keep: Mask) -> Block:
        masks = np.split(keep, np.cumsum([part.shape[0] for part in self.parts])[:-1])
        part, mask = max(zip(self.parts, masks, strict=True), key=lambda pair: pair[1].sum())
        return part.sample(mask)


@dataclass(frozen=True)
class Scattered:
    """A matrix whose entries come in any order, as in CSC, Matrix Market or a table with a row a gene.

    One pass deals the entries into a temporary file for each band of cells, so the matrix is never whole
    in memory and the input is read once.
    """

    shape: tuple[int, int]
    n_values: int
    entries: Callable[[], Iterator[Entries]]

    def blocks(self) -> Iterator[Block]:
        cells, step = self.shape[0], block_rows(self.shape[1])
        with tempfile.TemporaryDirectory(prefix="crlflow-") as folder:
            for entries in map(_records, self.entries()):
                bands = entries["cell"] // step
                order = np.argsort(bands, kind="stable")
                for part in np.split(entries[order], np.flatnonzero(np.diff(bands[order])) + 1):
                    if len(part):
                        with Path(folder, str(part["cell"][0] // step)).open("ab") as file:
                            file.write(part.tobytes())
            for number, rows in enumerate(pieces(cells, step)):
                band = Path(folder, str(number))
                found = np.fromfile(band, ENTRY) if band.exists() else np.empty(0, ENTRY)
                yield self._block(found, found["cell"] - rows.start, rows.stop - rows.start)

    def sample(self, keep: Mask) -> Block:
        parts = [np.empty(0, ENTRY)]
        for entries in map(_records, self.entries()):
            parts.append(entries[keep[entries["cell"]]])
            if sum(map(len, parts)) >= SAMPLE_VALUES:
                break
        found = np.concatenate(parts)
        cells, rows = np.unique(found["cell"], return_inverse=True)
        return self._block(found, rows, len(cells))

    def _block(self, entries: np.ndarray, rows: Index, height: int) -> sparse.csr_array:
        return sparse.csr_array((entries["value"], (rows, entries["gene"])), shape=(height, self.shape[1]))


def _records(entries: Entries) -> np.ndarray:
    records = np.empty(len(entries[0]), ENTRY)
    records["cell"], records["gene"], records["value"] = entries
    return records
