"""The commands. Each imports what it needs when it is called, so that help and cached runs are quick."""

import signal
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from crl_core.errors import InputError, TrainingDiverged
from crlflow.cli.flags import with_flags
from crlflow.settings.job import Settings
from crlflow.settings.loading import load
from crlflow.settings.reading import Reading
from crlflow.settings.running import Running

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Inputs = Annotated[
    list[Path] | None,
    typer.Argument(metavar="INPUT...", help="The screen, or its lanes.", show_default=False),
]
Config = Annotated[Path | None, typer.Option(help="A TOML file of settings. A flag wins over it.")]


def main() -> None:
    """Exit 0 when done, 2 when the input or the call is wrong, and 1 for anything else."""
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
    interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGINT, interrupt)
    try:
        app()
    except BaseException as error:
        # Libraries turn an interrupt into all kinds of error on its way up.
        if interrupted:
            _stop("Interrupted. The same command goes on from the last finished stage.", 130)
        if isinstance(error, InputError | OSError | TrainingDiverged):
            _stop(f"Error: {error}", 2 if isinstance(error, InputError) else 1)
        raise
    finally:
        signal.signal(signal.SIGINT, before)


def _stop(message: str, status: int) -> None:
    print(message, file=sys.stderr)
    sys.exit(status)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"crlflow {version('crlflow')}")
        raise typer.Exit


@app.callback()
def crlflow(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Gene programs, their causal graph and predicted combinations from a Perturb-seq screen."""


@app.command()
@with_flags(Running)
def demo(
    out: Annotated[Path, typer.Option(help="The folder for the screen and its results.")] = Path(
        "crlflow-demo"
    ),
    no_umap: Annotated[bool, typer.Option("--no-umap", help="Leave the UMAP out of the report.")] = False,
    **flags: Any,
) -> None:
    """Simulate a small screen, analyse it, and score the result against the planted truth."""
    from crlflow.demo import recovery, write_screen

    screen = out / "screen.h5ad"
    settings = load(
        Settings, flags | {"inputs": screen, "out": out, "no_umap": no_umap, "intervention": "hard"}
    )
    write_screen(screen, settings.seed)
    _analyse(settings)
    print("\n".join(recovery(screen, out)))


@app.command()
@with_flags(Reading)
def inspect(
    inputs: Inputs = None,
    config: Config = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    **flags: Any,
) -> None:
    """Show how the input would be read, without analysing it."""
    settings = _settings(inputs, flags, config)
    from crlflow.inspection import as_json, as_text, inspect_input

    print((as_json if json else as_text)(inspect_input(settings), settings))


@app.command()
@with_flags(Settings)
def run(inputs: Inputs = None, config: Config = None, **flags: Any) -> None:
    """Find a screen's programs, their graph, and the combinations to try next."""
    settings = _settings(inputs, flags, config)
    if settings.out is None:
        raise InputError("Say where the results go, with --out DIR.")
    _analyse(settings)


@app.command()
def predict(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="The results of a finished run.")],
    out: Annotated[Path, typer.Option(help="The h5ad file to write.")],
    combinations: Annotated[
        list[str] | None, typer.Argument(metavar="A+B...", help="What to predict.")
    ] = None,
    all_pairs: Annotated[bool, typer.Option("--all-pairs", help="Predict every pair.")] = False,
    cells: Annotated[int, typer.Option(min=0, help="Cells for each combination; 0 gives its mean.")] = 100,
    counts: Annotated[bool, typer.Option("--counts", help="Write counts, not log values.")] = False,
    seed: Annotated[int, typer.Option(min=0, help="The seed.")] = 0,
    device: Annotated[str, typer.Option(help="Where to sample: auto, cpu, cuda or mps.")] = "auto",
) -> None:
    """Predict combinations of perturbations from a finished run."""
    from crl_core.progress import listening
    from crlflow.cli.terminal import watching
    from crlflow.prediction import write_predictions

    with watching() as watcher, listening(watcher.advanced):
        watcher.started("predict")
        cautions = write_predictions(
            directory,
            combinations or [],
            out,
            all_pairs=all_pairs,
            cells=cells,
            counts=counts,
            seed=seed,
            device=device,
        )
    print("\n".join([*(f"Warning: {caution}" for caution in cautions), f"Predictions: {out}"]))


@app.command()
def simulate(
    kind: Annotated[str, typer.Argument(help="The data set. An unknown name lists them all.")],
    out: Annotated[Path, typer.Option(help="The h5ad file to write.")],
    seed: Annotated[int, typer.Option(min=0, help="The seed.")] = 0,
    options: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="Change an option. May be repeated."),
    ] = None,
) -> None:
    """Write a simulated data set with its ground truth."""
    from crlflow.data.outputs import write_h5ad
    from crlflow.simulation import parse_options, simulate

    data = simulate(kind, seed=seed, **parse_options(options or []))
    write_h5ad(data, out)
    print(f"Wrote {data.n_obs:,} x {data.n_vars:,} values to {out}")


@app.command()
@with_flags(Running, without=["seed"])
def bench(
    name: Annotated[str, typer.Argument(help="lscale, effects, screens, norman or pairs.")],
    path: Annotated[Path | None, typer.Argument(help="Real data: a file for norman, else a folder.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="A sample that takes about a minute.")] = False,
    full: Annotated[bool, typer.Option("--full", help="The paper's whole protocol.")] = False,
    only: Annotated[
        list[str] | None, typer.Option(help="Only rows whose name holds this. May be repeated.")
    ] = None,
    out: Annotated[Path, typer.Option(help="The folder for tables and figures.")] = Path("crlflow-bench"),
    **flags: Any,
) -> None:
    """Run a benchmark and print it beside the published figures."""
    if quick and full:
        raise InputError("Give --quick or --full, not both.")
    from crlflow.bench.suites import run_suite
    from crlflow.cli.terminal import watching

    size: Any = "quick" if quick else "full" if full else "default"
    with watching() as watcher:
        run_suite(name, size, path, out, tuple(only or ()), load(Running, flags), watcher)


def _settings(inputs: list[Path] | None, flags: dict[str, Any], config: Path | None) -> Settings:
    if not inputs and not config:
        raise InputError("Name the screen's file or folder. --help lists the flags.")
    return load(Settings, flags | {"inputs": inputs or None}, config)


def _analyse(settings: Settings) -> None:
    from crlflow.analysis import run_analysis
    from crlflow.cli.terminal import watching

    with watching() as watcher:
        result = run_analysis(settings, watcher)
    print(result)
