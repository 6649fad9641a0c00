"""Stage `activities`: each cell's pathway score on every program, and the scorer for other cells."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from crl_core.activities import Kind, Scorer, fit_scorer, gene_signs
from crl_core.arrays import Block, Index, Mask, Matrix, Vector
from crl_core.blocks import Chunked, fill
from crl_core.factors.dimension import balanced_sample
from crl_core.layout import CONTROL, MIN_CELLS, crossed
from crl_core.preprocessing.normalisation import dense
from crlflow.data.cache.store import Draft, Ref
from crlflow.data.results.activities import StoredScorer, save_scorer
from crlflow.data.vocabulary import Logs, Screen
from crlflow.tasks.fit import Fitted
from crlflow.tasks.ingest import open_matrix
from crlflow.tasks.parallel import fan_out
from crlflow.tasks.preprocess import Prepared
from crlflow.tasks.programs import Programs

# The sample that fixes zero and the unit: 4,000 cells of 2,000 genes.
SAMPLE_VALUES = 2**23
# Among fewer rows a handful of controls are bulk samples. Among more they are stray cells, and no baseline.
MOST_BULK_ROWS = 1000


@dataclass(frozen=True)
class Activities:
    """Unless the table of programs is empty, the matrix "activities" has a row for each cell."""

    table: pd.DataFrame


@dataclass(frozen=True)
class _Values:
    """The programs' genes, with any logarithm undone."""

    matrix: Chunked
    columns: Index
    logs: Logs | None

    def of(self, block: Block) -> Block:
        block = self.logs.undo(block) if self.logs else block
        return block if np.array_equal(self.columns, np.arange(block.shape[1])) else block[:, self.columns]

    def scored(
        self, scorer: Scorer, counted: bool, rows: slice, size: Vector | None
    ) -> Iterator[list[Matrix]]:
        yield [scorer.score(self.of(self.matrix.read(rows)), size, counted)]


def run(
    draft: Draft,
    *,
    inputs: tuple[Path, ...],
    ingest: Ref,
    preprocess: Ref | None,
    programs: Ref,
    fit: Ref | None,
    seed: int,
) -> Activities:
    screen = ingest.load(Screen)
    of_changes = None if fit else programs.load(Programs).genes
    table = fit.load(Fitted).loadings if fit else of_changes.loadings if of_changes else None
    if screen.summary or screen.image or table is None or table.shape[1] == 1:
        return Activities(pd.DataFrame())
    genes, names, loadings = list(table.iloc[:, 0]), list(table)[1:], table.iloc[:, 1:].fillna(0).to_numpy()
    prepared = preprocess.load(Prepared) if preprocess else None
    condition = screen.cells["condition"].to_numpy(object)
    kept = prepared.layout.kept if prepared else condition != ""
    # With many guides a cell, the few that show only control guides are those that show few of any.
    reference = kept if screen.crowded else _reference(kept & (condition == CONTROL), kept)
    group = crossed(
        pd.factorize(condition)[0] * (not screen.crowded), pd.factorize(screen.cells["context"])[0]
    )

    # Of bulk samples, logarithms that hide no expression may be ratios, and are used as they are.
    logs = screen.logs if screen.logs and (screen.logs.undone or not screen.bulk) else None
    # The counts behind logarithms are recovered from all of a cell's genes.
    if preprocess and prepared and not screen.logs:
        selected = pd.Index(screen.genes)[prepared.genes]
        values = _Values(preprocess.matrix("values"), selected.get_indexer(genes), None)
    else:
        values = _Values(open_matrix(ingest, inputs), pd.Index(screen.genes).get_indexer(genes), logs)
    kind: Kind = "counts" if screen.counted else "expression" if logs else "measurements"
    depth = screen.cells["depth"].to_numpy(float)
    median = float(np.median(depth[kept])) if screen.counted and screen.has_depth else None

    def size(rows: Index | slice) -> Vector | None:
        return None if median is None else depth[rows] / median

    rng = np.random.default_rng(seed)
    rows = balanced_sample(rng, np.where(kept, ~reference, -1), SAMPLE_VALUES // len(genes))
    sample = dense(values.of(values.matrix.take(rows)))
    usable = sample.any(axis=1) | (kind == "measurements")
    rows, sample = rows[usable], sample[usable]
    scorer = fit_scorer(loadings, sample, pd.factorize(group[rows])[0], reference[rows], size(rows), kind)

    parts = values.matrix.slices()
    out = draft.matrix("activities", (len(condition), len(names)), chunk_rows=parts[0].stop)
    chunks = [(part, part, size(part)) for part in parts]
    fill([out], partial(values.scored, scorer, screen.counted), chunks, fan_out, "parts of the cells scored")
    stored = StoredScorer(genes, names, gene_signs(loadings).tolist(), scorer, median)
    save_scorer(draft.files, stored)
    return Activities(stored.table())


def _reference(controls: Mask, kept: Mask) -> Mask:
    """The cells that set zero: the controls, or all that were kept where there are next to none."""
    return controls if controls.sum() >= (MIN_CELLS if kept.sum() > MOST_BULK_ROWS else 1) else kept
