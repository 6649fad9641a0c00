"""The loops over every stored value of a large screen, compiled by Numba.

They give what their namesakes in `crl_core` give, up to rounding, several times as fast. Loading them
takes most of a second, and compiling them some seconds once, so this module is imported only where that pays.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numba
import numpy as np
from scipy import sparse

from crl_core.arrays import Block, Index, Matrix, Vector
from crl_core.blocks import in_pair
from crl_core.preprocessing.genes import Sums
from crl_core.preprocessing.normalisation import LARGEST_LOG, Transform

# A cell has thousands of values but only dozens of different ones, so their logarithms are remembered. A
# value's slot is the byte that ends with the fifth bit of its mantissa, which differs for all counts to 64.
SLOTS, DROPPED_BITS = 256, 18


def _compiled(function: Callable[..., None]) -> Callable[..., None]:
    try:
        return numba.njit(function, nogil=True, cache=True, error_model="numpy")
    except RuntimeError:  # no folder for the cache can be written
        return numba.njit(function, nogil=True, error_model="numpy")


def add_sums(
    sums: Sequence[Sums],
    transform: Transform,
    block: Block,
    size: Vector,
    members: sparse.csr_array,
    regressors: Matrix,
    squared: bool = False,
) -> None:
    """Add expression as tested to the first sums, and its linear values or its squares to the second.

    Any third sums get the squares of what the second get.
    """
    add = partial(_add, *_entries(block), *_scaling(transform, size), squared, len(sums) > 2)

    def add_to(table: str) -> None:
        # Taken row by row of the tables, which then stays in the processor's cache.
        terms = sparse.csc_array(members if table == "by_perturbation" else regressors)
        rows = np.repeat(np.arange(terms.shape[1]), np.diff(terms.indptr))
        tables = (getattr(sums[place], table) for place in (0, 1, -1))
        add(terms.indices.astype(np.intp), rows, terms.data.astype(float), *tables)

    in_pair(add_to, ("by_perturbation", "by_regressor"))


def select(block: Block, genes: Index, transform: Transform, size: Vector) -> tuple[Matrix, Matrix]:
    """The columns `genes`, which `transform` is for, as they are and as tested. Both are dense."""
    column = np.full(block.shape[1], len(genes), np.uint32)
    column[genes] = np.arange(len(genes))
    values, tested = (np.empty((len(size), len(genes)), np.float32) for _ in range(2))
    _select(*_entries(block), *_scaling(transform, size), column, values, tested)
    return values, tested


def _entries(block: Block) -> tuple[Any, Any, Any]:
    """Values, their columns, and where each row begins. Unsigned indices spare a test for negative ones."""
    if isinstance(block, np.ndarray):
        cells, genes = block.shape
        return block.ravel(), np.tile(np.arange(genes, dtype=np.uint32), cells), np.arange(cells + 1) * genes
    indices = block.indices.astype(np.int32, copy=False).view(np.uint32)
    return block.data, indices, block.indptr.astype(np.int64)


def _scaling(transform: Transform, size: Vector) -> tuple[Vector, Vector, bool]:
    return size.astype(np.float32), transform.cap.astype(np.float32), transform.scale == "counts"


@_compiled
def _add(
    data: Vector,
    indices: Index,
    offsets: Index,
    size: Vector,
    cap: Vector,
    counted: bool,
    squared: bool,
    has_third: bool,
    cells: Index,
    rows: Index,
    weights: Vector,
    first: Matrix,
    second: Matrix,
    third: Matrix,
) -> None:
    """Add each of the `cells`, times its weight, to its row of the tables."""
    known, logs, rates = np.empty(SLOTS, np.float32), np.empty(SLOTS, np.float32), np.empty(SLOTS, np.float32)
    for term in range(len(cells)):
        cell, one, two, three = cells[term], first[rows[term]], second[rows[term]], third[rows[term]]
        values, genes = data[offsets[cell] : offsets[cell + 1]], indices[offsets[cell] : offsets[cell + 1]]
        bits, weight = values.view(np.uint32), np.float32(weights[term])
        known[:] = np.nan
        for i in range(len(values)):
            value, gene, slot = values[i], genes[i], np.uint8(bits[i] >> DROPPED_BITS)
            if known[slot] != value:
                known[slot] = value
                rates[slot] = value / size[cell] if counted else np.expm1(min(value, LARGEST_LOG))
                logs[slot] = np.log(rates[slot] + np.float32(1)) if counted else value
            tested = logs[slot] if logs[slot] < cap[gene] else cap[gene]
            other = tested * tested if squared else rates[slot]
            one[gene], two[gene] = one[gene] + weight * tested, two[gene] + weight * other
            if has_third:
                three[gene] += weight * other * other


@_compiled
def _select(
    data: Vector,
    indices: Index,
    offsets: Index,
    size: Vector,
    cap: Vector,
    counted: bool,
    column: Index,
    selected: Matrix,
    tested: Matrix,
) -> None:
    """column: each gene's place among the selected, or their number if it has none."""
    known, logs = np.empty(SLOTS, np.float32), np.empty(SLOTS, np.float32)
    places, kept = np.empty(len(cap) + 1, np.uint32), np.empty(len(cap) + 1, np.float32)
    bits = kept.view(np.uint32)
    for cell in range(len(size)):
        values, genes = data[offsets[cell] : offsets[cell + 1]], indices[offsets[cell] : offsets[cell + 1]]
        found = np.uint64(0)
        # Writing every value, and then over the unwanted ones, beats a branch that cannot be foreseen.
        for i in range(len(values)):
            place = column[genes[i]]
            places[found], kept[found] = place, values[i]
            found += np.uint64(place < len(cap))
        known[:], selected[cell], tested[cell] = np.nan, 0, 0
        for i in range(found):
            value, place, slot = kept[i], places[i], np.uint8(bits[i] >> DROPPED_BITS)
            if known[slot] != value:
                known[slot] = value
                logs[slot] = np.log(value / size[cell] + np.float32(1)) if counted else value
            selected[cell, place], tested[cell, place] = value, min(logs[slot], cap[place])
