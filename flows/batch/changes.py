"""Whether a screen has changed since the last batch, and whether it is still changing."""

import json
import time
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import xxhash

from crlflow.analysis import named_files
from crlflow.data import digests
from crlflow.data.companions import files_read
from crlflow.settings.job import Settings
from crlflow.settings.running import Running

# Where a job runs does not change its results.
PLACES = (Running.model_fields.keys() - {"seed"}) | {"out"}


def stamp(settings: Settings) -> str:
    """Changes when the settings or the version do, or a file is touched. It reads no file."""
    return _hash(settings, digests.stamp(_files(_read(settings))))


def fingerprint(settings: Settings) -> str:
    """Like `stamp`, but from the files' content."""
    return _hash(settings, [digests.digest(path, settings.cache) for path in _read(settings)])


def quiet_seconds(settings: Settings) -> float:
    """The time since anything in the inputs changed, also what is not read: a copy may end with a companion.

    Copying programs set a file's modification time to the original's, but cannot set its change time.
    """
    files = _files([*named_files(settings), *_read(settings)])
    newest = max((file.stat().st_ctime for file in files), default=0)
    return time.time() - newest


def writer(settings: Settings) -> str | None:
    """A program on this machine that holds one of the files open for writing, as a stalled copy does."""
    files = {str(file.resolve()) for file in _files(_read(settings))}
    for process in psutil.process_iter(["name", "open_files"]):
        for file in process.info["open_files"] or ():
            # Only Linux tells the mode.
            if file.path in files and getattr(file, "mode", "r") != "r":
                return f"{process.info['name']} (process {process.pid})"
    return None


def _read(settings: Settings) -> list[Path]:
    return [file for path in named_files(settings) for file in files_read(path)]


def _files(paths: Iterable[Path]) -> set[Path]:
    """The files at or under `paths`."""
    found = (file for path in set(paths) for file in (path.rglob("*") if path.is_dir() else [path]))
    return {file for file in found if file.is_file()}


def _hash(settings: Settings, files: Any) -> str:
    chosen = settings.model_dump(mode="json", exclude=PLACES)
    return xxhash.xxh3_64_hexdigest(json.dumps([metadata.version("crlflow"), chosen, files]).encode())
