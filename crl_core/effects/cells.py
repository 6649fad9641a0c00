"""Single cells against their controls: gene by gene, and in the mean and covariance of the components."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from crl_core import progress
from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.blocks import Store
from crl_core.effects.checks import depth_ratios
from crl_core.effects.components import Features, Leveller, SpreadTest, fit_baseline, hotelling
from crl_core.effects.noise import Axes, JointTest, Noise, Units, lasting, strength_variance, well_measured
from crl_core.effects.tables import Contrasts, GeneEffects, GeneTable
from crl_core.layout import Layout, crossed
from crl_core.preprocessing.assay import Assay
from crl_core.preprocessing.preparation import Preparation
from crl_core.preprocessing.strata import CULTURES, GUIDES
from crl_core.preprocessing.units import Variation, normal_scores, with_doubt

# The shares of the error rate for the tests of the genes, the mean and the covariance. Expression seldom
# changes its covariance and no mean; continuous measurements, under True, do.
SHARES = {False: (0.45, 0.45, 0.1), True: (0.25, 0.25, 0.5)}
# Beyond this many, more controls change no test.
MOST_CONTROLS = 50_000
# Twice the number of components: with fewer controls their covariance is mostly noise.
FEW_CONTROLS = 60


@dataclass(frozen=True)
class _Components:
    """What the components show. The vectors have an entry for each single."""

    n_cells: Vector
    effect: Vector
    p_value: Vector
    tests: list[JointTest]
    efficacy: float


def compare_cells(prepared: Preparation, store: Store, assay: Assay, seed: int) -> tuple[Contrasts, Noise]:
    """store: the matrices of `prepared`."""
    continuous, rng = assay.scale == "continuous", np.random.default_rng(seed)
    alone, components = prepared.compared(store)
    found, share = _compare_components(alone, components, continuous, rng), SHARES[continuous][0]
    effect, p_value = found.effect, found.p_value
    # The components have lost batch and depth, so they cannot show how much of either is left in a single.
    p_value[blind := alone.variation.apart | (depth_ratios(alone) != 1)] = 1
    if prepared.joint:
        effect[~prepared.joint.estimable] = p_value[~prepared.joint.estimable] = np.nan
    for test in found.tests:
        test.distance[blind | np.isnan(effect)] = np.nan
    genes = gene_effects(prepared, store, assay)
    contrasts = Contrasts(
        alone.layout.singles, found.n_cells, effect, prepared.own_gene, genes, p_value, share
    )
    return contrasts, _noise(prepared, alone.layout, assay, found)


def _noise(prepared: Preparation, layout: Layout, assay: Assay, found: _Components) -> Noise:
    """layout: of the rows that have one perturbation each."""
    variation, genes, continuous = prepared.variation, prepared.noise, assay.scale == "continuous"
    own, shared = 1 / found.n_cells, found.tests[0].shared
    units, counts = [], dict[str, Vector]()
    for name, excess, load in zip(variation.names, variation.excesses, variation.load.T, strict=True):
        (variance, freedom), rho = np.ones((2, len(assay.varies))), np.zeros(len(assay.varies))
        rho[assay.varies] = lasting(excess)
        variance[assay.varies], freedom[assay.varies] = excess.variance, excess.freedom
        of_genes = replace(excess, variance=variance, freedom=freedom)
        units.append(Units(name == GUIDES, load * (own + shared), of_genes, rho))
        first = np.unique(crossed(layout.single + 1, layout.units[name]), return_index=True)[1]
        counts[name] = np.bincount(layout.single[first] + 1, minlength=len(own) + 1)[1:].astype(float)
    guides, sd = counts.pop(GUIDES, None), np.where(assay.varies, np.sqrt(genes.variance), np.nan)
    return Noise(
        n_cells=found.n_cells,
        n_controls=float(layout.control.sum()),
        shared=np.maximum(prepared.joint.variance - own, 0) if prepared.joint else shared,
        sd=sd,
        reference=well_measured(genes.mean, sd),
        gene_share=SHARES[continuous][0],
        mean=None if continuous else genes.mean,
        skewness=None if continuous else genes.skewness,
        tests=found.tests,
        units=units,
        guides=guides,
        replicates=counts.get(CULTURES, np.min(list(counts.values()), axis=0)) if counts else None,
        efficacy=found.efficacy,
    )


def gene_effects(prepared: Preparation, store: Store, assay: Assay) -> GeneTable:
    """The function from some singles to their effects on every gene."""
    of_cells = 1 / np.maximum(prepared.layout.members.sum(axis=0, dtype=float) - 1, 1)
    return partial(_gene_effects, store, prepared.variation, assay.varies, of_cells)


def _gene_effects(
    store: Store, variation: Variation, varies: Mask, of_cells: Matrix, singles: Index
) -> GeneEffects:
    """of_cells: one over the degrees of freedom that each single's own cells have."""
    z, change, error = (store.matrix(f"gene_{name}").take(singles) for name in ("z", "fold_change", "error"))
    # The stored scores allow for what units add to an average gene, and the new ones hold gene by gene.
    factor, doubt = np.ones(z.shape), np.full(z.shape, 1e-12)
    factor[:, varies], doubt[:, varies] = with_doubt(variation.excesses, variation.load[singles])
    z = normal_scores(z * np.sqrt(variation.typical[singles, None]), factor, doubt)
    untested = np.where(varies & ~np.isnan(error), 0, np.nan)
    doubt += of_cells[singles, None] / factor**2
    return GeneEffects(change + untested, error * np.sqrt(factor) + untested, z + untested, doubt)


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
) -> _Components:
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
    tests_spread = has_minor and not prepared.entries
    spread = SpreadTest(rng, level(controls, blind.take(controls))) if tests_spread else None
    squares = np.empty((len(prepared.layout.singles), len(means.scatter)))
    results, singles, shares = [], range(len(prepared.layout.singles)), SHARES[continuous]
    guide = prepared.layout.units.get(GUIDES, np.zeros(len(prepared.layout.kept), int))
    both = zip(prepared.by_single(components, singles), prepared.by_single(blind, singles), strict=True)
    for (single, cells, x), (_, _, y) in both:
        rows, y, load = design.rows(cells), level(cells, y), prepared.variation.load[single]
        normal = features.normal(y)
        mean, shift = hotelling(means, normal, rows, load), hotelling(whole, x, rows, load)
        covariance = hotelling(products, features.products(normal), rows, load)
        # What the other guides of a cell do in the cells that they do not escape is in its covariance too.
        p_covariance = 1.0 if prepared.entries else covariance.p_value
        if spread:
            p_covariance = min(2 * p_covariance, 2 * spread.p_value(rng, y, covariance.inflation), 1)
        effect = np.sqrt(max(0, shift.distance, covariance.distance * (p_covariance < mean.p_value)))
        p_value = min(mean.p_value / shares[1], p_covariance / shares[2])
        shared = np.sum((rows.mean(axis=0) @ whole.basis) ** 2)
        squares[single] = means.residuals(normal, rows).mean(axis=0) ** 2 - (1 / len(cells) + shared)
        # Cells lean towards a direction that their own noise drew, whatever their guide.
        is_clear = shift.distance > x.shape[1] * (1 / len(cells) + shared)
        strength = strength_variance(shift.strength, guide[cells] * is_clear)
        tests = mean.distance, mean.spread, covariance.distance, covariance.spread
        results.append((len(cells), effect, p_value, shared, *strength, *tests))
        progress.report("perturbations tested", single + 1, len(singles))
    n_cells, effects, p_values, of_controls, variances, weights, *shapes = np.reshape(results, (-1, 10)).T
    axes = Axes.of(sample.var(axis=0), len(prepared.genes), prepared.n_sampled, squares)
    joint = [
        JointTest(shares[1], len(means.scatter), means.excesses, of_controls, shapes[0], shapes[1], axes),
        JointTest(shares[2], len(products.scatter), products.excesses, of_controls, shapes[2], shapes[3]),
    ]
    efficacy = max(variances @ weights / (weights.sum() or 1), 0)
    return _Components(n_cells, effects, p_values, joint[: 1 if prepared.entries else 2], float(efficacy))
