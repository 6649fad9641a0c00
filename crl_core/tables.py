"""Tables of perturbations by genes, which on a genome-wide screen rest on disk.

They are arrays all the same. Code that works on them a few rows at a time needs memory for those rows alone.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from math import prod

import numpy as np
from numpy.typing import DTypeLike

from crl_core.blocks import pieces

# From a shape and a type to an array of zeros.
Allocate = Callable[[tuple[int, ...], DTypeLike], np.ndarray]

# A table with fewer entries stays in memory: 128 MB in single precision.
HELD_ENTRIES = 2**25
# Entries that are worked on at a time, each in a dozen arrays.
BLOCK_ENTRIES = 2**21

_elsewhere: ContextVar[Allocate] = ContextVar("elsewhere", default=np.zeros)


@contextmanager
def resting(allocate: Allocate) -> Iterator[None]:
    """Have the large tables that are made inside the block made by `allocate`."""
    token = _elsewhere.set(allocate)
    try:
        yield
    finally:
        _elsewhere.reset(token)


def table(shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> np.ndarray:
    """Zeros."""
    return (_elsewhere.get() if prod(shape) >= HELD_ENTRIES else np.zeros)(shape, dtype)


def row_blocks(shape: tuple[int, ...]) -> list[slice]:
    return pieces(shape[0], BLOCK_ENTRIES // max(prod(shape[1:]), 1))


def by_rows(function: Callable[..., np.ndarray], *tables: np.ndarray) -> np.ndarray:
    """`function(*tables)` for a function that treats each row by itself and keeps the first table's shape."""
    result = table(tables[0].shape, function(*(each[:0] for each in tables)).dtype)
    for rows in row_blocks(result.shape):
        result[rows] = function(*(each[rows] for each in tables))
    return result
