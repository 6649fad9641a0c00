"""A screen as every later stage sees it, and the receipt of how it was read."""

from dataclasses import dataclass
from typing import Literal

import pandas as pd

from crl_core.arrays import Index, Mask
from crl_core.preprocessing.assay import own_genes
from crlflow.data.screen.logs import Logs

Scale = Literal["counts", "log", "continuous"]
ImageShape = tuple[int, int, int]  # height, width, channels
PixelRange = tuple[float, float]  # the values, as stored in the input, that are read as 0 and as 1


@dataclass(frozen=True)
class Receipt:
    """How an input was read. Every field is plain JSON, so `dataclasses.asdict` writes it out."""

    format: str
    n_cells: int  # rows of the input, before anything is left out
    n_genes: int
    n_values: int  # stored values, which set the cost of a pass
    matrix: str
    matrix_reason: str
    scale: Scale
    scale_reason: str
    summary: bool
    columns: dict[str, str]  # role (perturbation, guide, batch, samples, depth and so on) -> its source
    controls: list[str]  # the labels, as written, that were read as controls
    labels: dict[str, str]  # label as written -> condition; "" for no call
    conditions: dict[str, int]  # condition -> rows kept
    dropped_cells: dict[str, int]  # reason -> rows
    dropped_genes: dict[str, int]  # reason -> genes
    dropped_conditions: dict[str, int]  # condition with too few cells -> cells
    scanned: bool  # False when only a sample of the values was seen, as `inspect` does on a large file
    notes: list[str]
    warnings: list[str]
    image: ImageShape | None = None

    @property
    def rows(self) -> str:
        """What the input's rows are called."""
        return "conditions" if self.summary else "images" if self.image else "cells"


@dataclass(frozen=True)
class Place:
    """Where a matrix that was not copied lies in the input."""

    key: str
    rows: Index


@dataclass(frozen=True)
class Groupings:
    """The columns that put the cells into groups, by what they mean."""

    table: pd.DataFrame  # a column of text for each, with a row for each cell
    populations: list[str]  # studies, cell types, treatments: no cell is compared with another one's controls
    samples: list[str]  # batches, lanes, wells, donors
    clusters: list[str]  # found from the expression, coarsest first


@dataclass(frozen=True)
class Screen:
    """Everything about a screen but its matrix, which `crlflow.tasks.ingest.open_matrix` reads in chunks.

    `cells` has a row for each row of the matrix, is indexed by unique cell names, and has the columns
    `condition` ("control", "A", "A+B", or "" for a cell that is left out), `guide` and `batch` ("" when
    unknown), `total` (sum over genes), `molecules` (the same, but of the counts behind logarithms where they
    can be recovered), `depth` (the depth column, else the molecules), `mito` (mitochondrial share),
    `detected` (genes that are not zero) and, in a summary, `n_cells` (NaN when unknown). `groupings.table`,
    `covariates` and `obs` have the same rows.

    Without labels every cell is a control, and `singles` is empty. Of images, each is a cell and each pixel's
    channel a gene, in the order of `image`, with continuous values from 0 to 1.
    """

    scale: Scale
    summary: bool  # one row for each condition, not for each cell
    genes: list[str]
    varies: Mask  # (genes,): False for a gene that is constant over the labelled cells
    cells: pd.DataFrame
    has_depth: bool
    has_variance: bool  # a summary's variances are the stage's matrix "variance"
    logs: Logs | None  # of cells on the log scale
    groupings: Groupings
    covariates: pd.DataFrame
    obs: pd.DataFrame
    singles: list[str]
    combinations: dict[str, list[str]]  # label -> targets, which need not be among the singles
    receipt: Receipt
    method: str
    place: Place | None  # None when the matrix was converted into the stage's store
    image: ImageShape | None = None
    pixel_range: PixelRange | None = None

    @property
    def tested_scale(self) -> Scale:
        """The scale on which perturbations are compared with the controls."""
        return "counts" if self.logs and self.logs.undone else self.scale

    @property
    def counted(self) -> bool:
        """Whether the values are counts, or logarithms that hide counts."""
        return self.scale == "counts" or bool(self.logs and self.logs.counted)

    @property
    def warnings(self) -> list[str]:
        return self.receipt.warnings

    def own_genes(self, singles: list[str]) -> Index:
        return own_genes(self.genes, singles, self.scale)
