"""Writing a user's output so that a failure leaves what was there before."""

import json
import os
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from crl_core.errors import InputError
from crlflow.data.disks import OUT_REMEDY, explaining_space
from crlflow.data.leases import holding, is_alive

if TYPE_CHECKING:
    from anndata import AnnData

FORMAT_VERSION = 1
SUMMARY = "summary.json"
RESULT_FILES = (
    "report.html",
    "perturbations.csv",
    "genes.csv",
    "programs.csv",
    "edges.csv",
    "graph.graphml",
    "cells.h5ad",
    "pairs.csv",
    "evaluation.csv",
    "interactions.csv",
    "checks.csv",
    "enrichment.csv",
    "cell-eval-measured.h5ad",
    "cell-eval-predicted.h5ad",
    "model.zarr.zip",
    "climb.zarr.zip",
    SUMMARY,
)
# New results wait in a folder of this name. While they are swapped in, a file in it lists old and new.
STAGING = ".crlflow-" + "[0-9a-f]" * 32
SWAPPING = "swapping.json"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` if the block succeeds."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file.")
    _make_folder(path.parent)
    draft = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        with explaining_space(path.parent, OUT_REMEDY):
            yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_h5ad(data: "AnnData", path: Path) -> None:
    """Write `data`, and leave it as it is."""
    import anndata

    with replacing(path) as draft, anndata.settings.override(allow_write_nullable_strings=True):
        data.write_h5ad(draft, convert_strings_to_categoricals=False)


def check_destination(folder: Path, inputs: Collection[Path]) -> None:
    """Refuse, before any work, a folder in which results would replace something that is not a result."""
    check_writable(folder, "--out")
    for path in inputs:
        if folder.resolve().is_relative_to(path.resolve()):
            raise InputError(
                f"{folder} is inside the input {path}, which is never changed. Choose another --out."
            )
        if path.resolve() in [(folder / name).resolve() for name in RESULT_FILES]:
            raise InputError(f"The results would replace the input {path}. Move it, or choose another --out.")
    clashes = [name for name in RESULT_FILES if (folder / name).exists()]
    if clashes and not _published(folder):
        raise InputError(
            f"{folder} holds {', '.join(clashes)}, which crlflow did not write and would replace. "
            "Choose another --out."
        )


def publish(
    folder: Path,
    sources: Iterable[Path],
    summary: Mapping[str, Any],
    guard: AbstractContextManager[None] | None = None,
) -> None:
    """Copy the files into `folder` beside the old results, then swap them in. Other files there stay.

    `sources` are listed and copied inside `guard`, which can still stop the swap by raising.
    """
    staging = folder / f".crlflow-{uuid.uuid4().hex}"
    try:
        with explaining_space(folder, OUT_REMEDY):
            _make_folder(folder)
            with holding(staging):
                _remove_abandoned(folder, swapping=False)
                with guard or nullcontext():
                    for source in sources:
                        shutil.copyfile(source, staging / source.name)
                names = [name for name in RESULT_FILES if (staging / name).exists() or name == SUMMARY]
                content = {"format_version": FORMAT_VERSION, **summary, "files": names}
                (staging / SUMMARY).write_text(json.dumps(content, indent=2, allow_nan=False) + "\n")
                _swap(staging, folder, names)
        _remove_abandoned(folder, swapping=True)
    finally:
        if not _is_swapping(staging):
            shutil.rmtree(staging, ignore_errors=True)


def _swap(staging: Path, folder: Path, names: list[str]) -> None:
    """The summary leaves first and comes last, so a mixture of two runs never passes for a finished one."""
    before = _published(folder)
    (staging / SWAPPING).write_text(json.dumps([*before, *names]))
    (folder / SUMMARY).unlink(missing_ok=True)
    for name in RESULT_FILES:
        if name in names:
            (staging / name).replace(folder / name)
        elif name in before:
            (folder / name).unlink(missing_ok=True)
    (staging / SWAPPING).unlink()


def _is_swapping(staging: Path) -> bool:
    return (staging / SWAPPING).exists()


def _published(folder: Path) -> set[str]:
    """The files in `folder` that are crlflow's: a finished run's, and those of a swap that was cut short."""
    summary = _summary(folder)
    names = {SUMMARY, *summary.get("files", [])} if summary else set()
    for listing in folder.glob(f"{STAGING}/{SWAPPING}"):
        with suppress(FileNotFoundError, ValueError):
            names.update(json.loads(listing.read_bytes()))
    return names


def _remove_abandoned(folder: Path, swapping: bool) -> None:
    """Remove what killed runs staged: those killed while `swapping`, or those killed before."""
    for staging in folder.glob(STAGING):
        if _is_swapping(staging) == swapping and not is_alive(staging):
            shutil.rmtree(staging, ignore_errors=True)


def read_summary(folder: Path) -> dict[str, Any]:
    """The `summary.json` of a finished run."""
    summary = _summary(folder)
    if summary is None:
        raise InputError(f"{folder} holds no finished run: it has no {SUMMARY} from `crlflow run`.")
    if summary["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{folder} is from a newer crlflow (format {summary['format_version']}). Upgrade to read it."
        )
    return summary


def _summary(folder: Path) -> dict[str, Any] | None:
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
    except (OSError, ValueError):
        return None
    return summary if isinstance(summary, dict) and {"format_version", "stages"} <= summary.keys() else None


def check_writable(folder: Path, flag: str) -> None:
    """Refuse a folder that could not be created or written to."""
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise InputError(f"{existing} is a file, where a folder is needed. Choose another {flag}.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"You may not write to {existing}. Choose another {flag}.")


def _make_folder(folder: Path) -> None:
    check_writable(folder, "--out")
    folder.mkdir(parents=True, exist_ok=True)
