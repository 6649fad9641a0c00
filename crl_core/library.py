"""The library's calls: a method on samples by environment, and the pipeline's steps on counts in memory."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from crl_core.arrays import Block, Index, Matrix, Vector
from crl_core.blocks import Held, Memory
from crl_core.effects.calling import call_genes, call_perturbations, in_rows
from crl_core.effects.cells import compare_cells, few_controls
from crl_core.environments import Environments, as_numbers
from crl_core.errors import InputError
from crl_core.factors.coordinates import CountMap
from crl_core.factors.measuring import factorise
from crl_core.factors.model import Cells
from crl_core.fits import Fit, FitOptions
from crl_core.inference.verdicts import NO_PROGRAM, judge
from crl_core.layout import CONTROL, MIN_CELLS, Layout
from crl_core.methods import responders
from crl_core.methods.registry import METHODS, find_method
from crl_core.network.lifting import combined, lift
from crl_core.network.screens import network_of_cells
from crl_core.neural.training import Training
from crl_core.preprocessing.assay import FEWEST_ZEROS, Assay, are_mitochondrial
from crl_core.preprocessing.normalisation import dense
from crl_core.preprocessing.preparation import prepare
from crl_core.preprocessing.strata import CellGroups, stratify
from crl_core.programs.profiles import profile_cells
from crl_core.programs.structure import MOST_CHOSEN, find_programs
from crl_core.scores.estimators import find_estimator
from crl_core.wording import listed, suggestion

# Beside a slash, as in TP53+/-, a plus is an allele.
PLUS = re.compile(r"(?<!/)\+(?!/)")
UNSTABLE = "they did not survive the refits"


def recover(
    data: Environments,
    options: FitOptions | None = None,
    *,
    method: str = "lscale",
    scores: str | None = None,
    device: str = "cpu",
) -> Fit:
    """Fit `method`, by default with the estimator of score differences that suits it and the data."""
    options, estimator = options or FitOptions(), find_estimator(scores) if scores else None
    counted = not (data.image or data.noise) and _are_counts(data.values)
    chosen = find_method(method, counted or data.noise is not None, options.variant)
    if counted and chosen == METHODS["responders"]:
        return _recover_counts(data, options)
    fit: Fit = import_module(chosen.module).fit(data, options, Training(options.seed, device), estimator)
    return fit


def _are_counts(values: Matrix) -> bool:
    """Counting noise and escaping cells would read as edges, so counts need the responder model."""
    whole = 0 == values.min() < values.max() and not (values % 1).any()
    return bool(whole and (values == 0).mean() >= FEWEST_ZEROS)


@dataclass(frozen=True)
class Analysis:
    """What `crlflow run` finds in a screen."""

    q_values: dict[str, float]  # of each perturbation's test for an effect
    programs: dict[str, list[str]]  # each one's perturbations, the strongest first
    latents: Matrix  # (cells, programs)
    edges: dict[str, np.ndarray]  # the columns of edges.csv
    verdict: str  # why the covariances give no edge, or how far to trust theirs
    warnings: list[str]  # what was left out, and where the model does not fit
    network: dict[str, np.ndarray]  # the columns of network.csv, with weights over all cells, escaping or not
    memberships: dict[str, np.ndarray]  # the columns of memberships.csv


@dataclass(frozen=True, kw_only=True)
class CountFit(Fit):
    """A fit of raw counts. Its `encoder` and `offset` act on the factors of the `selected` genes."""

    mapping: CountMap
    selected: Index
    columns: int

    def encode(self, values: Matrix) -> Matrix:
        counts = _as_counts(values)
        if counts.shape[1] != self.columns:
            raise InputError(f"The counts have shape {counts.shape}. Give the {self.columns} fitted columns.")
        counts, n = dense(counts[:, self.selected]), counts.shape[0]
        size = np.fmax(counts.sum(axis=1), 1) / self.mapping.typical_depth
        factors = self.mapping(Cells(counts, size, np.zeros(n, int), np.empty((n, 0))))
        return super().encode(factors[:, : len(self.offset)])


def analyse(
    counts: Block,
    labels: ArrayLike,
    control: str = CONTROL,
    options: FitOptions | None = None,
    *,
    genes: ArrayLike | None = None,
    batch: ArrayLike | None = None,
    replicate: ArrayLike | None = None,
    guide: ArrayLike | None = None,
    depth: ArrayLike | None = None,
    groups: Mapping[str, str] | None = None,
    programs: int | None = None,
) -> Analysis:
    """Filter the cells, test each perturbation, group the active ones into programs, and find their graph.

    counts: (cells, genes), raw, dense or sparse.
    labels: each cell's target, or `control`. "A+B" is a combination, which no fit uses. A cell labelled
        "", None or NaN is left out, and so is a label with fewer than 20 cells.
    genes: their names, by which each target's own gene and the mitochondrial genes are known.
    batch, replicate, guide: a label for each cell. Replicates are cultures that were grown apart.
    depth: each cell's molecules, if the counts are only a panel of its genes.
    groups: perturbation -> program, in place of the learned programs. programs: how many to learn.
    """
    if programs is not None and (groups is not None or programs < 1):
        raise InputError("Give either groups, or a number of programs that is at least 1.")
    counts = _as_counts(counts)
    n, given = counts.shape[0], {"batch": batch, "replicate": replicate}
    samples = {name: _coded(column, n, name)[1] for name, column in given.items() if column is not None}
    guides, guide_code = _coded(np.full(n, "") if guide is None else guide, n, "guide")
    # An empty name sorts first, and so becomes -1.
    grouped = CellGroups(guide_code - (guides[0] == ""), samples, ["replicate"] * (replicate is not None))
    layout = _layout(*_coded(labels, n, "labels"), str(control), samples)
    named = None if groups is None else {str(single): str(program) for single, program in groups.items()}
    if unknown := [single for single in named or () if single not in layout.singles]:
        raise InputError(
            f"The groups name {listed(unknown)}. The perturbations are {listed(layout.singles)}."
        )
    assay = _assay(counts, genes, depth, layout)
    return _analysed(counts, layout, assay, grouped, options or FitOptions(), named, programs)[0]


def _recover_counts(data: Environments, options: FitOptions) -> CountFit:
    """The same for counts whose nodes are given. The fit calls the edges that the pipeline would report."""
    if data.batch is not None:
        raise InputError("Give counts that come in batches to `analyse`, which allows for them.")
    nodes, names = data.names()
    counts, units = _as_counts(data.values), {} if data.units is None else dict(enumerate(data.units.T + 1))
    layout = Layout.of([CONTROL, *names], data.environment, {}, np.zeros_like(data.environment))
    grouped = CellGroups(np.full(len(counts), -1), {f"units {k}": code for k, code in units.items()}, [])
    groups = {names[m]: nodes[data.node[m]] for m in np.argsort(data.node, kind="stable")}
    if data.nodes > MOST_CHOSEN:
        raise InputError(f"At most {MOST_CHOSEN} nodes are fitted on counts. `analyse` takes any number.")
    found, fit = _analysed(counts, layout, _assay(counts, None, None, layout), grouped, options, groups, None)
    if fit is None or len(found.programs) < data.nodes:
        lost = listed([name for name in nodes if name not in found.programs])
        raise InputError(f"These counts show no effect of an intervention on {lost}. Leave those out.")
    return fit


def _analysed(
    counts: Block,
    layout: Layout,
    assay: Assay,
    grouped: CellGroups,
    options: FitOptions,
    groups: Mapping[str, str] | None,
    programs: int | None,
) -> tuple[Analysis, CountFit | None]:
    store, seed = Memory(), options.seed
    prepared = prepare(
        Held(counts), _testable(layout.without(assay.molecules == 0)), assay, grouped, store, seed
    )
    contrasts, _ = compare_cells(prepared, store, assay, seed)
    tables = in_rows(contrasts, counts.shape[1])
    calls = [
        each for rows, table in tables for each in call_genes(table, prepared.own_gene[rows], options.fdr)
    ]
    tests = call_perturbations({"": contrasts}, calls, options.fdr)
    profiles = profile_cells(prepared, store, tests, False, seed)
    structure = find_programs(profiles, programs, groups)
    grouping, modelled = structure.grouping, structure.modelled
    q_values = dict(zip(tests.perturbations, tests.q_value.tolist(), strict=True))
    untested = [single for single in layout.singles if single not in q_values]
    cautions = [f"Too few cells can be compared with controls to test {listed(untested)}."] * bool(untested)
    cautions += few_controls(prepared.layout)
    network = network_of_cells(prepared, store, assay, options.fdr, seed)
    lifted = lift(network, grouping, prepared.layout.singles, contrasts.genes, options.fdr)
    memberships = structure.memberships(profiles.perturbations)
    found = partial(Analysis, q_values, grouping.members, network=network.table(), memberships=memberships)
    if not grouping.names:
        table = combined(NO_PROGRAM.edges, lifted, [])
        return found(np.empty((counts.shape[0], 0)), table, NO_PROGRAM.trust, cautions), None
    factors, mapping = factorise(prepared, store, assay, modelled, store, seed)
    assert isinstance(mapping, CountMap)
    data = factors.environments(store, modelled.names)
    fit = responders.fit(data, options, Training(seed))
    is_modelled = np.arange(len(grouping.names)) < len(modelled.names)
    fit = fit if is_modelled.all() else fit.among_others()
    verdict = judge(fit, options, partial(responders.confirm, data, fit, options), noisy=True)
    further = store.matrix("components").values @ structure.readout(profiles)
    latents, edges = np.hstack([fit.encode(store.matrix("coordinates").values), further]), verdict.edges
    kept = replace(fit, support=edges.matrix("support")).without({UNSTABLE: ~edges.graph})
    return (
        found(
            latents,
            combined(edges.among(is_modelled), lifted, grouping.names),
            verdict.trust,
            cautions + fit.warnings,
        ),
        CountFit(**vars(kept.plain()), mapping=mapping, selected=prepared.genes, columns=counts.shape[1]),
    )


def _as_counts(counts: Block) -> Block:
    """In single precision, dense or CSR, as the pipeline reads them."""
    if hasattr(counts, "obs"):
        raise InputError("Give an AnnData's matrix of counts, such as its X, or use `crlflow.analyse`.")
    if sparse.issparse(counts):
        counts = sparse.csr_array(counts, dtype=np.float32, copy=True)
        counts.sum_duplicates()
        values = as_numbers(counts.data, "counts")
    else:
        counts = values = as_numbers(counts, "counts").astype(np.float32, copy=False)
    if counts.ndim != 2 or 0 in counts.shape:
        raise InputError(f"The counts have shape {counts.shape}. Give a matrix of cells by genes.")
    if values.min(initial=0) < 0:
        raise InputError("The counts hold negative values. Give raw counts, not scaled ones.")
    if (values != np.rint(values)).any():
        raise InputError("The counts hold fractions. Give raw counts, not normalised ones.")
    return counts


def _each(values: ArrayLike, n: int, name: str, of: str = "cells") -> np.ndarray:
    if (array := np.asarray(values)).shape != (n,):
        raise InputError(f"`{name}` has shape {array.shape}. Give one entry for each of the {n:,} {of}.")
    return array


def _coded(values: ArrayLike, n: int, name: str) -> tuple[list[str], Index]:
    """The distinct labels, sorted, with "" for a missing one, and each cell's code."""
    array = _each(values, n, name)
    # A missing label turns a column of whole numbers into floats.
    text = np.char.mod("%.15g", array) if array.dtype.kind == "f" else array.astype(str)
    labels, code = np.unique(np.where(np.isin(text, ["None", "nan", "<NA>"]), "", text), return_inverse=True)
    return labels.tolist(), code


