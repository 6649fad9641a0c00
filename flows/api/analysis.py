"""One analysis, from a call in Python or from its settings to its folder of results."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from crl_core.errors import InputError
from crlflow import keys, pipeline
from crlflow.api.result import Result
from crlflow.data.cache.arrivals import Arrival
from crlflow.data.cache.digests import checksum
from crlflow.data.cache.folders import CACHE_REMEDY, explaining_space, private_folder
from crlflow.data.cache.leases import lease
from crlflow.data.cache.store import Ref, unharmed
from crlflow.data.process import defaults_kept
from crlflow.data.results.outputs import RESULT_FILES, SUMMARY, check_destination, publish
from crlflow.data.results.ownership import check_writable, origin_of
from crlflow.data.results.sharing import remember_paths, shareable
from crlflow.execution.history.artifacts import ShownInPrefect
from crlflow.execution.history.guest import host
from crlflow.execution.history.tracking import record_failure
from crlflow.execution.notices import reporting
from crlflow.execution.work import Outcome, Watcher, watching
from crlflow.settings.job import Settings
from crlflow.settings.loading import load

if TYPE_CHECKING:
    from anndata import AnnData

# What a screen in memory is called in its report.
IN_MEMORY = "screen.h5ad"


def analyse(
    screen: "AnnData | Path | str | Sequence[Path | str]",
    out: Path | str | None = None,
    *,
    config: Path | str | None = None,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Do what `crlflow run` does, for an AnnData, a path, or the paths of several lanes.

    The keywords are the flags of `run`, with underscores, and a section of the settings file is a dict:
    `analyse(data, control="NT", no_track=True, sampler={"steps": 500})`. Without `out`, the results go to a
    folder in the cache. The screen is never changed. Bad input raises `InputError`, and so does an `out` in
    which edited files or the results of another screen would be replaced, unless `overwrite=True`.
    """
    origin: tuple[str, ...] = ()
    is_stored = isinstance(screen, str | Path | list | tuple)
    if isinstance(screen, list | tuple) and not all(isinstance(lane, str | Path) for lane in screen):
        raise InputError("Lanes are given as paths. Join lanes in memory with anndata.concat.")
    given = settings | {"inputs": screen if is_stored else IN_MEMORY, "out": out}
    with defaults_kept(), reporting(given, config), ExitStack() as stack:
        job = load(Settings, given, config)
        if not is_stored:
            job = job.model_copy(update={"inputs": (_spill(screen, job.cache, stack),)})
            origin = (checksum(job.inputs[0]),)
        return run_analysis(job, stack.enter_context(watching()) if progress else Watcher(), origin=origin)


def _spill(screen: Any, cache: Path, stack: ExitStack) -> Path:
    """Write a screen in memory where the workers can read it, for as long as `stack` is open."""
    from anndata import AnnData

    from crlflow.data.results.writers import storable, write_h5ad

    if not isinstance(screen, AnnData):
        raise InputError(f"The screen must be an AnnData or a path, not a {type(screen).__name__}.")
    check_writable(cache, "--cache")
    path = stack.enter_context(lease(cache)) / IN_MEMORY
    # Only what a reader uses: `uns` often holds objects that no file can store.
    raw = None if screen.raw is None else {"X": screen.raw.X, "var": storable(screen.raw.var)}
    parts = {"obs": storable(screen.obs), "var": storable(screen.var), "layers": dict(screen.layers)}
    notes = {"image": screen.uns["image"]} if "image" in screen.uns else {}
    if isinstance(screen.uns.get("truth"), dict) and "Z" in screen.obsm:  # a simulation, for exact scores
        notes["truth"], parts["obsm"] = screen.uns["truth"], {"Z": screen.obsm["Z"]}
    with explaining_space(cache, CACHE_REMEDY):
        write_h5ad(AnnData(screen.X, raw=raw, uns=notes, **parts), path)
    return path


def run_analysis(
    settings: Settings, watcher: Watcher, record: str | None = None, origin: tuple[str, ...] = ()
) -> Result:
    """Without `out`, the results go to a folder in the cache.

    `record` is a name under which the run is recorded even if every stage is cached. `origin` stands for
    an input that has no lasting path.
    """
    results: list[Result] = []

    def finish(outcomes: list[Outcome[Ref]]) -> Result:
        arrival.confirm(partial(_have_same_keys, settings, outcomes))
        results.append(_publish(settings, outcomes, origin))
        return results[0]

    parameters = shareable(settings.model_dump(mode="json", exclude_none=True))
    shown = ShownInPrefect(watcher, record or settings.title, list(pipeline.STAGES), parameters, finish)
    is_tracked = not settings.no_track
    try:
        check_writable(settings.cache, "--cache")
        arrival = Arrival.of(settings.files)
        _check_tables(settings)
        # A batch's servers are running already, and its own process must not risk a screen that crashes.
        if is_tracked and not record:
            _check_input(settings)
        check_out(settings, origin)
        # In the user's own flow it is always a subflow.
        name = record or (settings.title if is_tracked and host() else None)
        with lease(settings.cache):
            outcomes = pipeline.run_stages(settings, watcher=shown, record=name)
            return results[0] if results else finish(outcomes)
    except Exception as error:
        if record and is_tracked and host() and not shown.has_run:
            record_failure("analyse", record, parameters, error)
        raise


def check_out(settings: Settings, origin: tuple[str, ...] = ()) -> None:
    """Refuse a folder of results that cannot be written to, or not without a loss."""
    if settings.out:
        asked = {
            "enrichment.csv": settings.gene_sets,
            "contexts.csv": settings.context,
            "cell-eval-measured.h5ad": settings.cell_eval,
            "cell-eval-predicted.h5ad": settings.cell_eval,
            "climb.zarr.zip": settings.method == "climb",
        }
        names = [name for name in RESULT_FILES if asked.get(name, True)]
        origin = origin or origin_of(settings.inputs, settings.out)
        check_destination(settings.out, settings.files, names, origin, settings.overwrite)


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
        from crlflow.data.readers.tables import read_gene_sets

        read_gene_sets(settings.gene_sets)
