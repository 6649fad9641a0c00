"""`crlflow plot`: the report's figures as files."""

from pathlib import Path
from typing import Annotated

import typer

from crl_core.progress import listening
from crlflow.cli.flags import Overwrite
from crlflow.cli.predictions import Directory
from crlflow.execution.work import watching


def plot(
    directory: Directory,
    out: Annotated[Path | None, typer.Option(help="The folder to write to. Default: DIR/figures.")] = None,
    formats: Annotated[
        str, typer.Option("--format", help="Any of svg, png and pdf, with commas.")
    ] = "svg,png",
    perturbations: Annotated[
        list[str] | None,
        typer.Option(
            "--perturbation", help="Draw its volcano plot, in place of the strongest's. May be repeated."
        ),
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write the figures of a finished run as files."""
    from crlflow.api.plotting import write_figures

    kinds = list(dict.fromkeys(each.strip(" .").lower() for each in formats.split(",")))
    with watching() as watcher, listening(watcher.advanced):
        watcher.started("plot")
        lines = write_figures(directory, out, kinds, perturbations or [], overwrite)
    print("\n".join(lines))
