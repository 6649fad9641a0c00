"""Chunks that a Zarr store has lost, or not yet received. Zarr reads them as zeros."""

from pathlib import Path
from typing import Any

import numpy as np
import zarr

from crl_core.errors import InputError
from crl_core.layout import MIN_CELLS

# More values than a cell has guides, whose matrix is empty in blocks when the cells are sorted.
FILLED_VALUES = 10


def check_chunks(store: Path, node: Any) -> None:
    """Refuse a dense or sparse matrix that lacks a chunk which cannot have been left out for being empty."""
    parts = [node[name] for name in ("data", "indices")] if isinstance(node, zarr.Group) else [node]
    for array in parts:
        if isinstance(array, zarr.Array) and (lost := _lost_chunk(store / array.path, array)):
            raise InputError(
                f"{store} lacks the chunk {lost.relative_to(store)}, so it is incomplete or still being "
                "copied. Copy it again. If all the values there are zero, save the matrix as a sparse one."
            )


def _lost_chunk(folder: Path, array: zarr.Array) -> Path | None:
    """A missing chunk of many rows, in columns that other rows fill. A sparse matrix needs every one."""
    shape = np.array(array.shards or array.chunks)
    count, *bands = -(-np.array(array.shape) // shape)
    for band in np.ndindex(*bands):
        files = [folder / array.metadata.encode_chunk_key((row, *band)) for row in range(count)]
        stored = np.array([file.exists() for file in files], bool)
        missing = ~stored & (np.minimum(shape[0], array.shape[0] - shape[0] * np.arange(count)) >= MIN_CELLS)
        if missing.any() and (not bands or _is_filled(array, shape * (stored.argmax(), *band), shape)):
            return files[missing.argmax()]
    return None


def _is_filled(array: zarr.Array, corner: np.ndarray, shape: np.ndarray) -> bool:
    stops = corner + np.r_[MIN_CELLS, shape[1:]]
    values = array[tuple(map(slice, corner.tolist(), stops.tolist()))]
    return bool(np.count_nonzero(values != (array.fill_value or 0)) > FILLED_VALUES * len(values))
