"""Running a job's tasks: in this process or on the right worker of a cluster, as a Prefect flow or not."""

import os
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from crl_core import progress
from crl_core.errors import InputError
from crl_core.neural.training import NOT_ON_MPS
from crlflow import keys
from crlflow.data.cache.leases import lease
from crlflow.execution.history.server import server
from crlflow.execution.history.tracking import run_flow
from crlflow.execution.work import Outcome, Submit, Task, Watcher, Work
from crlflow.execution.worker import SAME_INSTALLATION, Common, perform
from crlflow.settings.running import Running, usable_cores
from crlflow.tasks.parallel import GPU, spreading

if TYPE_CHECKING:
    from crlflow.execution.cluster import Cluster

Value = TypeVar("Value")

# Read now, because the user's own Dask cluster sets it to 1 in this process when it starts a worker.
_asked = os.environ.get("OMP_NUM_THREADS", "")
USER_THREADS = int(_asked) if _asked.isdecimal() else None
# The files through which the drivers of NVIDIA, AMD and Windows' Linux are reached.
DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
# About what our own server needs to start on a new history.
HEAD_START_SECONDS = 10
NO_GPU_WORKER = (
    f"needs a worker with a GPU, and there is none. Start one with `dask worker --resources {GPU}=1`, "
    "or with gpu-jobs in [slurm], or use --device auto."
)


class _Keeper(ExitStack):
    """Keeps one cluster open, for as long as it works and is the one that is asked for."""

    _kept: "tuple[object, Cluster] | None" = None

    def cluster(self, running: Running) -> "Cluster":
        from crlflow.execution.provisioning import open_cluster

        kind = running.scheduler or (running.slurm if running.slurm.wanted else running.local_workers)
        if not self._kept or self._kept[0] != kind or not self._kept[1].usable:
            self._kept = None
            self.close()
            self._kept = kind, self.enter_context(open_cluster(running))
        return self._kept[1]


_shared: ContextVar[_Keeper | None] = ContextVar("shared", default=None)


@contextmanager
def shared() -> Iterator[None]:
    """Run every job in the block on one cluster, which starts when the first task needs it.

    The workers are always processes, so that a job that crashes takes no other along.
    """
    with _Keeper() as keeper, ExitStack() as stack:
        stack.callback(_shared.reset, _shared.set(keeper))
        yield


def execute(
    flow: str,
    subject: str,
    body: Callable[[Submit], Value],
    running: Running,
    watcher: Watcher,
    processes: bool = False,
    early: Collection[str] = (),
) -> Value:
    """Call `body` with a way to submit tasks.

    Work runs on Dask's threads, which start at once, unless it asks for `processes`, or is tracked and has a
    number of workers. early: tasks that may run while our own server starts. `body` is then called twice.
    """
    slurm = running.slurm
    # Refused before any job waits in SLURM's queue.
    if _is_demanded(running.device) and slurm.wanted and not (slurm.gpu_jobs or running.scheduler):
        raise InputError(f"--device {running.device} {NO_GPU_WORKER}")
    with ExitStack() as stack:
        held = stack.enter_context(lease(running.cache))
        if not running.no_track:
            watcher.started("starting Prefect and Dask")
            found = stack.enter_context(server(running.cache))
        outer = _shared.get()
        keeper = outer or (stack.enter_context(_Keeper()) if _needs_cluster(running, processes) else None)

        @cache
        def runner() -> _Runner:
            made = (
                _ClusterRunner(running, watcher, keeper.cluster(running), held)
                if keeper
                else _Runner(running, watcher)
            )
            made.prepare()
            if running.device == "mps":
                watcher.noted(NOT_ON_MPS)
            return made

        def submit(name: str, work: Work) -> Outcome[Any]:
            watcher.started(name)
            outcome = work if isinstance(work, Outcome) else runner().run(name, work)
            watcher.finished(name, outcome)
            return outcome

        if not outer:
            # The workers start while the Prefect server does.
            runner()
        if running.no_track:
            return body(submit)
        later = submit if found.answered else _head_start(body, submit, early)
        return run_flow(flow, subject, lambda tracked: watcher.recorded(partial(body, tracked)), later)


class _Enough(Exception):
    """Ends a head start."""


def _head_start(body: Callable[[Submit], Any], submit: Submit, early: Collection[str]) -> Submit:
    """Do the first tasks now. The result gives their outcomes, or their error, when it is asked for them."""
    done: dict[str, Outcome[Any] | Exception] = {}
    deadline = time.monotonic() + HEAD_START_SECONDS

    def first(name: str, work: Work) -> Outcome[Any]:
        if name not in early or time.monotonic() > deadline:
            raise _Enough
        try:
            done[name] = outcome = submit(name, work)
        except Exception as error:
            done[name] = error
            raise _Enough from None
        return outcome

    def again(name: str, work: Work) -> Outcome[Any]:
        if isinstance(outcome := done.pop(name, None), Exception):
            raise outcome
        return outcome or submit(name, work)

    if early:
        # An error between tasks comes again, and is then recorded.
        with suppress(Exception):
            body(first)
    return again


