"""Single cells against their controls: gene by gene, and in the mean and covariance of the components."""

from functools import partial

import numpy as np

from crl_core import progress
from crl_core.arrays import Index, Mask, Matrix
from crl_core.blocks import Store
from crl_core.effects.checks import depth_ratios
from crl_core.effects.components import Features, Leveller, SpreadTest, fit_baseline, hotelling
from crl_core.effects.tables import Contrasts, GeneEffects, GeneTable
from crl_core.layout import Layout
from crl_core.preprocessing.assay import Assay
from crl_core.preprocessing.preparation import Preparation
from crl_core.preprocessing.units import Variation, normal_scores, with_doubt

# The shares of the error rate for the tests of the genes, the mean and the covariance. Expression seldom
# changes its covariance and no mean; measurements do.
EXPRESSION_SHARES, MEASUREMENT_SHARES = (0.45, 0.45, 0.1), (0.25, 0.25, 0.5)
# Beyond this many, more controls change no test.
MOST_CONTROLS = 50_000
# Twice the number of components: with fewer controls their covariance is mostly noise.
FEW_CONTROLS = 60


def compare_cells(prepared: Preparation, store: Store, assay: Assay, seed: int) -> Contrasts:
    """store: the matrices of `prepared`."""
    continuous, rng = assay.scale == "continuous", np.random.default_rng(seed)
    alone, components = prepared.compared(store)
    n_cells, effect, p_mean, p_covariance = _compare_components(alone, components, continuous, rng)
    shares = MEASUREMENT_SHARES if continuous else EXPRESSION_SHARES
    p_value = np.minimum(p_mean / shares[1], p_covariance / shares[2])
    # The components have lost batch and depth, so they cannot show how much of either is left in a single.
    p_value[alone.variation.apart | (depth_ratios(alone) != 1)] = 1
    if prepared.joint:
        effect[~prepared.joint.estimable] = p_value[~prepared.joint.estimable] = np.nan
    genes = gene_effects(prepared, store, assay)
    return Contrasts(alone.layout.singles, n_cells, effect, prepared.own_gene, genes, p_value, shares[0])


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
    tests_spread = has_minor and not prepared.entries
    spread = SpreadTest(rng, level(controls, blind.take(controls))) if tests_spread else None
    results, singles = [], range(len(prepared.layout.singles))
    both = zip(prepared.by_single(components, singles), prepared.by_single(blind, singles), strict=True)
    for (single, cells, x), (_, _, y) in both:
        rows, y, load = design.rows(cells), level(cells, y), prepared.variation.load[single]
        normal = features.normal(y)
        p_mean = hotelling(means, normal, rows, load).p_value
        covariance = hotelling(products, features.products(normal), rows, load)
        # What the other guides of a cell do in the cells that they do not escape is in its covariance too.
        p_covariance = 1.0 if prepared.entries else covariance.p_value
        if spread:
            p_covariance = min(2 * p_covariance, 2 * spread.p_value(rng, y, covariance.inflation), 1)
        distances = hotelling(whole, x, rows, load).distance, covariance.distance * (p_covariance < p_mean)
        results.append((len(cells), np.sqrt(max(0, *distances)), p_mean, p_covariance))
        progress.report("perturbations tested", single + 1, len(singles))
    return np.reshape(results, (-1, 4)).T
