"""Stage `effects`: which perturbations do anything, to which genes, and whether alike in every context."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from crl_core.effects.calling import EffectTests, GeneCalls, call_genes, call_perturbations, in_rows
from crl_core.effects.cells import compare_cells, few_controls
from crl_core.effects.contexts import compare_contexts
from crl_core.effects.noise import Noise
from crl_core.effects.summaries import stand_out
from crl_core.effects.tables import Contrasts
from crl_core.layout import arm
from crl_core.power.chances import Pilot
from crl_core.wording import listed
from crlflow.data.cache.store import Draft, Ref
from crlflow.data.results.effects import FILE_NAME, label_effects, writing_effects
from crlflow.data.results.pilot import StoredPilot
from crlflow.data.vocabulary import Screen
from crlflow.tasks.contexts import in_context, stacked
from crlflow.tasks.effects.checks import MIXED, Check, check_cells
from crlflow.tasks.effects.guides import GUIDE_COLUMNS, guide_table
from crlflow.tasks.effects.wording import LIMITS, UNTESTED, describe
from crlflow.tasks.preprocess import Prepared, assay_of
from crlflow.tasks.summaries import Summary, open_summary

__all__ = ["Check", "Effects", "run"]

# contexts.csv names this many of a perturbation's genes.
NAMED_GENES = 20
UNMOVED = "own gene did not move"
CONTEXT_COLUMNS = {"perturbation": str, "effect": float, "q_value": float, "n_genes": "Int64", "genes": str}


@dataclass(frozen=True)
class Effects:
    """With contexts, `perturbation` names an arm in every table but `guides` and `contexts`."""

    tests: EffectTests
    arms: (
        pd.DataFrame
    )  # under each one's name its perturbation, context and n_cells, also if it is not tested
    genes: pd.DataFrame  # perturbation, gene, log2_fold_change, q_value; active perturbations only
    guides: pd.DataFrame
    contexts: pd.DataFrame | None
    pilot: StoredPilot
    checks: list[Check]
    warnings: list[str]
    method: str

    @property
    def perturbations(self) -> pd.DataFrame:
        """The tests as a table. A summary may lack the numbers of cells."""
        table = pd.DataFrame(vars(self.tests)).astype({"n_cells": "Int64"})
        return table.rename(columns={"perturbations": "perturbation"})


def run(
    draft: Draft, *, inputs: tuple[Path, ...], ingest: Ref, preprocess: Ref | None, fdr: float, seed: int
) -> Effects:
    """A condition summary and bulk samples have no `preprocess`."""
    screen = ingest.load(Screen)
    parts, assay = preprocess.load(Prepared).parts if preprocess else [], assay_of(screen)
    summaries = {
        name: open_summary(inputs, ingest, screen, name) for name in screen.contexts if not preprocess
    }
    contrasts = {name: summary.contrasts() for name, summary in summaries.items()}
    noises = {name: summary.noise(contrasts[name]) for name, summary in summaries.items()}
    for part in parts:
        assert preprocess
        compared = compare_cells(part.prepared, part.store(preprocess), assay, seed)
        contrasts[part.context], noises[part.context] = compared
    arms = _arms(screen)
    calls = _write_table(draft.files / FILE_NAME, screen, arms.index, contrasts, fdr)
    every = [each for own in calls.values() for each in own]
    tests = call_perturbations(contrasts, every, fdr)
    tested = bool(preprocess) or not np.isnan(tests.q_value).all()
    if not tested:
        tests = _by_shape(tests, list(summaries.values()), fdr)
    _label_table(draft.files / FILE_NAME, arms, tests)

    checks, warnings, guides = list(_unmoved_targets(tests.perturbations, every)), [], {}
    active = pd.Series(tests.active, tests.perturbations)
    for part in parts:
        assert preprocess
        found = [(arm(name, part.context), *rest) for name, *rest in check_cells(screen, part, fdr)]
        checks = [*found, *checks]  # type: ignore[list-item]
        if mixed := [name for name, check, _ in found if check == MIXED]:
            warnings.append(f"The mix of cell types changes under {listed(mixed)}; see the checks.")
        warnings += in_context(part.context, few_controls(part.prepared.compared(preprocess)[0].layout))
        own_change = np.array([each.own_change for each in calls[part.context]])
        is_active = active[[arm(name, part.context) for name in part.prepared.layout.singles]].to_numpy(bool)
        guides[part.context] = guide_table(screen, part, preprocess, own_change, is_active, seed)
    if summaries:
        warnings = [
            LIMITS.format("of bulk samples" if screen.bulk else "a condition summary"),
            *[UNTESTED] * (not tested),
        ]
        guides = dict.fromkeys(summaries, pd.DataFrame(columns=list(GUIDE_COLUMNS)).astype(GUIDE_COLUMNS))
    kinds = list(dict.fromkeys(kind for part in parts for kind in part.prepared.variation.names))
    pilots = {
        name: _pilot(contrasts[name], noise, calls[name])
        for name, noise in noises.items()
        if noise and calls[name]
    }
    budgets = {
        name: each.noise.n_cells.sum() + np.nan_to_num(each.noise.n_controls) for name, each in pilots.items()
    }
    budgets |= {part.context: part.prepared.layout.kept.sum() for part in parts if screen.crowded}
    return Effects(
        tests=tests,
        arms=arms,
        genes=_gene_table(screen, tests, every),
        guides=stacked(guides),
        contexts=_context_table(screen, list(contrasts.values()), fdr) if any(screen.contexts) else None,
        pilot=StoredPilot(pilots, budgets, screen.scale == "continuous", fdr),
        checks=checks,
        warnings=warnings,
        method=describe(screen, kinds, tested, fdr) if tests.perturbations else "",
    )


def _pilot(contrasts: Contrasts, noise: Noise, calls: list[GeneCalls]) -> Pilot:
    leading, scores = (np.array([getattr(each, name) for each in calls]) for name in ("leading", "scores"))
    return Pilot(contrasts.perturbations, noise, leading, scores)


def _arms(screen: Screen) -> pd.DataFrame:
    """Every single that was seen, in every context."""
    pairs = pd.MultiIndex.from_product(
        [screen.contexts, sorted(set(screen.sizes["perturbation"]))], names=["context", "perturbation"]
    )
    sizes = screen.sizes.set_index(["context", "perturbation"])["n_cells"].reindex(pairs, fill_value=0)
    arms = sizes.astype(float).round().reset_index()[["perturbation", "context", "n_cells"]]
    return arms.set_axis(pd.Index([arm(name, context) for context, name in pairs], dtype=object))


def _write_table(
    path: Path, screen: Screen, arms: pd.Index, contrasts: dict[str, Contrasts], fdr: float
) -> dict[str, list[GeneCalls]]:
    """Write every gene's figures, and keep those that are called."""
    calls: dict[str, list[GeneCalls]] = {context: [] for context in contrasts}
    with writing_effects(path, len(arms), screen.genes) as write:
        for context, own in contrasts.items():
            place = arms.get_indexer([arm(name, context) for name in own.perturbations])
            for rows, effects in in_rows(own, len(screen.genes)):
                write(place[rows], effects)
                calls[context] += call_genes(effects, own.own_gene[rows], fdr)
    return calls


