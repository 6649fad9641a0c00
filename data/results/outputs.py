"""A folder of results: what may be replaced there, and writing so that a failure leaves what was there."""

import json
import os
import shutil
import uuid
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import count
from pathlib import Path
from typing import Any, TypedDict, cast

from crl_core.errors import InputError
from crlflow.data.cache.digests import checksum
from crlflow.data.cache.folders import OUT_REMEDY, explaining_space
from crlflow.data.cache.leases import holding, is_alive
from crlflow.data.cache.locks import locked
from crlflow.data.readers.input_files import read_object
from crlflow.data.results.ownership import (
    REMEDY,
    check_not_input,
    check_writable,
    make_folder,
    mark,
    origin_of,
    permitted_as,
)
from crlflow.data.results.sharing import shareable

FORMAT_VERSION = 1
SUMMARY = "summary.json"
RESULT_FILES = (
    "report.html",
    "perturbations.csv",
    "genes.csv",
    "programs.csv",
    "memberships.csv",
    "hierarchy.csv",
    "shared.csv",
    "edges.csv",
    "network.csv",
    "graph.graphml",
    "cells.h5ad",
    "effects.h5ad",
    "guides.csv",
    "contexts.csv",
    "pairs.csv",
    "evaluation.csv",
    "interactions.csv",
    "interaction_genes.csv",
    "checks.csv",
    "results.xlsx",
    "figures.json",
    "enrichment.csv",
    "cell-eval-measured.h5ad",
    "cell-eval-predicted.h5ad",
    "model.zarr.zip",
    "climb.zarr.zip",
    "activities.zarr.zip",
    "quality.csv",
    "power.csv",
    "power.zarr.zip",
    "cell_programs.csv",
    "columns.csv",
    "methods.txt",
    SUMMARY,
)
# New results wait in a folder of this name. While they are swapped in, a file in it records old and new.
STAGING = ".crlflow-" + "[0-9a-f]" * 32
SWAPPING = "swapping.json"
# Where results without checksums are kept, since nothing shows for certain that they are unchanged.
EARLIER = "earlier-results"


class _Record(TypedDict):
    """What one run wrote. The summary's checksum is of its other content."""

    origin: list[str] | None  # None if nothing tells the input
    checksums: dict[str, str | None]


def check_destination(
    folder: Path,
    inputs: Collection[Path],
    names: Collection[str] = RESULT_FILES,
    origin: Collection[str] = (),
    overwrite: bool = False,
) -> None:
    """Refuse, before any work, a folder in which something would be lost by writing the files `names`."""
    check_writable(folder, "--out")
    check_not_input([folder / name for name in RESULT_FILES], inputs)
    with locked(folder, shared=True):
        _replaceable(folder, names, origin, overwrite)


def publish(
    folder: Path,
    sources: Iterable[Path],
    summary: Mapping[str, Any],
    guard: AbstractContextManager[None] | None = None,
    overwrite: bool = False,
) -> None:
    """Copy the files into `folder` beside the old results, then swap them in. Other files there stay.

    `sources` are listed and copied inside `guard`, which can still stop the swap by raising.
    """
    staging = folder / f".crlflow-{uuid.uuid4().hex}"

    def staged(name: str) -> AbstractContextManager[None]:
        return permitted_as(folder / (name if (folder / name).exists() else SUMMARY), staging / name)

    try:
        with explaining_space(folder, OUT_REMEDY):
            make_folder(folder)
            with holding(staging):
                _remove_abandoned(folder, swapping=False)
                with guard or nullcontext():
                    for source in sources:
                        if source.name != SUMMARY:
                            with staged(source.name):
                                shutil.copyfile(source, staging / source.name)
                content = _completed(summary, staging)
                with staged(SUMMARY):
                    (staging / SUMMARY).write_text(json.dumps(content, indent=2, allow_nan=False) + "\n")
                # Other runs and readers see the folder before the swap or after it.
                with locked(folder):
                    _swap(staging, folder, _record(staging, content), overwrite)
        _remove_abandoned(folder, swapping=True)
    finally:
        if not _is_swapping(staging):
            shutil.rmtree(staging, ignore_errors=True)


def _completed(summary: Mapping[str, Any], staging: Path) -> dict[str, Any]:
    checksums = {name: checksum(staging / name) for name in RESULT_FILES if (staging / name).exists()}
    content = {"format_version": FORMAT_VERSION, **summary, "files": [*checksums, SUMMARY]}
    return content | {"checksums": checksums | {SUMMARY: _summary_checksum(content)}}


def _summary_checksum(summary: Mapping[str, Any]) -> str:
    return mark(json.dumps({key: value for key, value in summary.items() if key != "checksums"}))


def _swap(staging: Path, folder: Path, new: _Record, overwrite: bool) -> None:
    """The summary leaves first and comes last, so a mixture of two runs never passes for a finished one."""
    old = _replaceable(folder, new["checksums"], new["origin"] or (), overwrite)
    if not overwrite and (summary := _summary(folder)) and "checksums" not in summary:
        _keep_aside(folder, old, summary)
    try:
        (staging / SWAPPING).write_text(json.dumps([*_records(folder), new]))
        _move(staging, folder, new, old)
    except BaseException as error:
        # A few renames are left, so an interrupt waits for them.
        if not isinstance(error, Exception):
            _move(staging, folder, new, old)
        raise


