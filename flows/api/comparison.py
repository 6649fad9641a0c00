"""Two finished runs side by side, from Python and for `crlflow compare`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import pandas as pd

from crl_core.errors import InputError
from crl_core.wording import listed
from crlflow.api.result import Result
from crlflow.data.results.comparison import DICTIONARY, FORMAT_VERSION, PAGE, TABLES, Destination
from crlflow.data.results.outputs import read_summary
from crlflow.data.results.writers import write_csv
from crlflow.tasks.comparison import wording
from crlflow.tasks.comparison.edges import edge_table, network_table
from crlflow.tasks.comparison.perturbations import SIDES, Screens, perturbation_table
from crlflow.tasks.comparison.programs import program_table
from crlflow.tasks.comparison.runs import Run


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """The tables of a comparison, the content of its comparison.json, and its page if it was written."""

    perturbations: pd.DataFrame
    programs: pd.DataFrame
    network: pd.DataFrame
    edges: pd.DataFrame
    summary: dict[str, Any]
    report: Path | None = None

    def __repr__(self) -> str:
        lines = []
        for side, run in self.summary["runs"].items():
            facts = (f"{name} {value}" for name, value in run.items() if value and name != "folder")
            lines.append(f"{side.capitalize()}: {run['folder']} ({'; '.join(facts)})")
        findings = self.summary["findings"]
        lines += [findings["perturbations"], f"Programs: {findings['programs']}"]
        lines += [findings["network"], findings["edges"]]
        lines += [f"Warning: {line}" for line in self.summary["warnings"]]
        return "\n".join(lines + [f"Report: {self.report}"] * bool(self.report))


def compare(
    first: Result | Path | str,
    second: Result | Path | str,
    out: Path | str | None = None,
    *,
    fdr: float = 0.01,
    overwrite: bool = False,
) -> Comparison:
    """Do what `crlflow compare` does, for two results or their folders. Without `out`, nothing is written.

    `fdr` is the false-discovery rate among the perturbations that differ, and among those that are the same.
    """
    if not (isinstance(fdr, float) and 0 < fdr < 1):
        raise InputError(f"--fdr must lie between 0 and 1, and not be {fdr!r}.")
    runs = _opened(first), _opened(second)
    folder = None if out is None else Path(out).expanduser().absolute()
    destination = Destination(folder, [run.folder for run in runs], overwrite) if folder else None
    if destination:
        destination.check()
    screens = Screens(runs, fdr)
    if not screens.gene_names:
        raise InputError(
            f"The runs have no gene in common: the first has {listed(runs[0].genes, 3)}, and the second "
            f"{listed(runs[1].genes, 3)}. Run both with one kind of name, such as symbols."
        )
    programs, similarity = program_table(screens)
    tables = {
        "perturbations": perturbation_table(screens),
        "programs": programs,
        "network": network_table(screens),
        "edges": edge_table(screens, programs),
    }
    summary = {
        "format_version": FORMAT_VERSION,
        "versions": {"crlflow": metadata.version("crlflow")},
        "fdr": fdr,
        "runs": _told_apart(*runs),
        "keys": [run.summary.get("key") for run in runs],
        "findings": wording.findings(screens, tables),
        "warnings": list(wording.warnings(screens, tables["perturbations"])),
    }
    found = Comparison(
        **{name: each.reset_index(drop=True) for name, each in tables.items()}, summary=summary
    )
    if destination:
        from crlflow.tasks.comparison.page import render

        page = render(screens, tables, similarity, summary)
    for run in runs:
        if read_summary(run.folder) != run.summary:
            raise InputError(f"Another run has replaced the results in {run.folder}. Compare them again.")
    if not destination:
        return found
    writers: dict[str, Callable[[Path], object]] = {
        **{TABLES[name]: partial(write_csv, table) for name, table in tables.items()},
        DICTIONARY: partial(write_csv, _dictionary(tables)),
        PAGE: lambda path: path.write_text(page, encoding="utf-8"),
    }
    destination.write(writers, summary)
    return replace(found, report=destination.folder / PAGE)


def _opened(run: Result | Path | str) -> Run:
    if isinstance(run, Result):
        run._check_unchanged()
        return Run(run.directory)
    if not isinstance(run, str | Path):
        raise InputError(f"A run is given as a Result or as its folder, and not as a {type(run).__name__}.")
    return Run(Path(run).expanduser().absolute())


def _told_apart(*runs: Run) -> dict[str, dict[str, str]]:
    """Each run's folder, input and size, and the settings in which they differ."""
    a, b = (run.described() for run in runs)
    names = [
        name for name in a if b.get(name, a[name]) != a[name] or (a[name] and name in ("input", "--where"))
    ]
    return {
        side: {"folder": run.folder.resolve().name, **{name: own[name] for name in names}, "size": run.size}
        for side, own, run in zip(SIDES, (a, b), runs, strict=True)
    }


def _dictionary(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    rows = [(TABLES[name], each, *wording.COLUMNS[name][each]) for name in tables for each in tables[name]]
    return pd.DataFrame(rows, columns=["file", "column", "unit", "meaning"])
