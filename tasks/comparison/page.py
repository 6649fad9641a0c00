"""comparison.html: one file without scripts, whose figures are pictures."""

import base64
import io
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.figure import Figure as Canvas

from crlflow.data.results.comparison import TABLES
from crlflow.data.results.writers import open_templates
from crlflow.tasks.comparison.perturbations import Screens
from crlflow.tasks.comparison.wording import COLUMNS, arm_names
from crlflow.tasks.figures.drawing import AS_TEXT, draw, inches
from crlflow.tasks.figures.spec import DOWN, GREY, UP, Figure, Heat, Series, Symbol, apart, rounded, shortened

MARKS: dict[str, tuple[str, Symbol]] = {
    "undecided": (GREY, "circle"),
    "same": (DOWN, "square"),
    "differs": (UP, "diamond"),
}
# The page shows so many rows of a table, programs of a run, perturbations of a verdict and points of a kind.
MOST_ROWS, MOST_PROGRAMS, MOST_DRAWN, MOST_POINTS = 300, 30, 3, 500
HIDDEN = {"n_changed", "n_genes", "second_label", "first_q_value", "second_q_value"}


def render(
    screens: Screens, tables: Mapping[str, pd.DataFrame], similarity: pd.DataFrame, summary: Mapping[str, Any]
) -> str:
    table, here = tables["perturbations"], Path(__file__).parent
    figures = {
        "perturbations": list(_overview(table)),
        "genes": list(_genes(screens, table)),
        "programs": list(_programs(tables["programs"], similarity)),
    }
    return (
        open_templates(here)
        .get_template("page.html")
        .render(
            summary=summary,
            style=(here.parent / "report" / "page.css").read_text(encoding="utf-8"),
            figures={kind: [(each, _picture(each)) for each in own] for kind, own in figures.items()},
            tables={name: _shown(name, each) for name, each in tables.items()},
        )
    )


def _shown(name: str, table: pd.DataFrame) -> dict[str, Any]:
    def cell(column: str, value: Any) -> str:
        digits = ".2g" if column.endswith("q_value") else ".2f"
        return "" if pd.isna(value) else format(value, digits) if isinstance(value, float) else str(value)

    head = table.head(MOST_ROWS).replace("", None).dropna(axis=1, how="all")
    columns = sorted((each for each in head if each not in HIDDEN), key=lambda each: each != "context")
    return {
        "file": TABLES[name],
        "left_out": len(table) - len(head),
        "columns": {each: COLUMNS[name][each] for each in columns},
        "numeric": [pd.api.types.is_numeric_dtype(table[each]) for each in columns],
        "rows": [list(map(cell, columns, row)) for row in head[columns].astype(object).to_numpy()],
    }


