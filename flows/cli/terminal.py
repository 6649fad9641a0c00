"""Progress on the terminal: a live line while a task works, and a lasting one when it ends."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.status import Status
from rich.text import Text

from crlflow.execution.work import Outcome, Watcher


class _Lines(Watcher):
    def __init__(self, status: Status) -> None:
        self._status = status
        self._name = ""

    def started(self, name: str) -> None:
        self._name = name
        self._status.update(Text(name))
        if not self._status.console.is_terminal:
            self._status.console.print(Text(f"{name} ..."))

    def advanced(self, what: str, done: int, total: int) -> None:
        self._status.update(Text(f"{self._name}: {what} {done:,}/{total:,}"))

    def noted(self, text: str) -> None:
        self._status.console.print(Text(text), soft_wrap=True)

    def finished(self, name: str, outcome: Outcome[Any]) -> None:
        took = "cached" if outcome.cached else f"{outcome.seconds:.1f} s"
        self._status.console.print(Text(f"{name:<12} {took:>8}", style="dim"))


@contextmanager
def watching() -> Iterator[Watcher]:
    """Show progress on standard error, which leaves standard output to the findings."""
    with Console(stderr=True).status("starting") as status:
        yield _Lines(status)
