"""A screen's cells as the predictor reads them: on the prediction scale, a chunk at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from crl_core import progress
from crl_core.arrays import Block, Index, Matrix, Vector
from crl_core.combinations.means import Sums, add_up, no_sums
from crl_core.preprocessing import genes
from crl_core.preprocessing.normalisation import uncapped
from crlflow.data.cache.matrices import CellMatrix
from crlflow.data.screen.record import Scale
from crlflow.tasks.preprocess import Prepared, worth_compiling


@dataclass(frozen=True)
class Cells:
    """matrix: (cells, genes) as in the input. coordinates: (cells, d), with measurement error `noise`.

    size, batch: (cells,). own_gene: (singles,), the column of each single's target, or -1.
    """

    matrix: Any
    scale: Scale
    size: Vector
    batch: Index
    own_gene: Index
    coordinates: CellMatrix
    noise: Matrix | None

    def selected(self, values: CellMatrix, prepared: Prepared) -> Cells:
        """The same cells with the selected genes only, which `preprocess` stored as `values`."""
        return replace(self, matrix=values, own_gene=pd.Index(prepared.genes).get_indexer(self.own_gene))

    def scaled(self, block: Block, rows: Index | slice) -> Block:
        """log1p(counts / size) for counts, otherwise the values themselves. Sparse stays sparse."""
        return uncapped(self.scale, block.shape[1]).tested(block, self.size[rows])

    def take(self, rows: Index) -> Block:
        return self.scaled(self.matrix.take(rows), rows)

    def conditions(self, groups: Sequence[Index]) -> Index:
        """Each cell's place in `groups`, the rows of each condition, or -1."""
        condition = np.full(len(self.size), -1)
        for number, rows in enumerate(groups):
            condition[rows] = number
        return condition

    def sums(self, groups: Sequence[Index]) -> Sums:
        """One pass over the matrix."""
        condition, shape = self.conditions(groups), (len(groups), self.matrix.shape[1])
        if not worth_compiling(self.matrix.shape, self.scale):
            chunks = ((rows, self.scaled(block, rows)) for rows, block in self.matrix.chunks())
            return add_up(chunks, condition, self.batch, shape)
        from crlflow.tasks.preprocess import kernels

        sums = no_sums(condition, self.batch, shape, np.float32)
        tables = genes.Sums(sums.values, sums.batches), genes.Sums(sums.squares, np.zeros_like(sums.batches))
        for rows, block in self.matrix.chunks():
            in_batch = (self.batch[rows, None] == np.arange(len(sums.batches))) & (condition[rows, None] >= 0)
            transform = uncapped(self.scale, shape[1])
            kernels.add_sums(
                tables, transform, block, self.size[rows], condition[rows], in_batch, squared=True
            )
            progress.report("cells averaged", rows.stop, len(condition))
        return sums

    def copy(self, groups: Sequence[Index], folder: Path) -> tuple[Cells, list[Index]]:
        """The cells of `groups` alone, stored in `folder`, and the groups' rows among them."""
        rows = np.sort(np.concatenate(groups))
        cells = replace(
            self,
            matrix=self.matrix.copy(rows, folder / "values"),
            size=self.size[rows],
            batch=self.batch[rows],
            coordinates=self.coordinates.copy(rows, folder / "coordinates"),
        )
        return cells, [np.searchsorted(rows, group) for group in groups]


def shuffled_rows(prepared: Prepared, labels: Sequence[str], rng: np.random.Generator) -> list[Index]:
    """The rows of each label in random order, so that any leading part is a fair sample."""
    rows = pd.Series(prepared.condition).groupby(prepared.condition).indices
    return [rng.permutation(rows.get(label, np.empty(0, int))) for label in labels]
