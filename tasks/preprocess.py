"""Stage `preprocess`: filter the cells, remove depth and batch, select genes and reduce."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from crl_core.arrays import Index, Matrix, Vector
from crl_core.effects.genes import select_genes
from crl_core.effects.units import plot_means
from crl_core.errors import InputError
from crl_core.preprocessing.normalisation import dense
from crl_core.preprocessing.nuisance import Design, orthonormal
from crl_core.preprocessing.reduction import perturbed_directions, principal_axes, within_axes
from crlflow.data.cache.matrices import CellMatrix
from crlflow.data.cache.store import Draft, Ref
from crlflow.data.vocabulary import CONTROL, MIN_CELLS, Logs, Screen, as_tested
from crlflow.tasks.ingest import open_matrix
from crlflow.tasks.screening.cell_types import cluster_types
from crlflow.tasks.screening.filters import Labels, filter_cells
from crlflow.tasks.screening.gene_tests import GeneTests, measure_genes
from crlflow.tasks.screening.passes import load_compiled, worth_compiling
from crlflow.tasks.screening.projection import Projection, project
from crlflow.tasks.screening.variation import Variation

# The customary numbers of genes and components in single-cell work.
MOST_GENES = 2000
MOST_COMPONENTS = 30
# Measurements have no counting noise to leave out, and a small direction may be a whole latent.
MOST_CONTINUOUS_COMPONENTS = 100
# Directions added for perturbations: one for each program that a graph can show.
MOST_ADDED = 20
# The sample that fixes weights, caps and components: about this many values, within these numbers of cells.
SAMPLE_VALUES, SAMPLE_CELLS = 2**26, (10_000, 100_000)
# In log units. A gene seen in fewer than 2% of cells is not scaled up any further.
LEAST_SD = 0.1
# Rows of components held at a time: 50 MB at 50 components.
HELD_CELLS = 250_000


@dataclass(frozen=True)
class Prepared:
    """The cells and genes that the analysis uses.

    The stage's matrices are "values" (cells x selected genes, as in the input), "components" (cells x
    components, with depth, batch and covariates removed), "blind" (the same on axes that no label or unit
    has drawn, for the tests), and "gene_z" and "gene_fold_change" (singles x all genes).
    """

    condition: np.ndarray  # (cells,) of str; "" for a cell that is left out
    singles: list[str]
    genes: Index  # the selected genes, into Screen.genes
    size: Vector  # (cells,): counts / size is expression at the median depth; 1 unless the input is counts
    dropped: dict[str, int]  # reason -> cells
    design: Design
    depth_removed: bool  # the first of the design's terms is then log depth
    units: Index  # (cells, kinds): the guide, well or other unit that a cell shares with others, or -1
    variation: Variation  # the keys of its `rho` name those kinds, in order
    types: list[str]  # the column of clusters that were kept apart as cell types, if any
    own_gene: Index  # (singles,): the gene of the same name, into Screen.genes, or -1
    own_surprise: Vector  # (cells,): what the other genes do not predict of the cell's targeted gene
    own_loadings: Matrix  # (singles, components): how that gene enters the components
    warnings: list[str]
    method: str

    def by_single(self, matrix: CellMatrix, wanted: Sequence[int]) -> Iterator[tuple[int, Index, Matrix]]:
        """Each wanted single perturbation's number, cells and rows of `matrix`, in few passes over it."""
        code = pd.Index(self.singles).get_indexer(self.condition)
        cells = np.split(np.argsort(code, kind="stable"), np.cumsum(np.bincount(code + 1))[:-1])[1:]
        block = np.cumsum([len(cells[single]) for single in wanted], dtype=int) // HELD_CELLS
        for number in np.unique(block):
            singles = np.asarray(wanted)[block == number]
            rows = matrix.take(np.concatenate([cells[single] for single in singles]))
            parts = np.split(rows, np.cumsum([len(cells[single]) for single in singles])[:-1])
            for single, part in zip(singles, parts, strict=True):
                yield int(single), cells[single], part


