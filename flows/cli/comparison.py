"""`crlflow compare`: whether two finished runs found the same."""

from pathlib import Path
from typing import Annotated

import typer

from crl_core.progress import listening
from crlflow.cli.flags import Overwrite
from crlflow.execution.work import watching


def compare(
    first: Annotated[Path, typer.Argument(metavar="DIR1", help="The results of a finished run.")],
    second: Annotated[Path, typer.Argument(metavar="DIR2", help="Those of another.")],
    out: Annotated[Path, typer.Option(help="The folder to write to.")],
    fdr: Annotated[
        float, typer.Option(help="The false-discovery rate of `differs`, and that of `same`.")
    ] = 0.01,
    overwrite: Overwrite = False,
) -> None:
    """Say whether two finished runs found the same effects, programs and edges."""
    from crlflow.api import comparison

    with watching() as watcher, listening(watcher.advanced):
        watcher.started("compare")
        found = comparison.compare(first, second, out, fdr=fdr, overwrite=overwrite)
    print(found)
