"""The steps of preprocessing in order: sample, filter, score the genes, select some and reduce them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from crl_core.arrays import Index, Matrix, Vector
from crl_core.blocks import Chunked, FanOut, Sink, Source, in_turn
from crl_core.errors import InputError
from crl_core.layout import Layout, cells_by
from crl_core.preprocessing.assay import Assay, own_genes
from crl_core.preprocessing.cell_types import cluster_types
from crl_core.preprocessing.filters import Filtering, filter_cells
from crl_core.preprocessing.gene_scores import score_genes
from crl_core.preprocessing.genes import add_sums, select_genes
from crl_core.preprocessing.nuisance import Design
from crl_core.preprocessing.projection import Select, fit_projection, project, select
from crl_core.preprocessing.strata import CellGroups
from crl_core.preprocessing.variation import Variation

# The customary number of genes in single-cell work.
MOST_GENES = 2000
# The sample that fixes weights, caps and components: about this many values, within these numbers of cells.
SAMPLE_VALUES, SAMPLE_CELLS = 2**26, (10_000, 100_000)
# Rows of components held at a time: 50 MB at 50 components.
HELD_CELLS = 250_000


@dataclass(frozen=True)
class Preparation:
    """The cells and genes that the analysis uses.

    Its matrices are "values" (cells x selected genes, as in the input), "components" (cells x components,
    with depth, batch and covariates removed), "blind" (the same on axes that no label or unit has drawn,
    for the tests), and "gene_z" and "gene_fold_change" (singles x all genes).
    """

    layout: Layout
    filtering: Filtering
    genes: Index  # the selected genes, into Assay.genes
    size: Vector  # (cells,): counts / size is expression at the median depth; 1 unless the input is counts
    design: Design
    depth_removed: bool  # the first of the design's terms is then log depth
    variation: Variation
    n_principal: int  # the leading components; the rest were added for perturbations
    own_gene: Index  # (singles,): the gene of the same name, into Assay.genes, or -1
    own_surprise: Vector  # (cells,): what the other genes do not predict of the cell's targeted gene
    own_loadings: Matrix  # (singles, components): how that gene enters the components

    def by_single(self, matrix: Chunked, wanted: Sequence[int]) -> Iterator[tuple[int, Index, Matrix]]:
        """Each wanted single perturbation's number, cells and rows of `matrix`, in few passes over it."""
        cells = cells_by(self.layout.single)
        block = np.cumsum([len(cells[single]) for single in wanted], dtype=int) // HELD_CELLS
        for number in np.unique(block):
            singles = np.asarray(wanted)[block == number]
            rows = matrix.take(np.concatenate([cells[single] for single in singles]))
            parts = np.split(rows, np.cumsum([len(cells[single]) for single in singles])[:-1])
            for single, part in zip(singles, parts, strict=True):
                yield int(single), cells[single], part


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
    sampled = np.sort(np.random.default_rng(seed).permutation(np.flatnonzero(layout.code >= 0))[:n_sampled])
    sample = assay.as_tested(matrix.take(sampled))
    types = cluster_types(layout, assay, groups.clusters, sampled, sample)
    layout, filtering = filter_cells(layout, assay, groups, types, min_depth, max_mito)
    if not (left := layout.kept[sampled]).all():
        sampled, sample = sampled[left], sample[left]
    scores = score_genes(matrix, layout, assay, sampled, sample, seed, add_sums)
    sink.matrix("gene_z", scores.z.shape).write(slice(None), scores.z)
    sink.matrix("gene_fold_change", scores.z.shape).write(slice(None), scores.fold_change)

    own_gene = own_genes(assay.genes, layout.singles, assay.scale)
    genes = select_genes(scores.z, scores.noise, assay.varies, own_gene, MOST_GENES)
    if not len(genes):
        raise InputError("No gene varies between the cells. Check the matrix, or name another with --layer.")
    own_column = np.where(np.isin(own_gene, genes), np.searchsorted(genes, own_gene), -1)
    projection = fit_projection(scores, layout, genes, own_column, sampled, sample)
    del sample
    own = np.append(own_column, -1)[layout.single]
    return Preparation(
        layout=layout,
        filtering=filtering,
        genes=genes,
        size=scores.size,
        design=scores.design,
        depth_removed=scores.design.terms.shape[1] > len(assay.covariates),
        variation=scores.variation,
        n_principal=projection.n_principal,
        own_gene=own_gene,
        own_surprise=project(matrix, projection, scores, own, assay.undo, select, sink, fan_out),
        own_loadings=projection.axes[own_column] * (own_column >= 0)[:, None],
    )
