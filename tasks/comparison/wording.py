"""What a comparison says in words: its findings, its warnings, and the meaning of each column."""

from collections.abc import Iterator

import pandas as pd

from crl_core.effects.paired import FEWEST_CENTRED, FEWEST_CORRELATED, TOLERATED
from crl_core.layout import arm
from crl_core.programs.matching import ALIKE
from crl_core.wording import counted, joined, listed
from crlflow.tasks.comparison.perturbations import ONLY_OWN, QUIET, SIDES, Screens

_EDGE = {
    "found_in": ("", "The run that calls the edge: first, second or both."),
    "first_weight": ("as in the run", "Its weight in the first run; empty if that does not call it."),
    "second_weight": ("as in the run", "The same in the second run."),
}
_CONTEXT = {"context": ("", "The context, or the pair of contexts, that is compared.")}
# For each table and column, the unit and the meaning.
COLUMNS = {
    "perturbations": {
        "perturbation": ("", "Its label in the first run, or else in the second."),
        "correlation": (
            "-1 to 1",
            "The cosine of its two responses, weighted by precision, over the genes that change in either "
            f"run and at least the {FEWEST_CORRELATED} strongest. Noise lowers it. Its own gene counts only "
            "if no other changed.",
        ),
        "q_value": ("probability", "The least false-discovery rate at which it differs."),
        "verdict": (
            "",
            f"differs: some changes are over {TOLERATED} times as large in one run, or opposite. same: the "
            "changes that either run finds are closer than a response is to its own half. "
            "Otherwise undecided.",
        ),
        "reason": ("", "What the verdict rests on, or why there is none."),
        "same_q_value": ("probability", "The least false-discovery rate at which it is the same."),
        "strength": ("ratio", "The size of its response in the second run over that in the first."),
        "n_changed": ("genes", "The shared genes that it changes in either run, which `same` is about."),
        "n_genes": ("genes", "The genes that differ, each by itself."),
        "genes": ("", "The clearest of them."),
        "first_cells": ("cells or samples", "How many the first run has."),
        "second_cells": ("cells or samples", "How many the second run has."),
        "first_q_value": ("probability", "The first run's q-value for any effect."),
        "second_q_value": ("probability", "The second run's q-value for any effect."),
        "second_label": ("", "Its label in the second run."),
        **_CONTEXT,
    },
    "programs": {
        "first": ("", "A program of the first run."),
        "second": ("", "A program of the second run."),
        "match": ("", "matched; part, if one of the two has a better match, as after a split; or none."),
        "similarity": ("0 to 1", "The size of the cosine of their loadings. Without a match, the nearest's."),
        "sign": ("1 or -1", "-1 if one program is the other turned round."),
        "q_value": (
            "probability",
            "Against loadings that are this alike by chance, with genes as independent.",
        ),
        "basis": (
            "",
            "genes: the loadings alone show it. perturbations: they are fairly alike, and share a member. "
            "own gene: each is no more than the knockdown of one and the same gene.",
        ),
        "perturbations": ("", "The members that they share."),
        "nearest": ("", "Without a match, the other run's most similar program."),
    },
    "network": {
        "source": ("", "The perturbed gene."),
        "target": ("", "The gene that it moves."),
        "verdict": (
            "",
            "both: called twice, with one sign. supported: the other run shows the change without calling "
            "the edge. contradicted: it calls the opposite sign, or shows no such change and clearly differs "
            "in it. undecided: it cannot tell. untestable: it lacks the source or the target.",
        ),
        **_EDGE,
        "first_change": ("as in effects.h5ad", "The target's change in the first run, called or not."),
        "second_change": ("as in effects.h5ad", "The same in the second run."),
        **_CONTEXT,
    },
    "edges": {
        "source": ("", "A program, by its name in the first run if it is matched."),
        "target": ("", "The program that it drives."),
        "verdict": (
            "",
            "both: called twice, with one sign once matched programs are turned alike. contradicted: with "
            "opposite signs. undecided: called once. untestable: a program or the context has no match.",
        ),
        **_EDGE,
        **_CONTEXT,
    },
}


def arm_names(table: pd.DataFrame) -> list[str]:
    contexts = table.get("context", [""] * len(table))
    return [arm(name, context) for name, context in zip(table["perturbation"], contexts, strict=True)]


