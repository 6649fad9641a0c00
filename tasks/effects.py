"""Stage `effects`: which perturbations do anything, and to which genes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from crl_core.arrays import Vector
from crl_core.combinations.denoising import Singles, denoise, raw_singles
from crl_core.combinations.means import Means
from crl_core.effects.calling import (
    EffectTests,
    GeneCalls,
    compare_cells,
    compare_means,
    few_controls,
    stand_out,
)
from crl_core.effects.checks import compare_shares, depth_ratios, lopsided
from crl_core.layout import CONTROL, cross_table
from crl_core.preprocessing.assay import own_genes
from crl_core.preprocessing.normalisation import dense
from crl_core.preprocessing.strata import stratify
from crl_core.wording import listed
from crlflow.data.cache.store import Draft, Ref
from crlflow.data.labels.groupings import CELL_TYPE
from crlflow.data.vocabulary import Screen
from crlflow.tasks.ingest import open_matrix
from crlflow.tasks.parallel import fan_out
from crlflow.tasks.preprocess import Prepared, assay_of, groups_of, layout_of

# A row of checks.csv: the perturbation, the check that flags it, and the detail.
Check = tuple[str, str, str]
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
    genes: pd.DataFrame  # perturbation, gene, log2_fold_change, q_value; active perturbations only
    checks: list[Check]
    warnings: list[str]
    method: str

    @cached_property
    def perturbations(self) -> pd.DataFrame:
        """The tests as a table. A summary may lack the numbers of cells."""
        table = pd.DataFrame(vars(self.tests)).astype({"n_cells": "Int64"})
        return table.rename(columns={"perturbations": "perturbation"})


def run(
    draft: Draft, *, inputs: tuple[Path, ...], ingest: Ref, preprocess: Ref | None, fdr: float, seed: int
) -> Effects:
    """A condition summary has no `preprocess`."""
    screen = ingest.load(Screen)
    if preprocess:
        prepared = preprocess.load(Prepared)
        tests, calls = compare_cells(prepared, preprocess, assay_of(screen), fdr, seed, fan_out)
        mixed = list(_mix_changes(screen, prepared, fdr))
        checks = [*_confounded(screen, prepared), *mixed, *_unmoved_targets(prepared.layout.singles, calls)]
        changed = f"The mix of cell types changes under {listed(row[0] for row in mixed)}; see the checks."
        warnings = [changed] * bool(mixed) + few_controls(prepared.layout)
        method = _method(screen, prepared.variation.names, fdr) if prepared.layout.singles else ""
    else:
        tests, calls = _compare_rows(inputs, ingest, screen, fdr)
        checks, warnings = [], [LIMITS] if calls else [LIMITS, UNTESTED]
        method = _summary_method(bool(calls), fdr)
    return Effects(tests, _gene_table(screen, tests, calls), checks, warnings, method)


def read_means(inputs: tuple[Path, ...], ingest: Ref, screen: Screen, labels: Sequence[str]) -> Means:
    """A condition summary's rows of `labels`. Cell counts are used only if each of them has one."""
    labelled = screen.cells.assign(row=np.arange(len(screen.cells))).query("condition != ''")
    rows = labelled.set_index("condition")["row"].loc[list(labels)].to_numpy()
    values = dense(open_matrix(ingest, inputs).take(rows)).astype(float)
    variances = ingest.matrix("variance").take(rows).astype(float) if screen.has_variance else None
    cells = screen.cells["n_cells"].to_numpy(float)[rows]
    return Means(values, variances, cells if (cells > 0).all() else None)


def read_singles(inputs: tuple[Path, ...], ingest: Ref, screen: Screen) -> tuple[Means, Singles]:
    """The means of the controls and the singles, and the singles' changes."""
    means = read_means(inputs, ingest, screen, [CONTROL, *screen.singles])
    return means, raw_singles(means, own_genes(screen.genes, screen.singles, screen.scale))


def cell_counts(screen: Screen) -> dict[str, float]:
    """Each condition's number of cells; NaN where the summary does not say."""
    return dict(zip(screen.cells["condition"], screen.cells["n_cells"], strict=True))


