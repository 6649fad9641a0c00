"""Whether a screen has changed since the last batch, and whether it is still changing."""

import json
import time
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

import xxhash

from crlflow.api.analysis import named_files
from crlflow.data.cache import digests
from crlflow.settings.job import Settings
from crlflow.settings.running import Running

# Where a job runs does not change its results.
PLACES = (Running.model_fields.keys() - {"seed"}) | {"out", "overwrite"}


def stamp(settings: Settings) -> str:
    """Changes when the settings or the version do, or a file is touched. It reads no values."""
    return _hash(settings, [digests.stamp(files_of(settings)), settings.overwrite])


def fingerprint(settings: Settings) -> str:
    """Like `stamp`, but from the files' content."""
    return _hash(settings, [digests.content(path, settings.cache) for path in named_files(settings)])


def quiet_seconds(settings: Settings) -> float:
    """The time since anything in the inputs changed, also what is not read: a copy may end with a companion.

    Copying programs set a file's modification time to the original's, but cannot set its change time.
    """
    files = _files([*named_files(settings), *files_of(settings)])
    newest = max((file.stat().st_ctime for file in files), default=0)
    return time.time() - newest


def files_of(settings: Settings) -> list[Path]:
    return digests.files_behind(named_files(settings))


def _files(paths: Iterable[Path]) -> set[Path]:
    """The files at or under `paths`."""
    found = (file for path in set(paths) for file in (path.rglob("*") if path.is_dir() else [path]))
    return {file for file in found if file.is_file()}


def _hash(settings: Settings, files: Any) -> str:
    chosen = settings.model_dump(mode="json", exclude=PLACES)
    return xxhash.xxh3_64_hexdigest(json.dumps([metadata.version("crlflow"), chosen, files]).encode())
