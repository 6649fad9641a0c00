"""A plan for the next screen, in words."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from crl_core.effects.noise import Noise
from crl_core.layout import arm
from crl_core.power.planning import CELLS, SAMPLES, Choice
from crl_core.wording import counted, first_few, joined, listed
from crlflow.tasks.power.plans import EDGE, PERTURBATION, Planner, has_too_few, neediest_first

# The terminal spells out this many rows, and beyond that shows a table of at most this many.
SPELT, TABLED = 5, 40
# Advice names this many perturbations.
NAMED = 5
ASSUMPTIONS = "This assumes the same kind of cells, depth and gene panel."
CAPTURE = "Cells count once they have passed the filters and have a guide, so capture more."
UNSEEN = "A faint change in many genes does not show in this screen, and would raise that."
EVENLY = "if every perturbation gets as many"
CONFOUNDED = (
    "The cells of {} differ from the controls in batch or depth, so only single genes count. That is taken "
    "to recur, and raises the needs."
)
FLAGS = {
    "guides": "several guides for a target or for the controls, in --guide",
    "replicates": "a --replicate column",
}


def unlearned(kind: str) -> str:
    return (
        f"This screen does not show how {kind} vary, so it cannot say what more would bring. "
        f"That takes {FLAGS[kind]}."
    )


def of_plan(planner: Planner, table: pd.DataFrame, is_assumed: bool) -> list[str]:
    """is_assumed: the chances are for a size that was given."""
    noise, lines = planner.pilot.noise, [f"In {planner.context}:"] * bool(planner.context)
    lines.append(f"{'This design' if planner.choice == Choice() else 'The next screen'}: {_design(planner)}.")
    if len(table) <= SPELT:
        lines += [_of_row(planner, row, is_assumed) for row in table.itertuples()]
    else:
        lines += [_yield(planner, table, is_assumed), *_tabled(planner, table)]
    if noise.tests:
        confounded = np.array(planner.pilot.singles, object)[np.isnan(noise.tests[0].distance)]
        if asked := sorted(set(confounded) & set(table["perturbation"][table["question"] == PERTURBATION])):
            lines.append(CONFOUNDED.format(listed(asked)))
    lines += [CAPTURE] * (noise.borrowed is None)
    kinds = {"guides": noise.guides, "replicates": noise.replicates if noise.borrowed is None else 0}
    return lines + [unlearned(kind) for kind, count in kinds.items() if count is None and noise.tests]


def of_screen(planner: Planner, table: pd.DataFrame) -> tuple[str, str]:
    """What this screen could have found, and how to read that. table: of every perturbation and context."""
    tested = table[table["chance"].notna()]
    missed, rows = tested[~tested["detected"]], _rows(planner.pilot.noise)
    who, own = ("Those without a detectable effect", missed) if len(missed) else ("The perturbations", tested)
    statement = ""
    if span := _span(own["detectable"].abs()):
        statement = f"{who} had the {rows} to show {_size(planner, span)}{_or(own['detectable_scattered'])}."
    if len(few := table[has_too_few(table)]):
        statement += f" Too few {rows} to be taken for inert: {_named(few)}."
    trust = (
        f"That size is found with a chance of {planner.power:.0%}, and a smaller one is not ruled out. "
        "power.csv has what each would need, and crlflow power plans for a gene, an edge or a budget."
    )
    return statement.strip() or f"No effect of any size would surely have shown in these {rows}.", trust


def advice(planner: Planner, table: pd.DataFrame) -> list[str]:
    """The steps that would settle what is open, and keep what is frail."""
    steps, rows = [], _rows(planner.pilot.noise)
    if len(few := table[has_too_few(table)]):
        sought = _size(planner, _span(few["sought"].abs()))
        steps.append(f"Get more {rows} for {_named(few, True)}. That would show {sought}.")
    if len(frail := table[table["detected"] & (table["chance"] < planner.power)]):
        steps.append(
            f"The same screen again might miss these, which need more {rows}: {_named(frail, True)}."
        )
    return steps


def _rows(noise: Noise) -> str:
    return "cells" if noise.borrowed is None else "samples"


def _span(sizes: Iterable[float]) -> str:
    """From the least to the most, in two digits.

    >>> _span([253.0, np.nan, 0.456]), _span([1.0])
    ('0.46 to 250', '1')
    """
    known = sorted(size for size in sizes if np.isfinite(size))
    return " to ".join(dict.fromkeys(f"{float(f'{size:.2g}'):g}" for size in known[:1] + known[-1:]))


def _or(scattered: Iterable[float]) -> str:
    return f", or of {span} if it is scattered over unrelated genes" if (span := _span(scattered)) else ""


def _size(planner: Planner, size: str, of_gene: bool = False) -> str:
    if planner.pilot.noise.tests and not of_gene:
        return f"an effect of {size} standard deviations in genes that vary together"
    change = f"a change of {size}" if planner.stored.continuous else f"a log2 fold change of {size}"
    return change + " in a well-measured gene" * (not of_gene)


def _named(table: pd.DataFrame, with_needs: bool = False) -> str:
    names = []
    for row in table.sort_values("n_cells", kind="stable").itertuples():
        needed = row.replicates_needed if pd.isna(row.cells_needed) else row.cells_needed
        more = f", needs {needed:,}" if with_needs and not pd.isna(needed) else ""
        names.append(f"{arm(row.perturbation, getattr(row, 'context', ''))} (has {row.n_cells:,}{more})")
    return first_few(names, NAMED)


def _design(planner: Planner) -> str:
    design, rows = planner.design, _rows(planner.pilot.noise)
    span = " to ".join(dict.fromkeys(f"{n:,.0f}" for n in (design.n_cells.min(), design.n_cells.max())))
    counts = {"guide": design.guides, "replicate": design.replicates}
    parts = [f"{span} {rows} a perturbation"]
    parts += [counted(round(np.median(each)), noun) for noun, each in counts.items() if each is not None]
    return joined(parts + [f"{design.n_controls:,.0f} controls"] * bool(design.n_controls > 0), "and")


def _of_row(planner: Planner, row: Any, is_assumed: bool) -> str:
    of_gene, noise = row.question != PERTURBATION, planner.pilot.noise
    name = " ".join(
        filter(
            None,
            [
                row.perturbation,
                "to" if row.question == EDGE else "on" * bool(row.perturbation and of_gene),
                row.gene,
            ],
        )
    )
    is_found = row.detected and not is_assumed
    aim = "To find it again" if is_found else f"To find {_size(planner, _span([row.sought]), of_gene)}"
    counts = {"cell": row.cells_needed, "guide": row.guides_needed, "replicate": row.replicates_needed}
    parts = [counted(count, noun) for noun, count in counts.items() if not pd.isna(count)]
    most = (CELLS if noise.borrowed is None else SAMPLES)[-1]
    needed = f"more than {most:,.0f} {_rows(noise)}, or more guides, replicates or controls"
    if parts:
        needed = joined(parts, "and") + (
            "" if pd.isna(row.controls_needed) else f", beside {row.controls_needed:,} controls"
        )
        needed += f", {EVENLY}"
    state = f"{name} was {'' if row.detected else 'not '}detected." if row.perturbation else f"{name}:"
    text = f"{state} {aim} with a chance of {planner.power:.0%} takes {needed}."
    if not np.isnan(row.chance):
        planned = f"{row.planned_cells:,} {_rows(noise)}"
        text += f" In the design above it has {planned}, and a chance of {_percent(row.chance)}"
        if is_assumed or is_found or not row.perturbation:
            text += "."
        else:
            text += ", going by what this screen shows of it and not by that size."
            text += f" {UNSEEN}" * (not of_gene)
    if least := _span([row.detectable]):
        least = _size(planner, least, of_gene) + _or([row.detectable_scattered])
        text += f" The least that it would show is {least}."
    return text


def _percent(chance: float) -> str:
    return "over 99%" if chance > 0.99 else "under 1%" if chance < 0.01 else f"{chance:.0%}"


def _yield(planner: Planner, table: pd.DataFrame, is_assumed: bool) -> str:
    chance, found = table["chance"], table["detected"]
    if is_assumed:
        text = f"It would find {_percent(chance.mean())} of effects of the size given"
        is_joint = planner.pilot.noise.tests and (table["question"] == PERTURBATION).all()
        text += ", in genes that vary together." if is_joint else "."
    elif targets := planner.choice.targets:
        text = f"Of {targets:,} perturbations like these it would find about {chance.mean() * targets:,.0f}."
    else:
        text = f"It would find about {chance[found].sum():,.0f} of the {found.sum():,} that were detected"
        others = f", and {chance[~found].sum():,.0f} of the other {(~found).sum():,}. {UNSEEN}"
        text += "." if found.all() else others
    typical = table["detectable"].abs().fillna(np.inf).median()
    if np.isfinite(typical) and (table["question"] == PERTURBATION).all():
        scattered = _or([table["detectable_scattered"].fillna(np.inf).median()])
        text += f" A typical one would show {_size(planner, _span([typical]))}{scattered}."
    return text


def _tabled(planner: Planner, table: pd.DataFrame) -> list[str]:
    shown = neediest_first(table).head(TABLED)
    shown = shown.drop(columns=["question", "observed"]).mask(shown.isin([""])).dropna(axis=1, how="all")
    if planner.choice == Choice():
        shown = shown.drop(columns="planned_cells", errors="ignore")
    cells = shown.astype(object).map(
        lambda v: "" if pd.isna(v) else f"{v:.2f}" if isinstance(v, float) else str(v)
    )
    cells = cells.rename(columns=lambda name: name.removesuffix("_needed").removeprefix("detectable_"))
    lines = [
        f"What each needs for a chance of {planner.power:.0%}, {EVENLY}; then its chance in the design "
        "above, and the least it would show there:",
        cells.to_string(index=False),
    ]
    return lines + [f"--out FILE.csv has all {len(table):,} rows."] * (len(table) > TABLED)
