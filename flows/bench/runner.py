"""Running a benchmark suite, and what every suite is given: seeds, cached trials on Dask, and tables."""

import importlib
import inspect
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from crl_core.errors import InputError
from crl_core.methods.registry import METHODS
from crlflow import keys, pipeline
from crlflow.data.cache.digests import digest
from crlflow.data.cache.store import Ref, build, unharmed
from crlflow.data.results.ownership import Target, check_writable, origin_of
from crlflow.execution.execute import execute
from crlflow.execution.work import Outcome, Submit, Task, Watcher
from crlflow.settings.running import Running
from crlflow.tasks.parallel import fan_out

# Each is a module here, with a function `run(bench)`.
SUITES = (
    *("lscale", "effects", "programs", "nulls", "designs", "networks", "screens", "norman", "pairs"),
    *("interactions", "gscale", "balls", "climb", "climb-images", "edgeless", "devices", "speed"),
    *("quality", "power", "compare"),
)
# The names of the figures that suites draw.
FIGURES = {"lscale": "lscale-figure-7.png", "climb-images": "climb-*-{size}.png"}
# The methods were developed on seeds below this.
FIRST_SEED = 1000
# Off a terminal, tables are as wide as they need to be.
FILE_WIDTH = 220

Size = Literal["quick", "default", "full"]
# What a trial gives, or a line of a table, by name.
Figures = dict[str, Any]
Trial = Callable[..., Figures]


@dataclass(frozen=True)
class _Stored:
    figures: Figures


@dataclass(frozen=True)
class Bench:
    """One run of a suite."""

    size: Size
    path: Path | None
    tables: Target
    only: tuple[str, ...]
    running: Running
    submit: Submit
    markdown: list[str] = field(default_factory=list)

    def wants(self, row: str) -> bool:
        """Whether `--only` lets this row run."""
        return not self.only or any(word.lower() in row.lower() for word in self.only)

    def trials(self, function: Trial, cases: Iterable[Mapping[str, Any]]) -> list[Figures]:
        """`function(**case)` for each case. Each is cached when it ends, so a stopped suite resumes.

        A function that takes a `device` is given the run's, and goes to a GPU if there is one.
        """
        neural = "device" in inspect.signature(function).parameters
        device = {"device": self.running.device} if neural else {}
        jobs = [(self._ref(function, {**case, **device}), dict(case)) for case in cases]
        task = Task(partial(_run_trials, function, jobs), neural=neural)
        return self.submit(function.__name__, task).value

    def trial(self, function: Trial, **case: Any) -> Figures:
        return self.trials(function, [case])[0]

    def seeded(self, function: Trial, count: int, first: int = FIRST_SEED, **case: Any) -> pd.DataFrame:
        """One case on `count` seeds, with a row for each."""
        return pd.DataFrame(self.trials(function, [case | {"seed": seed} for seed in seeds(count, first)]))

    def table(self, title: str, rows: list[Figures]) -> None:
        """Print rows under their keys, and keep them for the suite's Markdown file."""
        columns = list(dict.fromkeys(column for row in rows for column in row))
        if not columns:
            return
        cells = [[_cell(row.get(column, "")) for column in columns] for row in rows]
        headings = (Column(Text(column), overflow="fold") for column in columns)
        table = Table(*headings, title=Text(title), title_justify="left", box=box.SIMPLE_HEAD)
        for line in cells:
            table.add_row(*map(Text, line))
        _print(table)
        lines = [columns, ["---"] * len(columns), *cells]
        self.markdown.append(f"## {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines))

    def note(self, text: str) -> None:
        """Print a sentence, and keep it for the suite's Markdown file."""
        _print(Text(text))
        self.markdown.append(text + "\n")

    def figure(self, name: str) -> AbstractContextManager[Path]:
        """A path to draw to, for the figure of this name beside the tables."""
        return replace(self.tables, path=self.tables.path.with_name(name)).writing()

    def _ref(self, function: Trial, case: Mapping[str, Any]) -> Ref:
        cache, module = self.running.cache, function.__module__
        keyed = {name: digest(v, cache) if isinstance(v, Path) else v for name, v in case.items()}
        key = keys.key(module, {function.__name__: keyed, "stages": _stage_sources(module)})
        return Ref(cache, "trial", key)


def run_suite(
    name: str,
    size: Size,
    path: Path | None,
    out: Path,
    only: tuple[str, ...],
    running: Running,
    watcher: Watcher,
    overwrite: bool = False,
) -> None:
    """Print the suite's tables as they finish, and write them to `out` as Markdown."""
    if name not in SUITES:
        raise InputError(f"There is no benchmark '{name}'. Choose from: {', '.join(SUITES)}.")
    if path is not None and not path.exists():
        raise InputError(f"There is no file or folder {path}.")
    file, origin = f"{name}-{size}{'-part' if only else ''}.md", origin_of([path] if path else [], out)
    tables = Target(out.absolute() / file, "benchmark results", origin, overwrite)
    for each in (tables.path, *(out.glob(FIGURES[name].format(size=size)) if name in FIGURES else ())):
        replace(tables, path=each).check()
    check_writable(running.cache, "--cache")
    suite = importlib.import_module(f"{__package__}.{name.replace('-', '_')}")
    out.mkdir(parents=True, exist_ok=True)

    def body(submit: Submit) -> None:
        bench = Bench(size, path and path.absolute(), tables, only, running, submit)
        suite.run(bench)
        if not bench.markdown:
            raise InputError(f"No row of '{name}' matches --only {' '.join(only)}.")
        with tables.writing() as draft:
            draft.write_text("\n".join(bench.markdown), encoding="utf-8")

    execute("bench", name, body, running, watcher, processes=True)


def seeds(count: int, first: int = FIRST_SEED) -> range:
    return range(first, first + count)


def mean_and_error(values: "pd.Series | list[float]", digits: int = 3) -> str:
    """The mean with its standard error, as a table shows it."""
    sample = np.asarray(values, float)
    mean = f"{sample.mean():.{digits}f}"
    return f"{mean} ± {sample.std(ddof=1) / len(sample) ** 0.5:.{digits}f}" if len(sample) > 1 else mean


def how_many(holds: pd.Series) -> str:
    return f"{holds.sum()} of {len(holds)}"


def false_edges(trials: pd.DataFrame) -> str:
    return f"{trials['false'].sum()} of {trials['called'].sum()}"


def _stage_sources(module: str) -> list[str]:
    """The pipeline loads stages and methods by name, so the imports of a trial that runs it miss them."""
    methods = (name for method in METHODS.values() for name in (method.module, method.pairing) if name)
    loaded = [*map(pipeline.module_of, pipeline.STAGES), *pipeline.ADDITIONS.values(), *methods]
    return list(map(keys.source_digest, loaded)) if pipeline.__name__ in keys.reachable(module) else []


def _cell(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def _print(shown: Table | Text) -> None:
    Console(width=None if Console().is_terminal else FILE_WIDTH).print(shown)


def _run_trials(function: Trial, jobs: list[tuple[Ref, Figures]], **placement: str) -> Outcome[list[Figures]]:
    start = time.perf_counter()
    missing = [job for job in jobs if not job[0].claim()]
    fan_out(partial(_run_trial, partial(function, **placement)), missing, "trials", neural=bool(placement))
    with unharmed([ref for ref, _ in jobs]):
        figures = [ref.load(_Stored).figures for ref, _ in jobs]
    return Outcome(figures, not missing, time.perf_counter() - start)


def _run_trial(function: Trial, job: tuple[Ref, Figures]) -> None:
    ref, case = job
    build(ref, lambda draft: _Stored(function(**case)))
