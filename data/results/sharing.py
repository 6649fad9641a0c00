"""Results are passed around, so they say nothing of the machine. Its paths stay in the user's own folder."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs

from crlflow.data.cache.folders import private_folder, write_whole
from crlflow.data.readers.input_files import read_object
from crlflow.data.results.ownership import mark

# Places, and free text for the cluster, where tokens and accounts go. None of them can change a result.
PRIVATE_SETTINGS = {"out", "cache", "scheduler", "setup", "directives", "gpu_directives"}
PATH_SETTINGS = {"inputs", "labels", "mapping", "groups", "gene_sets"}
# A webhook's path is its key. That of a Prefect server, /api, is shorter.
SECRET_PATH = re.compile(r"""(https?://[^\s/]+)/[^\s'"]{8,}""")


def shareable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings, as JSON holds them, without the private ones and with files by their names alone."""

    def shown(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return shareable(value)
        if isinstance(value, list):
            return [shown(name, item) for item in value]
        return Path(value).name if value and name in PATH_SETTINGS else value

    return {name: shown(name, value) for name, value in settings.items() if name not in PRIVATE_SETTINGS}


def message_filter(paths: Iterable[Path]) -> Callable[[str], str]:
    """Cuts an error down to its first line, since logs may follow, and takes folders and secrets out of it.

    A folder with spaces in its name is recognised only if it is one of `paths`, or above one.
    """
    folders = {f"{folder}/" for path in paths for folder in (path, *path.parents) if " " in str(folder)}
    known = "".join(f"{re.escape(folder)}|" for folder in sorted(folders, key=len, reverse=True))
    private = re.compile(rf"""(?<![^\s'"(=])(?:{known}/(?=\S))(?:[^\s/]+/)*|(?<=://)[^\s/]*@""")
    return lambda text: SECRET_PATH.sub(r"\1/...", private.sub("", text.partition("\n")[0]))


def remember_paths(summary: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    """Note the paths that a run's summary leaves out. If that fails, the user is asked for them."""
    note, paths = _note(summary), {name: settings[name] for name in PATH_SETTINGS}
    with suppress(OSError, ValueError):
        write_whole(private_folder(note.parent) / note.name, json.dumps(paths).encode())


def recall_settings(summary: Mapping[str, Any]) -> dict[str, Any]:
    """A run's settings, with whole paths if this user ran it."""
    return summary["settings"] | read_object(_note(summary))


def _note(summary: Mapping[str, Any]) -> Path:
    return (
        platformdirs.user_state_path("crlflow") / "inputs" / mark(summary["key"], *summary.get("origin", ()))
    )