def _label_table(path: Path, arms: pd.DataFrame, tests: EffectTests) -> None:
    columns = {name: getattr(tests, name) for name in ("n_cells", "effect", "q_value")}
    found = pd.DataFrame(columns, tests.perturbations, dtype=float).reindex(arms.index)
    obs = arms.assign(**found.fillna({"n_cells": arms["n_cells"]}), tested=found["q_value"].notna())
    obs = obs.astype({"perturbation": "category", "context": "category"})
    label_effects(path, obs if arms["context"].any() else obs.drop(columns="context"))


def _by_shape(tests: EffectTests, summaries: list[Summary], fdr: float) -> EffectTests:
    """Without variances and cell counts there are no q-values."""
    active = [
        stand_out(each.measured.values, each.raw.changes, each.raw.sizes(), each.denoised.sizes(), fdr)
        for each in summaries
    ]
    return replace(tests, active=np.concatenate(active), redetection=np.ones(len(tests.active)))


def _unmoved_targets(singles: list[str], calls: list[GeneCalls]) -> Iterator[Check]:
    for name, each in zip(singles, calls, strict=True):
        if each.unmoved:
            detail = (
                f"Its own gene's log2 fold change, {each.own_change:+.2f}, is within chance. The guides "
                "may have failed, the gene may be too rare to measure, or a knockout may have left the "
                "transcript."
            )
            yield name, UNMOVED, detail


def _gene_table(screen: Screen, tests: EffectTests, calls: list[GeneCalls]) -> pd.DataFrame:
    rows = [(np.empty(0, int), np.empty(0, int), np.empty(0, np.float32), np.empty(0))]
    for single, each in enumerate(calls):
        if tests.active[single]:
            rows.append((np.full(len(each.genes), single), each.genes, each.log2_fold_change, each.q_value))
    which, gene, change, q = map(np.concatenate, zip(*rows, strict=True))
    singles, genes = np.array(tests.perturbations, object), np.array(screen.genes, object)
    table = {"perturbation": singles[which], "gene": genes[gene], "log2_fold_change": change, "q_value": q}
    return pd.DataFrame(table)


def _context_table(screen: Screen, contrasts: list[Contrasts], fdr: float) -> pd.DataFrame:
    found = compare_contexts(contrasts, screen.singles, len(screen.genes), fdr)
    n_genes = np.where(np.isnan(found.q_value), np.nan, list(map(len, found.genes)))
    named = [" ".join(screen.genes[gene] for gene in genes[:NAMED_GENES]) for genes in found.genes]
    columns = found.perturbations, found.effect, found.q_value, n_genes, named
    return pd.DataFrame(dict(zip(CONTEXT_COLUMNS, columns, strict=True))).astype(CONTEXT_COLUMNS)
