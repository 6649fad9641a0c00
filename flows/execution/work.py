"""The words in which a job and whatever runs it speak: tasks, their outcomes, and who hears of them."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from rich.console import Console
from rich.status import Status
from rich.text import Text

from crlflow.data.cache.digests import Input

Value = TypeVar("Value")

# A log has no live line, and gets a lasting one this often.
LOG_SECONDS = 5


@dataclass(frozen=True)
class Outcome(Generic[Value]):
    """What a task gave, and whether it had to compute anything."""

    value: Value
    cached: bool
    seconds: float


@dataclass(frozen=True)
class Task:
    """A call, and what its worker must have.

    neural: it trains or samples, so it goes to a GPU if there is one, and is given the keyword `device`.
    inputs: the user's files that it reads.
    """

    call: Callable[..., Outcome[Any]]
    neural: bool = False
    inputs: tuple[Input, ...] = ()

    def on(self, device: str) -> Callable[[], Outcome[Any]]:
        return partial(self.call, device=device) if self.neural else self.call


# An outcome is work that was done before, and needs no worker.
Work = Task | Outcome[Any]
# Runs a named piece of work and waits for it.
Submit = Callable[[str, Work], Outcome[Any]]


class Watcher:
    """Hears how a job is going. This one says nothing."""

    def started(self, name: str) -> None: ...

    def advanced(self, what: str, done: int, total: int) -> None: ...

    def noted(self, text: str) -> None: ...

    def finished(self, name: str, outcome: Outcome[Any]) -> None: ...

    def recorded(self, job: Callable[[], Value]) -> Value:
        """Do a tracked job, whose flow run is open for the length of this call."""
        return job()


class _Lines(Watcher):
    """Progress on the terminal: a live line while a task works, and a lasting one when it ends."""

    def __init__(self, status: Status) -> None:
        self._status = status
        self._name, self._logged = "", time.monotonic()

    def started(self, name: str) -> None:
        self._name, self._logged = name, time.monotonic()
        self._status.update(Text(name))
        if not self._status.console.is_terminal:
            self._status.console.print(Text(f"{name} ..."))

    def advanced(self, what: str, done: int, total: int) -> None:
        self._status.update(line := Text(f"{self._name}: {what} {done:,}/{total:,}"))
        if not self._status.console.is_terminal and time.monotonic() - self._logged > LOG_SECONDS:
            self._logged = time.monotonic()
            self._status.console.print(line, soft_wrap=True)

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
