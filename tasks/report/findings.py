"""What a study found, in the sentences and figures that the terminal, the summary and the page share."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from crl_core.combinations.interactions import ADDITIVE
from crl_core.layout import CONTROL, arm
from crl_core.wording import counted, first_few
from crlflow.tasks.power.wording import of_screen
from crlflow.tasks.programs import UNSTABLE
from crlflow.tasks.programs.wording import ONLY_OWN_GENE
from crlflow.tasks.report.study import Study

# A finding names this many programs or edges, and counts the rest.
NAMED = 6


@dataclass(frozen=True)
class Finding:
    """A statement, and how far to trust it."""

    topic: str
    statement: str
    trust: str


def findings(study: Study) -> list[Finding]:
    stated = [
        _quality(study),
        _effects(study),
        *(Finding("power", *of_screen(planner, study.plan)) for planner in study.planners[:1]),
        *map(_contexts, [study] * study.has_contexts),
        _programs(study),
    ]
    if not len(study.perturbations):
        return [*stated, _graph(study)]
    measured = map(_interactions, [study] * (not study.evaluation.interactions.empty))
    return [*stated, _network(study), _graph(study), *measured, _predictions(study)]


def headline(study: Study) -> dict[str, Any]:
    return {
        "n_cells": int((study.conditions != "").sum()),
        "n_controls": int((study.conditions == CONTROL).sum()),
        "n_genes": len(study.screen.genes),
        "n_perturbations": study.by_context(study.perturbations)["perturbation"].nunique(),
        "n_active": _tested(study).query("active")["perturbation"].nunique(),
        "n_programs": len(study.programs.names),
        "n_edges": len(study.edges),
        "n_network_edges": len(study.network.edges),
        "dropped_cells": study.dropped_cells,
        "predictions": study.evaluation.headline,
    }


def _tested(study: Study) -> pd.DataFrame:
    table = study.by_context(study.effects.perturbations)
    return table[table["q_value"].notna()] if study.tested else table


def _listed(names: list[str], notes: Mapping[str, str] | None = None) -> str:
    """One that holds the list's own separator is quoted. notes: what stands in brackets after some."""
    remarks = {name: f" [{note}]" for name, note in (notes or {}).items()}
    names = [(f"“{name}”" if ";" in name else name) + remarks.get(name, "") for name in names]
    return first_few(names, NAMED)


def _quality(study: Study) -> Finding:
    limit = "The thresholds are conventions, and quality.csv has every check."
    return Finding("quality", study.quality.statement, " ".join([*study.quality.weaknesses, limit]))


def _effects(study: Study) -> Finding:
    tested = _tested(study)
    active, labelled = tested.query("active")["perturbation"].nunique(), tested["perturbation"].nunique()
    if not labelled:
        return Finding("effects", "No perturbation is labelled.", "All samples were taken as observations.")
    verb = "has" if active == 1 else "have"
    effect = "a detectable effect" if study.tested else "an apparent effect, which cannot be tested"
    statement = f"{active:,} of {counted(labelled, 'perturbation')} {verb} {effect}."
    if study.has_contexts:
        each = (
            f"{rows['active'].sum():,} of {len(rows):,} in {name}"
            for name, rows in tested.groupby("context", sort=False)
        )
        statement = f"{statement[:-1]} in some context: {_listed(list(each))}."
    if not study.tested:
        trust = "The input holds no measure of noise, so these effects are not tested."
    else:
        trust = f"Called at a false-discovery rate of {study.fdr:g}. A weak effect can be missed."
    if untested := len(study.effects.arms) - len(tested):
        unit = "pairing" if study.has_contexts else "further perturbation"
        trust += (
            f" {counted(untested, unit)}{' of target and context' * study.has_contexts} could not be tested."
        )
    if flagged := study.by_context(study.checks)["perturbation"].nunique():
        trust += f" The checks flag {counted(flagged, 'perturbation')}."
    return Finding("effects", statement, trust)


def _contexts(study: Study) -> Finding:
    table = study.effects.contexts
    assert table is not None
    tested = table.dropna(subset="q_value").sort_values("q_value", kind="stable")
    if tested.empty:
        cause = (
            "No perturbation was tested in two of them."
            if study.tested
            else "The input holds no measure of noise."
        )
        return Finding("contexts", "The contexts could not be compared.", cause)
    names = list(tested["perturbation"][tested["q_value"] <= study.fdr])
    verb = "acts" if len(names) == 1 else "act"
    statement = (
        f"{len(names):,} of {counted(len(tested), 'perturbation')} {verb} differently between contexts"
    )
    trust = (
        f"Some gene's fold change differs, at a false-discovery rate of {study.fdr:g}. An effect that is "
        "found in one context and missed in another is no such difference."
    )
    return Finding("contexts", statement + f": {_listed(names)}" * bool(names) + ".", trust)


