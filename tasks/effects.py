"""Stage `effects`: which perturbations do anything, and to which genes."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri
from scipy.stats import false_discovery_control

from crl_core.arrays import Index, Mask, Vector
from crl_core.wording import listed
from crlflow.data.cache.store import Draft, Ref
from crlflow.data.vocabulary import Screen
from crlflow.tasks.parallel import fan_out
from crlflow.tasks.preprocess import Prepared
from crlflow.tasks.screening.component_tests import compare_components
from crlflow.tasks.screening.composition import mix_changes
from crlflow.tasks.screening.confounding import confounding
from crlflow.tasks.screening.variation import Variation

# Each test's share of the error rate. Expression seldom changes its covariance and no mean; measurements do.
EXPRESSION_SHARES = {"genes": 0.45, "mean": 0.45, "covariance": 0.1}
MEASUREMENT_SHARES = {"genes": 0.25, "mean": 0.25, "covariance": 0.5}
# A targeted gene is one test, named in advance, so it needs only the usual 5% level.
OWN_GENE_Z = 1.96
CHECK_COLUMNS = ["perturbation", "check", "detail"]
# Twice the number of components: with fewer controls their covariance is mostly noise.
FEW_CONTROLS = 60


@dataclass(frozen=True)
class Effects:
    # perturbation, n_cells, effect (a distance, in standard deviations of the controls), q_value, active
    perturbations: pd.DataFrame
    redetection: Vector  # (singles,): roughly the chance that resampled cells would make it active
    genes: pd.DataFrame  # perturbation, gene, log2_fold_change, q_value; active perturbations only
    checks: pd.DataFrame  # perturbation, check, detail; flagged rows only
    warnings: list[str]
    method: str


def run(draft: Draft, *, ingest: Ref, preprocess: Ref, fdr: float, seed: int) -> Effects:
    screen, prepared = ingest.load(Screen), preprocess.load(Prepared)
    continuous = screen.scale == "continuous"
    table = compare_components(preprocess, prepared, continuous, np.random.default_rng(seed))
    chunks = preprocess.matrix("gene_z").slices()
    table["genes"] = np.concatenate(
        [
            [],
            *fan_out(
                partial(_least_q, preprocess, screen.varies, prepared.variation.without_probes()), chunks
            ),
        ]
    )
    confounded, by_genes_alone = confounding(screen, prepared)
    table.loc[by_genes_alone, ["mean", "covariance"]] = 1.0
    shares = pd.Series(MEASUREMENT_SHARES if continuous else EXPRESSION_SHARES)
    q_value = false_discovery_control(np.minimum((table[shares.index] / shares).min(axis=1), 1))
    table = table.assign(perturbation=prepared.singles, q_value=q_value, active=q_value <= fdr)

    active = table["active"].to_numpy()
    genes, own_gene_checks = _changed_genes(preprocess, screen, prepared, active, fdr)
    mixed = list(mix_changes(screen, prepared.types, prepared.units, fdr))
    warnings = []
    if mixed:
        warnings.append(
            f"The mix of cell types changes under {listed([row[0] for row in mixed])}; see the checks."
        )
    if (controls := int(prepared.design.reference.sum())) < FEW_CONTROLS:
        warnings.append(
            f"With only {controls} control cells, even strong effects can be missed, and `effect` "
            "understates those that are found. More controls would help most."
        )
    return Effects(
        perturbations=table[["perturbation", "n_cells", "effect", "q_value", "active"]],
        redetection=ndtr(ndtri(fdr / 2) - ndtri(q_value / 2)),
        genes=genes,
        checks=pd.DataFrame([*confounded, *mixed, *own_gene_checks], columns=CHECK_COLUMNS, dtype=str),
        warnings=warnings,
        method=_method(screen, prepared.variation.names, fdr) if prepared.singles else "",
    )


def _least_q(preprocess: Ref, varies: Mask, variation: Variation, singles: slice) -> Vector:
    """Each single's smallest Benjamini-Hochberg q-value among its genes, which is Simes's p-value."""
    scores = variation.normal_scores(preprocess.matrix("gene_z").read(singles)[:, varies], singles)
    ranked = np.sort(-np.abs(scores), axis=1)
    n_genes = ranked.shape[1]
    return np.minimum((ndtr(ranked, dtype=float) * (2 * n_genes / np.arange(1, n_genes + 1))).min(axis=1), 1)


def _called(z: Vector, fdr: float) -> tuple[Index, Vector]:
    """The genes that Benjamini and Hochberg call, most significant first, and their q-values.

    A gene whose p-value is above the rate can neither be called nor lower a q-value that is below it.
    """
    genes = np.flatnonzero(np.abs(z) >= -ndtri(fdr / 2))
    genes = genes[np.argsort(-np.abs(z[genes]), kind="stable")]
    raised = 2 * ndtr(-np.abs(z[genes], dtype=float)) * len(z) / np.arange(1, len(genes) + 1)
    q = np.minimum.accumulate(raised[::-1])[::-1]
    return genes[q <= fdr], q[q <= fdr]


def _changed_genes(
    preprocess: Ref, screen: Screen, prepared: Prepared, active: Mask, fdr: float
) -> tuple[pd.DataFrame, list[tuple[str, str, str]]]:
    """The table of changed genes, most significant first in each single, and the own genes that stayed."""
    names, varying = np.array(screen.genes, object), np.flatnonzero(screen.varies)
    fold_change = preprocess.matrix("gene_fold_change")
    rows, checks = [(np.empty(0, int), np.empty(0, int), np.empty(0, np.float32), np.empty(0))], []
    for singles, scores in preprocess.matrix("gene_z").chunks():
        scores = scores.copy()
        scores[:, varying] = prepared.variation.normal_scores(scores[:, varying], singles)
        for single, (z, change) in enumerate(
            zip(scores, fold_change.read(singles), strict=True), singles.start
        ):
            if active[single]:
                called, q = _called(z[varying], fdr)
                rows.append((np.full(len(q), single), varying[called], change[varying[called]], q))
            if (own := prepared.own_gene[single]) >= 0 and abs(z[own]) < OWN_GENE_Z:
                checks.append((prepared.singles[single], "own gene did not move", _stayed(change[own])))
    which, gene, change, q = map(np.concatenate, zip(*rows, strict=True))
    columns = {"perturbation": np.array(prepared.singles, object)[which], "gene": names[gene]}
    return pd.DataFrame(columns).assign(log2_fold_change=change, q_value=q), checks


def _stayed(change: float) -> str:
    return (
        f"Its own gene's log2 fold change, {change:+.2f}, is within chance. The guides may have failed, the "
        "gene may be too rare to measure, or a knockout may have left the transcript."
    )


def _method(screen: Screen, kinds: list[str], fdr: float) -> str:
    change = (
        "For these continuous values the column of fold changes holds differences of means."
        if screen.scale == "continuous"
        else "Fold changes compare mean normalised expression with that of matched controls."
    )
    units = (
        f"The variation among {' and among '.join(kinds)} was learned within the controls and within "
        "perturbations, moderated across genes by empirical Bayes, and added to that among cells. "
        if kinds
        else "Cells were the unit of replication. "
    )
    return (
        "Each perturbation was compared with the controls gene by gene, and by Hotelling's test on the "
        "rank-normalised principal components and on their products, which detects a change of covariance. "
        f"{units}The three tests were combined by a weighted Bonferroni rule, and perturbations were "
        f"called at a Benjamini-Hochberg false-discovery rate of {fdr:g}, as were the genes within each. "
        + change
    )
