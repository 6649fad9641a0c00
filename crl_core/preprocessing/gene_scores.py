"""One pass over all genes, which gives every cell's size and every perturbation's effect on every gene."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from crl_core import progress
from crl_core.arrays import Block, Index, Mask, Matrix, Vector
from crl_core.blocks import Source, pieces
from crl_core.errors import InputError
from crl_core.layout import Layout
from crl_core.preprocessing import genes
from crl_core.preprocessing.assay import Assay
from crl_core.preprocessing.normalisation import Transform, fit_transform, size_weights, uncapped
from crl_core.preprocessing.nuisance import Regressors, batch_levels, make_design, regressors
from crl_core.preprocessing.units import Variation, choose_plots, learn_variation

# Sizes are held within this factor of the median as regressors, so that no parabola is extrapolated.
SIZE_RANGE = 20.0


@dataclass(frozen=True)
class GeneScores:
    size: Vector
    transform: Transform
    design: Regressors
    noise: genes.GeneNoise
    fit: Matrix  # (regressors, genes): the controls' coefficients on `design.rows`
    variation: Variation
    z: Matrix  # (singles, genes): over the standard error, with what units add to an average gene's
    fold_change: Matrix  # (singles, genes)


def score_genes(
    matrix: Source,
    layout: Layout,
    assay: Assay,
    sampled: Index,
    sample: Block,
    seed: int,
    add: Callable[..., None],
) -> GeneScores:
    """`sample` holds the rows `sampled`, as tested, and settles the size weights, caps and noise.

    add: `genes.add_sums`, or a quicker equal.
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
        weights = size_weights(sample, layout.single[sampled])
        size[sampled], depth = sample @ weights, size if assay.counted else depth
    covariates = assay.standardised(sampled)
    levels = batch_levels(layout.batch, layout.control)
    raw = regressors(levels, layout.batch[sampled], _terms(depth, covariates, sampled))
    logged = uncapped(scale, sample.shape[1]).logged(sample, size[sampled])
    transform = fit_transform(logged, scale)
    terms = partial(_terms, depth, covariates)
    plots = [choose_plots(layout.code, unit, np.random.default_rng(seed)) for unit in layout.units.values()]
    blocks = ((rows, assay.as_tested(stored)) for rows, stored in matrix.chunks())
    # The pass can use little more than one core, and does not need the noise.
    with ThreadPoolExecutor(1) as aside:
        fitting = aside.submit(lambda: genes.gene_noise(transform.capped(logged), raw, transform))
        tested, second, plot_means = _sum_cells(blocks, layout, plots, transform, size, weights, terms, add)
        noise = fitting.result()
    design = make_design(layout.batch, terms(slice(None)), layout.control)
    in_depth = slice(levels.shape[1], raw.shape[1] - covariates.shape[1])
    z, fold_change = _compare(tested, second, design, layout, noise, transform, in_depth)
    fit = design.basis.T @ tested.by_regressor
    level = np.log(np.maximum(np.abs(noise.mean), np.sqrt(noise.variance) / 10))[assay.varies]
    variation = learn_variation(layout, design, plot_means, fit, noise.variance, assay.varies, level, z)
    z /= np.sqrt(variation.typical[:, None])
    return GeneScores(size, transform, design, noise, fit, variation, z, fold_change)


def _sum_cells(
    blocks: Iterator[tuple[slice, Block]],
    layout: Layout,
    plots: list[Index],
    transform: Transform,
    size: Vector,
    weights: Vector | None,
    terms: Callable[[slice], Matrix],
    add: Callable[..., None],
) -> tuple[genes.Sums, genes.Sums, list[tuple[Index, Matrix]]]:
    """The pass, which gives two sums, and each kind's plots with their means.

    With `weights` it fills in `size`, from which the `terms` of the regression then follow.
    """
    levels, n_genes = batch_levels(layout.batch, layout.control), len(transform.cap)
    continuous = transform.scale == "continuous"

    def zeros(group: Index, n_regressors: int = 0, dtype: type = float) -> tuple[genes.Sums, ...]:
        shape = group.max() + 1, n_genes
        return tuple(genes.Sums(np.zeros(shape, dtype), np.zeros((n_regressors, n_genes))) for _ in range(2))

    n_regressors = levels.shape[1] + terms(slice(0)).shape[1]
    tested, second = zeros(layout.single, n_regressors, float if continuous else np.float32)
    by_plot = [(plot, zeros(plot)) for plot in plots]
    # Measurements need their own variances, and expression its means before the logarithm.
    add = partial(add, squared=continuous)
    for rows, block in blocks:
        if weights is not None:
            size[rows] = np.where(layout.kept[rows], block @ weights, 1)
        x = regressors(levels, layout.batch[rows], terms(rows)) * layout.control[rows, None]
        add((tested, second), transform, block, size[rows], layout.single[rows], x)
        for plot, sums in by_plot:
            if len(cells := np.flatnonzero(plot[rows] >= 0)):
                add(sums, transform, block[cells], size[rows][cells], plot[rows][cells], x[cells, :0])
        progress.report("cells summed", rows.stop, len(size))
    means = [(plot, sums[0].by_perturbation / np.bincount(plot + 1)[1:, None]) for plot, sums in by_plot]
    return tested, second, means


def _compare(
    tested: genes.Sums,
    second: genes.Sums,
    design: Regressors,
    layout: Layout,
    noise: genes.GeneNoise,
    transform: Transform,
    depth: slice,
) -> tuple[Matrix, Matrix]:
    """Scores and fold changes, written over the sums: for a genome-wide screen each is 1 GB.

    depth: the regressors that are terms in depth.
    """
    own, raw = 1 / np.bincount(layout.single + 1)[1:, None], design.group_means(layout.single)
    gap = raw - design.matched(raw)
    q, apart, in_depth = raw @ design.basis, gap @ design.basis, gap[:, depth] @ design.basis[depth]
    per_batch = np.unique(layout.batch[layout.control], return_counts=True)[1]
    batch_sums = second.by_regressor[: len(per_batch)]
    overall = batch_sums.sum(axis=0) / per_batch.sum()
    distance = np.linalg.norm(apart, axis=1, keepdims=True) * np.sqrt(per_batch.sum())
    shared = np.sum(q**2, axis=1, keepdims=True)
    fits = [design.basis.T @ sums.by_regressor for sums in (tested, second)]
    for part in pieces(len(own), genes.BLOCK_VALUES // 4 // len(noise.mean)):
        mean, other = (sums.by_perturbation[part] * own[part] for sums in (tested, second))
        expected = q[part] @ fits[0]
        if transform.scale == "continuous":
            z = genes.measurement_z(mean, other, expected, own[part], shared[part], noise)
            change = mean - expected
        else:
            by_depth = in_depth[part] @ fits[1] / np.where(overall > 0, overall, np.inf)
            expected = genes.nearest_expected(mean, expected, by_depth, noise)
            z = genes.expression_z(mean, expected, own[part], shared[part], raw[part], noise)
            in_batches = raw[part, : len(per_batch)] / per_batch @ batch_sums
            matched = genes.matched_mean(in_batches, apart[part] @ fits[1], overall, distance[part])
            change = genes.log2_fold_change(other, matched, own[part])
        tested.by_perturbation[part], second.by_perturbation[part] = z, change
    return tested.by_perturbation, second.by_perturbation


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
