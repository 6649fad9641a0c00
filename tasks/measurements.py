"""Continuous input as it is, for the stages that cannot do with its factors."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from crl_core.arrays import Index, Matrix
from crl_core.environments import Environments
from crl_core.factors.dimension import balanced_sample
from crl_core.preprocessing.normalisation import dense
from crlflow.data.cache.store import Ref
from crlflow.data.readers.stored import ScreenMatrix
from crlflow.data.vocabulary import ImageShape, Screen
from crlflow.tasks.ingest import open_matrix
from crlflow.tasks.preprocess import Prepared

# The most values in a fitted sample: 1 GB, or 20,000 colour images of 64 x 64.
SAMPLE_VALUES = 2**28
# The samples of an environment in the paper's experiments.
ENVIRONMENT_CELLS = 30_000
CUT_SHORT = "To bound its memory, the method was fitted on only about {0:,} of the {1:,} {2}."


@dataclass(frozen=True)
class Measurements:
    """Columns of continuous input as they are. A rotation or a scaling would hide a tanh, or a picture."""

    matrix: ScreenMatrix
    columns: Index
    image: ImageShape | None

    @classmethod
    def open(
        cls, inputs: tuple[Path, ...], ingest: Ref, screen: Screen, prepared: Prepared
    ) -> "Measurements":
        """Every pixel of images, and otherwise the selected columns."""
        columns = np.arange(len(screen.genes)) if screen.image else np.sort(prepared.genes)
        return cls(open_matrix(ingest, inputs), columns, screen.image)

    def chunks(self) -> Iterator[tuple[slice, Matrix]]:
        return ((rows, self._chosen(dense(block))) for rows, block in self.matrix.chunks())

    def take(self, rows: Index) -> Matrix:
        return self._chosen(dense(self.matrix.take(rows)))

    def sample(
        self, environment: Index, node: Index, seed: int, each: int = ENVIRONMENT_CELLS
    ) -> tuple[Index, Environments]:
        """About `each` cells an environment, and their values. environment: (cells,), -1 for one left out."""
        size = min(self._capacity, each * (len(node) + 1))
        rows = balanced_sample(np.random.default_rng(seed), environment, size)
        return rows, Environments(self.take(rows), environment[rows], node, image=self.image)

    def cut_short(self, environment: Index) -> list[str]:
        """A warning if memory, and not the method's needs, limits the `sample` of these environments."""
        offered = int((environment >= 0).sum())
        if self._capacity >= min(offered, ENVIRONMENT_CELLS * (environment.max() + 1)):
            return []
        what = "images. Smaller images" if self.image else "cells. Fewer columns"
        return [CUT_SHORT.format(self._capacity, offered, f"{what} would let it use more")]

    @property
    def _capacity(self) -> int:
        return SAMPLE_VALUES // len(self.columns)

    def _chosen(self, block: Matrix) -> Matrix:
        return block if len(self.columns) == block.shape[1] else block[:, self.columns]


def has_nuisance(prepared: Prepared) -> bool:
    """Whether there are batches or covariates to adjust for."""
    return prepared.design.basis.shape[1] > 1
