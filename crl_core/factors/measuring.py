"""Fit the factors on a sample that shows every program, measure all cells, and choose those for a fit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.blocks import Chunked, FanOut, Shelf, Sink, Store, fill, in_tasks, in_turn, pieces
from crl_core.environments import Environments, Noise
from crl_core.factors.coordinates import (
    Coordinates,
    CountMap,
    LinearMap,
    Targets,
    fit_counts,
    fit_log_values,
    fit_measurements,
)
from crl_core.factors.dimension import balanced_sample
from crl_core.factors.fitting import Plots
from crl_core.factors.model import Cells
from crl_core.inference.units import members_of
from crl_core.layout import Layout, cells_by, cross_table, crossed
from crl_core.preprocessing.assay import Assay, Undo
from crl_core.preprocessing.normalisation import group_sums
from crl_core.preprocessing.nuisance import Regressors
from crl_core.preprocessing.preparation import OF_ENTRIES, Preparation
from crl_core.preprocessing.units import are_batches
from crl_core.programs.grouping import Grouping

# Cells that the loadings are fitted on; their error is then far below a cell's own noise.
SAMPLE_CELLS, SAMPLE_CELLS_A_PROGRAM = 4000, 400
# Batch and covariates are fitted on the sample's controls, and narrow data can afford many: 32 MB of values.
LINEAR_SAMPLE_VALUES = 2**22
# A program's mechanism is fitted on this many of its perturbations, the strongest.
FITTED_MEMBERS = 12
# The responder model gets at most this many cells: standard errors are by then well inside its margin.
FITTED_CELLS = 30_000
# Measurements are fitted on all samples up to this many coordinates' values: 160 MB.
FITTED_VALUES = 20_000_000
# A member too weak to be measured still marks its cells as perturbed, with this share of the strongest.
LEAST_PUSH = 0.1
# From about this many entries on, a program's mechanism can show its edges.
ENOUGH_ENTRIES = 150
# Cells measured at a time, each with a (K, K) information matrix.
BLOCK_CELLS = 2000


@dataclass(frozen=True)
class Factorisation:
    """Its matrices are "coordinates" (cells x k) and "spare", further factors for a change of dimension."""

    loadings: Matrix  # (selected genes, k); for counts in log rate
    sensitivity: Vector  # (selected genes,): from log rate to log1p(counts) in a typical cell; else 1
    noise: Noise | None  # of coordinates and spare factors together; None for continuous input
    counted: bool  # whether the coordinates come from a count likelihood
    perturbations: list[str]  # of environments 1..m
    node: Index  # (m,), into Grouping.names
    rows: Index  # the cells that a method is fitted on
    layout: Layout  # of those cells
    prefix: str  # of the matrices that the rows are of. A crowded screen's have a row for each entry
    others: int  # the most further members of programs that the cell of such a row carries

    def within(self, cells: Mask) -> "tuple[Factorisation, Index]":
        """With some of the rows, and the perturbations and programs that they have. Also which programs."""
        layout = self.layout.take(np.flatnonzero(cells))
        present = np.isin(self.perturbations, layout.singles)
        programs, node = np.unique(self.node[present], return_inverse=True)
        names, noise = list(compress(self.perturbations, present)), self.noise and self.noise.of(programs)
        return replace(
            self, noise=noise, perturbations=names, node=node, rows=self.rows[cells], layout=layout
        ), programs

    def environments(self, store: Store, names: list[str] | None = None) -> Environments:
        """The sample that a method is fitted on. names: of the programs."""
        store = Shelf(store, self.prefix)
        layout, spare = self.layout, store.matrix("spare")
        return Environments(
            store.matrix("coordinates").take(self.rows).astype(float),
            layout.environment(self.perturbations),
            self.node,
            self.noise,
            layout.batch,
            units=layout.unit_table if layout.units else None,
            spare=spare.take(self.rows).astype(float) if self.noise and spare.shape[1] else None,
            node_names=names,
            environment_names=self.perturbations,
        )


def factorise(
    prepared: Preparation,
    store: Store,
    assay: Assay,
    grouping: Grouping,
    sink: Sink,
    seed: int,
    fan_out: FanOut = in_turn,
) -> tuple[Factorisation, CountMap | LinearMap]:
    """The factors, and the map to them from a cell's selected genes. store: the matrices of `prepared`."""
    values, alone, rng = store.matrix("values"), prepared.compared(store)[0], np.random.default_rng(seed)
    layout, entries = alone.layout, prepared.entries
    size = max(SAMPLE_CELLS, SAMPLE_CELLS_A_PROGRAM * (len(grouping.names) + 1))
    if assay.scale == "continuous":
        size = max(size, LINEAR_SAMPLE_VALUES // values.shape[1])
    pushes = _pushes(grouping)
    sampled, push = _sample(layout, grouping, pushes, size, rng)
    context = np.unique(list(map(layout.context, grouping.perturbations)), return_inverse=True)[1]
    fitted = np.zeros(len(pushes), bool)
    for members in cells_by(crossed(grouping.program, context)) if len(pushes) else ():
        fitted[members[:FITTED_MEMBERS]] = True
    perturbations = np.array(grouping.perturbations, str)[fitted].tolist()
    shifts = _shifts(prepared, store, perturbations, pushes[fitted])
    targets = Targets(push, shifts, tuple(_plots(alone, sampled)))
    sampled = entries.cell[sampled] if entries else sampled
    mapping: CountMap | LinearMap
    known: Cells | Regressors = prepared.design
    if assay.counted:
        mapping, found, known = _count_factors(values, prepared.layout, assay, sampled, targets, rng, fan_out)
    else:
        fit = fit_measurements if assay.scale == "continuous" else fit_log_values
        mapping, found = fit(values.take(sampled).astype(float), prepared.design.rows(sampled), targets)

    slices, n_cells = values.slices(), values.shape[0]
    widths = {"coordinates": found.dimension, "spare": found.loadings.shape[1] - found.dimension}
    outputs = [sink.matrix(name, (n_cells, k), chunk_rows=slices[0].stop) for name, k in widths.items()]
    chunks = [(rows, rows, known.of(rows)) for rows in slices]
    measure = partial(_measure, values, assay.undo, mapping, found.dimension)
    fill(outputs, measure, chunks, fan_out, "parts of the cells measured")

    most = FITTED_CELLS if found.noise else FITTED_VALUES // found.dimension
    environment, others = layout.environment(perturbations), 0
    if entries and prepared.joint:
        is_member = grouping.labels(layout.singles) >= 0
        for name, matrix in zip(widths, outputs, strict=True):
            out = sink.matrix(OF_ENTRIES + name, (len(entries.cell), matrix.shape[1]))
            prepared.joint.unmix(matrix, entries, out, only=is_member)
        further = (prepared.joint.members @ is_member)[entries.cell] - np.append(is_member, 0)[layout.single]
        environment, others = _least_crowded(environment, grouping.program[fitted], further.astype(int))
    rows = balanced_sample(rng, environment, most)
    return Factorisation(
        loadings=found.loadings[:, : found.dimension],
        sensitivity=found.sensitivity,
        noise=found.noise,
        counted=assay.counted,
        perturbations=perturbations,
        node=grouping.program[fitted],
        rows=rows,
        layout=layout.take(rows),
        prefix=OF_ENTRIES if entries else "",
        others=others,
    ), mapping


def _least_crowded(environment: Index, node: Index, further: Index) -> tuple[Index, int]:
    """Only the entries with few `further` members in their cells, as few as leave enough. Also how few."""
    members = np.cumsum(cross_table(environment, further), axis=1)
    programs = group_sums(members, np.r_[0, node + 1], node.max(initial=-1) + 2)
    enough = (programs >= np.minimum(ENOUGH_ENTRIES, programs[:, -1:] / 4)).all(axis=0)
    most = int(np.argmax(enough & (members > 1).all(axis=0)))
    return np.where(further <= most, environment, -1), most


def _pushes(grouping: Grouping) -> Matrix:
    """Each member's signed strength, against the strongest of its program. Returns (members, programs)."""
    within = grouping.program[:, None] == np.arange(len(grouping.names))
    strongest = np.max(within * grouping.strength[:, None], axis=0, initial=0)[grouping.program]
    share = np.divide(grouping.strength, strongest, out=np.ones(len(within)), where=strongest > 0)
    return within * (grouping.sign * np.maximum(share, LEAST_PUSH))[:, None]


def _sample(
    layout: Layout, grouping: Grouping, pushes: Matrix, size: int, rng: np.random.Generator
) -> tuple[Index, Matrix]:
    """Like numbers of controls and of each program's cells, and each one's push (cells, programs)."""
    environment, n = layout.environment(grouping.perturbations), len(grouping.names)
    sampled = balanced_sample(rng, np.r_[n, grouping.program, -1][environment], size)
    return sampled, np.vstack([np.zeros(n), pushes])[environment[sampled]]


def _shifts(prepared: Preparation, store: Store, members: list[str], pushes: Matrix) -> Matrix:
    """The members' gene scores, combined for each program. Returns (programs, selected genes)."""
    scores = store.matrix("gene_z").take(np.array([*map(prepared.layout.singles.index, members)], int))
    return (pushes / np.linalg.norm(pushes, axis=0)).T @ np.nan_to_num(scores[:, prepared.genes])


def _plots(prepared: Preparation, sampled: Index) -> Iterator[Plots]:
    """For each kind of unit that moves the typical gene, the sampled cells of each condition in each."""
    layout, variation = prepared.layout, prepared.variation
    for kind, excess in zip(variation.names, variation.excesses, strict=True):
        correlation, unit = float(np.median(excess.variance) - 1) / excess.load, layout.units[kind]
        if correlation > 0 and not are_batches(prepared.design, unit):
            yield Plots(members_of(crossed(layout.code[sampled], unit[sampled])), correlation)


def _count_factors(
    values: Chunked,
    layout: Layout,
    assay: Assay,
    sampled: Index,
    targets: Targets,
    rng: np.random.Generator,
    fan_out: FanOut,
) -> tuple[CountMap, Coordinates, Cells]:
    """The fit, and what is known of every cell beside its counts."""
    batch, usable = layout.batch, layout.kept if layout.crowded else layout.code >= 0
    tasks = in_tasks([(rows, np.where(usable[rows], batch[rows], -1)) for rows in values.slices()])
    add_up = partial(_totals, values, assay.undo, batch.max() + 1)
    totals, sums = zip(*fan_out(add_up, tasks, "parts of the cells summed"), strict=True)
    depth = np.fmax(assay.depth if assay.has_depth else np.concatenate(totals), 1)
    typical = float(np.median(depth[sampled]))
    cells = Cells(np.empty((len(depth), 0)), depth / typical, batch, assay.standardised(sampled))
    soup = np.sum(sums, axis=0) / np.maximum(np.bincount(batch, cells.size * usable), 1)[:, None]
    sample = replace(cells.of(sampled), counts=_counts(assay.undo, values.take(sampled)))
    mapping, found = fit_counts(sample, targets, soup, assay.has_depth, rng)
    return replace(mapping, typical_depth=typical), found, cells


def _counts(undo: Undo, block: Matrix) -> Matrix:
    return undo(block).round() if undo else block


def _totals(
    values: Chunked, undo: Undo, batches: int, chunks: list[tuple[slice, Index]]
) -> tuple[Vector, Matrix]:
    """Each cell's total, and each batch's sums (batches, genes). A cell in batch -1 is not summed."""
    totals, sums = [], np.zeros((batches, values.shape[1]))
    for rows, batch in chunks:
        block = _counts(undo, values.read(rows))
        totals.append(block.sum(axis=1))
        sums += group_sums(block, batch, batches)
    return np.concatenate(totals, dtype=float), sums


def _measure(
    values: Chunked, undo: Undo, mapping: CountMap | LinearMap, dimension: int, rows: slice, known: Any
) -> Iterator[list[Matrix]]:
    """The chosen and the spare coordinates. known: the `Cells` of these rows, or else their `Regressors`."""
    block = values.read(rows)
    for part in pieces(len(block), BLOCK_CELLS):
        if isinstance(mapping, CountMap):
            coordinates = mapping(replace(known.of(part), counts=_counts(undo, block[part])))
        else:
            coordinates = mapping(block[part], known.rows(part))
        yield np.hsplit(coordinates, [dimension])
