"""`crlflow bench lscale`: the published algorithm and the default, beside the paper's figures."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any

import numpy as np

from crl_core.benchmarks.lscale import default_trial, noise_trial, published_trial
from crl_core.simulation.linear_mixing import Design
from crlflow.bench.lscale_figure import draw_sensitivity
from crlflow.bench.lscale_tables import FIGURE_7, LARGE, QUADRATIC_HARD, ROWS, Figures, Row
from crlflow.bench.runner import Bench, mean_and_error

# The methods were developed on seeds below this.
FIRST_SEED = 1000
# The nonlinear default was changed after its errors on seeds from 1000 were seen, so it is judged on these.
FIRST_NONLINEAR_SEED = 2000
# The paper's range of noise variances is the first five; the rest reach the accuracy of real estimators.
NOISES = [1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1]
ESTIMATORS = ("ssm", "plain-ratio", "ratio")
# Table 11 counts the graphs with l_scale under this.
ACCURATE = 0.1

Trials = Sequence[dict[str, Any]]


@dataclass(frozen=True)
class Graphs:
    """How many graphs a row gets."""

    linear: int  # linear rows that have a target
    cheap: int  # every other row that trains nothing
    nonlinear: int  # the nonlinear default, in the paper's settings
    weak: int  # the same with weak edges kept
    ssm: int  # the published algorithm with a neural estimator
    large: int  # n=50


GRAPHS = {
    "quick": Graphs(10, 10, 1, 0, 0, 0),
    "default": Graphs(100, 30, 10, 5, 3, 3),
    "full": Graphs(100, 100, 100, 100, 100, 10),
}


def run(bench: Bench) -> None:
    rows = [row for row in ROWS if bench.size != "quick" or _is_quick(row)]
    for table, group in groupby(rows, key=lambda row: row.table):
        chosen = [row for row in group if bench.wants(f"{table} {row.name}")]
        bench.table(table, [line for row in chosen for line in _lines(bench, row)])
    bench.table(
        "Table 11", [_accuracy(bench, row) for row in rows if row.accurate and bench.wants("Table 11")]
    )
    if bench.wants("Speed"):
        _speed(bench)
    if bench.wants("Figure 7"):
        _sensitivity(bench)


def _is_quick(row: Row) -> bool:
    return row.design == QUADRATIC_HARD or row.design.samples <= 5000


def _count(graphs: Graphs, row: Row) -> int:
    if row.design.mechanisms == "linear":
        return graphs.linear if row.target else graphs.cheap
    return graphs.nonlinear if row.design.weakest_edge else graphs.weak


def _cases(design: Design, graphs: int, first: int = FIRST_SEED, **more: Any) -> list[dict[str, Any]]:
    return [{"design": asdict(design), "seed": first + graph, **more} for graph in range(graphs)]


def _default(bench: Bench, design: Design, graphs: int) -> Trials:
    first = FIRST_SEED if design.mechanisms == "linear" else FIRST_NONLINEAR_SEED
    return bench.trials(default_trial, _cases(design, graphs, first, device=bench.device))


def _published(bench: Bench, design: Design, graphs: int, scores: str) -> Trials:
    return bench.trials(published_trial, _cases(design, graphs, scores=scores, device=bench.device))


def _lines(bench: Bench, row: Row) -> list[dict[str, Any]]:
    """One setting: exact scores, then estimated ones, each under the paper's own figures."""
    graphs, linear = GRAPHS[bench.size], row.design.mechanisms == "linear"
    default = _default(bench, row.design, _count(graphs, row))
    lines: list[dict[str, Any]] = []
    for kind, paper in (("exact", row.exact), ("estimated", row.estimated)):
        if linear:
            trials: Trials = [trial[kind] for trial in default]
        elif paper is None:
            continue
        else:
            count, scores = (graphs.cheap, "exact") if kind == "exact" else (graphs.ssm, "ssm")
            trials = _published(bench, row.design, count, scores) if count else []
        lines += [_quoted(kind, "paper", paper)] if paper else []
        for name, label in (("paper", "published"), ("retuned", "published, retuned")):
            if trials and name in trials[0]:
                lines.append(_measured(kind, label, [trial[name] for trial in trials]))
    lines.append(_measured("estimated", "default", [trial["default"] for trial in default]))
    lines += [_quoted("estimated", "target", row.target)] if row.target else []
    return [{"setting": row.name if line is lines[0] else ""} | line for line in lines]