def findings(screens: Screens, tables: dict[str, pd.DataFrame]) -> dict[str, str]:
    table, programs = tables["perturbations"], tables["programs"]
    differ, same = (arm_names(table[table["verdict"] == each]) for each in ("differs", "same"))
    shared = len(screens.shared)
    by_context = " (counted in each context)" * any(screens.contexts)
    effects = (
        f"Of {counted(shared, 'perturbation')} in both runs{by_context}, "
        f"on {counted(len(screens.gene_names), 'gene')}: "
        f"{len(same):,} same, {len(differ):,} differing and {shared - len(same) - len(differ):,} undecided, "
        f"at a false-discovery rate of {screens.fdr:g} for either claim."
        if shared
        else "No perturbation is in both runs."
    )
    effects += f" Differing: {listed(differ, 8)}." * bool(differ)
    if alone := sum(reason.startswith(ONLY_OWN) for reason in table["reason"]):
        effects += f" For {alone:,} of the same, the targeted gene is the only shared one that changed."
    both = table[["first_q_value", "second_q_value"]].le(screens.fdr).all(axis=1)
    if near := arm_names(table[both & (table["verdict"] == "undecided") & (table["correlation"] >= ALIKE)]):
        effects += f" Undecided, but active in both with a correlation of {ALIKE} or more: {listed(near, 8)}."
    if quiet := sum(reason.startswith(QUIET) for reason in table["reason"]):
        effects += f" For {quiet:,} of the undecided, {QUIET}."
    effects += f" {len(table) - shared:,} more in one run only." * (len(table) > shared > 0)
    if combinations := {name for run in screens.runs for name in run.combinations}:
        effects += f" Combinations ({len(combinations):,}) are not compared; see each run's interactions.csv."
    sizes = [len(run.loadings.columns) for run in screens.runs]
    matches = programs["match"].value_counts()
    n_matched = matches.get("matched", 0)
    matched = f"{n_matched:,} matched, of the first run's {sizes[0]:,} and the second's {sizes[1]:,}."
    if own := ((programs["basis"] == "own gene") & (programs["match"] == "matched")).sum():
        matched += f" In {own:,} of the matches only the targeted gene moved."
    if turned := (programs["sign"].eq(-1) & (programs["match"] == "matched")).sum():
        matched += f" In {turned:,} of the matches the genes move the opposite way."
    if parts := matches.get("part", 0):
        matched += f" {parts:,} more may be split off one of them."
    return {
        "perturbations": effects,
        "programs": matched,
        "network": _edges(tables["network"], "genes"),
        "edges": _edges(tables["edges"], "programs"),
    }


def _edges(table: pd.DataFrame, nodes: str) -> str:
    words = {"both": "in both runs", "supported": "supported by the other run"}
    counts = table["verdict"].value_counts()
    parts = [
        f"{counts.get(each, 0):,} {words.get(each, each)}"
        for each in ("both", "supported", "contradicted", "undecided", "untestable")
        if each in counts or each in ("both", "contradicted")
    ]
    if not len(table):
        return f"Neither run has an edge between {nodes}."
    return f"Of {counted(len(table), 'edge')} between {nodes}: {', '.join(parts)}."


def warnings(screens: Screens, table: pd.DataFrame) -> Iterator[str]:
    first, second = screens.runs
    overlap = "Agreement is then no replication, and a difference is harder to find."
    if first.summary.get("key") == second.summary.get("key"):
        yield f"The two folders hold the same analysis of the same data. {overlap}"
    else:
        labels = pd.concat([first.cell_labels(), second.cell_labels()], axis=1, join="inner")
        # Row numbers name a cell only within one file.
        if first.settings.get("inputs") != second.settings.get("inputs"):
            labels = labels[~labels.index.astype(str).str.isdigit()]
        labels = labels.to_numpy()
        # Barcodes recur by chance, but then seldom with the same label.
        if (alike := int((labels[:, 0] == labels[:, 1]).sum())) > 0.9 * len(labels) and alike > 1:
            yield (
                f"{alike:,} cells or samples have the same name and label in both runs, which may share "
                f"them. {overlap}"
            )
    if len(screens.shared) and screens.limit:
        yield f"No perturbation could be tested, since {screens.limit}."
    labels = [list(dict.fromkeys(run.arms["perturbation"])) for run in screens.runs]
    if all(labels) and not len(screens.shared):
        yield (
            f"Only programs are compared. The first run has the perturbations {listed(labels[0], 3)}, and "
            f"the second {listed(labels[1], 3)}. If they are the same, name them alike."
        )
    for side, run in zip(SIDES, screens.runs, strict=True):
        if (shared := len(screens.gene_names)) < len(run.genes) / 2:
            yield f"The verdicts rest on only {shared:,} of the {side} run's {len(run.genes):,} genes."
        if run.unreplicated and (table["verdict"] == "differs").any():
            yield (
                f"The {side} run names no {joined(run.unreplicated, 'or')}. What differs among those is not "
                "in its errors, and can pass for a difference between the screens."
            )
    if screens.design.offset and len(screens.gene_names) <= FEWEST_CENTRED and not screens.limit:
        yield "With so few shared genes, unlike size factors can pass for a difference of effects."
    if opposed := arm_names(table.loc[screens.opposed[screens.opposed].index]):
        yield (
            f"Lowered in one run and raised in the other: {listed(opposed, 5)}. They are compared as they "
            "are, so opposite responses differ, with a negative correlation."
        )
