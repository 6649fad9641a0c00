"""Matrices with one row a cell, kept in Zarr and handled a chunk of rows at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import zarr
from numpy.typing import DTypeLike

from crl_core.arrays import Index, Matrix

# About 16 MB of float32: large enough to hide Zarr's cost per chunk, small enough for any worker.
CHUNK_VALUES = 2**22


@dataclass(frozen=True)
class CellMatrix:
    """A cells x columns matrix on disk. It pickles as a handle, so tasks can pass it on."""

    array: zarr.Array

    @classmethod
    def create(
        cls, path: Path, shape: tuple[int, int], dtype: DTypeLike, chunk_rows: int | None
    ) -> "CellMatrix":
        rows, columns = (max(1, int(length)) for length in shape)
        chunks = (min(rows, chunk_rows or max(1, CHUNK_VALUES // columns)), columns)
        compressor = zarr.codecs.BloscCodec(cname="lz4", clevel=3, shuffle="shuffle")
        shape = (int(shape[0]), int(shape[1]))
        return cls(zarr.create_array(path, shape=shape, dtype=dtype, chunks=chunks, compressors=compressor))

    @classmethod
    def open(cls, path: Path) -> "CellMatrix":
        return cls(zarr.open_array(path, mode="r"))

    @property
    def shape(self) -> tuple[int, int]:
        return self.array.shape

    def slices(self) -> list[slice]:
        """The rows of each chunk. Writers that run in parallel must keep to these."""
        cells, step = self.shape[0], self.array.chunks[0]
        return [slice(start, min(start + step, cells)) for start in range(0, cells, step)]

    def read(self, rows: slice) -> Matrix:
        return self.array[rows]

    def write(self, rows: slice, block: Matrix) -> None:
        self.array[rows] = block

    def chunks(self) -> Iterator[tuple[slice, Matrix]]:
        for rows in self.slices():
            yield rows, self.read(rows)

    def take(self, rows: Index) -> Matrix:
        """The given rows, in the given order, reading only the chunks that hold them."""
        rows = np.asarray(rows, dtype=np.int64)
        taken = np.empty((len(rows), self.shape[1]), self.array.dtype)
        for chunk in self.slices():
            inside = (rows >= chunk.start) & (rows < chunk.stop)
            if inside.any():
                taken[inside] = self.read(chunk)[rows[inside] - chunk.start]
        return taken
