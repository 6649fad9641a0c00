"""The axes of the components, and the pass that keeps every cell's selected genes and projects them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from crl_core.arrays import Block, Index, Matrix, Vector
from crl_core.blocks import FanOut, Sink, Source, Writable, in_tasks
from crl_core.layout import MIN_CELLS, Layout, crossed
from crl_core.preprocessing.gene_scores import GeneScores
from crl_core.preprocessing.normalisation import Transform, dense
from crl_core.preprocessing.nuisance import Design, orthonormal
from crl_core.preprocessing.reduction import Covariance, perturbed_directions, principal_axes, within_axes
from crl_core.preprocessing.units import plot_means

# The customary number of components in single-cell work.
MOST_COMPONENTS = 30
# Measurements have no counting noise to leave out, and a small direction may be a whole latent.
MOST_CONTINUOUS_COMPONENTS = 100
# Directions added for perturbations: one for each program that a graph can show.
MOST_ADDED = 20
# In log units. A gene seen in fewer than 2% of cells is not scaled up any further.
LEAST_SD = 0.1

Select = Callable[[Block, Index, Transform, Vector], tuple[Matrix, Matrix]]


@dataclass(frozen=True)
class Projection:
    """The map from the values of the selected `genes` to the components."""

    genes: Index
    transform: Transform
    sd: Vector  # (genes,)
    fit: Matrix  # (regressors, genes)
    axes: Matrix  # (genes, components)
    n_principal: int  # the leading axes; the rest were added for perturbations
    blind: Matrix  # (genes, tested components)
    controls: Covariance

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


def fit_projection(
    scores: GeneScores, layout: Layout, genes: Index, own_column: Index, sampled: Index, sample: Block
) -> Projection:
    """The sample is regressed as a whole: the error of a fit to controls alone would reveal the labels."""
    continuous = scores.transform.scale == "continuous"
    transform = scores.transform.of_genes(genes)
    values = dense(transform.tested(sample[:, genes], scores.size[sampled]))
    basis = orthonormal(scores.design.rows(sampled)).astype(values.dtype)
    sd = np.maximum(np.sqrt(scores.noise.variance[genes]), 0 if continuous else LEAST_SD).astype(values.dtype)
    values -= basis @ (basis.T @ values)
    values /= sd
    most = MOST_CONTINUOUS_COMPONENTS if continuous else MOST_COMPONENTS
    blind = principal = principal_axes(values, most)
    if plots := [
        crossed(layout.code[sampled], layout.units[kind][sampled]) for kind in scores.variation.names
    ]:
        blind = principal_axes(_within_plots(values, plots), most)
    complete = continuous and principal.shape[1] < MOST_CONTINUOUS_COMPONENTS
    added = perturbed_directions(principal, scores.z[:, genes], own_column, 0 if complete else MOST_ADDED)
    axes = np.hstack([principal, added])
    # Among all cells a targeted gene would seem to follow its program. Only the controls show if it does.
    controls = layout.control[sampled]
    covariance = within_axes(values[controls] if controls.sum() >= MIN_CELLS else values, axes)
    fit = scores.fit[:, genes].astype(values.dtype)
    return Projection(genes, transform, sd, fit, axes, principal.shape[1], blind, covariance)


def _within_plots(values: Matrix, plots: list[Index]) -> Matrix:
    """Without the means of the larger plots. An axis that one guide's or well's own shift had drawn would
    single that unit out, and no other could show how much units vary along it."""
    within = values.copy()
    for plot in plots:
        large = np.bincount(plot)[:, None] >= MIN_CELLS
        within -= (plot_means(within, plot) * large).astype(values.dtype)[plot]
    return within


def select(block: Block, genes: Index, transform: Transform, size: Vector) -> tuple[Matrix, Matrix]:
    """The columns `genes`, which `transform` is for, as they are and as tested. Both are dense."""
    values = block[:, genes]
    return dense(values), dense(transform.tested(values, size))


@dataclass(frozen=True)
class _Chunk:
    """The `rows` of the screen, with no more than a worker needs for them."""

    rows: slice
    matrix: Source
    size: Vector
    design: Design
    own_column: Index


def project(
    matrix: Source,
    projection: Projection,
    scores: GeneScores,
    own_column: Index,
    undo: Callable[[Block], Block] | None,
    select: Select,
    sink: Sink,
    fan_out: FanOut,
) -> Vector:
    """Write "values", "components" and "blind", and return each cell's surprise in its own gene."""
    values = sink.matrix("values", (matrix.shape[0], len(projection.genes)))
    components, blind = (
        sink.matrix(name, (matrix.shape[0], axes.shape[1]), chunk_rows=values.slices()[0].stop)
        for name, axes in (("components", projection.axes), ("blind", projection.blind))
    )
    chunks = [
        _Chunk(rows, matrix.of(rows), scores.size[rows], scores.design.of(rows), own_column[rows])
        for rows in values.slices()
    ]
    work = partial(_project_chunks, projection, undo, select, values, components, blind)
    return np.concatenate(fan_out(work, in_tasks(chunks), "parts of the cells reduced"))


def _project_chunks(
    projection: Projection,
    undo: Callable[[Block], Block] | None,
    select: Select,
    values: Writable,
    components: Writable,
    blind: Writable,
    chunks: list[_Chunk],
) -> Vector:
    genes, k, surprises = projection.genes, components.shape[1], []
    for chunk in chunks:
        selected = np.empty((len(chunk.size), len(genes)), np.float32)
        reduced = np.empty((len(chunk.size), k + blind.shape[1]), np.float32)
        for part in chunk.matrix.slices():
            block = chunk.matrix.read(part)
            stored, tested = select(
                undo(block) if undo else block, genes, projection.transform, chunk.size[part]
            )
            selected[part] = dense(block[:, genes]) if undo else stored
            reduced[part], surprise = projection.reduce(
                tested, chunk.design.rows(part), chunk.own_column[part]
            )
            surprises.append(surprise)
        values.write(chunk.rows, selected)
        components.write(chunk.rows, reduced[:, :k])
        blind.write(chunk.rows, reduced[:, k:])
    return np.concatenate(surprises, dtype=np.float32)
