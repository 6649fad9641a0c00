"""What a benchmark suite is given: cached trials on Dask, and a way to print tables."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from crlflow import keys
from crlflow.data.cache.digests import digest
from crlflow.data.cache.store import Ref, build, unharmed
from crlflow.data.results.ownership import Target
from crlflow.execution.work import Outcome, Submit, Task
from crlflow.tasks.parallel import fan_out

Size = Literal["quick", "default", "full"]
TrialFunction = Callable[..., dict[str, Any]]


@dataclass(frozen=True)
class _Trial:
    figures: dict[str, Any]


@dataclass(frozen=True)
class Bench:
    """One run of a suite."""

    size: Size
    path: Path | None
    tables: Target
    only: tuple[str, ...]
    cache: Path
    device: str
    submit: Submit
    console: Console
    markdown: list[str] = field(default_factory=list)

    @property
    def out(self) -> Path:
        return self.tables.path.parent

    def figure(self, name: str) -> AbstractContextManager[Path]:
        """A path to draw to, for the figure of this name beside the tables."""
        return replace(self.tables, path=self.out / name).writing()

    def wants(self, row: str) -> bool:
        """Whether `--only` lets this row run."""
        return not self.only or any(word.lower() in row.lower() for word in self.only)

    def trials(self, function: TrialFunction, cases: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """`function(**case)` for each case. Each is cached when it ends, so a stopped suite resumes."""
        jobs = [(self._ref(function, case), dict(case)) for case in cases]
        task = Task(partial(_run_trials, function, jobs), neural=any("device" in case for case in cases))
        return self.submit(function.__name__.strip("_"), task).value

    def table(self, title: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """Print rows under their keys, and keep them for the suite's Markdown file."""
        columns = list(dict.fromkeys(column for row in rows for column in row))
        if not columns:
            return
        cells = [[_cell(row.get(column, "")) for column in columns] for row in rows]
        table = Table(title=Text(title), title_justify="left", box=box.SIMPLE_HEAD)
        for column in columns:
            table.add_column(Text(column), overflow="fold")
        for line in cells:
            table.add_row(*map(Text, line))
        self.console.print(table)
        lines = [columns, ["---"] * len(columns), *cells]
        self.markdown.append(f"## {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines))

    def note(self, text: str) -> None:
        """Print a sentence, and keep it for the suite's Markdown file."""
        self.console.print(Text(text))
        self.markdown.append(text + "\n")

    def _ref(self, function: TrialFunction, case: Mapping[str, Any]) -> Ref:
        keyed = {name: digest(v, self.cache) if isinstance(v, Path) else v for name, v in case.items()}
        return Ref(self.cache, "trial", keys.key(function.__module__, {function.__name__: keyed}))


def mean_and_error(values: Sequence[float], digits: int = 3) -> str:
    """The mean with its standard error, as a table shows it."""
    import numpy as np

    mean = f"{np.mean(values):.{digits}f}"
    return f"{mean} ± {np.std(values, ddof=1) / len(values) ** 0.5:.{digits}f}" if len(values) > 1 else mean


def _cell(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def _run_trials(
    function: TrialFunction, jobs: list[tuple[Ref, dict[str, Any]]], device: str | None = None
) -> Outcome[list[dict[str, Any]]]:
    start = time.perf_counter()
    missing = [job for job in jobs if not job[0].claim()]
    fan_out(partial(_run_trial, function, device), missing, "trials", neural=device is not None)
    with unharmed([ref for ref, _ in jobs]):
        figures = [ref.load(_Trial).figures for ref, _ in jobs]
    return Outcome(figures, not missing, time.perf_counter() - start)


def _run_trial(function: TrialFunction, device: str | None, job: tuple[Ref, dict[str, Any]]) -> None:
    ref, case = job
    # A case that names a device of its own keeps it.
    if case.get("device") == "auto":
        case = case | {"device": device}
    build(ref, lambda draft: _Trial(function(**case)))
