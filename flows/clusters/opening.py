"""The cluster that the settings ask for: an existing one, one from SLURM, or one on this machine."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.machinery import ModuleSpec
from typing import TYPE_CHECKING, Any

import dask

from crl_core.errors import InputError
from crlflow.settings.running import Running

if TYPE_CHECKING:
    from distributed import Client

    from crlflow.clusters.cluster import Cluster

CONNECT_SECONDS = 15
CLOSE_SECONDS = 5
# Ctrl-C reaches every process of the terminal. Only the main one should answer, by closing the others.
IGNORE_INTERRUPTS = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)"
# Dask serves a status page on every interface unless it is told where.
STATUS_PAGE = "127.0.0.1:0"


@contextmanager
def open_cluster(running: Running) -> Iterator["Cluster"]:
    """Whatever is started here is stopped when the block ends."""
    with ExitStack() as stack:
        # Faults reach the user as errors, so neither new workers nor this process need log them.
        stack.enter_context(dask.config.set({"logging": {"distributed": "critical"}}))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        from distributed.utils import silence_logging_cmgr

        from crlflow.clusters.cluster import Cluster, OwnCluster

        stack.enter_context(silence_logging_cmgr("critical"))
        if running.scheduler:
            yield Cluster(_connect(running.scheduler, stack), f"The Dask scheduler at {running.scheduler}")
        elif running.slurm.wanted:
            from crlflow.clusters.slurm import SlurmCluster, submitted

            jobs = stack.enter_context(submitted(running.slurm, running.cache, STATUS_PAGE))
            yield SlurmCluster(_connect(jobs.scheduler, stack), jobs)
        else:
            yield OwnCluster(
                _connect(_start_here(running.local_workers, stack), stack), "The local Dask cluster"
            )


def _start_here(workers: int, stack: ExitStack) -> Any:
    from distributed import LocalCluster

    stack.enter_context(_script_hidden())
    cluster = LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=STATUS_PAGE,
        scheduler_kwargs={"dashboard": False},
        memory_limit=0,
        preload=[IGNORE_INTERRUPTS],
    )
    return stack.enter_context(cluster)


def _connect(target: Any, stack: ExitStack) -> "Client":
    from distributed import Client

    try:
        client = Client(target, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"Cannot reach a Dask scheduler at {target} ({error}). Correct --scheduler, or leave it out."
        ) from None

    @stack.callback
    def close() -> None:
        # A scheduler that has stopped answering does not answer a farewell either.
        with suppress(OSError):
            client.close(timeout=CLOSE_SECONDS)

    return client


@contextmanager
def _script_hidden() -> Iterator[None]:
    """Keep new worker processes from running the user's script again, which they would do to import it."""
    script = sys.modules["__main__"]
    before, script.__spec__ = getattr(script, "__spec__", None), ModuleSpec("__main__", None)
    try:
        yield
    finally:
        script.__spec__ = before
