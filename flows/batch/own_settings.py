"""The settings file of one screen in a watched folder.

Whoever can drop a screen there can write one. So it says how its screen is read and analysed, and nothing
of where that happens, what is written or who is told.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from crl_core.errors import InputError
from crl_core.wording import listed
from crlflow.batch.jobs import PLACES, Batch, Job, folded
from crlflow.settings.job import Settings
from crlflow.settings.loading import holds_paths, merged

# Notepad adds the second ending.
ENDING = re.compile(r"(?i)\.toml(\.txt)?$")
INSIDE = "crlflow.toml"
BARRED = {*PLACES, "inputs"}
# Far more than all the settings take.
LARGEST_BYTES = 100_000


def files_of(screen: Path, name: str, beside: Iterable[Path]) -> list[Path]:
    """Those of the settings files `beside` a screen that bear its name, and those in its folder."""
    names = {folded(name), folded(screen.name)}
    inside = [screen / each for each in dict.fromkeys([INSIDE, f"{name}.toml"])] if screen.is_dir() else []
    named = [path for path in beside if folded(ENDING.sub("", path.name)) in names]
    return named + [path for path in inside if _is_there(path)]


def job_with(batch: Batch, name: str, screen: Path, files: Sequence[Path]) -> Job:
    """The screen's job, in which its own file wins over the batch's settings. A fault is its problem."""
    if not files:
        return batch.job(name, {"inputs": [screen]})
    names = [str(file.relative_to(batch.source)) for file in files]
    if len(files) > 1:
        return Job(name, (screen,), problem=f"{listed(names)} each hold its settings. Keep one.")
    try:
        job = batch.job(name, _read(files[0], batch.source) | {"inputs": [screen]})
    except (InputError, OSError) as error:
        job = Job(name, (screen,), problem=str(error))
    return replace(job, own_settings=names[0], problem=job.problem and f"{names[0]}: {job.problem}")


def named_in(files: Sequence[Path], folder: Path) -> Iterator[Path]:
    """The files that are read with a screen, also while another of its settings is wrong."""
    for file in files:
        with suppress(InputError, OSError):
            paths = _paths(_values(file))
            yield from (path for name, path in paths if name not in BARRED and _lies_in(path, folder))


def _is_there(path: Path) -> bool:
    """A folder that cannot be opened is left to fail as a screen."""
    try:
        return path.is_symlink() or path.exists()
    except OSError:
        return False


def _values(file: Path) -> dict[str, Any]:
    if not file.is_file() or file.stat().st_size > LARGEST_BYTES:
        raise InputError("It is not a small file of text. Replace it with the screen's settings.")
    return merged(Settings, {}, file)


def _paths(values: dict[str, Any]) -> Iterator[tuple[str, Path]]:
    for name, field in Settings.model_fields.items():
        if name in values and holds_paths(field.annotation):
            for path in values[name] if isinstance(values[name], list) else [values[name]]:
                if isinstance(path, Path):
                    yield name, path


def _read(file: Path, folder: Path) -> dict[str, Any]:
    values = _values(file)
    if barred := sorted(values.keys() & BARRED):
        raise InputError(
            f"A screen's own file cannot set {listed(barred)}. Leave that to the batch's settings file."
        )
    for name, path in _paths(values):
        if not _lies_in(path, folder):
            raise InputError(
                f"Its '{name}' lies outside the watched folder. Put that file beside the screen, or name it "
                "in the batch's settings file."
            )
    return values


def _lies_in(path: Path, folder: Path) -> bool:
    try:
        return folder.resolve() in path.resolve().parents
    except (RuntimeError, ValueError):  # A loop of links, or a NUL.
        return False