def _as_depth(depth: ArrayLike, counts: Block) -> Vector:
    depth = as_numbers(_each(depth, counts.shape[0], "depth"), "depths").astype(float)
    if (depth[counts.sum(axis=1) > 0] <= 0).any():
        raise InputError("The depth must be positive in every cell that has counts.")
    return depth


def _layout(labels: Sequence[str], code: Index, control: str, samples: dict[str, Index]) -> Layout:
    if control not in labels:
        raise InputError(
            f"No cell is labelled {control!r}.{suggestion(control, labels)} Name the controls' label with "
            f"`control`. The labels are {listed(labels)}."
        )
    if control != CONTROL and CONTROL in labels:
        raise InputError(f"Cells are labelled both {control!r} and {CONTROL!r}. Give the controls one label.")
    # The control's label beside a target's is a guide that does nothing.
    parts = [{control} if label == control else set(map(str.strip, PLUS.split(label))) for label in labels]
    targets = [sorted(each - {control, ""}) for each in parts]
    conditions = [
        "+".join(row) or CONTROL * (control in each) for row, each in zip(targets, parts, strict=True)
    ]
    layout = Layout.of(conditions, code, dict(zip(conditions, targets, strict=True)), np.zeros_like(code))
    return replace(layout, batch=stratify({}, samples, layout.control, layout.kept)[0])


