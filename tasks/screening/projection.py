"""The pass that keeps every cell's selected genes and gives it its components."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from crl_core.arrays import Index, Matrix, Vector
from crl_core.blocks import moved, pieces
from crl_core.preprocessing.normalisation import Block, Transform, dense
from crl_core.preprocessing.nuisance import Design
from crl_core.preprocessing.reduction import Covariance
from crlflow.data.cache.matrices import CellMatrix
from crlflow.data.cache.store import Draft
from crlflow.data.readers.rows import block_rows
from crlflow.data.readers.stored import ScreenMatrix
from crlflow.data.vocabulary import Logs
from crlflow.tasks.parallel import fan_out
from crlflow.tasks.screening.passes import spans, worth_compiling


@dataclass(frozen=True)
class Projection:
    """The map from the values of the selected `genes` to the components."""

    genes: Index
    logs: Logs | None
    transform: Transform
    sd: Vector  # (genes,)
    fit: Matrix  # (regressors, genes)
    axes: Matrix  # (genes, components)
    n_principal: int  # the leading axes; the rest were added for perturbations
    blind: Matrix  # (genes, tested components)
    controls: Covariance

    def select(self, block: Block, size: Vector, compiled: bool) -> tuple[Matrix, Matrix]:
        """The selected genes of a block, as they are and as tested."""
        if self.logs and self.logs.undone:
            counts = self.logs.undo(block)[:, self.genes]
            return dense(block[:, self.genes]), dense(self.transform.tested(counts, size))
        if compiled:
            from crlflow.tasks.screening import kernels

            return kernels.select(block, self.genes, self.transform, size)
        values = block[:, self.genes]
        return dense(values), dense(self.transform.tested(values, size))

    def reduce(self, tested: Matrix, regressors: Matrix, own: Index) -> tuple[Matrix, Vector]:
        """`(tested - regressors fit) / sd` on both sets of axes, and the surprise in each `own` column."""
        weights, surprise = np.hstack([self.axes, self.blind]) / self.sd[:, None], np.zeros(len(own))
        reduced = tested @ weights - regressors @ (self.fit @ weights)
        components = reduced[:, : self.axes.shape[1]]
        cells = np.flatnonzero(own >= 0)
        gene, scores = own[cells], components[cells] @ (self.axes.T @ self.controls.axes)
        residual = tested[cells, gene] - np.sum(regressors[cells] * self.fit.T[gene], axis=1)
        surprise[cells] = self.controls.surprise(residual / self.sd[gene], scores, gene)
        return reduced, surprise


@dataclass(frozen=True)
class _Span:
    """The cells of one task, the first being the row `start` of the screen."""

    start: int
    matrix: ScreenMatrix
    size: Vector
    design: Design
    own_column: Index


def project(
    draft: Draft,
    matrix: ScreenMatrix,
    projection: Projection,
    size: Vector,
    design: Design,
    own_column: Index,
) -> Vector:
    """Write "values", "components" and "blind", and return each cell's surprise in its own gene."""
    values = draft.matrix("values", (len(size), len(projection.genes)))
    components, blind = (
        draft.matrix(name, (len(size), axes.shape[1]), chunk_rows=values.slices()[0].stop)
        for name, axes in (("components", projection.axes), ("blind", projection.blind))
    )
    tasks = [
        _Span(
            rows.start, replace(matrix, rows=matrix.rows[rows]), size[rows], design.of(rows), own_column[rows]
        )
        for rows in spans(values.slices())
    ]
    compiled = worth_compiling(matrix.shape, projection.transform.scale)
    work = partial(_project_span, projection, values, components, blind, compiled)
    return np.concatenate(fan_out(work, tasks, "parts of the cells reduced"))


def _project_span(
    projection: Projection,
    values: CellMatrix,
    components: CellMatrix,
    blind: CellMatrix,
    compiled: bool,
    span: _Span,
) -> Vector:
    surprise = np.empty(len(span.size), np.float32)
    for chunk in pieces(len(surprise), values.slices()[0].stop):
        selected = np.empty((chunk.stop - chunk.start, values.shape[1]), np.float32)
        reduced = np.empty((len(selected), components.shape[1] + blind.shape[1]), np.float32)
        for part in pieces(len(selected), block_rows(span.matrix.shape[1])):
            cells = moved(part, chunk.start)
            selected[part], tested = projection.select(span.matrix.read(cells), span.size[cells], compiled)
            regressors, own = span.design.rows(cells), span.own_column[cells]
            reduced[part], surprise[cells] = projection.reduce(tested, regressors, own)
        values.write(moved(chunk, span.start), selected)
        components.write(moved(chunk, span.start), reduced[:, : components.shape[1]])
        blind.write(moved(chunk, span.start), reduced[:, components.shape[1] :])
    return surprise
