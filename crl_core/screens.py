"""A screen of raw counts, held in memory, taken through the steps that the pipeline takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from crl_core.arrays import Block, Index, Matrix, Vector
from crl_core.blocks import Held, Memory
from crl_core.effects.calling import EffectTests, GeneCalls, compare_cells
from crl_core.environments import Environments, as_numbers
from crl_core.errors import InputError
from crl_core.factors.coordinates import CountMap
from crl_core.factors.measuring import Factorisation, factorise
from crl_core.factors.model import Cells
from crl_core.layout import CONTROL, MIN_CELLS, Layout
from crl_core.preprocessing.assay import Assay, are_mitochondrial
from crl_core.preprocessing.normalisation import dense
from crl_core.preprocessing.preparation import prepare
from crl_core.preprocessing.strata import CellGroups, stratify
from crl_core.programs.finding import Grouping, find_programs
from crl_core.programs.profiles import profile_cells
from crl_core.wording import listed, suggestion


@dataclass(frozen=True)
class ReducedScreen:
    """A screen as far as a method's input."""

    layout: Layout  # of all cells, after the filters
    effects: EffectTests
    changed_genes: dict[str, GeneCalls]  # of each active perturbation
    programs: Grouping
    factors: Factorisation
    assay: Assay
    selected: Index  # the genes that the factors are made of
    mapping: CountMap
    store: Memory  # the matrices of the `Preparation` and of the `factors`

    def environments(self, spare: bool = False) -> Environments:
        """The cells that a method is fitted on, in the factors' coordinates. Its nodes are the programs."""
        return self.factors.environments(self.store, spare)

    def encode(self, counts: Block, batch: ArrayLike | None = None, depth: ArrayLike | None = None) -> Matrix:
        """The coordinates (cells, k) of new counts of the same genes.

        batch: codes as in `layout.batch`, if there are several. depth: needed if the screen had one.
        """
        counts, n_batches = _as_counts(counts), len(self.mapping.model.base)
        n, n_genes = counts.shape[0], len(self.assay.genes)
        if counts.shape[1] != n_genes:
            raise InputError(
                f"The counts have {counts.shape[1]} columns, and the screen has {n_genes} genes."
            )
        if (depth is not None) != self.assay.has_depth:
            raise InputError("Give a depth if the screen was reduced with one, and not otherwise.")
        codes = np.full(n, 0 if n_batches == 1 else -1) if batch is None else _each(batch, n, "batch")
        if not np.isin(codes, np.arange(n_batches)).all():
            raise InputError(
                f"Give each cell's batch as a code of `layout.batch`, from 0 to {n_batches - 1}."
            )
        selected = dense(counts[:, self.selected])
        size = np.fmax(selected.sum(axis=1) if depth is None else _as_depth(depth, selected), 1)
        cells = Cells(selected, size / self.mapping.typical_depth, codes.astype(int), np.empty((n, 0)))
        return self.mapping(cells)[:, : self.factors.loadings.shape[1]]


def reduce_screen(
    counts: Block,
    labels: ArrayLike,
    control: str = CONTROL,
    *,
    genes: ArrayLike | None = None,
    batch: ArrayLike | None = None,
    replicate: ArrayLike | None = None,
    guide: ArrayLike | None = None,
    depth: ArrayLike | None = None,
    groups: Mapping[str, str] | None = None,
    programs: int | None = None,
    fdr: float = 0.01,
    seed: int = 0,
) -> ReducedScreen:
    """Filter the cells, test each perturbation, group the active ones into programs, and fit factors.

    counts: (cells, genes), raw, dense or sparse.
    labels: each cell's target, or `control`. "A+B" is a combination, which no fit uses. A cell labelled
        "", None or NaN is left out, and so is a label with fewer than 20 cells.
    genes: their names, by which each target's own gene and the mitochondrial genes are known.
    batch, replicate, guide: a label for each cell. Replicates are cultures that were grown apart.
    depth: each cell's molecules, if the counts are only a panel of its genes.
    groups: perturbation -> program, in place of the learned programs. programs: how many to learn.
    """
    if not 0 < fdr < 1:
        raise InputError(f"The false-discovery rate must lie between 0 and 1, and {fdr} does not.")
    if programs is not None and (groups is not None or programs < 1):
        raise InputError("Give either groups, or a number of programs that is at least 1.")
    counts, store = _as_counts(counts), Memory()
    n, given = counts.shape[0], {"batch": batch, "replicate": replicate}
    samples = {name: _coded(column, n, name)[1] for name, column in given.items() if column is not None}
    guides, guide_code = _coded(np.full(n, "") if guide is None else guide, n, "guide")
    # An empty name sorts first, and so becomes -1.
    grouped = CellGroups(guide_code - (guides[0] == ""), samples, ["replicate"] * (replicate is not None))
    layout = _layout(*_coded(labels, n, "labels"), str(control), samples)
    assay = _assay(counts, genes, depth, layout)
    layout = _testable(layout.without(assay.molecules == 0))
    if groups is not None and not groups.keys() & set(layout.singles):
        raise InputError(f"The groups name none of the perturbations, which are {listed(layout.singles)}.")

    prepared = prepare(Held(counts), layout, assay, grouped, store, seed)
    tests, calls = compare_cells(prepared, store, assay, fdr, seed)
    grouping = find_programs(profile_cells(prepared, store, tests, False, seed), programs, groups)
    factors, mapping = factorise(prepared, store, assay, grouping, store, seed)
    assert isinstance(mapping, CountMap)
    changed = {tests.perturbations[single]: calls[single] for single in np.flatnonzero(tests.active)}
    return ReducedScreen(
        prepared.layout, tests, changed, grouping, factors, assay, prepared.genes, mapping, store
    )


def _as_counts(counts: Block) -> Block:
    """In single precision, dense or CSR, as the pipeline reads them."""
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
    text = _each(values, n, name).astype(str)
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
    targets = [sorted({part.strip() for part in label.split("+")} - {control, ""}) for label in labels]
    unperturbed = [CONTROL if control == label or control in label.split("+") else "" for label in labels]
    conditions = ["+".join(row) or name for row, name in zip(targets, unperturbed, strict=True)]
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
