"""A batch's index: a page for people, and its twin for programs and for the next batch."""

import json
from collections import Counter
from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from crl_core.errors import InputError
from crlflow.data.outputs import replacing

FORMAT_VERSION = 1
PAGE, TWIN = INDEX_FILES = ("index.html", "index.json")

Status = Literal["done", "failed", "waiting", "running", "pending", "kept"]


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
    # What `crlflow.batch.changes` gave when the screen was last looked at.
    stamp: str | None = None
    fingerprint: str | None = None
    # Tries in a row that have not succeeded.
    attempts: int = 0

    @property
    def outcome(self) -> str:
        return "unchanged" if self.status == "done" and not self.new else self.status

    @property
    def remark(self) -> str:
        """The error, or else the first finding."""
        return self.message or next(iter(self.findings.values()), "")


class Index(BaseModel):
    format_version: int = FORMAT_VERSION
    source: str
    updated: datetime
    screens: list[Entry]
    passed_over: dict[str, str] = {}

    @property
    def succeeded(self) -> bool:
        return all(entry.status in ("done", "kept") for entry in self.screens)

    @property
    def tally(self) -> str:
        counts = Counter(entry.outcome for entry in self.screens)
        return ", ".join(f"{count:,} {outcome}" for outcome, count in counts.items()) or "no screens"


def now() -> datetime:
    return datetime.now().astimezone().replace(microsecond=0)


def printable(text: str) -> str:
    """A file's name need not be UTF-8, as when it comes from an old Windows share."""
    return text.encode(errors="replace").decode()


def read_entries(folder: Path) -> list[Entry]:
    """The last batch's entries, if there was one. An index that is not ours is refused, not replaced."""
    if not any((folder / name).exists() for name in INDEX_FILES):
        return []
    try:
        content = json.loads((folder / TWIN).read_bytes())
        newer = content["format_version"] > FORMAT_VERSION
        entries = [] if newer else Index(**content).screens
    except (FileNotFoundError, ValidationError, ValueError, KeyError, TypeError):
        raise InputError(
            f"{folder} holds an {PAGE} or {TWIN} that is not a batch's index, and would be replaced. "
            "Remove it, or choose another --out."
        ) from None
    if newer:
        raise InputError(f"{folder / TWIN} is from a newer crlflow. Upgrade, or choose another --out.")
    return entries


def write_index(index: Index, folder: Path) -> None:
    from crlflow.data.templates import open_templates

    templates = open_templates(Path(__file__).parent)
    texts = {
        TWIN: json.dumps(index.model_dump(), indent=2, default=datetime.isoformat) + "\n",
        PAGE: templates.get_template(PAGE).render(index=index),
    }
    for name, text in texts.items():
        with replacing(folder / name) as draft:
            draft.write_text(text, encoding="utf-8", errors="replace")
