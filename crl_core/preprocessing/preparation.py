"""The steps of preprocessing in order: sample, filter, score the genes, select some and reduce them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from crl_core.arrays import Block, Index, Matrix, Vector
from crl_core.blocks import Chunked, FanOut, Shelf, Sink, Source, Store, Writable, fill, in_turn
from crl_core.errors import InputError
from crl_core.layout import MIN_CELLS, Layout, cells_by, crossed
from crl_core.preprocessing.assay import Assay, Undo, own_genes
from crl_core.preprocessing.filters import Filtering, cluster_types, filter_cells, filter_crowded
from crl_core.preprocessing.gene_scores import GeneScores, score_genes
from crl_core.preprocessing.genes import GeneNoise, add_sums, select_genes
from crl_core.preprocessing.joint import Entries, Joint, find_entries, guides_a_cell
from crl_core.preprocessing.normalisation import Transform, dense, group_means
from crl_core.preprocessing.nuisance import Regressors, orthonormal, plain_design
from crl_core.preprocessing.reduction import (
    Covariance,
    above_noise,
    common_directions,
    perturbed_directions,
    principal_axes,
)
from crl_core.preprocessing.strata import CellGroups
from crl_core.preprocessing.units import Variation

# The customary numbers of genes and components in single-cell work.
MOST_GENES = 2000
MOST_COMPONENTS = 30
# Programs need a dimension each, so a screen with more perturbations gets the components that stand out from
# the noise, up to this many. Each needs some controls, since their covariance is estimated.
MOST_FOR_PROGRAMS, CONTROLS_A_COMPONENT = 200, 10
# Measurements have no counting noise to leave out, and a small direction may be a whole latent.
MOST_CONTINUOUS_COMPONENTS = 100
# Directions added for a few genes that some perturbation moves.
MOST_ADDED = 20
# In log units. A gene seen in fewer than 2% of cells is not scaled up any further.
LEAST_SD = 0.1
# The sample that fixes weights, caps and components: about this many values, within these numbers of cells.
SAMPLE_VALUES, SAMPLE_CELLS = 2**26, (10_000, 100_000)
# Values of the components that are held at a time: 130 MB.
HELD_VALUES = 2**25
# The matrices that have a row for each entry of a crowded screen begin with this.
OF_ENTRIES = "entries_"

Select = Callable[[Block, Index, Transform, Vector], tuple[Matrix, Matrix]]


@dataclass(frozen=True)
class Preparation:
    """The cells and genes that the analysis uses.

    Its matrices are "values" (cells x selected genes, as in the input), "components" (cells x components,
    with depth, batch and covariates removed), "blind" (the same on axes that no label or unit has drawn,
    for the tests), "own_surprise" (cells x 1, what the other genes do not predict of a cell's targeted gene),
    and "gene_z", "gene_fold_change" and "gene_error" (singles x all genes).
    """

    layout: Layout
    filtering: Filtering
    genes: Index  # the selected genes, into Assay.genes
    size: Vector  # (cells,): counts / size is expression at the median depth; 1 unless the input is counts
    design: Regressors
    depth_removed: bool  # the first of the design's terms is then log depth
    noise: GeneNoise
    variation: Variation
    n_sampled: int  # the cells from which the components were learned
    n_principal: int  # the leading components; the rest were added for perturbations
    own_gene: Index  # (singles,): the gene of the same name, into Assay.genes, or -1
    own_loadings: Matrix  # (singles, components): how that gene enters the components
    own_expression: Vector  # (guides,): the mean of each one's targeted gene in its cells, or NaN
    entries: Entries | None  # of a crowded layout
    joint: Joint | None

    def compared(self, store: Store) -> tuple["Preparation", Store]:
        """With the rows that have one perturbation each, and their components: the cells, or the entries."""
        if not self.entries:
            return self, store
        layout = self.entries.layout
        alone = replace(self, layout=layout, design=plain_design(layout.control), depth_removed=False)
        return alone, Shelf(store, OF_ENTRIES)

    def by_single(self, matrix: Chunked, wanted: Sequence[int]) -> Iterator[tuple[int, Index, Matrix]]:
        """Each wanted single perturbation's number, cells and rows of `matrix`, in few passes over it."""
        cells = cells_by(self.layout.single)
        block = (
            np.cumsum([len(cells[single]) for single in wanted], dtype=int) * matrix.shape[1] // HELD_VALUES
        )
        for number in np.unique(block):
            singles = np.asarray(wanted)[block == number]
            rows = matrix.take(np.concatenate([cells[single] for single in singles]))
            parts = np.split(rows, np.cumsum([len(cells[single]) for single in singles])[:-1])
            for single, part in zip(singles, parts, strict=True):
                yield int(single), cells[single], part


def select(block: Block, genes: Index, transform: Transform, size: Vector) -> tuple[Matrix, Matrix]:
    """The columns `genes`, which `transform` is for, as they are and as tested. Both are dense."""
    values = block[:, genes]
    return dense(values), dense(transform.tested(values, size))


def prepare(
    matrix: Source,
    layout: Layout,
    assay: Assay,
    groups: CellGroups,
    sink: Sink,
    seed: int,
    *,
    min_depth: float | None = None,
    max_mito: float | None = None,
    fan_out: FanOut = in_turn,
    add_sums: Callable[..., None] = add_sums,
    select: Select = select,
) -> Preparation:
    """Two passes over the matrix. `add_sums` and `select` are their inner loops, which may be compiled."""
    # Every cell has the same chance of being sampled. Components fit their own sample's noise, and a sample
    # richer in controls would make that look like a change of covariance.
    n_sampled = int(np.clip(SAMPLE_VALUES // matrix.shape[1], *SAMPLE_CELLS))
    # Where all cells carry targets, the baselines are those of all cells.
    plain = layout.as_controls() if layout.crowded else layout
    sampled = np.sort(np.random.default_rng(seed).permutation(np.flatnonzero(plain.code >= 0))[:n_sampled])
    sample = assay.as_tested(matrix.take(sampled))
    types = cluster_types(plain, assay, {} if layout.crowded else groups.clusters, sampled, sample)
    plain, filtering = filter_cells(plain, assay, groups, types, min_depth, max_mito)
    entries, n_covariates = None, len(assay.covariates)
    if layout.crowded:
        assert groups.guides
        layout, filtering = filter_crowded(layout, plain, filtering)
        plain, entries = layout.as_controls(), find_entries(layout, groups)
        if (count := guides_a_cell(layout, groups.guides)) is not None:
            assay = replace(assay, covariates=assay.covariates | {"": count})
            n_covariates += 1
    else:
        layout = plain
    if not (left := layout.kept[sampled]).all():
        sampled, sample = sampled[left], sample[left]
    scores = score_genes(matrix, layout, assay, groups.guides, entries, sampled, sample, seed, add_sums)
    for name, table in {"z": scores.z, "fold_change": scores.fold_change, "error": scores.error}.items():
        stored = sink.matrix(f"gene_{name}", table.shape)
        for rows in stored.slices():
            stored.write(rows, table[rows])

    own_gene = own_genes(assay.genes, list(map(layout.target, layout.singles)), assay.scale)
    genes = select_genes(scores.z, scores.noise, assay.varies, own_gene, MOST_GENES)
    if not len(genes):
        raise InputError("No gene varies between the cells. Check the matrix, or name another with --layer.")
    own_column = np.where(np.isin(own_gene, genes), np.searchsorted(genes, own_gene), -1)
    projection = _Projection(scores, plain, genes, own_column, sampled, sample)
    del sample
    values = sink.matrix("values", (matrix.shape[0], len(genes)))
    slices, own = values.slices(), np.append(own_column, -1)[plain.single]
    widths = {"components": projection.axes.shape[1], "blind": projection.blind.shape[1], "own_surprise": 1}
    reduced = [sink.matrix(name, (len(own), k), chunk_rows=slices[0].stop) for name, k in widths.items()]
    size, design = scores.size, scores.design
    chunks = [(rows, matrix.of(rows), size[rows], design.of(rows), own[rows]) for rows in slices]
    project = partial(projection.project, assay.undo, select)
    fill([values, *reduced], project, chunks, fan_out, "parts of the cells reduced")
    if entries and scores.joint and scores.shift is not None:
        surprise = projection.own_surprise(scores.shift[:, genes], own_column)
        _write_entries(scores.joint, entries, reduced, surprise, Shelf(sink, OF_ENTRIES))
    return Preparation(
        layout=layout,
        filtering=filtering,
        genes=genes,
        size=size,
        design=design,
        depth_removed=design.terms.shape[1] > n_covariates,
        noise=scores.noise,
        variation=scores.variation,
        n_sampled=len(sampled),
        n_principal=projection.n_principal,
        own_gene=own_gene,
        own_loadings=projection.axes[own_column] * (own_column >= 0)[:, None],
        own_expression=scores.own_expression,
        entries=entries,
        joint=scores.joint,
    )


def _write_entries(
    joint: Joint, entries: Entries, cells: list[Writable], surprise: Vector, sink: Sink
) -> None:
    """cells: their components, on both sets of axes. surprise: (singles,), in each one's own gene."""
    n = len(entries.cell)
    # To the tests, a mean with a wider error is the same as a shorter mean.
    shortened = np.maximum(joint.overstatement(entries.layout), 1) ** -0.5
    components, blind, _ = cells
    joint.unmix(components, entries, sink.matrix("components", (n, components.shape[1])))
    joint.unmix(blind, entries, sink.matrix("blind", (n, blind.shape[1])), shortened)
    sink.matrix("own_surprise", (n, 1)).write(
        slice(None), np.append(surprise, 0)[entries.layout.single, None]
    )


class _Projection:
    """The map from the values of the selected `genes` to the components."""

    def __init__(
        self, scores: GeneScores, layout: Layout, genes: Index, own: Index, sampled: Index, sample: Block
    ) -> None:
        """own: each single's targeted column among the `genes`, or -1."""
        continuous = scores.transform.scale == "continuous"
        self.genes, self.transform = genes, scores.transform.of_genes(genes)
        values = dense(self.transform.tested(sample[:, genes], scores.size[sampled]))
        sd = np.maximum(np.sqrt(scores.noise.variance[genes]), 0 if continuous else LEAST_SD)
        self.sd, self.fit = sd.astype(values.dtype), scores.fit[:, genes].astype(values.dtype)
        # The sample is regressed as a whole: the error of a fit to controls alone would reveal the labels.
        basis = orthonormal(scores.design.rows(sampled)).astype(values.dtype)
        values -= basis @ (basis.T @ values)
        values /= self.sd
        most = MOST_CONTINUOUS_COMPONENTS if continuous else MOST_COMPONENTS
        room = min(len(own), int(layout.control.sum()) // CONTROLS_A_COMPONENT, MOST_FOR_PROGRAMS)
        principal = principal_axes(values, max(most, room))
        if room > most:
            principal = principal[:, : max(most, above_noise(values, principal))]
        self.blind = principal[:, :most]
        if units := [layout.units[kind][sampled] for kind in scores.variation.names if kind in layout.units]:
            self.blind = principal_axes(_within_units(values, layout.code[sampled], units), most)
        complete = continuous and principal.shape[1] < MOST_CONTINUOUS_COMPONENTS
        z, self.n_principal = scores.z[:, genes], principal.shape[1]
        # Where the usual components hold all that varies, such a direction is mostly the bend that strong
        # responses share, and would part a program's activators from its inhibitors.
        if self.n_principal > most and not complete:
            principal = np.hstack([principal, common_directions(principal, z, room)])
        self.axes = np.hstack(
            [principal, perturbed_directions(principal, z, own, 0 if complete else MOST_ADDED)]
        )
        # Without units the blind axes are the first of the others.
        both, first = (np.hstack([self.axes, self.blind]), self.axes.shape[1]) if units else (self.axes, 0)
        self.weights, self.blind_columns = both / self.sd[:, None], slice(first, first + self.blind.shape[1])
        # Among all cells a targeted gene would seem to follow its program. Only the controls show if it does.
        controls = layout.control[sampled]
        self.controls = Covariance(values[controls] if controls.sum() >= MIN_CELLS else values, self.axes)

    def project(
        self, undo: Undo, select: Select, matrix: Source, size: Vector, design: Regressors, own: Index
    ) -> Iterator[tuple[Matrix, ...]]:
        """Each part's selected values, and what they reduce to. own: each cell's targeted column, or -1."""
        for part in matrix.slices():
            block = matrix.read(part)
            stored, tested = select(undo(block) if undo else block, self.genes, self.transform, size[part])
            selected = dense(block[:, self.genes]) if undo else stored
            yield selected, *self._reduce(tested, design.rows(part), own[part])

    def own_surprise(self, shifts: Matrix, own: Index) -> Vector:
        """What the other genes do not predict of each single's `own` gene. shifts: (singles, genes)."""
        shifts = shifts / self.sd
        targeted = shifts[np.arange(len(own)), own]
        return self.controls.surprise(targeted, shifts @ self.controls.axes, own) * (own >= 0)

    def _reduce(self, tested: Matrix, regressors: Matrix, own: Index) -> tuple[Matrix, Matrix, Matrix]:
        """`(tested - regressors fit) / sd` on both sets of axes, and the surprise in each `own` column."""
        reduced, surprise = tested @ self.weights - regressors @ (self.fit @ self.weights), np.zeros(len(own))
        components, blind = reduced[:, : self.axes.shape[1]], reduced[:, self.blind_columns]
        cells = np.flatnonzero(own >= 0)
        gene, scores = own[cells], components[cells] @ (self.axes.T @ self.controls.axes)
        residual = tested[cells, gene] - np.sum(regressors[cells] * self.fit.T[gene], axis=1)
        surprise[cells] = self.controls.surprise(residual / self.sd[gene], scores, gene)
        return components, blind, surprise[:, None]


def _within_units(values: Matrix, condition: Index, units: list[Index]) -> Matrix:
    """Without the means of the larger plots. An axis that one guide's or well's own shift had drawn would
    single that unit out, and no other could show how much units vary along it."""
    within = values.copy()
    for plot in (crossed(condition, unit) for unit in units):
        large = np.bincount(plot)[:, None] >= MIN_CELLS
        within -= (group_means(within, plot) * large).astype(values.dtype)[plot]
    return within