def _testable(layout: Layout) -> Layout:
    """Without the conditions that have too few cells."""
    condition = layout.conditions[1] + 1
    enough = layout.without(np.bincount(condition)[condition] < MIN_CELLS)
    if not enough.control.any():
        raise InputError(f"There are {layout.control.sum()} usable controls, and {MIN_CELLS} are needed.")
    if not enough.singles:
        raise InputError(f"No perturbation of one target has the {MIN_CELLS} cells that are needed.")
    return enough


def _assay(counts: Block, genes: ArrayLike | None, depth: ArrayLike | None, layout: Layout) -> Assay:
    n_genes, labelled = counts.shape[1], counts if layout.kept.all() else counts[layout.kept]
    names = (
        [""] * n_genes if genes is None else _each(genes, n_genes, "genes", "columns").astype(str).tolist()
    )
    molecules = counts.sum(axis=1).astype(float)
    return Assay(
        scale="counts",
        counted=True,
        genes=names,
        varies=dense(labelled.max(axis=0)) > dense(labelled.min(axis=0)),
        molecules=molecules,
        depth=molecules if depth is None else _as_depth(depth, counts),
        has_depth=depth is not None,
        detected=(counts != 0).sum(axis=1),
        mito=counts @ are_mitochondrial(names).astype(np.float32) / np.maximum(molecules, 1),
    )
