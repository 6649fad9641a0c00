"""Which perturbations are active, and which genes each changes, from cells or from a condition summary."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import ndtr, ndtri, stdtr
from scipy.stats import false_discovery_control

from crl_core import progress
from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.blocks import FanOut, Store, in_turn
from crl_core.effects.checks import depth_ratios
from crl_core.effects.components import Features, Leveller, SpreadTest, fit_baseline, hotelling
from crl_core.inference.units import moderated
from crl_core.layout import Layout
from crl_core.preprocessing.assay import Assay
from crl_core.preprocessing.preparation import Preparation
from crl_core.preprocessing.reduction import leading_directions
from crl_core.preprocessing.units import Variation, deflate

# The shares of the error rate for the tests of the genes, the mean and the covariance. Expression seldom
# changes its covariance and no mean; measurements do.
EXPRESSION_SHARES, MEASUREMENT_SHARES = (0.45, 0.45, 0.1), (0.25, 0.25, 0.5)
# A targeted gene is one test, named in advance, so it needs only the usual 5% level.
OWN_GENE_Z = 1.96
# Beyond this many, more controls change no test.
MOST_CONTROLS = 50_000
# Twice the number of components: with fewer controls their covariance is mostly noise.
FEW_CONTROLS = 60
# Each single is judged by those outside its fold.
FOLDS = 10
# The patterns among the other singles that a change may follow.
PATTERNS = 10
# The most singles from which the patterns and the genes' spread are learned.
MOST_OTHERS = 500
# The median size of a standard normal variable.
MEDIAN_SIZE = 0.6745
# Denoising must also keep this share of an active single's squared change: half of its length.
KEPT = 0.25


@dataclass(frozen=True)
class EffectTests:
    """The arrays have an entry for each of the single `perturbations`."""

    perturbations: list[str]
    n_cells: Index
    effect: Vector  # a distance, in standard deviations of the controls
    q_value: Vector
    active: Mask
    redetection: Vector  # roughly the chance that resampled cells would make it active
    only_own: Mask  # the only gene that it changed is its target


@dataclass(frozen=True)
class GeneCalls:
    """The genes that one perturbation changed, the most significant first, if it is active at all."""

    genes: Index
    log2_fold_change: Vector
    q_value: Vector
    least_q: float  # among all genes, which is Simes's p-value for any change
    unmoved_target: float | None  # the fold change of its own gene, if that is within chance


def compare_cells(
    prepared: Preparation, store: Store, assay: Assay, fdr: float, seed: int, fan_out: FanOut = in_turn
) -> tuple[EffectTests, list[GeneCalls]]:
    """Test every single against the controls. store: the matrices of `prepared`."""
    continuous, rng = assay.scale == "continuous", np.random.default_rng(seed)
    n_cells, effect, p_mean, p_covariance = _compare_components(prepared, store, continuous, rng)
    # The probes are large, and a worker does not need them.
    variation = replace(prepared.variation, probes=[])
    work = partial(_call_chunk, store, variation, assay.varies, prepared.own_gene, fdr)
    calls = [each for chunk in fan_out(work, store.matrix("gene_z").slices(), None) for each in chunk]
    p_values = np.column_stack([[each.least_q for each in calls], p_mean, p_covariance])
    # The components have lost batch and depth, so they cannot show how much of either is left in a single.
    p_values[prepared.variation.apart | (depth_ratios(prepared) != 1), 1:] = 1
    shares = MEASUREMENT_SHARES if continuous else EXPRESSION_SHARES
    q_value = false_discovery_control(np.min(p_values / shares, axis=1, initial=1))
    only_own = [each.genes.tolist() == [own] for each, own in zip(calls, prepared.own_gene, strict=True)]
    return EffectTests(
        perturbations=prepared.layout.singles,
        n_cells=n_cells.astype(int),
        effect=effect,
        q_value=q_value,
        active=q_value <= fdr,
        redetection=ndtr(ndtri(fdr / 2) - ndtri(q_value / 2)),
        only_own=np.array(only_own, bool),
    ), calls


def call_genes(z: Vector, change: Vector, varying: Index, fdr: float, own: int = -1) -> GeneCalls:
    """Benjamini and Hochberg's calls among the `varying` genes, given all genes' normal scores.

    Ranking every gene would take seconds on a genome-wide screen, so only the few that can be called are.
    """
    size = np.abs(z[varying])
    simes = np.min(2 * ndtr(np.sort(-size), dtype=float) * len(size) / np.arange(1, len(size) + 1), initial=1)
    possible = np.flatnonzero(size >= -ndtri(fdr / 2))
    ranked = possible[np.argsort(-size[possible], kind="stable")]
    q = false_discovery_control(2 * ndtr(-size[ranked], dtype=float)) * len(size) / max(len(ranked), 1)
    genes = varying[ranked[q <= fdr]]
    unmoved = float(change[own]) if own >= 0 and abs(z[own]) < OWN_GENE_Z else None
    return GeneCalls(genes, change[genes], q[q <= fdr], float(simes), unmoved)


def _call_chunk(
    store: Store, variation: Variation, varies: Mask, own_gene: Index, fdr: float, singles: slice
) -> list[GeneCalls]:
    scores, varying = store.matrix("gene_z").read(singles).copy(), np.flatnonzero(varies)
    # The stored scores allow for what units add to an average gene, and the new ones hold gene by gene.
    independent = scores[:, varying] * np.sqrt(variation.typical[singles, None])
    scores[:, varying] = deflate(independent, variation.excesses, variation.load[singles])
    rows = zip(scores, store.matrix("gene_fold_change").read(singles), own_gene[singles], strict=True)
    return [call_genes(z, change, varying, fdr, own) for z, change, own in rows]


def few_controls(layout: Layout) -> list[str]:
    """A warning, if there are."""
    controls = int(layout.control.sum())
    return [
        f"With only {controls} control cells, even strong effects can be missed, and `effect` "
        "understates those that are found. More controls would help most."
    ] * (controls < FEW_CONTROLS)


def control_cells(layout: Layout, rng: np.random.Generator) -> Index:
    return np.sort(rng.permutation(np.flatnonzero(layout.control))[:MOST_CONTROLS])


def _compare_components(
    prepared: Preparation, store: Store, continuous: bool, rng: np.random.Generator
) -> Matrix:
    """The singles' cells, effects, and p-values for the mean and the covariance. Returns (4, singles)."""
    components, blind, design = store.matrix("components"), store.matrix("blind"), prepared.design
    controls, probes = control_cells(prepared.layout, rng), prepared.variation.probes
    sampled = rng.permutation(np.flatnonzero(prepared.layout.code >= 0))[:MOST_CONTROLS]
    sample = blind.take(sampled).astype(float)
    level = Leveller(design, sampled, sample)
    features = Features(level(sampled, sample), len(controls))

    def described(cells: Index) -> tuple[Matrix, Matrix, Matrix]:
        normal = features.normal(level(cells, blind.take(cells)))
        return components.take(cells).astype(float), normal, features.products(normal)

    baselines = [fit_baseline(values, design.rows(controls)) for values in described(controls)]
    if probes:
        cells = np.flatnonzero(np.max([kind.plot for kind in probes], axis=0) >= 0)
        studied = zip(baselines, described(cells), strict=True)
        baselines = [each.with_units(probes, cells, values, design.rows(cells)) for each, values in studied]
    whole, means, products = baselines
    # Among expression's minor components is little but noise. Among measurements' may be a whole latent.
    has_minor = continuous and blind.shape[1] > features.n_paired
    spread = SpreadTest(rng, level(controls, blind.take(controls))) if has_minor else None
    results, singles = [], range(len(prepared.layout.singles))
    both = zip(prepared.by_single(components, singles), prepared.by_single(blind, singles), strict=True)
    for (single, cells, x), (_, _, y) in both:
        rows, y, load = design.rows(cells), level(cells, y), prepared.variation.load[single]
        normal = features.normal(y)
        p_mean = hotelling(means, normal, rows, load).p_value
        covariance = hotelling(products, features.products(normal), rows, load)
        p_covariance = covariance.p_value
        if spread:
            p_covariance = min(2 * p_covariance, 2 * spread.p_value(rng, y, covariance.inflation), 1)
        distances = hotelling(whole, x, rows, load).distance, covariance.distance * (p_covariance < p_mean)
        results.append((len(cells), np.sqrt(max(0, *distances)), p_mean, p_covariance))
        progress.report("perturbations tested", single + 1, len(singles))
    return np.reshape(results, (-1, 4)).T


