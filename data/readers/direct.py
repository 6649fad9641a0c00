"""Uncompressed HDF5 arrays, read straight from the file.

HDF5 only says where the bytes lie. Reading them without it is four times as quick, takes microseconds for a
lone row, and needs no lock between threads.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from crl_core.arrays import Index


@dataclass(frozen=True)
class Extents:
    """A flattened array, of which the values from `starts[i]` on lie together at the byte `offsets[i]`."""

    path: Path
    dtype: np.dtype
    starts: Index  # (extents + 1,): ends with the array's size
    offsets: Index  # (extents,)

    def read(self, starts: Index, stops: Index) -> np.ndarray:
        """The values of some ascending spans, one after another."""
        if len(starts) and (starts[0] < 0 or stops[-1] > self.starts[-1] or (stops < starts).any()):
            raise ValueError("the sparse matrix points outside its values")
        values, size = np.empty(int((stops - starts).sum()), self.dtype), self.dtype.itemsize
        cuts = np.union1d(np.r_[starts, stops], self.starts)
        inside = np.searchsorted(starts, cuts[:-1], "right") > np.searchsorted(stops, cuts[:-1], "right")
        first, lengths = cuts[:-1][inside], np.diff(cuts)[inside] * size
        extent = np.searchsorted(self.starts, first, "right") - 1
        places = self.offsets[extent] + (first - self.starts[extent]) * size
        unread = values.view(np.uint8).data
        with self.path.open("rb") as file:
            for place, length in zip(places.tolist(), lengths.tolist(), strict=True):
                file.seek(place)
                if file.readinto(unread[:length]) < length:
                    raise ValueError("the file ends before its matrix does")
                unread = unread[length:]
        return values


def locate(path: Path, array: Any) -> Extents | None:
    """Where an array of the file at `path` lies, or None if its bytes there are not simply its values."""
    if not isinstance(array, h5py.Dataset) or Path(array.file.filename) != path or array.file.userblock_size:
        return None
    if array.chunks is None:
        offset = array.id.get_offset()
        if offset is None:
            return None
        return Extents(path, array.dtype, np.array([0, array.size]), np.array([offset]))
    if array.ndim > 1 or not array.size or array.id.get_create_plist().get_nfilters():
        return None
    chunks: list[tuple[int, int]] = []
    array.id.chunk_iter(lambda chunk: chunks.append((chunk.chunk_offset[0], chunk.byte_offset)))
    if len(chunks) != -(-array.size // array.chunks[0]):
        return None
    starts, offsets = np.array(sorted(chunks)).T
    apart = np.r_[True, np.diff(offsets) != np.diff(starts) * array.dtype.itemsize]
    return Extents(path, array.dtype, np.r_[starts[apart], array.size], offsets[apart])
