"""Every single against the controls in the components: how far it is, and whether that is chance."""

import numpy as np
import pandas as pd

from crl_core import progress
from crl_core.arrays import Index, Matrix
from crl_core.effects.components import Leveller, SpreadTest, fit_baseline, fit_features, hotelling
from crlflow.data.cache.store import Ref
from crlflow.tasks.preprocess import Prepared

# Beyond this many, more controls change no test.
MOST_CONTROLS = 50_000
COLUMN_TYPES = {"n_cells": int, "effect": float, "mean": float, "covariance": float}


def control_cells(prepared: Prepared, rng: np.random.Generator) -> Index:
    return np.sort(rng.permutation(np.flatnonzero(prepared.design.reference))[:MOST_CONTROLS])


def compare_components(
    preprocess: Ref, prepared: Prepared, continuous: bool, rng: np.random.Generator
) -> pd.DataFrame:
    """For each single its cells, its effect, and the p-values for the mean and the covariance."""
    components, blind, design = preprocess.matrix("components"), preprocess.matrix("blind"), prepared.design
    controls, probes = control_cells(prepared, rng), prepared.variation.probes
    eligible = np.flatnonzero(design.reference | pd.Series(prepared.condition).isin(prepared.singles))
    sampled = rng.permutation(eligible)[:MOST_CONTROLS]
    sample = blind.take(sampled).astype(float)
    level = Leveller.fit(design, sampled, sample)
    features = fit_features(level(sampled, sample), len(controls))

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
    spread = SpreadTest.fit(rng, level(controls, blind.take(controls))) if has_minor else None
    results, singles = [], range(len(prepared.singles))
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
    return pd.DataFrame(results, columns=list(COLUMN_TYPES)).astype(COLUMN_TYPES)
