"""One analysis from its settings to its folder of results."""

import json
from importlib import metadata
from pathlib import Path

from crlflow import keys, pipeline
from crlflow.data.outputs import SUMMARY, check_destination, check_writable, publish
from crlflow.execution import Watcher
from crlflow.result import Result
from crlflow.settings.job import Settings


def run_analysis(settings: Settings, watcher: Watcher) -> Result:
    """Without `out`, the results go to a folder in the cache."""
    check_writable(settings.cache, "--cache")
    if settings.out:
        check_destination(settings.out, _input_files(settings))
    _check_input(settings)
    outcomes = pipeline.run_stages(settings, watcher=watcher)
    report = outcomes[-1].value
    summary = {
        "key": report.key,
        "settings": settings.model_dump(mode="json"),
        "seed": settings.seed,
        "versions": {"crlflow": metadata.version("crlflow"), **keys.library_versions()},
        **json.loads((report.files / SUMMARY).read_bytes()),
        "stages": [
            {"name": outcome.value.stage, "cached": outcome.cached, "seconds": round(outcome.seconds, 3)}
            for outcome in outcomes
        ],
    }
    folder = settings.out or settings.cache / "results" / report.key
    publish(folder, [file for outcome in outcomes for file in outcome.value.files.glob("*")], summary)
    return Result(folder)


def _input_files(settings: Settings) -> list[Path]:
    values = [value for name, value in settings if name not in ("out", "cache")]
    items = [item for value in values for item in (value if isinstance(value, tuple) else [value])]
    return [item for item in items if isinstance(item, Path)]


def _check_input(settings: Settings) -> None:
    """Raise now what would otherwise be raised after servers have started or earlier stages have run."""
    if settings.groups:
        from crlflow.data.tables import read_groups

        read_groups(settings.groups)
    if settings.gene_sets:
        from crlflow.data.gene_sets import read_gene_sets

        read_gene_sets(settings.gene_sets)
    if not next(pipeline.steps(settings)).ref.exists() and not settings.no_track:
        from crlflow.inspection import inspect_input

        inspect_input(settings)