def _quoted(scores: str, source: str, figures: Figures) -> dict[str, Any]:
    shown = ["" if figure is None else f"{figure:.3f}".removesuffix("0") for figure in figures]
    return {"scores": scores, "method": source, "graphs": ""} | dict(
        zip(("MCC", "l", "SHD"), shown, strict=True)
    )


def _measured(scores: str, method: str, trials: Trials) -> dict[str, Any]:
    columns = {"MCC": ("mcc", 3), "l": ("error", 3), "SHD": ("shd", 2), "FDR": ("false", 3)}
    figures = {
        name: mean_and_error([t[key] for t in trials], digits) for name, (key, digits) in columns.items()
    }
    return {"scores": scores, "method": method, "graphs": len(trials)} | figures


def _accuracy(bench: Bench, row: Row) -> dict[str, Any]:
    """Mean l_scale, and in brackets the share of graphs where it is under `ACCURATE`."""

    def measured(errors: list[float]) -> str:
        return f"{mean_and_error(errors)} ({np.mean(np.less(errors, ACCURATE)):.2f})"

    trials = _default(bench, row.design, _count(GRAPHS[bench.size], row))
    assert row.accurate and row.estimated
    return {
        "setting": row.name,
        "Squires et al.": f"{row.accurate[1]} ({row.accurate[2]})",
        "paper": f"{row.estimated[1]} ({row.accurate[0]})",
        "published": measured([trial["estimated"]["paper"]["error"] for trial in trials]),
        "published, retuned": measured([trial["estimated"]["retuned"]["error"] for trial in trials]),
        "default": measured([trial["default"]["error"] for trial in trials]),
    }


def _speed(bench: Bench) -> None:
    """Processor seconds of the default, from the raw columns through the scores to the tested edges."""
    graphs, lines = GRAPHS[bench.size], []
    settings = (
        (Design(nodes=8), graphs.linear, 0.3),
        (LARGE, graphs.large, 60),
        (QUADRATIC_HARD, graphs.nonlinear, 60),
    )
    for design, count, target in settings:
        if count:
            trials = [trial["default"] for trial in _default(bench, design, count)]
            seconds = [trial["seconds"] for trial in trials]
            timing = {"seconds": mean_and_error(seconds, 2), "slowest": max(seconds), "target": target}
            lines.append(
                {"setting": Row("", design).name} | _measured("estimated", "default", trials) | timing
            )
    bench.table("Speed", lines)


def _sensitivity(bench: Bench) -> None:
    """Figure 7, with a line at the accuracy that each neural estimator reaches."""
    graphs = GRAPHS[bench.size]
    trials = bench.trials(noise_trial, _cases(FIGURE_7, graphs.cheap, noises=NOISES))
    levels = [[trial["levels"][level] for trial in trials] for level in range(len(NOISES))]
    named = {f"exact, noise variance {noise:g}": level for noise, level in zip(NOISES, levels, strict=True)}
    marks = {}
    for name in ESTIMATORS if graphs.ssm else ():
        found = _published(bench, FIGURE_7, graphs.ssm, name)
        named[name] = [trial["paper"] | {"snr": trial["snr"]} for trial in found]
        marks[name] = float(np.mean([trial["snr"] for trial in found]))
    columns = {"SNR (dB)": ("snr", 1), "l_norm": ("norm", 3), "SHD": ("shd", 2)}
    lines = [
        {"scores": name, "graphs": len(level)}
        | {
            column: mean_and_error([t[key] for t in level], digits)
            for column, (key, digits) in columns.items()
        }
        for name, level in named.items()
    ]
    bench.table("Figure 7", lines)
    with bench.figure("lscale-figure-7.png") as draft:
        draw_sensitivity(levels, marks, draft)
    bench.note("The curves are drawn in lscale-figure-7.png.")
