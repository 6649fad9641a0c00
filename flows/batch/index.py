"""A batch's index: a page for people, and its twin for programs and for the next batch."""

import json
from collections import Counter
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from crl_core.errors import InputError
from crlflow.data.results.ownership import REMEDY, Target, replacing

FORMAT_VERSION = 1
PAGE, TWIN = INDEX_FILES = ("index.html", "index.json")
OUTCOMES = "a batch's outcomes"

Status = Literal["done", "failed", "waiting", "running", "pending", "kept"]
# Enough for a screen that a schedule has tried for years.
KEPT_FAILURES = 20


class Failure(BaseModel):
    """When a screen first failed in some way, and when it next succeeded."""

    model_config = ConfigDict(frozen=True)

    time: datetime
    message: str
    mended: datetime | None = None


class Entry(BaseModel):
    """One screen's outcome."""

    model_config = ConfigDict(frozen=True)

    name: str
    inputs: list[str]
    status: Status
    message: str = ""
    # Whether this batch reached the outcome, and did not inherit it.
    new: bool = True
    time: datetime | None = None
    seconds: float | None = None
    # Of the results in DIR/name, which stay there when a later attempt fails.
    key: str | None = None
    findings: dict[str, str] = {}
    warnings: list[str] = []
    # Of its settings with its files' times, and with their content, when the screen was last looked at.
    stamp: str | None = None
    fingerprint: str | None = None
    # Tries in a row that have not succeeded.
    attempts: int = 0
    own_settings: str | None = None
    # Oldest first. They stay when the screen is mended.
    failures: list[Failure] = []

    @property
    def is_failing(self) -> bool:
        """Whether it has failed and not succeeded since, though it may be waiting for another try."""
        return self.status != "kept" and bool(self.failures) and not self.failures[-1].mended

    @property
    def outcome(self) -> str:
        return "unchanged" if self.status == "done" and not self.new else self.status

    @property
    def remark(self) -> str:
        """The error, or else the first finding."""
        return self.message or next(iter(self.findings.values()), "")

    def changed(self, **fields: Any) -> "Entry":
        return self.model_copy(update=fields)

    def failed(self, message: str, shown: Callable[[str], str] = str, **fields: Any) -> "Entry":
        """`shown` gives a message as the index keeps it."""
        is_known = self.is_failing and shown(self.failures[-1].message) == shown(message)
        failures = self.failures if is_known else [*self.failures, Failure(time=now(), message=message)]
        return self.changed(status="failed", message=message, failures=failures[-KEPT_FAILURES:], **fields)

    def succeeded(self, **fields: Any) -> "Entry":
        failures = [each.model_copy(update={"mended": each.mended or now()}) for each in self.failures]
        return self.changed(status="done", message="", attempts=0, failures=failures, **fields)


class Index(BaseModel):
    format_version: int = FORMAT_VERSION
    source: str
    updated: datetime
    screens: list[Entry]
    passed_over: dict[str, str] = {}
    # Those of them that look like screens.
    unreadable: list[str] = []

    @property
    def succeeded(self) -> bool:
        return not self.unreadable and all(entry.status in ("done", "kept") for entry in self.screens)

    @property
    def faults(self) -> dict[str, str]:
        """Each screen that has failed or cannot be read, with the reason."""
        failing = {entry.name: entry.failures[-1].message for entry in self.screens if entry.is_failing}
        return failing | {name: self.passed_over[name] for name in self.unreadable}

    @property
    def tally(self) -> str:
        counts = Counter(entry.outcome for entry in self.screens) + Counter(unreadable=len(self.unreadable))
        return ", ".join(f"{count:,} {outcome}" for outcome, count in counts.items()) or "no screens"

    def shareable(self, shown: Callable[[str], str]) -> "Index":
        """With each input's path from the batch's own folder, or else its name, and each message `shown`."""
        source = Path(self.source)
        home = source if source.is_dir() else source.parent

        def name(path: Path) -> str:
            if home in path.parents:
                return str(path.relative_to(home))
            return path.name if path.is_absolute() else str(path)

        screens = [
            entry.changed(
                inputs=[name(Path(path)) for path in entry.inputs],
                message=shown(entry.message),
                failures=[
                    each.model_copy(update={"message": shown(each.message)}) for each in entry.failures
                ],
            )
            for entry in self.screens
        ]
        return self.model_copy(update={"source": source.name, "screens": screens})


def now() -> datetime:
    return datetime.now().astimezone().replace(microsecond=0)


def read_entries(folder: Path, overwrite: bool) -> list[Entry]:
    """The last batch's entries, if there was one. An index that is not ours, or is edited, is refused."""
    if not any((folder / name).exists() for name in INDEX_FILES):
        return []
    try:
        content = json.loads((folder / TWIN).read_bytes())
        index = None if content["format_version"] > FORMAT_VERSION else Index(**content)
    except (FileNotFoundError, ValidationError, ValueError, KeyError, TypeError):
        if overwrite:
            return []
        raise InputError(
            f"{folder} holds an {PAGE} or {TWIN} that is not a batch's index, and would be replaced. {REMEDY}"
        ) from None
    if index is None:
        raise InputError(f"{folder / TWIN} is from a newer crlflow. Upgrade, or choose another --out.")
    # A page without a seal is still ours if it says just what its twin does.
    if (folder / PAGE).is_file() and (folder / PAGE).read_bytes() != _page(index):
        Target(folder / PAGE, OUTCOMES, overwrite=overwrite).check()
    return index.screens


def write_index(index: Index, folder: Path) -> None:
    """Replace the index, which `read_entries` has found to be ours."""
    with replacing(folder / TWIN) as draft:
        text = json.dumps(index.model_dump(), indent=2, default=datetime.isoformat) + "\n"
        draft.write_text(text, encoding="utf-8", errors="replace")
    with Target(folder / PAGE, OUTCOMES, overwrite=True).writing() as draft:
        draft.write_bytes(_page(index))


def _page(index: Index) -> bytes:
    from crlflow.data.results.writers import open_templates

    page = open_templates(Path(__file__).parent).get_template(PAGE).render(index=index)
    return page.encode(errors="replace")
