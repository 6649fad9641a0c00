"""Stage `factors`: give each cell a few coordinates, with their measurement noise."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.blocks import moved, pieces
from crl_core.effects.units import are_batches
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
from crl_core.preprocessing.nuisance import Design
from crlflow.data.cache.matrices import CellMatrix
from crlflow.data.cache.store import Draft, Ref
from crlflow.data.screen.logs import Logs
from crlflow.data.screen.record import CONTROL, Screen
from crlflow.tasks.parallel import fan_out
from crlflow.tasks.preprocess import Prepared
from crlflow.tasks.programs import Programs
from crlflow.tasks.screening.passes import spans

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
# Cells measured at a time, each with a (K, K) information matrix.
BLOCK_CELLS = 2000

# The coordinates of a block of values, given its rows.
Projection = Callable[[slice, Matrix], Matrix]
# The projection of a span of the cells, counted from its first, with no more than it needs for them.
Projections = Callable[[slice], Projection]


@dataclass(frozen=True)
class Factors:
    """The matrices are "coordinates" (cells x k) and "spare", further factors for a change of dimension."""

    noise: Matrix | None  # (k, k), in the controls; None for continuous input
    loadings: Matrix  # (selected genes, k); for counts in log rate
    sensitivity: Vector  # (selected genes,): from log rate to log1p(counts) in a typical cell; else 1
    full_noise: Noise | None  # of coordinates and spare factors together, by program
    counted: bool  # whether the coordinates come from a count likelihood
    perturbations: list[str]  # of environments 1..m
    node: Index  # (m,), into Programs.names
    rows: Index  # the cells that the later stages fit on
    environment: Index  # (rows,)
    batch: Index  # (rows,)
    units: Index  # (rows, kinds), as in Prepared
    warnings: list[str]
    method: str


def environments(factors: Ref, names: list[str] | None = None) -> Environments:
    """The sample that scores, fit and graph work on."""
    record = factors.load(Factors)
    values = factors.matrix("coordinates").take(record.rows).astype(float)
    has_spare = record.full_noise and len(record.full_noise.control) > values.shape[1]
    spare = factors.matrix("spare").take(record.rows).astype(float) if has_spare else None
    units = record.units if record.units.size else None
    return Environments(
        values,
        record.environment,
        record.node,
        record.full_noise,
        record.batch,
        None,
        units,
        spare,
        names,
        record.perturbations,
    )


def run(draft: Draft, *, ingest: Ref, preprocess: Ref, programs: Ref, seed: int) -> Factors:
    screen, prepared, grouping = ingest.load(Screen), preprocess.load(Prepared), programs.load(Programs)
    values, rng = preprocess.matrix("values"), np.random.default_rng(seed)
    size = max(SAMPLE_CELLS, SAMPLE_CELLS_A_PROGRAM * (len(grouping.names) + 1))
    if screen.scale == "continuous":
        size = max(size, LINEAR_SAMPLE_VALUES // values.shape[1])
    sampled, push = _sample(prepared, grouping, size, rng)
    sample = values.take(sampled)
    targets = Targets(push, _shifts(preprocess, prepared, grouping), tuple(_plots(prepared, sampled)))
    counted = screen.scale == "counts" or bool(screen.logs and screen.logs.counted)
    if counted:
        project, found, method = _count_factors(screen, prepared, values, sampled, sample, targets, rng)
    else:
        project, found, method = _linear_factors(screen, prepared, sampled, sample, targets)
    del sample
    _write(draft, values, project, found)

    k, fitted = found.dimension, grouping.members.groupby("program", sort=False).head(FITTED_MEMBERS)
    environment = pd.Index([CONTROL, *fitted["perturbation"]]).get_indexer(prepared.condition)
    rows = balanced_sample(rng, environment, FITTED_CELLS if found.noise else FITTED_VALUES // k)
    bent = (
        "The log values are not log1p of scaled counts, so the counts behind them could not be recovered. "
        "Programs are less sharp than on raw counts, and edges are not identified."
    )
    return Factors(
        noise=found.noise.control[:k, :k] if found.noise else None,
        loadings=found.loadings[:, :k],
        sensitivity=found.sensitivity,
        full_noise=found.noise,
        counted=counted,
        perturbations=list(fitted["perturbation"]),
        node=pd.Index(grouping.names).get_indexer(fitted["program"]),
        rows=rows,
        environment=environment[rows],
        batch=prepared.design.batch[rows],
        units=prepared.units[rows],
        warnings=[bent] if screen.scale == "log" and not counted else [],
        method=method,
    )


def _shares(members: pd.DataFrame) -> Vector:
    """Each member's signed strength, against the strongest of its program."""
    strongest = members.groupby("program")["strength"].transform("max")
    return (members["sign"] * (members["strength"] / strongest).fillna(1.0).clip(lower=LEAST_PUSH)).to_numpy(
        float
    )


