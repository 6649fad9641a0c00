"""The benchmark suites, and running one as a flow."""

import importlib
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from crl_core.errors import InputError
from crlflow.bench.runner import Bench, Size
from crlflow.data.results.ownership import Target, check_writable, origin_of
from crlflow.execution.execute import execute
from crlflow.execution.work import Submit, Watcher
from crlflow.settings.running import Running

SUITES = {
    "lscale": "crlflow.bench.lscale",
    "effects": "crlflow.bench.effects",
    "nulls": "crlflow.bench.nulls",
    "screens": "crlflow.bench.screens",
    "norman": "crlflow.bench.norman",
    "pairs": "crlflow.bench.pairs",
    "gscale": "crlflow.bench.gscale",
    "balls": "crlflow.bench.balls",
    "climb": "crlflow.bench.climb",
    "climb-images": "crlflow.bench.climb_images",
    "speed": "crlflow.bench.speed",
}
# The names of the figures that suites draw.
FIGURES = {"lscale": "lscale-figure-7.png", "climb-images": "climb-*-{size}.png"}
# Off a terminal, tables are as wide as they need to be.
FILE_WIDTH = 220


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
    suite = importlib.import_module(SUITES[name])
    out.mkdir(parents=True, exist_ok=True)
    console = Console() if Console().is_terminal else Console(width=FILE_WIDTH)

    def body(submit: Submit) -> None:
        data = path.absolute() if path else None
        bench = Bench(size, data, tables, only, running.cache, running.device, submit, console)
        suite.run(bench)
        if not bench.markdown:
            raise InputError(f"No row of '{name}' matches --only {' '.join(only)}.")
        with tables.writing() as draft:
            draft.write_text("\n".join(bench.markdown), encoding="utf-8")

    execute("bench", name, body, running, watcher, processes=True)
