"""A screen's cells as the predictor reads them: on the prediction scale, a chunk at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from crl_core.arrays import Index, Matrix, Vector
from crl_core.combinations.means import Sums, add_up
from crl_core.screens.normalisation import Block, Transform
from crlflow.data.matrices import CellMatrix
from crlflow.data.screen import Scale
from crlflow.tasks.preprocess import Prepared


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
        return Transform(self.scale, np.full(block.shape[1], np.inf, np.float32)).tested(
            block, self.size[rows]
        )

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
        return add_up(
            self._chunks(), self.conditions(groups), self.batch, (len(groups), self.matrix.shape[1])
        )

    def _chunks(self) -> Iterator[tuple[slice, Block]]:
        return ((rows, self.scaled(block, rows)) for rows, block in self.matrix.chunks())


def shuffled_rows(prepared: Prepared, labels: Sequence[str], rng: np.random.Generator) -> list[Index]:
    """The rows of each label in random order, so that any leading part is a fair sample."""
    rows = pd.Series(prepared.condition).groupby(prepared.condition).indices
    return [rng.permutation(rows.get(label, np.empty(0, int))) for label in labels]