def _move(staging: Path, folder: Path, new: _Record, old: Collection[str]) -> None:
    """A second call does what the first left undone."""
    if (staging / SUMMARY).exists():
        (folder / SUMMARY).unlink(missing_ok=True)
    for name in RESULT_FILES:
        if (staging / name).exists():
            (staging / name).replace(folder / name)
        elif name in old and name not in new["checksums"]:
            (folder / name).unlink(missing_ok=True)
    (staging / SWAPPING).unlink(missing_ok=True)


def _keep_aside(folder: Path, names: Collection[str], summary: dict[str, Any]) -> None:
    places = (folder / (EARLIER + f"-{number}" * (number > 1)) for number in count(1))
    aside = next(place for place in places if not os.path.lexists(place))
    aside.mkdir()
    for name in names:
        with permitted_as(folder / name, aside / name):
            if name == SUMMARY:
                shown = summary | {"settings": shareable(summary.get("settings", {}))}
                (aside / name).write_text(json.dumps(shown, indent=2) + "\n")
            else:
                shutil.copyfile(folder / name, aside / name)


def _is_swapping(staging: Path) -> bool:
    return (staging / SWAPPING).exists()


def _replaceable(folder: Path, names: Collection[str], origin: Collection[str], overwrite: bool) -> list[str]:
    """The earlier results that may go. Raises if anything else is in the way of the files `names`."""
    if folders := [name for name in names if (folder / name).is_dir()]:
        raise InputError(f"{folder / folders[0]} is a folder, where a result goes. Choose another --out.")
    records = _records(folder)
    present = [name for name in RESULT_FILES if (folder / name).is_file()]
    ours = [name for name in present if any(name in record["checksums"] for record in records)]
    if overwrite:
        return ours
    if ours and not any(_may_be_from(record, origin) for record in records):
        raise InputError(f"{folder} holds the results of another input, which would be replaced. {REMEDY}")
    found = {name: _present_checksum(folder, name) for name in ours}
    same = [name for name in ours if any(record["checksums"].get(name) == found[name] for record in records)]
    causes = {
        "which crlflow did not write and would replace": [name for name in present if name not in ours],
        "which changed after crlflow wrote it and would be replaced": [n for n in ours if n not in same],
    }
    for cause, files in causes.items():
        if clashes := [name for name in files if name in names]:
            raise InputError(f"{folder} holds {', '.join(clashes)}, {cause}. {REMEDY}")
    return same


def _may_be_from(record: _Record, origin: Collection[str]) -> bool:
    """Results in the cache have no marks. Those of an unknown input have no checksums, and are kept aside."""
    marks = record["origin"]
    return marks is None or marks == [*origin] or not {*marks}.isdisjoint(origin)


def _present_checksum(folder: Path, name: str) -> str:
    return _summary_checksum(_summary(folder)) if name == SUMMARY else checksum(folder / name)


def _records(folder: Path) -> list[_Record]:
    """That of a finished run in `folder`, and those of a swap that was cut short."""
    records = [_record(folder, summary)] if (summary := _summary(folder)) else []
    for listing in folder.glob(f"{STAGING}/{SWAPPING}"):
        with suppress(FileNotFoundError, ValueError):
            records += [
                cast(_Record, each) for each in json.loads(listing.read_bytes()) if isinstance(each, dict)
            ]
    return records


def _record(folder: Path, summary: Mapping[str, Any]) -> _Record:
    if "checksums" in summary:
        return {"origin": list(summary.get("origin", ())), "checksums": summary["checksums"]}
    # A summary without checksums has whole paths, and was the last file to be written.
    settings, written = summary.get("settings", {}), (folder / SUMMARY).stat().st_mtime_ns
    inputs = [*map(Path, settings.get("inputs", ()))]
    was_in_memory = any(path.parent.suffix == ".lease" for path in inputs)
    origin = None if was_in_memory else list(origin_of(inputs, Path(settings.get("out") or folder)))
    times = {
        name: (folder / name).stat().st_mtime_ns
        for name in summary.get("files", ())
        if (folder / name).is_file()
    }
    checksums = {name: _present_checksum(folder, name) if times[name] <= written else None for name in times}
    return {"origin": origin, "checksums": checksums}


def _remove_abandoned(folder: Path, swapping: bool) -> None:
    """Remove what killed runs staged: those killed while `swapping`, or those killed before."""
    for staging in folder.glob(STAGING):
        if _is_swapping(staging) == swapping and not is_alive(staging):
            shutil.rmtree(staging, ignore_errors=True)


def read_summary(folder: Path) -> dict[str, Any]:
    """The `summary.json` of a finished run."""
    with locked(folder, shared=True):
        summary = _summary(folder)
    if not summary:
        raise InputError(f"{folder} holds no finished run: it has no {SUMMARY} from `crlflow run`.")
    if summary["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{folder} is from a newer crlflow (format {summary['format_version']}). Upgrade to read it."
        )
    return summary


def _summary(folder: Path) -> dict[str, Any]:
    """Empty unless the folder has one of ours."""
    summary = read_object(folder / SUMMARY)
    return summary if {"format_version", "stages"} <= summary.keys() else {}