def _needs_cluster(running: Running, processes: bool) -> bool:
    elsewhere = bool(running.scheduler) or running.slurm.wanted
    asked = bool(running.workers) and not running.no_track
    return elsewhere or asked or (processes and running.local_workers > 1)


class _Runner:
    """Runs tasks on this process's threads."""

    # A task takes every core, and limits the BLAS of the whole process, so the user's threads take turns.
    _turn = threading.Lock()

    def __init__(self, running: Running, watcher: Watcher) -> None:
        self.running, self.watcher = running, watcher
        self._said_cpu = False

    def prepare(self) -> None:
        """Raise now whatever would stop a later stage."""
        if _is_demanded(self.running.device):
            _try_device(self.running.device)

    def run(self, name: str, task: Task) -> Outcome[Any]:
        threads = (USER_THREADS or usable_cores()) if task.neural else 1
        with (
            self._turn,
            spreading(self.running.local_workers, threads),
            progress.listening(self.watcher.advanced),
        ):
            return self._on_this_machine(name, task)()

    def _on_this_machine(self, name: str, task: Task) -> Callable[[], Outcome[Any]]:
        if task.neural and not _has_gpu():
            self._say_cpu(name, "no CUDA GPU was found")
        return task.on(self.running.device)

    def _say_cpu(self, name: str, reason: str) -> None:
        if self.running.device == "auto" and not self._said_cpu:
            self._said_cpu = True
            self.watcher.noted(f"{name} and any later neural fit or sampling will use the CPU: {reason}.")


class _ClusterRunner(_Runner):
    """Runs tasks on a cluster's workers."""

    def __init__(self, running: Running, watcher: Watcher, cluster: "Cluster", lease: Path) -> None:
        super().__init__(running, watcher)
        self._cluster = cluster
        self._common = Common(lease, None if cluster.local else tuple(keys.installation().items()))
        cluster.listener = watcher.advanced

    def prepare(self) -> None:
        cluster, device = self._cluster, self.running.device
        if not cluster.local:
            if not cluster.workers():
                self.watcher.started("waiting for workers")
                cluster.await_workers()
            self._check_workers()
        if not _is_demanded(device):
            return
        if cluster.local or cluster.workers(gpu=True):
            cluster.run(f"--device {device}", partial(_try_device, device), gpu=not cluster.local)
        elif not cluster.expects(gpu=True):
            raise InputError(f"--device {device} {NO_GPU_WORKER}")

    def run(self, name: str, task: Task) -> Outcome[Any]:
        call, on_gpu = self._route(name, task)
        common, threads = replace(self._common, inputs=task.inputs), USER_THREADS if task.neural else 1
        return self._cluster.run(
            name, partial(perform, call, common, self._cluster.topic, on_gpu, threads), on_gpu
        )

    def _route(self, name: str, task: Task) -> tuple[Callable[[], Outcome[Any]], bool]:
        """The call with its device, and whether it needs a GPU worker. Workers may come and go in a run."""
        cluster, device = self._cluster, self.running.device
        if cluster.local:
            return self._on_this_machine(name, task), False
        if not task.neural or device == "cpu":
            return task.on("cpu"), False
        if _is_demanded(device) or cluster.workers(gpu=True) or cluster.expects(gpu=True):
            return task.on(device), True
        self._say_cpu(name, f"no worker has the resource {GPU}")
        return task.on("cpu"), False

    def _check_workers(self) -> None:
        """Each task is checked too, since a worker may join later."""
        client = self._cluster.client
        try:
            # The scheduler unpacks every task, so it too must be able to load one.
            self._cluster.ask(partial(client.run_on_scheduler, bool, self._common))
            answers = self._cluster.ask(partial(client.run, self._common.check, on_error="return"))
        except (ImportError, AttributeError) as error:
            answers = {self._cluster.name: error}
        for address, answer in answers.items():
            if isinstance(answer, InputError):
                raise answer
            # A worker that has just died is no obstacle.
            if answer is not None and not isinstance(answer, OSError):
                raise InputError(f"{address} cannot load this crlflow ({answer}). {SAME_INSTALLATION}")


def _is_demanded(device: str) -> bool:
    return device not in ("auto", "cpu")


def _has_gpu() -> bool:
    """Whether PyTorch is likely to find a GPU here. This chooses a message; PyTorch chooses the device."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    cpu_build = keys.library_versions()["torch"].endswith("+cpu")
    return not hidden and not cpu_build and any(Path(driver).exists() for driver in DRIVERS)


def _try_device(device: str) -> None:
    """Raise `InputError` unless PyTorch can compute on `device` in this process."""
    from crl_core.neural.descent import find_device

    find_device(device, basic=True)
