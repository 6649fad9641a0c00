"""One analysis from its settings to its folder of results."""

import json
from functools import partial
from importlib import metadata
from pathlib import Path

from crlflow import keys, pipeline
from crlflow.data.cache.leases import lease
from crlflow.data.cache.privacy import private_folder
from crlflow.data.cache.store import Ref, unharmed
from crlflow.data.readers.arrivals import Arrival
from crlflow.data.results.outputs import RESULT_FILES, SUMMARY, check_destination, publish
from crlflow.data.results.ownership import check_writable, origin_of
from crlflow.data.results.sharing import remember_paths, shareable
from crlflow.execution.history.artifacts import Exhibitor
from crlflow.execution.work import Outcome, Watcher
from crlflow.result import Result
from crlflow.settings.job import Settings


def run_analysis(
    settings: Settings, watcher: Watcher, record: str | None = None, origin: tuple[str, ...] = ()
) -> Result:
    """Without `out`, the results go to a folder in the cache.

    `record` is a name under which the run is recorded even if every stage is cached. `origin` stands for
    an input that has no lasting path.
    """
    check_writable(settings.cache, "--cache")
    arrival = Arrival.of(named_files(settings))
    _check_tables(settings)
    # A batch's servers are running already, and its own process must not risk a screen that crashes.
    if not settings.no_track and not record:
        _check_input(settings)
    check_out(settings, origin)
    if not settings.no_track:
        watcher = Exhibitor(watcher, record or settings.title, list(pipeline.STAGES))
    with lease(settings.cache):
        outcomes = pipeline.run_stages(settings, watcher=watcher, record=record)
        arrival.confirm(partial(_have_same_keys, settings, outcomes))
        return _publish(settings, outcomes, origin)


def check_out(settings: Settings, origin: tuple[str, ...] = ()) -> None:
    """Refuse a folder of results that cannot be written to, or not without a loss."""
    if settings.out:
        asked = {
            "enrichment.csv": settings.gene_sets,
            "cell-eval-measured.h5ad": settings.cell_eval,
            "cell-eval-predicted.h5ad": settings.cell_eval,
            "climb.zarr.zip": settings.method == "climb",
        }
        names = [name for name in RESULT_FILES if asked.get(name, True)]
        origin = origin or origin_of(settings.inputs, settings.out)
        check_destination(settings.out, named_files(settings), names, origin, settings.overwrite)


def named_files(settings: Settings) -> list[Path]:
    """The inputs, and the other files that the settings name for reading."""
    values = [value for name, value in settings if name not in ("out", "cache")]
    items = [item for value in values for item in (value if isinstance(value, tuple) else [value])]
    return [item for item in items if isinstance(item, Path)]


def _have_same_keys(settings: Settings, outcomes: list[Outcome[Ref]]) -> bool:
    """Whether the files, as they are now, lead to the same stages."""
    return all(step.ref == done.value for step, done in zip(pipeline.steps(settings), outcomes, strict=True))


def _publish(settings: Settings, outcomes: list[Outcome[Ref]], origin: tuple[str, ...]) -> Result:
    refs = [outcome.value for outcome in outcomes]
    report = refs[-1]
    with unharmed([report]):
        findings = json.loads((report.files / SUMMARY).read_bytes())
    chosen = settings.model_dump(mode="json")
    summary = {
        "key": report.key,
        "origin": (origin or origin_of(settings.inputs, settings.out)) if settings.out else (),
        "settings": shareable(chosen),
        "seed": settings.seed,
        "versions": {"crlflow": metadata.version("crlflow"), **keys.library_versions()},
        **findings,
        "stages": [
            {"name": outcome.value.stage, "cached": outcome.cached, "seconds": round(outcome.seconds, 3)}
            for outcome in outcomes
        ],
    }
    folder = settings.out or private_folder(settings.cache / "results" / report.key)
    files = (file for ref in refs for file in ref.files.glob("*"))
    publish(folder, files, summary, unharmed(refs), settings.overwrite)
    if settings.method == "climb":  # Its counterfactuals read the input again.
        remember_paths(summary, chosen)
    return Result(folder)


def _check_input(settings: Settings) -> None:
    """Raise now what `ingest` would raise after the servers have started."""
    if not next(pipeline.steps(settings)).ref.exists():
        from crlflow.api.inspection import inspect_input

        inspect_input(settings)


def _check_tables(settings: Settings) -> None:
    """Raise now what would otherwise be raised after earlier stages have run."""
    if settings.groups:
        from crlflow.data.readers.tables import read_groups

        read_groups(settings.groups)
    if settings.gene_sets:
        from crlflow.data.readers.gene_sets import read_gene_sets

        read_gene_sets(settings.gene_sets)
