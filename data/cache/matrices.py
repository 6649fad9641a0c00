"""Matrices with one row a cell, kept in Zarr and handled a chunk of rows at a time."""

from pathlib import Path

import numpy as np
import zarr

from crl_core.arrays import Index, Matrix
from crl_core.blocks import Held, in_pair, pieces

# About 16 MB of float32: large enough to hide Zarr's cost per chunk, small enough for any worker.
CHUNK_VALUES = 2**22


class CellMatrix(Held):
    """Cells x columns of float32, held in a Zarr array. It pickles as a handle, so tasks can pass it on."""

    @classmethod
    def create(cls, path: Path, shape: tuple[int, int], chunk_rows: int | None = None) -> "CellMatrix":
        rows, columns = (max(1, int(length)) for length in shape)
        chunks = (min(rows, chunk_rows or max(1, CHUNK_VALUES // columns)), columns)
        compressor = zarr.codecs.BloscCodec(cname="lz4", clevel=3, shuffle="bitshuffle")
        shape = (int(shape[0]), int(shape[1]))
        # Looking for chunks of nothing but zeros, to leave them out, takes longer than compressing them.
        config = {"write_empty_chunks": True}
        return cls(
            zarr.create_array(
                path, shape=shape, dtype="float32", chunks=chunks, compressors=compressor, config=config
            )
        )

    @classmethod
    def open(cls, path: Path) -> "CellMatrix":
        return cls(zarr.open_array(path, mode="r"))

    def slices(self) -> list[slice]:
        """The rows of each chunk. Writers that run in parallel must keep to these."""
        return pieces(self.shape[0], self.values.chunks[0])

    def take(self, rows: Index) -> Matrix:  # type: ignore[override]
        """The given rows, in the given order. Zarr's own indexing would hold many chunks at once."""
        rows = np.asarray(rows, dtype=np.int64)
        taken = np.empty((len(rows), self.shape[1]), np.float32)
        order, chunks = np.argsort(rows, kind="stable"), self.slices()
        places = np.split(order, np.searchsorted(rows[order], [chunk.start for chunk in chunks[1:]]))

        def fetch(number: int) -> None:
            chunk, inside = chunks[number], places[number]
            taken[inside] = self.read(chunk)[rows[inside] - chunk.start]

        in_pair(fetch, [number for number, inside in enumerate(places) if len(inside)])
        return taken
