"""Each condition's mean and variance, gene by gene, with batch effects taken out."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from crl_core.arrays import Index, Matrix, Vector

# In cells. It only settles a batch that shares no condition with the others, whose offset becomes zero.
BATCH_RIDGE = 1e-6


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
        normal = np.diag(self.cells.sum(axis=0) + BATCH_RIDGE) - self.cells.T @ shares
        offsets = np.linalg.solve(normal, self.batches - shares.T @ self.values)
        return offsets - shares[0] @ offsets

    def means(self, offsets: Matrix) -> Means:
        """The means with `offsets` (batches, genes) removed, and the variances within batches."""
        cells = self.cells.sum(axis=1)
        count = np.maximum(cells, 1)[:, None]
        raw, shift = self.values / count, self.cells / count @ offsets
        total = (self.squares - count * raw**2) / np.maximum(count - 1, 1)
        between = self.cells / count @ offsets**2 - shift**2
        # Offsets are shared by all conditions, so they can overstate one condition's spread between batches.
        within = np.maximum(total - between, np.maximum(total, 0) / 10)
        return Means(raw - shift, within, cells)


def add_up(
    chunks: Iterable[tuple[slice, Any]], condition: Index, batch: Index, shape: tuple[int, int]
) -> Sums:
    """Sum dense or sparse chunks of rows. A negative `condition` skips a cell. shape: conditions, genes."""
    batches = int(batch.max(initial=0)) + 1
    sums = Sums(
        np.zeros((shape[0], batches)), np.zeros(shape), np.zeros(shape), np.zeros((batches, shape[1]))
    )
    np.add.at(sums.cells, (condition[condition >= 0], batch[condition >= 0]), 1)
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
