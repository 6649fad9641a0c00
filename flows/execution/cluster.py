"""A Dask cluster as a run sees it: waiting on it never lasts for ever."""

import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from distributed import Client, Future, KilledWorker
from distributed.client import ClosedClientError

from crl_core.errors import InputError
from crl_core.progress import Listener
from crlflow.tasks.parallel import GPU

Value = TypeVar("Value")

POLL_SECONDS, CONNECT_SECONDS, CLOSE_SECONDS = 2, 15, 5
# Long enough for a worker that has died to be started again.
WORKERLESS_SECONDS = 30
# A busy scheduler answers within seconds. One behind a broken network never does.
ANSWER_SECONDS = 60


class Cluster:
    """Workers that somebody else started. Subclasses know more about theirs."""

    # Workers on this machine see the same files, source and GPU as this process.
    local = False
    # How many times `WORKERLESS_SECONDS` to wait for a worker.
    patience = 1

    def __init__(self, client: Client, name: str) -> None:
        self.client, self.name = client, name
        self.listener: Listener = lambda what, done, total: None
        self.topic = f"crlflow-progress-{uuid.uuid4().hex}"
        self._failed = False
        client.subscribe_topic(self.topic, lambda event: self.listener(*event[1]))

    @property
    def usable(self) -> bool:
        return not self._failed and self.client.status == "running"

    def workers(self, gpu: bool = False) -> list[str]:
        """The addresses of the workers that can work, or of those with a GPU."""
        found = self.ask(lambda: self.client.scheduler.identity(n_workers=-1))["workers"]
        able = {address: worker for address, worker in found.items() if not _is_stuck(worker)}
        return [
            address for address, worker in able.items() if not gpu or worker["resources"].get(GPU, 0) >= 1
        ]

    def expects(self, gpu: bool) -> bool:
        """Whether such a worker is on its way."""
        return False

    def evidence(self) -> str:
        """A sentence on where to learn why workers end."""
        return "Start some, or see in their logs why they ended or paused."

    def await_workers(self, gpu: bool = False) -> None:
        """Return as soon as there is a worker, and raise if none is there or on its way."""
        since, limit = time.monotonic(), self.patience * WORKERLESS_SECONDS
        while not self.workers(gpu):
            if time.monotonic() - since > limit:
                if not self.expects(gpu):
                    self._failed = True
                    raise ConnectionError(
                        f"{self.name} has had no {'GPU ' * gpu}worker for {limit} s. "
                        f"{self.evidence()} The same command goes on from the last finished stage."
                    )
                since = time.monotonic()
            time.sleep(POLL_SECONDS / 10)

    def run(self, name: str, call: Callable[[], Value], gpu: bool) -> Value:
        """Have a worker make the call. Dask repeats it, up to three times, if the worker dies."""
        try:
            future = self._submit(call, gpu)
        except ClosedClientError:
            raise self._lost() from None
        try:
            while True:
                try:
                    return future.result(timeout=POLL_SECONDS)
                except (OSError, CancelledError) as error:
                    if future.status == "error" and not isinstance(error, CancelledError):
                        future.result()
                    if not isinstance(error, TimeoutError):
                        raise self._lost() from None
                self.await_workers(gpu)
        except KilledWorker:
            raise ChildProcessError(
                f"Each worker that tried '{name}' died. The usual cause is too little memory: use fewer "
                f"workers, or give them more. {self.evidence()}"
            ) from None
        finally:
            future.release()

    def ask(self, question: Callable[[], Any]) -> Any:
        """The answer to a call that goes through the scheduler."""
        if self.client.status != "running":
            raise self._lost()
        try:
            return self.client.sync(question, callback_timeout=ANSWER_SECONDS)
        except OSError:
            raise self._lost() from None

    def _submit(self, call: Callable[[], Any], gpu: bool) -> Future:
        return self.client.submit(call, pure=False, resources={GPU: 1} if gpu else None)

    def _lost(self) -> ConnectionError:
        self._failed = True
        return ConnectionError(
            f"{self.name} stopped answering. The same command goes on from the last finished stage."
        )


class OwnCluster(Cluster):
    """Worker processes on this machine, which Dask starts again when they die."""

    local = True
    # A new process is on its way, but a machine that has just run out of memory is slow to start it.
    patience = 5

    def __init__(self, client: Client) -> None:
        super().__init__(client, "The local Dask cluster")
        self._anchor = client.submit(int, pure=False)

    def evidence(self) -> str:
        return "The system's log says whether it ended them."

    def _submit(self, call: Callable[[], Any], gpu: bool) -> Future:
        """Dask runs a task where its arguments lie, so one worker loads the stages' libraries for all.

        A task that named that worker instead would wait for ever once it died.
        """
        return self.client.submit(_beside, self._anchor, call, pure=False)


def _beside(anchor: object, call: Callable[[], Value]) -> Value:
    return call()


def _is_stuck(worker: dict[str, Any]) -> bool:
    """Dask pauses a worker that is near its memory limit. With no task running, it frees none."""
    return worker["status"] == "paused" and not worker["metrics"].get("task_counts", {}).get("executing")


class _Client(Client):
    """Unless it counts as closed, a client that failed tries for 30 s to close when it is collected."""

    def start(self, **options: Any) -> None:
        try:
            # Dask's own limit does not cover something that takes the call and then says nothing.
            super().start(callback_timeout=CONNECT_SECONDS, **options)
        except BaseException:
            self.status = "closed"
            raise


@contextmanager
def connected(target: Any) -> Iterator[Client]:
    """A client of the scheduler at an address, or of a cluster object."""
    try:
        client = _Client(target, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        reason = f"no answer in {CONNECT_SECONDS} s" if isinstance(error, TimeoutError) else error
        raise InputError(
            f"Cannot reach a Dask scheduler at {target} ({reason}). Correct --scheduler, or leave it out."
        ) from None
    try:
        yield client
    finally:
        with suppress(OSError):
            client.close(timeout=CLOSE_SECONDS)
        client.status = "closed"