def run(
    draft: Draft,
    *,
    inputs: tuple[Path, ...],
    ingest: Ref,
    min_depth: float | None,
    max_mito: float | None,
    seed: int,
) -> Prepared:
    screen, matrix = ingest.load(Screen), open_matrix(ingest, inputs)
    # Every cell has the same chance of being sampled. Components fit their own sample's noise, and a sample
    # richer in controls would make that look like a change of covariance.
    n_sampled = int(np.clip(SAMPLE_VALUES // len(screen.genes), *SAMPLE_CELLS))
    eligible = np.flatnonzero(screen.cells["condition"].isin([CONTROL, *screen.singles]))
    sampled = np.sort(np.random.default_rng(seed).permutation(eligible)[:n_sampled])
    # The work on the sample leaves a core idle.
    with ThreadPoolExecutor(1) as aside:
        if worth_compiling(matrix.shape, screen.scale):
            aside.submit(load_compiled)
        sample = as_tested(matrix.take(sampled), screen.logs)
        types = cluster_types(screen, sampled, sample)
        filtered = filter_cells(screen, types, min_depth, max_mito, seed)
        labels = filtered.labels
        if not (left := labels.kept[sampled]).all():
            sampled, sample = sampled[left], sample[left]
        tests = measure_genes(matrix, screen, labels, sampled, sample)
    draft.matrix("gene_z", tests.z.shape).write(slice(None), tests.z)
    draft.matrix("gene_fold_change", tests.z.shape).write(slice(None), tests.fold_change)

    own_gene = screen.own_genes(filtered.singles)
    genes = select_genes(tests.z, tests.noise, screen.varies, own_gene, MOST_GENES)
    if not len(genes):
        raise InputError("No gene varies between the cells. Check the matrix, or name another with --layer.")
    own_column = pd.Index(genes).get_indexer(own_gene)
    projection = _fit_projection(tests, screen.logs, labels, genes, own_column, sampled, sample[:, genes])
    del sample
    own = np.append(own_column, -1)[labels.single]
    surprise = project(draft, matrix, projection, tests.size, tests.design, own)
    depth_removed = tests.design.terms.shape[1] > screen.covariates.shape[1]
    removed = [*filtered.strata, *["depth"] * depth_removed, *screen.covariates]
    return Prepared(
        condition=filtered.condition.to_numpy(str),
        singles=filtered.singles,
        genes=genes,
        size=tests.size,
        dropped=filtered.dropped,
        design=tests.design,
        depth_removed=depth_removed,
        units=np.array(list(labels.units.values()), int).reshape(-1, len(surprise)).T,
        variation=tests.variation,
        types=list(types),
        own_gene=own_gene,
        own_surprise=surprise,
        own_loadings=projection.axes[own_column] * (own_column >= 0)[:, None],
        warnings=filtered.warnings,
        method=filtered.method + _method(screen, removed, projection),
    )


def _fit_projection(
    tests: GeneTests,
    logs: Logs | None,
    labels: Labels,
    genes: Index,
    own_column: Index,
    sampled: Index,
    sample: Any,
) -> Projection:
    """The sample is regressed as a whole: the error of a fit to controls alone would reveal the labels."""
    continuous = tests.transform.scale == "continuous"
    transform = tests.transform.of_genes(genes)
    values = dense(transform.tested(sample, tests.size[sampled]))
    basis = orthonormal(tests.design.rows(sampled)).astype(values.dtype)
    sd = np.maximum(np.sqrt(tests.noise.variance[genes]), 0 if continuous else LEAST_SD).astype(values.dtype)
    values -= basis @ (basis.T @ values)
    values /= sd
    most = MOST_CONTINUOUS_COMPONENTS if continuous else MOST_COMPONENTS
    blind = principal = principal_axes(values, most)
    if units := [labels.units[name][sampled] for name in tests.variation.names]:
        blind = principal_axes(_within_units(values, labels.condition[sampled], units), most)
    complete = continuous and principal.shape[1] < MOST_CONTINUOUS_COMPONENTS
    added = perturbed_directions(principal, tests.z[:, genes], own_column, 0 if complete else MOST_ADDED)
    axes = np.hstack([principal, added])
    # Among all cells a targeted gene would seem to follow its program. Only the controls show if it does.
    controls = tests.design.reference[sampled]
    covariance = within_axes(values[controls] if controls.sum() >= MIN_CELLS else values, axes)
    fit = tests.fit[:, genes].astype(values.dtype)
    return Projection(genes, logs, transform, sd, fit, axes, principal.shape[1], blind, covariance)


def _within_units(values: Matrix, condition: Index, units: list[Index]) -> Matrix:
    """Without the means of the larger plots. An axis that one guide's or well's own shift had drawn would
    single that unit out, and no other could show how much units vary along it."""
    within = values.copy()
    for unit in units:
        keys = condition * (unit.max() + 2) + unit + 1
        _, plot, sizes = np.unique(keys, return_inverse=True, return_counts=True)
        within -= (plot_means(within, plot) * (sizes >= MIN_CELLS)[:, None]).astype(values.dtype)[plot]
    return within


def _method(screen: Screen, removed: list[str], projection: Projection) -> str:
    source = "the given depth" if screen.has_depth else "a weighted total that no single gene dominates"
    scaling = {
        "counts": f"Counts were divided by a size factor from {source}, and log-transformed. ",
        "log": "The input's log values were used. ",
        "continuous": "The measurements were used as they are. ",
    }[screen.tested_scale]
    if screen.logs and screen.logs.undone:
        scaling = f"The input's logarithms, in base {screen.logs.base:.3g}, were undone. {scaling}"
    regression = f"The effects of {', '.join(removed)} were fitted on the controls and removed. " * bool(
        removed
    )
    n_genes, n_components = projection.axes.shape
    n_added = n_components - projection.n_principal
    added = f", with {n_added} further directions in which perturbations moved genes" * bool(n_added)
    return (
        f"{scaling}{regression}{n_genes:,} of {len(screen.genes):,} genes were standardised and reduced to "
        f"{n_components - n_added} principal components{added}."
    )
