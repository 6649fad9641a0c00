"""One pass over all genes, which gives every cell's size and every perturbation's effect on every gene."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import sparse

from crl_core import progress
from crl_core.arrays import Block, Index, Mask, Matrix, Vector
from crl_core.blocks import Source, pieces
from crl_core.errors import InputError
from crl_core.layout import Guides, Layout, indicator
from crl_core.preprocessing import genes
from crl_core.preprocessing.assay import Assay, own_genes
from crl_core.preprocessing.joint import Entries, Joint
from crl_core.preprocessing.normalisation import Transform, dense, fit_transform, size_weights, uncapped
from crl_core.preprocessing.nuisance import Regressors, batch_levels, make_design, plain_design, regressors
from crl_core.preprocessing.units import Variation, choose_plots, learn_variation
from crl_core.tables import table

# Sizes are held within this factor of the median as regressors, so that no parabola is extrapolated.
SIZE_RANGE = 20.0


@dataclass(frozen=True)
class GeneScores:
    size: Vector
    transform: Transform
    design: Regressors
    noise: genes.GeneNoise
    fit: Matrix  # (regressors, genes): the reference cells' coefficients on `design.rows`
    variation: Variation
    z: Matrix  # (singles, genes): over the standard error, with what units add to an average gene's
    fold_change: Matrix  # (singles, genes)
    error: Matrix  # (singles, genes): of the fold change, as if the cells were independent
    own_expression: Vector  # (guides,): the mean of each one's targeted gene in its cells, or NaN
    joint: Joint | None = None  # if the layout is crowded
    shift: Matrix | None = None  # then the singles' effects on the values as tested


@dataclass(frozen=True)
class _Totals:
    """What the pass adds up.

    sums: of the values as tested, then of their linear values and those values' squares. Measurements have
    only their own squares.
    """

    sums: list[genes.Sums]
    by_plot: list[Matrix]  # for each kind of unit, its plots' sums of the values as tested
    by_guide: Vector  # of the targeted gene


def score_genes(
    matrix: Source,
    layout: Layout,
    assay: Assay,
    guides: Guides | None,
    entries: Entries | None,
    sampled: Index,
    sample: Block,
    seed: int,
    add: Callable[..., None],
) -> GeneScores:
    """`sample` holds the rows `sampled`, as tested, and settles the size weights, caps and noise.

    entries: those of a crowded layout. add: `genes.add_sums`, or a quicker equal.
    """
    size, weights, scale = np.ones(matrix.shape[0], np.float32), None, assay.scale
    depth = _relative_depth(assay, layout.kept, sampled)
    # The sizes that logarithms were normalised by are lost with their counts, and the depth is not theirs.
    if assay.counted and depth is not None:
        size = depth
    elif scale == "counts":
        if assay.varies.sum() < 2:
            raise InputError(
                "The counts of one gene cannot be told from depth. Name a --depth column, or give "
                "--scale continuous to use them as they are."
            )
        weights = size_weights(sample, layout.members[sampled])
        size[sampled], depth = sample @ weights, size if assay.counted else depth
    covariates, reference = assay.standardised(sampled), layout.kept if entries else layout.control
    levels = batch_levels(layout.batch, reference)
    raw = regressors(levels, layout.batch[sampled], _terms(depth, covariates, sampled))
    logged = uncapped(scale, sample.shape[1]).logged(sample, size[sampled])
    transform = fit_transform(logged, scale)
    terms = partial(_terms, depth, covariates)
    rows = entries.layout if entries else layout
    plots = [choose_plots(rows.code, unit, np.random.default_rng(seed)) for unit in rows.units.values()]
    to_cells = indicator(entries.cell if entries else np.arange(len(size)), len(size)).T.tocsr()
    in_plots = [to_cells @ indicator(plot) for plot in plots]
    guides = guides or Guides([], [], sparse.csr_array((len(size), 0)))
    own_gene = own_genes(assay.genes, list(map(layout.target, guides.targets)), scale)
    carried = sparse.csr_array(guides.carried * layout.kept[:, None] * (own_gene >= 0))
    carried.eliminate_zeros()

    def blocks() -> Iterator[tuple[slice, Block, Matrix]]:
        """With `weights` this fills in `size`, from which the regressors then follow."""
        for part, stored in matrix.chunks():
            block = assay.as_tested(stored)
            if weights is not None:
                size[part] = np.where(layout.kept[part], block @ weights, 1)
            yield part, block, regressors(levels, layout.batch[part], terms(part)) * reference[part, None]

    # The pass can use little more than one core, and does not need the noise.
    with ThreadPoolExecutor(1) as aside:
        fitting = aside.submit(lambda: genes.gene_noise(transform.capped(logged), raw, transform))
        groups = layout.members, *in_plots
        totals = _sum_cells(blocks(), raw.shape[1], groups, carried, own_gene, transform, size, add)
        noise = fitting.result()
    design, tested = make_design(layout.batch, terms(slice(None)), reference), totals.sums[0]
    fit, joint, shift = design.basis.T @ tested.by_regressor, None, None
    if entries:
        joint = Joint.of(layout, design)
        solved = joint.solve(tested.by_perturbation, fit)
        joint = joint if entries.has_control_guides else joint.against_the_quiet(solved, noise.variance)
        shift = joint.effects(solved)
        z, fold_change, error = _compare_jointly(totals.sums, joint, shift, noise, transform)
        # A plot's own effect stays in its mean, as it does with one guide a cell.
        own = np.pad(shift, [(0, 1), (0, 0)])
        means = [
            joint.plot_means(cells, sums, fit, solved) + own[rows.single[_first_rows(plot)]]
            for plot, cells, sums in zip(plots, in_plots, totals.by_plot, strict=True)
        ]
        baseline = plain_design(rows.control), np.zeros((1, len(noise.mean)))
    else:
        in_depth = slice(levels.shape[1], raw.shape[1] - covariates.shape[1])
        z, fold_change, error = _compare(totals.sums, design, layout, noise, transform, in_depth)
        means = [
            sums / cells.sum(axis=0)[:, None] for cells, sums in zip(in_plots, totals.by_plot, strict=True)
        ]
        baseline = design, fit
    level = np.log(np.maximum(np.abs(noise.mean), np.sqrt(noise.variance) / 10))[assay.varies]
    by_kind = list(zip(plots, means, strict=True))
    variation = learn_variation(
        rows, baseline[0], by_kind, baseline[1], noise.variance, assay.varies, level, z
    )
    z /= np.sqrt(variation.typical[:, None])
    n_cells = carried.sum(axis=0)
    by_guide = np.divide(totals.by_guide, n_cells, out=np.full(len(n_cells), np.nan), where=n_cells > 0)
    return GeneScores(
        size, transform, design, noise, fit, variation, z, fold_change, error, by_guide, joint, shift
    )


def _first_rows(plot: Index) -> Index:
    codes, rows = np.unique(plot, return_index=True)
    return rows[codes >= 0]


def _sum_cells(
    blocks: Iterator[tuple[slice, Block, Matrix]],
    n_regressors: int,
    groups: tuple[sparse.csr_array, ...],
    guides: sparse.csr_array,
    own_gene: Index,
    transform: Transform,
    size: Vector,
    add: Callable[..., None],
) -> _Totals:
    """The pass. groups: the cells of the singles, then of each kind's plots. own_gene: of the `guides`."""
    (members, *plots), n_genes = groups, len(transform.cap)
    continuous = transform.scale == "continuous"

    def zeros(count: int, cells: sparse.csr_array, width: int, dtype: type) -> list[genes.Sums]:
        shape = cells.shape[1], n_genes
        return [genes.Sums(table(shape, dtype), np.zeros((width, n_genes))) for _ in range(count)]

    sums = zeros(2 if continuous else 3, members, n_regressors, float if continuous else np.float32)
    by_plot, by_guide = [zeros(2, cells, 0, float) for cells in plots], np.zeros(len(own_gene))
    # Measurements need their own variances, and expression its means before the logarithm.
    add = partial(add, squared=continuous)
    for rows, block, x in blocks:
        add(sums, transform, block, size[rows], members[rows], x)
        for plot, own in zip(plots, by_plot, strict=True):
            if len(cells := np.unique(plot[rows].nonzero()[0])):
                add(own, transform, block[cells], size[rows][cells], plot[rows][cells], x[cells, :0])
        cell, guide = guides[rows].nonzero()
        if len(cell):
            targeted = transform.linear(dense(block[cell, own_gene[guide]])[:, None], size[rows][cell])
            by_guide += np.bincount(guide, targeted[:, 0], len(by_guide))
        progress.report("cells summed", rows.stop, len(size))
    return _Totals(sums, [own[0].by_perturbation for own in by_plot], by_guide)