def _compare_rows(
    inputs: tuple[Path, ...], ingest: Ref, screen: Screen, fdr: float
) -> tuple[EffectTests, list[GeneCalls]]:
    """Without variances and cell counts there are no gene calls, and the q-values are NaN."""
    means, raw = read_singles(inputs, ingest, screen)
    singles, n, n_cells = denoise(raw), len(screen.singles), cell_counts(screen)
    if means.variances is not None and means.cells is not None:
        logged = screen.scale != "continuous"
        q_value, calls = compare_means(means.values, means.variances, means.cells, logged, fdr)
        active = q_value <= fdr
    else:
        q_value, calls = np.full(n, np.nan), []
        active = stand_out(means.values, raw.changes, raw.sizes(), singles.sizes(), fdr)
    return EffectTests(
        perturbations=screen.singles,
        n_cells=np.round([n_cells[name] for name in screen.singles]),
        effect=np.hypot(np.linalg.norm(singles.changes, axis=1), singles.own_change),
        q_value=q_value,
        active=active,
        redetection=np.ones(n),
        only_own=np.zeros(n, bool),
    ), calls


def _confounded(screen: Screen, prepared: Prepared) -> Iterator[Check]:
    batch, names = pd.factorize(screen.cells["batch"].astype(str), sort=True)
    controls, *singles = cross_table(prepared.layout.code, batch)
    for name, cells in zip(prepared.layout.singles, singles, strict=True):
        if detail := _batch_detail(cells, controls, names):
            yield name, "confounded with batch", detail
    for name, ratio in zip(prepared.layout.singles, depth_ratios(prepared), strict=True):
        if ratio != 1:
            detail = (
                f"Its cells have {ratio:.2f} times the depth of the controls in its batches, so only changes "
                "in single genes that depth cannot explain count as its effect."
            )
            yield name, "confounded with depth", detail


def _batch_detail(cells: Vector, controls: Vector, names: pd.Index) -> str:
    if stranded := cells[controls == 0].sum() / cells.sum():
        return (
            f"{stranded:.0%} of its cells are in batches without controls, so only what stands out from the "
            "differences between batches is called."
        )
    if not lopsided(cells, controls):
        return ""
    worst = np.argmax(cells / cells.sum() - controls / controls.sum())
    return (
        f"{cells[worst] / cells.sum():.0%} of its cells are in batch {names[worst]}, against "
        f"{controls[worst] / controls.sum():.0%} of the controls. It was compared with the controls of its "
        "own batches, and its effect may not hold in others."
    )


def _mix_changes(screen: Screen, prepared: Prepared, fdr: float) -> Iterator[Check]:
    """The singles under which a type's share differs from that among the controls.

    Cells of a type that no control has count too, although the other tests leave them out.
    """
    columns = [name for name in screen.groupings.populations if CELL_TYPE.search(name)]
    if not (columns := columns + prepared.filtering.types) or not screen.singles:
        return
    layout, groups = layout_of(screen), groups_of(screen)
    others = {name: codes for name, codes in groups.populations.items() if name not in columns}
    batch = stratify(others, groups.samples, layout.control, layout.kept)[0]
    types = pd.get_dummies(screen.groupings.table[columns[-1]].astype(str), dtype=np.float32)
    layout = replace(layout, batch=batch, units=prepared.layout.units)
    shares, expected, q = compare_shares(layout, types.to_numpy())
    for single in np.flatnonzero(q <= fdr):
        most = np.argmax(shares[single] - expected[single])
        detail = (
            f"{columns[-1]} {types.columns[most]} holds {shares[single, most]:.0%} of its cells, against "
            f"{max(expected[single, most], 0):.0%} of the controls (q = {q[single]:.1g}). Its effect and its "
            "genes are only what changes within the types that the controls have."
        )
        yield layout.singles[single], "changes the mix of cell types", detail


def _unmoved_targets(singles: list[str], calls: list[GeneCalls]) -> Iterator[Check]:
    for name, each in zip(singles, calls, strict=True):
        if each.unmoved_target is not None:
            detail = (
                f"Its own gene's log2 fold change, {each.unmoved_target:+.2f}, is within chance. The guides "
                "may have failed, the gene may be too rare to measure, or a knockout may have left the "
                "transcript."
            )
            yield name, "own gene did not move", detail


def _gene_table(screen: Screen, tests: EffectTests, calls: list[GeneCalls]) -> pd.DataFrame:
    rows = [(np.empty(0, int), np.empty(0, int), np.empty(0, np.float32), np.empty(0))]
    for single, each in enumerate(calls):
        if tests.active[single]:
            rows.append((np.full(len(each.genes), single), each.genes, each.log2_fold_change, each.q_value))
    which, gene, change, q = map(np.concatenate, zip(*rows, strict=True))
    singles, genes = np.array(tests.perturbations, object), np.array(screen.genes, object)
    table = {"perturbation": singles[which], "gene": genes[gene], "log2_fold_change": change, "q_value": q}
    return pd.DataFrame(table)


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
