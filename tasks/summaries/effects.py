"""Stage `effects` for a condition summary: tests where it has variances and cell counts, else sizes only."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import stdtr
from scipy.stats import false_discovery_control

from crl_core.arrays import Mask, Matrix
from crl_core.combinations.denoising import Singles, denoise
from crl_core.combinations.means import Means
from crl_core.effects.standing_out import shape_p_values
from crlflow.data.cache.store import Draft, Ref
from crlflow.data.vocabulary import Screen
from crlflow.tasks.effects import CHECK_COLUMNS, Effects
from crlflow.tasks.summaries.rows import cell_counts, read_singles

# Without variances, denoising must also keep this share of an active single's squared change: half of its
# length.
KEPT = 0.25
UNTESTED = (
    'This condition summary lacks variances (layers["variance"]) or cell counts (obs["n_cells"]), so there '
    "are no q-values and no changed genes. A perturbation counts as active only if its change has a shape "
    "that noise lacks, which takes at least three singles and misses weak effects."
)
LIMITS = (
    "The input is a condition summary. It supports programs and predicted means; responders, latent values, "
    "the causal graph and predicted cells need single cells."
)


def run(draft: Draft, *, inputs: tuple[Path, ...], ingest: Ref, fdr: float) -> Effects:
    screen = ingest.load(Screen)
    means, raw = read_singles(inputs, ingest, screen)
    singles, tested = denoise(raw), means.errors() is not None
    q_genes = np.ones(raw.changes.shape)
    varies = np.ptp(means.values, axis=0) > 0  # `screen.varies` has seen the combinations too
    if tested:
        q_genes[:, varies] = false_discovery_control(_p_values(means)[:, varies], axis=1)
        q_value = false_discovery_control(q_genes.min(axis=1))
        active = q_value <= fdr
    else:
        shaped = (
            false_discovery_control(shape_p_values(raw.changes[:, varies], means.values[0, varies])) <= fdr
        )
        q_value, active = np.full(len(q_genes), np.nan), shaped & _stands_out(raw, singles)
    change = _fold_changes(means, screen)
    single, gene = np.nonzero((q_genes <= fdr) & active[:, None])
    genes = {
        "perturbation": np.array(screen.singles, object)[single],
        "gene": np.array(screen.genes, object)[gene],
        "log2_fold_change": change[single, gene],
        "q_value": q_genes[single, gene],
    }
    perturbations = {
        "perturbation": screen.singles,
        "n_cells": pd.Series(screen.singles).map(cell_counts(screen)).round().astype("Int64"),
        "effect": np.hypot(np.linalg.norm(singles.changes, axis=1), singles.own_change),
        "q_value": q_value,
        "active": active,
    }
    return Effects(
        perturbations=pd.DataFrame(perturbations),
        redetection=np.ones(len(active)),
        genes=pd.DataFrame(genes).iloc[np.lexsort((genes["q_value"], single))].reset_index(drop=True),
        checks=pd.DataFrame(columns=CHECK_COLUMNS, dtype=str),
        warnings=[LIMITS] if tested else [LIMITS, UNTESTED],
        method="A perturbation's effect is the length of its denoised change, in the summary's own units. "
        + tested
        * (
            "Genes were compared with the controls by t tests, combined by Simes' rule, and perturbations "
            f"were called at a Benjamini-Hochberg false-discovery rate of {fdr:g}, as were the genes in each."
        ),
    )


def _p_values(means: Means) -> Matrix:
    """t tests with the larger of the two variances: a rare gene's is often zero in a few cells by chance."""
    assert means.variances is not None and means.cells is not None
    cells = means.cells[1:, None]
    error = np.maximum(means.variances[1:], means.variances[0]) * (1 / cells + 1 / means.cells[0])
    change = np.abs(means.values[1:] - means.values[0])
    t = np.divide(change, np.sqrt(error), out=np.zeros(error.shape), where=error > 0)
    return 2 * stdtr(np.maximum(np.minimum(cells, means.cells[0]) - 1, 1), -t)


def _stands_out(raw: Singles, denoised: Singles) -> Mask:
    return (denoised.whitened() ** 2).sum(axis=1) > KEPT * (raw.whitened() ** 2).sum(axis=1)


def _fold_changes(means: Means, screen: Screen) -> Matrix:
    """Differences of natural logs in base 2; for continuous values, the differences themselves."""
    return (means.values[1:] - means.values[0]) / (1 if screen.scale == "continuous" else np.log(2))
