"""What every room shares: the request to read a screen, the screen that later stages see, and its receipt."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

from crl_core.arrays import Block, Index, Mask, Matrix
from crl_core.layout import MIN_CELLS, Guides
from crl_core.network.guards import Loci
from crl_core.preprocessing.normalisation import LARGEST_LOG, Scale, dense

ImageShape = tuple[int, int, int]  # height, width, channels
PixelRange = tuple[float, float]  # the values, as stored in the input, that are read as 0 and as 1

# A recovered count may be this far from a whole number. By chance the distance averages a quarter.
WHOLE = 0.05
# The column that says which input a cell came from. Its values count the inputs, since results are cached
# by content and must not depend on the files' names.
LANE = "input_lane"
# Two of the reasons for which a receipt counts cells as dropped.
NO_CALL, NOT_TAKEN = "no call", "not taken by --where"


@dataclass(frozen=True)
class Request:
    """The reading flags, which `crlflow.settings.sections` documents. None means: recognise it."""

    inputs: tuple[Path, ...]
    labels: tuple[Path, ...] = ()
    mapping: Path | None = None
    perturbation: str | None = None
    control: str | None = None
    batch: str | None = None
    guide: str | None = None
    depth: str | None = None
    context: str | None = None
    replicate: str | None = None
    moi: str | None = None
    ratios: bool = False
    covariates: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    layer: str | None = None
    where: tuple[str, ...] = ()
    scale: Scale | None = None
    labels_optional: bool = False  # the method needs neither labels nor controls
    fewest_cells: int = MIN_CELLS  # of unlabelled input; a model that is fitted already needs only one

    @property
    def label_columns(self) -> list[str]:
        """The columns that --perturbation and --guide name. A comma may be part of a name, or join two."""
        names = [self.perturbation, *(self.perturbation or "").split(","), self.guide]
        return [name.strip() for name in names if name]

    @property
    def named_columns(self) -> list[str]:
        """Every column that a flag names. In a table, none of them is a gene."""
        filtered = [clause.partition("=")[0] for clause in self.where]
        roles = [*self.label_columns, self.batch, self.depth, self.replicate, self.context]
        roles += [name.strip() for name in (self.context or "").split(",")]
        return [name for name in (*roles, *self.covariates, *self.ignore, *filtered) if name]


@dataclass(frozen=True)
class Logs:
    """Values that are `log(1 + expression)` in some base."""

    base: float = np.e
    counted: bool = False  # expression is counts over a size, so the counts can be recovered
    totalled: bool = False  # expression has the same total in every cell

    @property
    def undone(self) -> bool:
        """Whether the tests undo the logarithm, and normalise the cells anew."""
        return self.counted or self.totalled

    def undo(self, block: Block) -> Block:
        """The counts where they can be recovered, and otherwise the expression."""
        rows = sparse.csr_array(block)
        values = np.expm1(np.minimum(rows.data * np.log(self.base), LARGEST_LOG))
        if self.counted and len(values):
            sizes = np.diff(rows.indptr)
            least = np.minimum.reduceat(np.where(values > 0, values, np.inf), rows.indptr[:-1][sizes > 0])
            values /= np.repeat(least, sizes[sizes > 0])
            values = np.where(np.abs(values - np.rint(values)) < WHOLE * values, np.rint(values), values)
        undone = sparse.csr_array((values.astype(np.float32), rows.indices, rows.indptr), rows.shape)
        return undone if sparse.issparse(block) else dense(undone)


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
    bulk: bool = False
    crowded: bool = False  # `labels` then has the guides, and `conditions` the cells that carry each target
    design: str = ""  # in a sentence
    contexts: dict[str, dict[str, int]] = field(default_factory=dict)  # each one's `conditions`
    where: str = ""  # what --where took, in words

    @property
    def n_read(self) -> int:
        return self.n_cells - sum(self.dropped_cells.values())

    @property
    def rows(self) -> str:
        """What the input's rows are called."""
        return (
            "conditions" if self.summary else "samples" if self.bulk else "images" if self.image else "cells"
        )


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
    replicate: str = ""  # the column that tells the biological replicates, if they are the unit


@dataclass(frozen=True)
class Screen:
    """Everything about a screen but its matrix, which `crlflow.tasks.ingest.open_matrix` reads in chunks.

    `cells` has a row for each row of the matrix, is indexed by unique cell names, and has the columns
    `condition` ("control", "A", "A+B", or "" for a cell that is left out), `guide`, `batch` and `context`
    ("" when unknown), `total` (sum over genes), `molecules` (the same, but of the counts behind logarithms
    where they can be recovered), `depth` (the depth column, else the molecules), `mito` (mitochondrial
    share), `detected` (genes that are not zero) and, in a summary, `n_cells` (NaN when unknown).
    `groupings.table`, `covariates` and `obs` have the same rows.

    Without labels every cell is a control, and `singles` is empty. Of images, each is a cell and each pixel's
    channel a gene, in the order of `image`, with continuous values from 0 to 1.
    """

    scale: Scale
    summary: bool  # one row for each condition, not for each cell
    bulk: bool  # a few rows for each condition, which are samples. `groupings.samples` are then its blocks
    crowded: bool  # cells carry many guides by chance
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
    contexts: list[str]  # [""] if none was named
    sizes: pd.DataFrame  # perturbation, context, n_cells: every single that was seen, tested or not
    guides: Guides
    receipt: Receipt
    method: str
    place: Place | None  # None when the matrix was converted into the stage's store
    image: ImageShape | None = None
    pixel_range: PixelRange | None = None
    loci: Loci | None = None  # if the genes' table says where they lie
    umap: Matrix | None = None  # the input's own obsm["X_umap"], which may be unusable

    def rows_in(self, context: str) -> Index:
        """The rows of one context that have a condition."""
        return np.flatnonzero((self.cells["context"] == context) & (self.cells["condition"] != ""))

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
