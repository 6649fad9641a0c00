"""A batch, and the job that it makes of each screen."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from crl_core.errors import InputError
from crlflow.batch.index import INDEX_FILES
from crlflow.settings.job import Settings
from crlflow.settings.loading import load, merged, overridden
from crlflow.settings.running import Running

# Someone who types the command has finished copying. A schedule cannot know, and networks stall.
BATCH_SETTLE_SECONDS, SCHEDULE_SETTLE_SECONDS = 1, 60
# Where a job runs does not change its results.
PLACES = (Running.model_fields.keys() - {"seed"}) | {"out", "overwrite"}
# What would hide a folder, or be taken for a path.
UNSAFE_NAME = re.compile(r"^\.|[/\\\x00-\x1f]")
LONGEST_NAME = 255


@dataclass(frozen=True)
class Job:
    """One screen. It has either settings, or a problem that keeps it from running."""

    name: str
    inputs: tuple[Path, ...]
    settings: Settings | None = None
    problem: str = ""
    # The file of its own settings, from the watched folder.
    own_settings: str | None = None
    # What a job with a problem was given, which may still say who is to hear of it.
    unchecked: Mapping[str, Any] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Batch:
    """A sheet or folder of screens, where their results go, and the settings that they share."""

    source: Path
    out: Path
    config: Path | None = None
    flags: Mapping[str, Any] = field(default_factory=dict)
    # How long a file must have been left alone to count as copied.
    settle: float = BATCH_SETTLE_SECONDS

    @cached_property
    def shared(self) -> Settings:
        """The settings that every screen starts from. Asking for them checks them."""
        return load(Settings, {**self.flags, "inputs": self.source, "out": self.out}, self.config)

    def refused(self, name: str, own: Mapping[str, Any], config: Path | None, problem: str) -> Job:
        unchecked = overridden(self.flags, own)
        with suppress(InputError, OSError):
            unchecked = merged(Settings, unchecked, config or self.config)
        return Job(name, tuple(own.get("inputs", ())), problem=problem, unchecked=unchecked)

    def job(self, name: str, own: Mapping[str, Any], config: Path | None = None) -> Job:
        """A screen whose `own` settings win over the flags, and those over the settings file."""
        inputs, values = tuple(own["inputs"]), overridden(self.flags, own)
        try:
            _check_name(name)
            return Job(name, inputs, load(Settings, values | {"out": self.out / name}, config or self.config))
        except InputError as error:
            return self.refused(name, own, config, str(error))


def without_clashes(jobs: Sequence[Job]) -> list[Job]:
    """Fail the screens that would share a folder, as names that differ only in case do on many disks."""
    uses = Counter(folded(job.name) for job in jobs)
    clash = "{} screens are called {!r}, letter case aside. Rename all but one."
    return [
        replace(job, settings=None, problem=clash.format(count, job.name))
        if job.name and (count := uses[folded(job.name)]) > 1
        else job
        for job in jobs
    ]


def folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _check_name(name: str) -> None:
    if not name:
        raise InputError("The screen has no name. Fill it in.")
    if UNSAFE_NAME.search(name) or len(name.encode(errors="replace")) > LONGEST_NAME:
        raise InputError(
            f"{name!r} cannot be the name of a folder of results. Use a name of up to {LONGEST_NAME} letters "
            "that has no slash and does not start with a dot."
        )
    if folded(name) in INDEX_FILES:
        raise InputError(f"The name {name!r} is taken by the batch's index. Choose another.")
