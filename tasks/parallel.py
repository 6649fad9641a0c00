"""How a stage spreads its work over Dask."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Literal, TypeVar

from threadpoolctl import threadpool_limits

Item = TypeVar("Item")
Result = TypeVar("Result")

# A number of threads in this process, or the Dask cluster whose worker this process is.
Reach = int | Literal["cluster"]

_reach: ContextVar[Reach] = ContextVar("reach", default=1)


@contextmanager
def spreading(reach: Reach) -> Iterator[None]:
    """Let `fan_out` use `reach` inside the block.

    BLAS keeps to one thread, so that sums are taken in one order however many workers there are.
    """
    # Only libraries that are already loaded can be limited, and SciPy brings a BLAS of its own.
    import scipy.linalg  # noqa: F401

    token = _reach.set(reach)
    try:
        with threadpool_limits(1):
            yield
    finally:
        _reach.reset(token)


def fan_out(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """`[function(item) for item in items]`, in parallel. A fan-out inside an item runs serially."""
    calls = [partial(function, item) for item in items]
    reach = _reach.get()
    if reach == 1 or len(calls) < 2:
        return [call() for call in calls]
    if reach == "cluster":
        from distributed import worker_client

        # Unlike a plain client, this one gives up the task's slot while it waits, so it cannot deadlock.
        with worker_client() as client:
            return client.gather([client.submit(_on_worker, call, pure=False) for call in calls])
    import dask

    tasks = [dask.delayed(partial(_on_thread, call), pure=False)() for call in calls]
    return list(dask.compute(*tasks, scheduler="threads", num_workers=reach))


def _on_worker(call: Callable[[], Result]) -> Result:
    with spreading(1):
        return call()


def _on_thread(call: Callable[[], Result]) -> Result:
    token = _reach.set(1)
    try:
        return call()
    finally:
        _reach.reset(token)