def _relative_variance(sums: list[genes.Sums], n_batches: int, n_cells: int) -> Vector:
    """The reference cells' variance over their squared mean, before the logarithm."""
    mean, square = (each.by_regressor[:n_batches].sum(axis=0) / n_cells for each in (sums[1], sums[-1]))
    return np.maximum(square - mean**2, 0) / np.where(mean > 0, mean, np.inf) ** 2


def _compare(
    sums: list[genes.Sums],
    design: Regressors,
    layout: Layout,
    noise: genes.GeneNoise,
    transform: Transform,
    depth: slice,
) -> tuple[Matrix, Matrix, Matrix]:
    """Scores, fold changes and their errors, written over the sums.

    depth: the regressors that are terms in depth.
    """
    own, raw = 1 / np.bincount(layout.single + 1)[1:, None], design.group_means(layout.single)
    gap = raw - design.matched(raw)
    q, apart, in_depth = raw @ design.basis, gap @ design.basis, gap[:, depth] @ design.basis[depth]
    per_batch = np.unique(layout.batch[layout.control], return_counts=True)[1]
    batch_sums = sums[1].by_regressor[: len(per_batch)]
    overall = batch_sums.sum(axis=0) / per_batch.sum()
    relative = _relative_variance(sums, len(per_batch), per_batch.sum())
    distance = np.linalg.norm(apart, axis=1, keepdims=True) * np.sqrt(per_batch.sum())
    shared = np.sum(q**2, axis=1, keepdims=True)
    fits = [design.basis.T @ each.by_regressor for each in sums[:2]]
    tables = [each.by_perturbation for each in sums]
    z, change, error = tables if len(tables) > 2 else [*tables, table(tables[0].shape, tables[0].dtype)]
    for part in pieces(len(own), genes.BLOCK_VALUES // 4 // len(noise.mean)):
        mean, other, *square = (each[part] * own[part] for each in tables)
        expected = q[part] @ fits[0]
        if transform.scale == "continuous":
            change[part] = mean - expected
            error[part] = genes.measurement_error(mean, other, own[part], shared[part], noise)
            z[part] = change[part] / error[part]
        else:
            by_depth = in_depth[part] @ fits[1] / np.where(overall > 0, overall, np.inf)
            expected = genes.nearest_expected(mean, expected, by_depth, noise)
            z[part] = genes.expression_z(mean, expected, own[part], shared[part], raw[part], noise)
            in_batches = raw[part, : len(per_batch)] / per_batch @ batch_sums
            matched = genes.matched_mean(in_batches, apart[part] @ fits[1], overall, distance[part])
            change[part] = genes.log2_fold_change(other, matched, own[part])
            error[part] = genes.fold_change_error(
                other, square[0], matched, relative, own[part], shared[part]
            )
    return z, change, error


def _compare_jointly(
    sums: list[genes.Sums], joint: Joint, shift: Matrix, noise: genes.GeneNoise, transform: Transform
) -> tuple[Matrix, Matrix, Matrix]:
    """The same where a single's cells are compared with what they would be without it."""
    design, own = joint.design, 1 / joint.members.sum(axis=0)[:, None].astype(float)
    # A single that half of the cells carry is still compared with no more than the other half.
    shared = np.maximum(joint.variance[:, None] - own, 1 / design.reference.sum())
    raw = joint.overlap * own @ np.linalg.pinv(design.basis)
    relative = _relative_variance(sums, design.levels.shape[1], design.reference.sum())
    linear = joint.effects(joint.solve(sums[1].by_perturbation, design.basis.T @ sums[1].by_regressor))
    tables = [each.by_perturbation for each in sums]
    z, change, error = tables if len(tables) > 2 else [*tables, table(tables[0].shape, tables[0].dtype)]
    for part in pieces(len(own), genes.BLOCK_VALUES // 4 // len(noise.mean)):
        (mean, other, *square), sizes = (
            (each[part] * own[part] for each in tables),
            (own[part], shared[part]),
        )
        if transform.scale == "continuous":
            change[part], error[part] = shift[part], genes.measurement_error(mean, other, *sizes, noise)
            z[part] = change[part] / error[part]
        else:
            z[part] = genes.expression_z(mean, mean - shift[part], *sizes, raw[part], noise)
            change[part] = genes.log2_fold_change(other, other - linear[part], own[part])
            error[part] = genes.fold_change_error(other, square[0], other - linear[part], relative, *sizes)
    z[~joint.estimable], error[~joint.estimable] = 0, np.nan
    return z, change, error


def _relative_depth(assay: Assay, kept: Mask, sampled: Index) -> Vector | None:
    """Depth over its median, where it is known before the pass.

    Of logarithms whose counts are lost, the number of genes detected stands in (Finak et al. 2015).
    """
    if assay.scale == "continuous" or (assay.counted and not assay.has_depth):
        return None
    depth = assay.depth if assay.has_depth else assay.detected
    median = np.median(depth[sampled])
    return np.where(kept & (depth > 0), depth / median, 1).astype(np.float32) if median > 0 else None


def _terms(depth: Vector | None, covariates: Matrix, rows: Index | slice) -> Matrix:
    """A parabola in log depth, since the logarithm bends low counts, and the covariates."""
    if depth is None:
        return covariates[rows]
    log_depth = np.log(np.clip(depth[rows], 1 / SIZE_RANGE, SIZE_RANGE))
    return np.column_stack([log_depth, log_depth**2, covariates[rows]])
