"""Joining or starting the cluster that the settings ask for: an existing one, SLURM's, or a local one."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from typing import TYPE_CHECKING, Any

import dask

from crlflow.settings.running import Running

if TYPE_CHECKING:
    from crlflow.execution.cluster import Cluster

# Ctrl-C reaches every process of the terminal. Only the main one should answer, by closing the others.
IGNORE_INTERRUPTS = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)"
# Dask opens a port for status pages whatever it is told, by default on every interface.
STATUS_PAGE = "127.0.0.1:0"
# The cluster's key does not cover those pages, which show logs and tasks.
NO_PAGES: dict[str, list[str]] = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
}
# With Dask's own settings a waiting process takes 5% of a core to watch itself, and with these 0.6%.
RESTFUL = {
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.admin.tick.interval": "1s",
    "distributed.scheduler.work-stealing-interval": "1s",
    "distributed.worker.memory.monitor-interval": "5s",
    "distributed.worker.profile.enabled": False,
}


@contextmanager
def open_cluster(running: Running) -> Iterator["Cluster"]:
    """Whatever is started here is stopped when the block ends."""
    with ExitStack() as stack:
        # Faults reach the user as errors, so neither new workers nor this process need log them.
        stack.enter_context(dask.config.set({"logging": {"distributed": "critical"}}))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        from distributed.utils import silence_logging_cmgr

        from crlflow.execution.cluster import Cluster, OwnCluster, connected

        # Only now: undoing a setting made before that import would remove the defaults that it brings.
        stack.enter_context(dask.config.set(NO_PAGES))
        stack.enter_context(silence_logging_cmgr("critical"))
        if running.scheduler:
            client = stack.enter_context(connected(running.scheduler))
            yield Cluster(client, f"The Dask scheduler at {running.scheduler}")
        elif running.slurm.wanted:
            from crlflow.execution.slurm import submitted

            yield stack.enter_context(submitted(running.slurm, running.cache, STATUS_PAGE))
        else:
            yield OwnCluster(stack.enter_context(connected(_start_here(running.local_workers, stack))))


def _start_here(workers: int, stack: ExitStack) -> Any:
    from distributed import LocalCluster

    stack.enter_context(_script_hidden())
    stack.enter_context(dask.config.set(RESTFUL))
    # Dask tells glibc to return freed memory at once, so every temporary array is mapped anew.
    stack.enter_context(dask.config.set({"distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None}))
    cluster = LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        # Every user of the machine can reach loopback. This key is made now, and stays in memory.
        security=True,
        dashboard_address=STATUS_PAGE,
        scheduler_kwargs={"dashboard": False},
        memory_limit=0,
        silence_logs=logging.CRITICAL,
        preload=[IGNORE_INTERRUPTS],
    )
    return stack.enter_context(cluster)


@contextmanager
def _script_hidden() -> Iterator[None]:
    """Keep new worker processes from running the user's script again, which they would do to import it."""
    script = sys.modules["__main__"]
    before, script.__spec__ = getattr(script, "__spec__", None), ModuleSpec("__main__", None)
    try:
        yield
    finally:
        script.__spec__ = before
