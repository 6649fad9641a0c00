"""A screen's cells as the predictor reads them, a chunk at a time, and each condition's sums over them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from crl_core import progress
from crl_core.arrays import Block, Index, Matrix, Vector
from crl_core.combinations.means import Means
from crl_core.layout import indicator
from crl_core.preprocessing.genes import Sums
from crl_core.preprocessing.normalisation import Scale, dense, uncapped
from crl_core.tables import row_blocks, table

Chunked: TypeAlias = Any  # a row for each cell, not held whole: it has `shape`, `take(rows)` and `chunks()`

# Cells are freed of their batch effects this many at a time.
HELD_CELLS = 10_000
# In cells. A batch that is tied to the others by less shares no condition with them, and gets no offset.
LEAST_TIE = 1e-6


@dataclass(frozen=True)
class ScreenCells:
    """matrix: (cells, genes) as in the input. coordinates: (cells, d), with measurement error `noise`.

    size, batch: (cells,). own_gene: (singles,), the column of each single's target, or -1.
    The methods' `groups` are the rows of each condition.
    """

    matrix: Chunked
    scale: Scale
    size: Vector
    batch: Index
    own_gene: Index
    coordinates: Chunked
    noise: Matrix | None

    def scaled(self, block: Block, rows: Index | slice) -> Block:
        """The prediction scale: log1p(counts / size), or other values as they are. Sparse stays sparse."""
        return uncapped(self.scale, block.shape[1]).tested(block, self.size[rows])

    def take(self, rows: Index) -> Matrix:
        return dense(self.scaled(self.matrix.take(rows), rows))

    def corrected(self, groups: Sequence[Index], offsets: Matrix) -> Iterator[Matrix]:
        """Each group's cells without the `offsets` (batches, genes), read in few passes."""
        block = np.cumsum([len(rows) for rows in groups]) // HELD_CELLS
        for number in np.unique(block):
            part = [groups[i] for i in np.flatnonzero(block == number).tolist()]
            rows = np.concatenate(part)
            yield from _by_group(self.take(rows) - offsets[self.batch[rows]], part)

    def sums(self, groups: Sequence[Index], compiled: Callable[..., None] | None = None) -> ConditionSums:
        """One pass over the matrix. compiled: a quicker `genes.add_sums`, which adds in single precision."""
        condition, genes, batches = np.full(len(self.size), -1), self.matrix.shape[1], self.batch.max() + 1
        for number, members in enumerate(groups):
            condition[members] = number
        shape, dtype = (len(groups), genes), np.float32 if compiled else float
        first, second = (Sums(table(shape, dtype), np.zeros((batches, genes))) for _ in range(2))
        for rows, block in self.matrix.chunks():
            group = condition[rows]
            in_batch = (self.batch[rows, None] == np.arange(batches)) & (group[:, None] >= 0)
            within = indicator(group, len(groups))
            if compiled:
                transform = uncapped(self.scale, genes)
                compiled((first, second), transform, block, self.size[rows], within, in_batch, squared=True)
                progress.report("cells averaged", rows.stop, len(condition))
            else:
                used = np.flatnonzero(group >= 0)
                values = self.scaled(block, rows)[used].astype(float)
                first.add(values, within[used], in_batch[used])
                second.add(values**2, within[used], in_batch[used])
        cells = np.array([np.bincount(self.batch[members], minlength=batches) for members in groups], float)
        return ConditionSums(cells, first.by_perturbation, second.by_perturbation, first.by_regressor)

    def mean_coordinates(self, groups: Sequence[Index]) -> Matrix:
        sums = replace(self, matrix=self.coordinates, scale="continuous").sums(groups)
        return sums.values / sums.cells.sum(axis=1, keepdims=True)


def take_groups(matrix: Chunked, groups: Sequence[Index]) -> list[Matrix]:
    """Each group's rows of `matrix`, in one pass."""
    return _by_group(matrix.take(np.concatenate(groups)), groups)


def _by_group(values: Matrix, groups: Sequence[Index]) -> list[Matrix]:
    return np.split(values, np.cumsum([len(rows) for rows in groups])[:-1])


def offset_covariance(cells: Matrix) -> Matrix:
    """That of the batches' offsets, in variances of one cell. cells: (conditions, batches)."""
    shares = cells / np.maximum(cells.sum(axis=1, keepdims=True), 1)
    ties, axes = np.linalg.eigh(np.diag(cells.sum(axis=0)) - cells.T @ shares)
    tied = ties > LEAST_TIE
    return axes[:, tied] / ties[tied] @ axes[:, tied].T


@dataclass(frozen=True)
class ConditionSums:
    """cells: (conditions, batches). values, squares: (conditions, genes). batches: (batches, genes)."""

    cells: Matrix
    values: Matrix
    squares: Matrix
    batches: Matrix

    def joined(self) -> ConditionSums:
        """Conditions 0 and 1 as one, 2 and 3 as the next, and so on."""
        cells, values, squares = (part[0::2] + part[1::2] for part in (self.cells, self.values, self.squares))
        return ConditionSums(cells, values, squares, self.batches)

    def batch_offsets(self) -> Matrix:
        """Least squares for value = condition + batch, with the controls' batches averaging zero.

        Every condition informs the offsets, so a batch needs no controls. Returns (batches, genes).
        """
        shares = self.cells / np.maximum(self.cells.sum(axis=1, keepdims=True), 1)
        unexplained = self.batches - sum(shares[rows].T @ self.values[rows] for rows in self._blocks())
        offsets = offset_covariance(self.cells) @ unexplained
        return offsets - shares[0] @ offsets

    def means(self, offsets: Matrix | None = None) -> Means:
        """The means without `offsets`, by default `batch_offsets()`, and the variances within batches."""
        offsets = self.batch_offsets() if offsets is None else offsets
        cells, squared_offsets = self.cells.sum(axis=1), offsets**2
        values, within = (table(self.values.shape, self.values.dtype) for _ in range(2))
        for rows in self._blocks():
            count = np.maximum(cells[rows], 1)[:, None]
            raw, shift = self.values[rows] / count, self.cells[rows] / count @ offsets
            total = (self.squares[rows] - count * raw**2) / np.maximum(count - 1, 1)
            between = self.cells[rows] / count @ squared_offsets - shift**2
            # Offsets are shared by all conditions, so they can overstate one's spread between batches.
            values[rows], within[rows] = raw - shift, np.maximum(total - between, np.maximum(total, 0) / 10)
        return Means(values, within, cells, offsets)

    def _blocks(self) -> list[slice]:
        return row_blocks(self.values.shape)
