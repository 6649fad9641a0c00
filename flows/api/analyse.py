"""The analysis from Python."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from crl_core.errors import InputError
from crlflow.api.analysis import run_analysis
from crlflow.data.cache.digests import checksum
from crlflow.data.cache.folders import CACHE_REMEDY, explaining_space
from crlflow.data.cache.leases import lease
from crlflow.data.results.outputs import write_h5ad
from crlflow.data.results.ownership import check_writable
from crlflow.execution.work import Watcher
from crlflow.result import Result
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
    with ExitStack() as stack:
        if isinstance(screen, list | tuple) and not all(isinstance(lane, str | Path) for lane in screen):
            raise InputError("Lanes are given as paths. Join lanes in memory with anndata.concat.")
        if isinstance(screen, str | Path | list | tuple):
            job = load(Settings, settings | {"inputs": screen, "out": out}, config)
        else:
            job = load(Settings, settings | {"inputs": IN_MEMORY, "out": out}, config)
            job = job.model_copy(update={"inputs": (_spill(screen, job.cache, stack),)})
            origin = (checksum(job.inputs[0]),)
        if not progress:
            return run_analysis(job, Watcher(), origin=origin)
        from crlflow.cli.terminal import watching

        return run_analysis(job, stack.enter_context(watching()), origin=origin)


def _spill(screen: Any, cache: Path, stack: ExitStack) -> Path:
    """Write a screen in memory where the workers can read it, for as long as `stack` is open."""
    from anndata import AnnData

    from crlflow.data.results.writers import storable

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