def _shifts(preprocess: Ref, prepared: Prepared, grouping: Programs) -> Matrix:
    """The members' gene scores, combined for each program. Returns (programs, selected genes)."""
    members = grouping.members.groupby("program", sort=False).head(FITTED_MEMBERS)
    scores = preprocess.matrix("gene_z").take(pd.Index(prepared.singles).get_indexer(members["perturbation"]))
    weights = (np.array(grouping.names, str)[:, None] == members["program"].to_numpy(str)) * _shares(members)
    return weights / np.linalg.norm(weights, axis=1, keepdims=True) @ np.nan_to_num(scores[:, prepared.genes])


def _plots(prepared: Prepared, sampled: Index) -> Iterator[Plots]:
    """For each kind of unit that moves the typical gene, the sampled cells of each condition in each."""
    condition, variation = pd.factorize(prepared.condition[sampled])[0], prepared.variation
    for name, excess in zip(variation.names, variation.genes, strict=True):
        unit = prepared.units[:, list(variation.rho).index(name)]
        correlation = float(np.median(excess.variance) - 1) / excess.load
        if correlation > 0 and not are_batches(prepared.design, unit):
            yield Plots(members_of(condition + (condition.max() + 1) * unit[sampled]), correlation)


def _sample(
    prepared: Prepared, grouping: Programs, size: int, rng: np.random.Generator
) -> tuple[Index, Matrix]:
    """Like numbers of controls and of each program's cells, and each one's push (cells, programs)."""
    members = grouping.members
    member = pd.Index(members["perturbation"]).get_indexer(prepared.condition)
    program = np.append(pd.Index(grouping.names).get_indexer(members["program"]), -1)[member]
    group = np.where(prepared.condition == CONTROL, len(grouping.names), program)
    sampled = balanced_sample(rng, group, size)
    pushed = program[sampled, None] == np.arange(len(grouping.names))
    return sampled, pushed * np.append(_shares(members), 0.0)[member[sampled], None]


def _count_factors(
    screen: Screen,
    prepared: Prepared,
    values: CellMatrix,
    sampled: Index,
    sample: Matrix,
    targets: Targets,
    rng: np.random.Generator,
) -> tuple[Projections, Coordinates, str]:
    batch, usable = prepared.design.batch, np.isin(prepared.condition, [CONTROL, *prepared.singles])
    totals, sums = _totals(values, screen.logs, batch, usable)
    depth = np.fmax(screen.cells["depth"].to_numpy(float) if screen.has_depth else totals, 1)
    size = depth / np.median(depth[sampled])
    soup = sums / np.maximum(np.bincount(batch, size * usable), 1)[:, None]
    covariates = _standardised(screen.covariates, sampled)

    def cells(rows: Index | slice) -> Cells:
        return Cells(np.empty((len(size[rows]), 0)), size[rows], batch[rows], covariates[rows])

    mapping, found = fit_counts(
        replace(cells(sampled), counts=_counts(screen.logs, sample)), targets, soup, screen.has_depth, rng
    )
    source = "Counts" if screen.scale == "counts" else "The counts recovered from the log values"
    method = (
        f"{source} were fitted by a negative-binomial {found.dimension}-factor model, its dimension chosen "
        "from the eigenvalues above the noise edge and the programs' own directions, with a floor for "
        f"ambient RNA, estimated at {mapping.model.ambient:.0%} of the mean profile."
    )
    return lambda span: partial(_counted, mapping, screen.logs, cells(span)), found, method


