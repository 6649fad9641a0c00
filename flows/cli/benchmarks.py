"""`crlflow simulate` and `bench`: data with a known truth, and the methods measured on them."""

from pathlib import Path
from typing import Annotated, Any

import typer

from crl_core.errors import InputError
from crlflow.cli.flags import Overwrite, parse_assignments, with_flags
from crlflow.execution.work import watching
from crlflow.settings.loading import load
from crlflow.settings.running import Running


def simulate(
    kind: Annotated[str, typer.Argument(help="The data set. An unknown name lists them all.")],
    out: Annotated[Path, typer.Option(help="The h5ad file to write.")],
    seed: Annotated[int, typer.Option(min=0, help="The seed.")] = 0,
    options: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="Change an option. May be repeated."),
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a simulated data set with its ground truth."""
    from crlflow.api.simulation import simulate, typed_options
    from crlflow.data.results.ownership import Target
    from crlflow.data.results.writers import write_h5ad

    target = Target(out.expanduser(), "simulated data", overwrite=overwrite)
    target.check()
    data = simulate(kind, seed=seed, **typed_options(parse_assignments(options or [])))
    with target.writing() as draft:
        write_h5ad(data, draft)
    print(f"Wrote {data.n_obs:,} x {data.n_vars:,} values to {out}")


@with_flags(Running, without=["seed"])
def bench(
    name: Annotated[str, typer.Argument(help="The benchmark. An unknown name lists them all.")],
    path: Annotated[
        Path | None, typer.Argument(help="Real data: a file for norman and climb-images, else a folder.")
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="A sample that takes about a minute.")] = False,
    full: Annotated[bool, typer.Option("--full", help="The paper's whole protocol.")] = False,
    only: Annotated[
        list[str] | None, typer.Option(help="Only rows whose name holds this. May be repeated.")
    ] = None,
    out: Annotated[Path, typer.Option(help="The folder for tables and figures.")] = Path("crlflow-bench"),
    overwrite: Overwrite = False,
    **flags: Any,
) -> None:
    """Run a benchmark and print it beside the published figures."""
    if quick and full:
        raise InputError("Give --quick or --full, not both.")
    from crlflow.bench.runner import run_suite

    size: Any = "quick" if quick else "full" if full else "default"
    with watching() as watcher:
        run_suite(name, size, path, out, tuple(only or ()), load(Running, flags), watcher, overwrite)