def compare_means(
    means: Matrix, variances: Matrix, cells: Vector, logged: bool, fdr: float
) -> tuple[Vector, list[GeneCalls]]:
    """The singles' q-values and genes. The first row is the controls'. logged: means of natural logarithms.

    These are t tests with the larger of the two variances: a rare gene's is often zero in a few cells.
    """
    error = np.maximum(variances[1:], variances[0]) * (1 / cells[1:, None] + 1 / cells[0])
    changes, varying = means[1:] - means[0], np.flatnonzero(np.ptp(means, axis=0))
    t = np.divide(np.abs(changes), np.sqrt(error), out=np.zeros(error.shape), where=error > 0)
    scores = ndtri(stdtr(np.maximum(np.minimum(cells[1:, None], cells[0]) - 1, 1), -t))
    rows = zip(scores, changes / (np.log(2) if logged else 1), strict=True)
    calls = [call_genes(z, change, varying, fdr) for z, change in rows]
    return false_discovery_control([each.least_q for each in calls]), calls


def stand_out(means: Matrix, changes: Matrix, raw: Vector, denoised: Vector, fdr: float) -> Mask:
    """The active singles, where there are no variances. raw, denoised: the lengths of whitened changes.

    A row of few cells is far from the controls in every gene, and the controls' own noise is in every change.
    Its size is then no evidence, and only its shape is tested.
    """
    varies = np.ptp(means, axis=0) > 0
    shaped = false_discovery_control(shape_p_values(changes[:, varies], means[0, varies])) <= fdr
    return shaped & (denoised**2 > KEPT * raw**2)


