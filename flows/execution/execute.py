"""Running a job's tasks: in this process or on a Dask cluster, and either way as a Prefect flow or not."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from crlflow.data.cache.leases import lease
from crlflow.execution.history.server import server
from crlflow.execution.history.tracking import run_flow
from crlflow.execution.runners import ClusterRunner, Runner, check_jobs_have_device
from crlflow.execution.work import Outcome, Submit, Watcher, Work
from crlflow.settings.running import Running

if TYPE_CHECKING:
    from crlflow.execution.cluster import Cluster

Value = TypeVar("Value")


class _Keeper:
    """Keeps one cluster open, for as long as it works and is the one that is asked for."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack.enter_context(ExitStack())
        self._kept: tuple[object, Cluster] | None = None

    def cluster(self, running: Running) -> "Cluster":
        from crlflow.execution.provisioning import open_cluster

        kind = running.scheduler or (running.slurm if running.slurm.wanted else running.local_workers)
        if not self._kept or self._kept[0] != kind or not self._kept[1].usable:
            self._kept = None
            self._stack.close()
            self._kept = kind, self._stack.enter_context(open_cluster(running))
        return self._kept[1]


_shared: ContextVar[_Keeper | None] = ContextVar("shared", default=None)


@contextmanager
def shared() -> Iterator[None]:
    """Run every job in the block on one cluster, which starts when the first task needs it.

    The workers are always processes, so that a job that crashes takes no other along.
    """
    with ExitStack() as stack:
        stack.callback(_shared.reset, _shared.set(_Keeper(stack)))
        yield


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
    check_jobs_have_device(running)
    with ExitStack() as stack:
        held = stack.enter_context(lease(running.cache))
        if not running.no_track:
            watcher.started("starting Prefect and Dask")
            stack.enter_context(server(running.cache))
        outer = _shared.get()
        keeper = outer or (_Keeper(stack) if _needs_cluster(running, processes) else None)

        @cache
        def runner() -> Runner:
            made = (
                ClusterRunner(running, watcher, keeper.cluster(running), held)
                if keeper
                else Runner(running, watcher)
            )
            made.prepare()
            return made

        def submit(name: str, work: Work) -> Outcome[Any]:
            return work if isinstance(work, Outcome) else runner().run(name, work)

        def watched(submit: Submit) -> Value:
            return body(_announcing(submit, watcher))

        if not outer:
            # The workers start while the Prefect server does.
            runner()
        return watched(submit) if running.no_track else run_flow(flow, subject, watched, submit)


def _needs_cluster(running: Running, processes: bool) -> bool:
    elsewhere = bool(running.scheduler) or running.slurm.wanted
    return elsewhere or not running.no_track or (processes and running.local_workers > 1)


def _announcing(submit: Submit, watcher: Watcher) -> Submit:
    def announce(name: str, work: Work) -> Outcome[Any]:
        watcher.started(name)
        outcome = submit(name, work)
        watcher.finished(name, outcome)
        return outcome

    return announce
