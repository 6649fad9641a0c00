"""The words in which a job and whatever runs it speak: tasks, their outcomes, and who hears of them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from crlflow.data.cache.digests import Input

Value = TypeVar("Value")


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
