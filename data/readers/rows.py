"""Matrices that are read a block of cells at a time, however they are laid out on disk."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import TypeAlias

import numpy as np
from scipy import sparse

from crl_core.arrays import Block, Index, Mask, Vector
from crl_core.blocks import pieces

Entries: TypeAlias = tuple[Index, Index, Vector]  # cells, genes, values

# At most 64 MB of float32 when dense. It depends on the shape alone, so every format is cut alike.
BLOCK_VALUES = 2**24
# Enough values to judge a scale by, and read in a moment.
SAMPLE_VALUES = 2**20
ENTRY = np.dtype([("cell", np.int32), ("gene", np.int32), ("value", np.float32)])


@dataclass(frozen=True)
class Rows:
    """A cells x genes matrix on disk, whose blocks are float32."""

    shape: tuple[int, int]
    n_values: int  # how many are stored
    blocks: Callable[[], Iterator[Block]]  # all the cells, in order
    sample: Callable[[Mask], Block]  # some values of some of these cells, in all the columns, for little work
    key: str | None = None  # its place in the input, if later stages can read it there


def block_rows(genes: int) -> int:
    return max(1, BLOCK_VALUES // max(1, genes))


def stack(blocks: list[Block]) -> Block:
    if any(sparse.issparse(block) for block in blocks):
        return sparse.vstack([sparse.csr_array(block) for block in blocks], format="csr")
    return np.vstack(blocks)


def kept_blocks(blocks: Iterator[Block], keep: Mask) -> Iterator[Block]:
    """A matrix's blocks, cut down to the cells in `keep`."""
    start = 0
    for block in blocks:
        inside = keep[start : start + block.shape[0]]
        start += block.shape[0]
        if inside.any():
            yield block if inside.all() else block[inside]


def transformed(rows: Rows, width: int, change: Callable[[Block], Block]) -> Rows:
    """The matrix of `width` columns that `change` makes of each block."""
    shape = rows.shape[0], width
    n_values = min(rows.n_values, prod(shape))
    return Rows(shape, n_values, lambda: map(change, rows.blocks()), lambda keep: change(rows.sample(keep)))


def pick_columns(rows: Rows, columns: Index) -> Rows:
    """Some columns of a matrix, in a given order."""
    if np.array_equal(columns, np.arange(rows.shape[1])):
        return rows
    return transformed(rows, len(columns), lambda block: block[:, columns])


def sliced(shape: tuple[int, int], read: Callable[[slice], np.ndarray], sampled: int) -> Rows:
    """A dense matrix of which `read` gives any run of rows. A sample is a run of `sampled` rows."""

    def sample(keep: Mask) -> Block:
        start = int(keep.argmax())
        rows = slice(start, start + sampled)
        return read(rows)[keep[rows]]

    return Rows(shape, prod(shape), lambda: map(read, pieces(shape[0], block_rows(shape[1]))), sample)


def stacked(parts: list[Rows]) -> Rows:
    """Matrices with the same columns, one under another."""
    if len(parts) == 1:
        return parts[0]
    heights = [part.shape[0] for part in parts]

    def sample(keep: Mask) -> Block:
        masks = np.split(keep, np.cumsum(heights)[:-1])
        part, mask = max(zip(parts, masks, strict=True), key=lambda pair: pair[1].sum())
        return part.sample(mask)

    shape, n_values = (sum(heights), parts[0].shape[1]), sum(part.n_values for part in parts)
    return Rows(shape, n_values, lambda: (block for part in parts for block in part.blocks()), sample)


def scattered(shape: tuple[int, int], n_values: int, entries: Callable[[], Iterator[Entries]]) -> Rows:
    """A matrix whose entries come in any order, as in CSC, Matrix Market or a table with a row a gene.

    One pass deals the entries into a temporary file for each band of cells, so the matrix is never whole
    in memory and the input is read once.
    """

    def records() -> Iterator[np.ndarray]:
        return (np.rec.fromarrays(list(piece), ENTRY) for piece in entries())

    return Rows(
        shape, n_values, lambda: _in_bands(records(), shape), lambda keep: _first(records(), keep, shape[1])
    )


def _in_bands(records: Iterator[np.ndarray], shape: tuple[int, int]) -> Iterator[Block]:
    step = block_rows(shape[1])
    with tempfile.TemporaryDirectory(prefix="crlflow-") as folder:
        for entries in records:
            bands = entries["cell"] // step
            order = np.argsort(bands, kind="stable")
            for part in np.split(entries[order], np.flatnonzero(np.diff(bands[order])) + 1):
                if len(part):
                    with Path(folder, str(part["cell"][0] // step)).open("ab") as file:
                        file.write(part.tobytes())
        for number, rows in enumerate(pieces(shape[0], step)):
            band = Path(folder, str(number))
            found = np.fromfile(band, ENTRY) if band.exists() else np.empty(0, ENTRY)
            places = found["cell"] - rows.start, found["gene"]
            yield sparse.csr_array((found["value"], places), shape=(rows.stop - rows.start, shape[1]))


def _first(records: Iterator[np.ndarray], keep: Mask, width: int) -> Block:
    """A sample of the first entries of the cells in `keep`."""
    parts = [np.empty(0, ENTRY)]
    for entries in records:
        parts.append(entries[keep[entries["cell"]]])
        if sum(map(len, parts)) >= SAMPLE_VALUES:
            break
    found = np.concatenate(parts)
    cells, rows = np.unique(found["cell"], return_inverse=True)
    return sparse.csr_array((found["value"], (rows, found["gene"])), shape=(len(cells), width))
