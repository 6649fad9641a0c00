"""Stage `effects`: which perturbations do anything, and to which genes."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from crl_core.effects.calling import EffectTests, GeneCalls, compare_cells
from crl_core.wording import listed
from crlflow.data.cache.store import Draft, Ref
from crlflow.data.screen.record import Screen
from crlflow.tasks.effects.checks import Check, confounded, mix_changes, unmoved_targets
from crlflow.tasks.effects.summaries import compare_rows
from crlflow.tasks.parallel import fan_out
from crlflow.tasks.preprocess import Prepared, assay_of

CHECK_COLUMNS = ["perturbation", "check", "detail"]
# Twice the number of components: with fewer controls their covariance is mostly noise.
FEW_CONTROLS = 60
UNTESTED = (
    'This condition summary lacks variances (layers["variance"]) or cell counts (obs["n_cells"]), so there '
    "are no q-values and no changed genes. A perturbation counts as active only if its change has a shape "
    "that noise lacks, which takes at least three singles and misses weak effects."
)
LIMITS = (
    "The input is a condition summary. It supports programs and predicted means; responders, latent values, "
    "the causal graph and predicted cells need single cells."
)


@dataclass(frozen=True)
class Effects:
    tests: EffectTests
    perturbations: pd.DataFrame  # perturbation, n_cells, effect, q_value, active
    genes: pd.DataFrame  # perturbation, gene, log2_fold_change, q_value; active perturbations only
    checks: pd.DataFrame  # perturbation, check, detail; flagged rows only
    warnings: list[str]
    method: str


def run(
    draft: Draft, *, inputs: tuple[Path, ...], ingest: Ref, preprocess: Ref | None, fdr: float, seed: int
) -> Effects:
    """A condition summary has no `preprocess`."""
    screen = ingest.load(Screen)
    if preprocess:
        prepared = preprocess.load(Prepared)
        tests, calls = compare_cells(prepared, preprocess, assay_of(screen), fdr, seed, fan_out)
        mixed = list(mix_changes(screen, prepared, fdr))
        checks = [*confounded(screen, prepared), *mixed, *unmoved_targets(prepared.singles, calls)]
        warnings = list(_warnings(mixed, int(prepared.layout.control.sum())))
        method = _method(screen, prepared.variation.names, fdr) if prepared.singles else ""
    else:
        tests, calls = compare_rows(inputs, ingest, screen, fdr)
        checks, warnings = [], [LIMITS] if calls else [LIMITS, UNTESTED]
        method = _summary_method(bool(calls), fdr)
    perturbations = {
        "perturbation": tests.perturbations,
        "n_cells": pd.array(tests.n_cells, "Int64") if screen.summary else tests.n_cells,
        "effect": tests.effect,
        "q_value": tests.q_value,
        "active": tests.active,
    }
    genes, flagged = _gene_table(screen, tests, calls), pd.DataFrame(checks, columns=CHECK_COLUMNS, dtype=str)
    return Effects(tests, pd.DataFrame(perturbations), genes, flagged, warnings, method)


def _gene_table(screen: Screen, tests: EffectTests, calls: list[GeneCalls]) -> pd.DataFrame:
    rows = [(np.empty(0, int), np.empty(0, int), np.empty(0, np.float32), np.empty(0))]
    for single, each in enumerate(calls):
        if tests.active[single]:
            rows.append((np.full(len(each.genes), single), each.genes, each.log2_fold_change, each.q_value))
    which, gene, change, q = map(np.concatenate, zip(*rows, strict=True))
    singles, genes = np.array(tests.perturbations, object), np.array(screen.genes, object)
    return pd.DataFrame({"perturbation": singles[which], "gene": genes[gene]}).assign(
        log2_fold_change=change, q_value=q
    )


def _warnings(mixed: list[Check], controls: int) -> Iterator[str]:
    if mixed:
        yield f"The mix of cell types changes under {listed(row[0] for row in mixed)}; see the checks."
    if controls < FEW_CONTROLS:
        yield (
            f"With only {controls} control cells, even strong effects can be missed, and `effect` "
            "understates those that are found. More controls would help most."
        )


def _summary_method(tested: bool, fdr: float) -> str:
    sizes = "A perturbation's effect is the length of its denoised change, in the summary's own units. "
    return sizes + tested * (
        "Genes were compared with the controls by t tests, combined by Simes' rule, and perturbations "
        f"were called at a Benjamini-Hochberg false-discovery rate of {fdr:g}, as were the genes in each."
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