def shape_p_values(changes: Matrix, control: Vector) -> Vector:
    """For each row of (singles, genes), the p-value against noise that is independent between genes.

    A change stands out if it follows a pattern in which other singles differ from each other, or if some
    genes move far more than its typical gene does.
    """
    p_values, fold = np.ones(len(changes)), np.arange(len(changes)) % FOLDS
    for number in np.unique(fold):
        others = changes[fold != number][:MOST_OTHERS].astype(float)
        if len(others) < 2 or not (others := others - others.mean(axis=0)).any():
            continue
        variance, freedom = moderated(np.mean(_scaled(others) ** 2, axis=0), len(others) - 1, control, 0)
        sd = np.sqrt(np.maximum(variance, 1e-12 * variance.max()))
        own, patterns = _scaled(changes[fold == number] / sd), leading_directions(others / sd, PATTERNS, 1e-6)
        # A sum over the root of its squared terms has normal tails or lighter, whatever each gene's noise.
        along = own @ patterns / np.sqrt(own**2 @ patterns**2 + np.finfo(float).tiny)
        follows = 2 * ndtr(-np.abs(along).max(axis=1)) * patterns.shape[1]
        outlying = 2 * stdtr(freedom, -np.abs(own)).min(axis=1) * len(sd)
        p_values[fold == number] = np.minimum(2 * np.minimum(follows, outlying), 1)
    return p_values


def _scaled(rows: Matrix) -> Matrix:
    """Each row in units of its typical entry, or of a thousandth of its largest if most are zero."""
    sizes = np.abs(rows)
    typical = np.maximum(np.median(sizes, axis=1) / MEDIAN_SIZE, 1e-3 * sizes.max(axis=1))
    return rows / np.maximum(typical, np.finfo(float).tiny)[:, None]