def _programs(study: Study) -> Finding:
    names = study.programs.names
    if not names:
        trust = "A program needs a perturbation whose effect is clear enough to have a direction."
        return Finding("programs", "No program was found.", trust)
    if study.from_observations:
        return _factors(study)
    measured = {name: value for name, value in study.programs.stability.items() if not math.isnan(value)}
    unstable = [name for name, value in measured.items() if value < UNSTABLE]
    if not measured:
        trust = "The grouping's stability was not measured."
    elif unstable:
        trust = f"Membership changes under resampling (stability below {UNSTABLE}) for: {_listed(unstable)}."
    else:
        trust = f"Every program has a stability of {UNSTABLE} or more under resampling."
    n_families = study.hierarchy["family"].nunique()
    families = f" in {n_families:,} {'family' if n_families == 1 else 'families'}" * study.has_many_programs
    statement = f"{counted(len(names), 'program')}{families}: {_listed(names, study.pathways)}."
    alone = set(study.checks["perturbation"][study.checks["check"] == ONLY_OWN_GENE])
    broad = {program for member, program in study.program_of.items() if member not in alone}
    if narrow := len(names) - len(broad):
        statement += f" In {narrow} of them only the targeted gene moved."
    further = study.programs.memberships.loc[lambda table: table["perturbation"].duplicated()]
    if several := study.by_context(further)["perturbation"].nunique():
        statement += (
            f" {counted(several, 'perturbation')} {'acts' if several == 1 else 'act'} on more than one."
        )
    if study.fit and len(study.fit.edges) < len(names):
        trust += (
            f" The first {len(study.fit.edges)} were modelled cell by cell. The others have no responder "
            "fractions, and edges from means alone."
        )
    return Finding("programs", statement + _shared(study), trust)


def _shared(study: Study) -> str:
    if (table := study.shared) is None:
        return ""
    first = table.set_index("gene").iloc[:, 0]
    up, down = (
        ", ".join(genes.index[genes > 0]) or "no gene" for genes in (first.nlargest(3), (-first).nlargest(3))
    )
    return (
        " Many unrelated perturbations share a response, as they would to stress or slow growth. It raises "
        f"{up} and lowers {down}, and was set aside before they were grouped."
    )


def _factors(study: Study) -> Finding:
    names, stability = study.programs.names, study.programs.stability.values()
    assert study.fit
    kind = "causal factor" if study.fit.identified and study.fit.recovery == "componentwise" else "factor"
    trust = (
        f"Each correlates at {min(stability):.2f} or more with its match in fits from other starts. "
        "What they mean rests on the conditions stated with the graph."
    )
    return Finding("programs", f"{counted(len(names), kind)}: {_listed(names, study.pathways)}.", trust)


def _named(study: Study, edges: pd.DataFrame, verbs: tuple[str, str]) -> list[str]:
    """verbs: for a positive weight, and for a negative one."""
    return [
        f"{edge.source} {verbs[int(edge.weight < 0)]} {edge.target}"
        + (f" in {edge.context}" if study.has_contexts else "")
        for edge in edges.itertuples()
    ]


def _network(study: Study) -> Finding:
    edges = study.network.edges
    if edges.empty:
        return Finding("network", "No edge between genes is called.", study.network.verdict)
    named, direct = _named(study, edges, ("activates", "represses")), (edges["kind"] == "direct").sum()
    statement = f"{counted(len(edges), 'edge')} between genes, {direct:,} of them direct: {_listed(named)}."
    return Finding("network", statement, study.network.verdict)


def _graph(study: Study) -> Finding:
    edges = study.edges
    if edges.empty:
        return Finding("graph", "No edge is called.", study.graph.verdict)
    named = _named(study, edges, ("raises", "lowers"))
    kinds = " and ".join(sorted(set(edges["kind"]), reverse=True))
    statement = f"{counted(len(edges), f'{kinds} edge')} between programs: {_listed(named)}."
    reading = "A program is the state that its strongest perturbation induces, not the gene of that name."
    return Finding("graph", statement, study.graph.verdict + f" {reading}" * (not study.from_observations))


def _interactions(study: Study) -> Finding:
    table = study.evaluation.interactions
    if (tested := table[table["type"] != ""]).empty:
        return Finding(
            "interactions", "No combination could be tested.", "That takes three genes beside the targets."
        )
    named = tested[tested["type"] != ADDITIVE].sort_values("q_value", kind="stable")
    each = [
        f"{arm(row.combination, getattr(row, 'context', ''))}, {row.type}"
        + f" with {row.dominant} prevailing" * bool(row.dominant)
        for row in named.itertuples()
    ]
    sure, among = int(named["confirmed"].sum()), counted(len(tested), "measured combination")
    statement = f"An interaction was found in {sure:,} of {among}"
    trust = (
        f"Tested against the sum of the singles, at a false-discovery rate of {study.fdr:g}. A departure "
        "under a fifth of that sum counts as additive, and a larger one can be missed."
    )
    if leads := len(each) - sure:
        statement += f", and {leads:,} more may have one"
        trust = (
            f"No test confirms the {counted(leads, 'lead')}, since the input does not give its noise. {trust}"
        )
    if study.screen.summary:
        trust += " Without cells, a thinly spread departure is missed, and intervals may be too narrow."
    return Finding("interactions", statement + f": {_listed(each)}" * bool(each) + ".", trust)


def _predictions(study: Study) -> Finding:
    pairs = study.extrapolation.pairs.query("in_panel")
    names = pairs["combination"].head(3)
    if study.has_contexts:
        names = [arm(*row) for row in pairs.drop_duplicates("context")[["combination", "context"]].to_numpy()]
    best = f"Pairs to try next: {', '.join(names[:NAMED])}."
    statement = "There is no unmeasured pair to suggest." if pairs.empty else best
    return Finding("predictions", statement, study.evaluation.verdict)