def _counts(logs: Logs | None, block: Matrix) -> Matrix:
    return logs.undo(block).round() if logs else block


def _counted(mapping: CountMap, logs: Logs | None, cells: Cells, rows: slice, block: Matrix) -> Matrix:
    return mapping(replace(cells.of(rows), counts=_counts(logs, block)))


def _totals(values: CellMatrix, logs: Logs | None, batch: Index, usable: Mask) -> tuple[Vector, Matrix]:
    """Each cell's total, and each batch's sums (batches, genes) over its usable cells."""
    tasks = [(rows.start, np.where(usable[rows], batch[rows], -1)) for rows in spans(values.slices())]
    totals, sums = zip(*fan_out(partial(_span_totals, values, logs, batch.max() + 1), tasks), strict=True)
    return np.concatenate(totals), np.sum(sums, axis=0)


def _span_totals(
    values: CellMatrix, logs: Logs | None, batches: int, span: tuple[int, Index]
) -> tuple[Vector, Matrix]:
    start, batch = span
    totals, sums = np.zeros(len(batch)), np.zeros((batches, values.shape[1]))
    for rows in pieces(len(batch), values.slices()[0].stop):
        block = _counts(logs, values.read(moved(rows, start)))
        totals[rows] = block.sum(axis=1)
        sums += (np.arange(batches)[:, None] == batch[rows]).astype(np.float32) @ block
    return totals, sums


def _standardised(covariates: pd.DataFrame, sampled: Index) -> Matrix:
    sample = covariates.iloc[sampled]
    varying = sample.columns[sample.std() > 0]
    return ((covariates[varying] - sample[varying].mean()) / sample[varying].std()).fillna(0).to_numpy(float)


def _linear_factors(
    screen: Screen, prepared: Prepared, sampled: Index, sample: Matrix, targets: Targets
) -> tuple[Projections, Coordinates, str]:
    fit = fit_measurements if screen.scale == "continuous" else fit_log_values
    mapping, found = fit(sample.astype(float), prepared.design.rows(sampled), targets)
    method = (
        f"The measurements were projected on their {found.dimension}-dimensional principal subspace."
        if screen.scale == "continuous"
        else f"The log values were reduced by {found.dimension}-component probabilistic PCA."
    )
    return lambda span: partial(_linear, mapping, prepared.design.of(span)), found, method


def _linear(mapping: LinearMap, design: Design, rows: slice, block: Matrix) -> Matrix:
    return mapping(block, design.rows(rows))


def _write(draft: Draft, values: CellMatrix, project: Projections, found: Coordinates) -> None:
    cells, k, chunk = values.shape[0], found.dimension, values.slices()[0].stop
    chosen = draft.matrix("coordinates", (cells, k), chunk_rows=chunk)
    spare = draft.matrix("spare", (cells, found.loadings.shape[1] - k), chunk_rows=chunk)
    tasks = [(span, project(span)) for span in spans(values.slices())]
    fan_out(partial(_write_span, values, chosen, spare), tasks, "parts of the cells measured")


def _write_span(
    values: CellMatrix, chosen: CellMatrix, spare: CellMatrix, task: tuple[slice, Projection]
) -> None:
    (span, project), k = task, chosen.shape[1]
    for chunk in pieces(span.stop - span.start, values.slices()[0].stop):
        rows = moved(chunk, span.start)
        block = values.read(rows)
        parts = pieces(len(block), BLOCK_CELLS)
        coordinates = np.vstack([project(moved(part, chunk.start), block[part]) for part in parts])
        chosen.write(rows, coordinates[:, :k])
        spare.write(rows, coordinates[:, k:])
