"""The command line. Only the chosen command's module is loaded, so that help and cached runs are quick."""

import importlib
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from crl_core.errors import InputError, TrainingDiverged

# Each command's module in `crlflow.cli`, whose `register(app)` adds it, and its line in the list.
COMMANDS = {
    "demo": ("analysing", "Simulate a small screen and analyse it."),
    "inspect": ("analysing", "Show how the input would be read."),
    "run": ("analysing", "Find a screen's programs, graph and pairs to try."),
    "predict": ("asking", "Predict combinations from a finished run."),
    "counterfactual": ("asking", "Show cells or images under an intervention."),
    "simulate": ("research", "Write a data set with its ground truth."),
    "bench": ("research", "Run a benchmark."),
    "batch": ("unattended", "Analyse many screens."),
    "schedule": ("unattended", "Run a batch at set times."),
    "ui": ("unattended", "Open the Prefect UI on past runs."),
    "cache": ("upkeep", "List, verify or prune the cache."),
}


def application(arguments: Sequence[str]) -> typer.Typer:
    """The command that `arguments` name, or else the bare list of commands, in plain text."""
    chosen = next((word for word in arguments if not word.startswith("-")), None)
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode="rich" if chosen in COMMANDS else None,
    )
    app.callback()(_crlflow)
    if chosen in COMMANDS:
        importlib.import_module(f"crlflow.cli.{COMMANDS[chosen][0]}").register(app)
    else:
        for name, (_, line) in COMMANDS.items():
            app.command(name, help=line)(lambda: None)
    return app


def main() -> None:
    """Exit 0 when done, 2 when the input or the call is wrong, and 1 for anything else."""
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
    received = 0

    def interrupt(number: int, _: object) -> None:
        nonlocal received
        received = number
        raise KeyboardInterrupt

    before = {number: signal.signal(number, interrupt) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        application(sys.argv[1:])()
    except BaseException as error:
        # Libraries turn an interrupt into all kinds of error on its way up.
        if received:
            _stop("Interrupted. The same command goes on from the last finished stage.", 128 + received)
        if isinstance(error, InputError | OSError | TrainingDiverged):
            _stop(f"Error: {error}", 2 if isinstance(error, InputError) else 1)
        raise
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _stop(message: str, status: int) -> None:
    print(message, file=sys.stderr)
    sys.exit(status)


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