def _overview(table: pd.DataFrame) -> Iterator[Figure]:
    table = table.dropna(subset=["correlation", "q_value"])
    if table.empty:
        return
    weakest = table[["first_q_value", "second_q_value"]].min(axis=1).clip(lower=1e-300)
    x, y = np.log10(1 - np.log10(weakest.to_numpy(float))), table["correlation"].to_numpy(float)
    names, verdicts = (
        np.array(shortened(arm_names(table)) if len(table) <= MOST_POINTS else arm_names(table)),
        table["verdict"].to_numpy(),
    )
    named, series = apart(list(x), list(y), range(len(x)), 14), []
    for verdict, (colour, symbol) in MARKS.items():
        at = np.flatnonzero(verdicts == verdict)
        at = np.union1d(at[:: 1 + len(at) // MOST_POINTS], np.intersect1d(at, named)).astype(int)
        labels: dict[str, Any] = {
            "labels": list(names[at]),
            "named": list(np.flatnonzero(np.isin(at, named))),
        }
        series += [
            Series("points", rounded(x[at]), rounded(y[at]), colour, symbol, verdict, **labels)
        ] * bool(len(at))
    yield Figure(
        "overview",
        "Do the clear effects agree?",
        "Each point is a perturbation. On the left there is little but noise to correlate. On the right, a "
        "response that repeats lies near 1. At 1 on the axis the better q-value is 1e-9, and at 2, 1e-99.",
        height=340,
        x="Evidence of an effect in either run, log10(1 - log10 q)",
        y="Correlation between the runs",
        series=series,
    )


def _genes(screens: Screens, table: pd.DataFrame) -> Iterator[Figure]:
    """Gene by gene, for the clearest perturbations of each verdict."""
    table = table.dropna(subset="correlation").sort_values("n_changed", ascending=False, kind="stable")
    decided = table[table["verdict"] != "undecided"]
    table = (
        (decided if len(decided) else table)
        .groupby("verdict")
        .head(MOST_DRAWN)
        .sort_values("verdict", kind="stable")
    )
    for (arm, verdict), name in zip(table["verdict"].items(), arm_names(table), strict=True):
        first, second = screens.read(np.array([arm]))
        x, y = first.change[0], second.change[0]
        q_value = np.fmin(first.q_value[0], second.q_value[0])
        order = np.lexsort((-np.fmax(np.abs(x), np.abs(y)), q_value))
        order = order[np.isfinite(x + y)[order]]
        changed = order[~(q_value[order] > screens.fdr)][:MOST_POINTS]
        # A rare gene's change is mostly noise, and would set the axes.
        rest = order[(q_value[order] > screens.fdr) & (np.fmax(first.error[0], second.error[0])[order] < 0.5)]
        rest = rest[:: 1 + len(rest) // MOST_POINTS]
        ends = [
            float(bound(np.r_[0, x[changed], y[changed], x[rest], y[rest]])) for bound in (np.min, np.max)
        ]
        labels = [screens.gene_names[at] for at in changed]
        named = apart(list(x[changed]) + ends, list(y[changed]) + ends, range(len(changed)), 5)
        series = [
            Series("line", ends, ends, symbol=None, dashed=True),
            Series("points", rounded(x[rest]), rounded(y[rest]), size=3),
            Series(
                "points",
                rounded(x[changed]),
                rounded(y[changed]),
                *MARKS[verdict],
                size=5,
                labels=labels,
                named=named,
            ),
        ]
        axes = (
            f"{side} run, {run.unit}" for side, run in zip(("First", "Second"), screens.runs, strict=True)
        )
        yield Figure("genes", f"{shortened([name])[0]}: {verdict}", "", 270, *axes, series=series)  # type: ignore[misc, arg-type]


def _programs(table: pd.DataFrame, similarity: pd.DataFrame) -> Iterator[Figure]:
    if similarity.empty:
        return
    rows, columns = (list(table[side].dropna().unique())[:MOST_PROGRAMS] for side in ("first", "second"))
    match = (
        table.set_index(["first", "second"])["match"].map({"matched": "●", "part": "○"}).dropna().to_dict()
    )
    marks = [[match.get((row, column), "") for column in columns] for row in rows]
    values, ticks = rounded(similarity.loc[rows, columns]), (shortened(rows), shortened(columns))
    yield Figure(
        "programs",
        "Which programs are the same?",
        "The cosine of their loadings on the shared genes. A full dot is a match, and a ring a part.",
        height=120 + 18 * len(rows),
        x="Second run",
        y="First run",
        heat=Heat(values, marks, rows, columns, ticks, [], "Cosine", 1),
    )


def _picture(figure: Figure) -> str:
    canvas, file = Canvas((3.8, 3.4) if figure.name == "genes" else inches(figure)), io.BytesIO()
    # Text stays text, so the browser has the letters that Matplotlib's font lacks.
    with mpl.rc_context(AS_TEXT | {"svg.hashsalt": ""}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        draw(figure, canvas.subplots())
        canvas.savefig(file, format="svg", bbox_inches="tight", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode()
