"""Running a job's tasks: in this process, on a Dask cluster, or as a Prefect flow on one."""

import sys
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.machinery import ModuleSpec
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from crl_core import progress
from crl_core.errors import InputError
from crlflow.settings.running import Running

if TYPE_CHECKING:
    from distributed import Client

Value = TypeVar("Value")

CONNECT_SECONDS = 15
# Workers send progress through the scheduler, which should not hear of every step.
PROGRESS_INTERVAL_SECONDS = 0.5
# Ctrl-C reaches every process of the terminal. Only the main one should answer, by closing the others.
IGNORE_INTERRUPTS = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)"


@dataclass(frozen=True)
class Outcome(Generic[Value]):
    """What a task gave, and whether it had to compute anything."""

    value: Value
    cached: bool
    seconds: float


Work = Callable[[], Outcome[Any]]
# Runs a named piece of work as one task and waits for it.
Submit = Callable[[str, Work], Outcome[Any]]


class Watcher:
    """Hears how a job is going. This one says nothing."""

    def started(self, name: str) -> None: ...

    def advanced(self, what: str, done: int, total: int) -> None: ...

    def finished(self, name: str, outcome: Outcome[Any]) -> None: ...


def execute(
    flow: str,
    subject: str,
    body: Callable[[Submit], Value],
    running: Running,
    watcher: Watcher,
    processes: bool = False,
) -> Value:
    """Call `body` with a way to submit tasks.

    Untracked work runs on Dask's threads, which start at once, unless it asks for `processes`.
    """

    def watched(submit: Submit) -> Value:
        def announce(name: str, work: Work) -> Outcome[Any]:
            watcher.started(name)
            outcome = submit(name, work)
            watcher.finished(name, outcome)
            return outcome

        return body(announce)

    if running.no_track and not running.scheduler and not (processes and running.local_workers > 1):
        return watched(lambda name, work: _here(work, running.local_workers, watcher))
    topic = f"crlflow-progress-{uuid.uuid4().hex}"
    if running.no_track:
        with _cluster(running, topic, watcher) as client:
            return watched(lambda name, work: client.submit(_on_worker, work, topic, pure=False).result())
    from crlflow import tracking

    watcher.started("starting Prefect and Dask")
    with tracking.server(running.cache), _cluster(running, topic, watcher) as client:
        return tracking.run_flow(flow, subject, watched, partial(_on_worker, topic=topic), client)


def _here(work: Work, threads: int, watcher: Watcher) -> Outcome[Any]:
    from crlflow.tasks.parallel import spreading

    with spreading(threads), progress.listening(watcher.advanced):
        return work()


def _on_worker(work: Work, topic: str) -> Outcome[Any]:
    from distributed import get_worker

    from crlflow.tasks.parallel import spreading

    worker, last = get_worker(), 0.0

    def send(what: str, done: int, total: int) -> None:
        nonlocal last
        if time.monotonic() - last > PROGRESS_INTERVAL_SECONDS:
            last = time.monotonic()
            worker.log_event(topic, [what, int(done), int(total)])

    with spreading("cluster"), progress.listening(send), warnings.catch_warnings(action="ignore"):
        return work()


@contextmanager
def _cluster(running: Running, topic: str, watcher: Watcher) -> Iterator["Client"]:
    import dask

    with ExitStack() as stack:
        stack.enter_context(dask.config.set({"logging": {"distributed": "critical"}}))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(_script_hidden())
        from distributed import Client, LocalCluster

        target = running.scheduler or stack.enter_context(
            LocalCluster(
                n_workers=running.local_workers,
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
                scheduler_kwargs={"dashboard": False},
                memory_limit=0,
                preload=[IGNORE_INTERRUPTS],
            )
        )
        try:
            client = stack.enter_context(Client(target, timeout=CONNECT_SECONDS, set_as_default=False))
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot reach a Dask scheduler at {target}: {error}") from None
        client.subscribe_topic(topic, lambda event: watcher.advanced(*event[1]))
        yield client


@contextmanager
def _script_hidden() -> Iterator[None]:
    """Keep new worker processes from running the user's script again, which they would do to import it."""
    script = sys.modules["__main__"]
    before, script.__spec__ = getattr(script, "__spec__", None), ModuleSpec("__main__", None)
    try:
        yield
    finally:
        script.__spec__ = before
