"""`crlflow demo`, `inspect` and `run`: the commands that read a screen."""

from pathlib import Path
from typing import Annotated, Any

import typer

from crl_core.errors import InputError
from crlflow.cli.flags import Config, Overwrite, with_flags
from crlflow.execution.work import watching
from crlflow.settings.job import Settings
from crlflow.settings.loading import load
from crlflow.settings.running import Running
from crlflow.settings.sections import Reading

Inputs = Annotated[
    list[Path] | None,
    typer.Argument(metavar="INPUT...", help="The screen, or its lanes.", show_default=False),
]


@with_flags(Running)
def demo(
    out: Annotated[Path, typer.Option(help="The folder for the screen and its results.")] = Path(
        "crlflow-demo"
    ),
    no_umap: Annotated[bool, typer.Option("--no-umap", help="Leave the UMAP out of the report.")] = False,
    overwrite: Overwrite = False,
    **flags: Any,
) -> None:
    """Simulate a small screen, analyse it, and score the result against the planted truth."""
    from crlflow.bench.demo import score, write_screen

    screen = out / "screen.h5ad"
    own = {"inputs": screen, "out": out, "no_umap": no_umap, "overwrite": overwrite, "intervention": "hard"}
    settings = load(Settings, flags | own)
    write_screen(settings)
    _analyse(settings)
    print("\n".join(score(screen, out)))


@with_flags(Reading)
def inspect(
    inputs: Inputs = None,
    config: Config = None,
    method: Annotated[str | None, typer.Option(help="With climb, the input needs no labels.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    **flags: Any,
) -> None:
    """Show how the input would be read, without analysing it."""
    settings = _settings(inputs, flags | {"method": method}, config)
    from crlflow.api.inspection import as_json, as_text, inspect_input

    print((as_json if json else as_text)(inspect_input(settings), settings))


@with_flags(Settings)
def run(inputs: Inputs = None, config: Config = None, **flags: Any) -> None:
    """Find a screen's programs, their graph, and the combinations to try next."""
    from crlflow.execution.notices import reporting

    with reporting(flags | {"inputs": inputs or None}, config):
        settings = _settings(inputs, flags, config)
        if settings.out is None:
            raise InputError("Say where the results go, with --out DIR.")
        _analyse(settings)


def _settings(inputs: list[Path] | None, flags: dict[str, Any], config: Path | None) -> Settings:
    if not inputs and not config:
        raise InputError("Name the screen's file or folder. --help lists the flags.")
    return load(Settings, flags | {"inputs": inputs or None}, config)


def _analyse(settings: Settings) -> None:
    from crlflow.api.analysis import run_analysis

    with watching() as watcher:
        result = run_analysis(settings, watcher)
    print(result)
