"""Each condition's mean and variance, gene by gene, with batch effects taken out."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from crl_core.arrays import Index, Matrix, Vector
from crl_core.blocks import pieces

# In cells. A batch that is tied to the others by less shares no condition with them, and gets no offset.
LEAST_TIE = 1e-6
# Entries of a table of conditions by genes that are held in double precision at a time.
BLOCK_VALUES = 2**20


@dataclass(frozen=True)
class Means:
    """values: (conditions, genes), the controls first where there are any.

    variances: between cells, of the same shape. cells: (conditions,). A summary may lack either.
    """

    values: Matrix
    variances: Matrix | None = None
    cells: Vector | None = None

    def errors(self) -> Matrix | None:
        """The sampling variance of each mean, where it is known."""
        return None if self.variances is None or self.cells is None else self.variances / self.cells[:, None]


@dataclass(frozen=True)
class Sums:
    """cells: (conditions, batches). values, squares: (conditions, genes). batches: (batches, genes)."""

    cells: Matrix
    values: Matrix
    squares: Matrix
    batches: Matrix

    def joined(self) -> Sums:
        """Conditions 0 and 1 as one, 2 and 3 as the next, and so on."""
        cells, values, squares = (part[0::2] + part[1::2] for part in (self.cells, self.values, self.squares))
        return Sums(cells, values, squares, self.batches)

    def batch_offsets(self) -> Matrix:
        """Least squares for value = condition + batch, with the controls' batches averaging zero.

        Every condition informs the offsets, so a batch needs no controls. Returns (batches, genes).
        """
        shares = self.cells / np.maximum(self.cells.sum(axis=1, keepdims=True), 1)
        ties, axes = np.linalg.eigh(np.diag(self.cells.sum(axis=0)) - self.cells.T @ shares)
        unexplained = self.batches - sum(shares[rows].T @ self.values[rows] for rows in self._blocks())
        tied = ties > LEAST_TIE
        offsets = axes[:, tied] / ties[tied] @ (axes[:, tied].T @ unexplained)
        return offsets - shares[0] @ offsets

    def means(self, offsets: Matrix) -> Means:
        """The means with `offsets` (batches, genes) removed, and the variances within batches."""
        cells, squared_offsets = self.cells.sum(axis=1), offsets**2
        values, within = np.empty_like(self.values), np.empty_like(self.values)
        for rows in self._blocks():
            count = np.maximum(cells[rows], 1)[:, None]
            raw, shift = self.values[rows] / count, self.cells[rows] / count @ offsets
            total = (self.squares[rows] - count * raw**2) / np.maximum(count - 1, 1)
            between = self.cells[rows] / count @ squared_offsets - shift**2
            # Offsets are shared by all conditions, so they can overstate one's spread between batches.
            values[rows], within[rows] = raw - shift, np.maximum(total - between, np.maximum(total, 0) / 10)
        return Means(values, within, cells)

    def _blocks(self) -> list[slice]:
        return pieces(len(self.values), BLOCK_VALUES // self.values.shape[1])


def no_sums(condition: Index, batch: Index, shape: tuple[int, int], dtype: DTypeLike = float) -> Sums:
    """Cells counted, and nothing added. A negative `condition` skips a cell. shape: conditions, genes."""
    batches = int(batch.max(initial=0)) + 1
    cells = np.zeros((shape[0], batches))
    np.add.at(cells, (condition[condition >= 0], batch[condition >= 0]), 1)
    return Sums(cells, np.zeros(shape, dtype), np.zeros(shape, dtype), np.zeros((batches, shape[1])))


def add_up(
    chunks: Iterable[tuple[slice, Any]], condition: Index, batch: Index, shape: tuple[int, int]
) -> Sums:
    """Sum dense or sparse chunks of rows. The other arguments are those of `no_sums`."""
    sums = no_sums(condition, batch, shape)
    for rows, block in chunks:
        used = np.flatnonzero(condition[rows] >= 0)
        values = block[used].astype(float)
        squares = values.power(2) if sparse.issparse(values) else values**2
        _add_rows(sums.values, condition[rows][used], values)
        _add_rows(sums.squares, condition[rows][used], squares)
        _add_rows(sums.batches, batch[rows][used], values)
    return sums


def _add_rows(totals: Matrix, group: Index, values: Any) -> None:
    present, code = np.unique(group, return_inverse=True)
    member = sparse.csr_array((np.ones(len(code)), (code, np.arange(len(code)))), (len(present), len(code)))
    summed = member @ values
    totals[present] += summed.toarray() if sparse.issparse(summed) else summed
