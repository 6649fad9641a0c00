"""What happens when a GPU runs out of memory: a smaller batch, and failing that a clear message.

Nothing here imports PyTorch, so the sampler can use it on NumPy arrays too.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from crl_core.errors import InputError

# PyTorch's allocator, the CUDA driver and cuBLAS raise different classes, so they are known by their words.
EXHAUSTED = ("out of memory", "ALLOC_FAILED")
# With less than a sixteenth of its batch a fit is no longer the one that was asked for.
MOST_HALVINGS = 4

_halvings: ContextVar[int] = ContextVar("halvings", default=0)


def batch_size(wanted: int) -> int:
    """The rows that a minibatch should draw: `wanted`, halved for each time that memory ran out."""
    return max(wanted >> _halvings.get(), min(wanted, 2))


@contextmanager
def explaining_memory() -> Iterator[None]:
    """Turn exhausted device memory into a message with its remedies. Also a decorator."""
    try:
        yield
    except RuntimeError as error:
        if not _exhausted(error):
            raise
        raise InputError(
            "The GPU ran out of memory. Stop other work on it, choose another with --device cuda:N, "
            "give fewer or smaller samples, or use --device cpu."
        ) from error


class Shrinking:
    """Runs the steps of one fit, and repeats with half the `batch_size` a step that runs out of memory."""

    def __init__(self, name: str) -> None:
        self.name, self.halvings = name, 0

    def attempt(self, step: Callable[[], None]) -> None:
        while True:
            token = _halvings.set(self.halvings)
            try:
                return step()
            except RuntimeError as error:
                if not _exhausted(error) or self.halvings == MOST_HALVINGS:
                    raise
            finally:
                _halvings.reset(token)
            self.halvings += 1
            warnings.warn(f"The GPU ran out of memory for {self.name}, so the batch is halved.", stacklevel=1)


def _exhausted(error: RuntimeError) -> bool:
    return any(words in str(error) for words in EXHAUSTED)
