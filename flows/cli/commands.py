"""The command line. Only the chosen command's module is loaded, so that help and cached runs are quick."""

import atexit
import ctypes
import gc
import sys
import warnings
from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Annotated

import typer

from crl_core.errors import InputError
from crlflow.cli.interrupts import ending_on_signals
from crlflow.execution.failures import EXPECTED

# Each command's module here, which has a function or a group of its name, and its line in the list.
COMMANDS = {
    "demo": ("analysis", "Simulate a small screen and analyse it."),
    "inspect": ("analysis", "Show how the input would be read."),
    "run": ("analysis", "Find a screen's programs, graph and pairs to try."),
    "predict": ("predictions", "Predict combinations from a finished run."),
    "score": ("predictions", "Place new cells on the programs of a finished run."),
    "power": ("planning", "Say how many cells, guides and replicates the next screen needs."),
    "compare": ("comparison", "Say whether two finished runs found the same."),
    "plot": ("figures", "Write the figures of a finished run as files."),
    "counterfactual": ("predictions", "Show cells or images under an intervention."),
    "simulate": ("benchmarks", "Write a data set with its ground truth."),
    "bench": ("benchmarks", "Run a benchmark."),
    "batch": ("batches", "Analyse many screens."),
    "schedule": ("batches", "Run a batch at set times."),
    "ui": ("batches", "Open the Prefect UI on past runs."),
    "cache": ("cache", "List, verify or prune the cache."),
}
# These keep each finished stage in the cache.
STAGED = ("demo", "run", "bench", "batch", "schedule")
# M_TRIM_THRESHOLD, M_MMAP_THRESHOLD and M_ARENA_MAX of mallopt(3).
ALLOCATOR = {-1: 2**29, -3: 2**25, -8: 1}


def application(arguments: Sequence[str]) -> typer.Typer:
    """The command that `arguments` name, or else the bare list of commands, in plain text."""
    chosen = _chosen(arguments)
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode="rich" if chosen in COMMANDS else None,
    )
    app.callback()(_crlflow)
    if chosen not in COMMANDS:
        for name, (_, line) in COMMANDS.items():
            app.command(name, help=line)(lambda: None)
    elif isinstance(command := resolve_name(f"crlflow.cli.{COMMANDS[chosen][0]}:{chosen}"), typer.Typer):
        app.add_typer(command, name=chosen)
    else:
        app.command()(command)
    return app


def main() -> None:
    """Exit 0 when done, 2 when the input or the call is wrong, and 1 for anything else."""
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
    _keep_freed_memory()
    resumes = " The same command goes on from the last finished stage." * (_chosen(sys.argv[1:]) in STAGED)
    try:
        with ending_on_signals(f"Interrupted.{resumes}"):
            application(sys.argv[1:])()
    except EXPECTED as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)


def _chosen(arguments: Sequence[str]) -> str | None:
    return next((word for word in arguments if not word.startswith("-")), None)


def _keep_freed_memory() -> None:
    """glibc gives each thread its own heap and hands freed blocks back, so most temporary arrays begin with
    page faults. Nothing can undo this setting, so it is made for the command and not in a user's process."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for option in ALLOCATOR.items():
            mallopt(*option)
    # Spares the interpreter a last search for garbage.
    atexit.register(gc.freeze)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"crlflow {version('crlflow')}")
        raise typer.Exit


def _crlflow(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Gene programs, their causal graph and predicted combinations from a Perturb-seq screen."""
