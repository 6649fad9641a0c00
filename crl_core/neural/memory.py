"""A clear message for a GPU that runs out of memory.

Nothing here imports PyTorch, so the sampler can use it on NumPy arrays too.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from crl_core.errors import InputError

# PyTorch's allocator, the CUDA driver and cuBLAS raise different classes, so they are known by their words.
EXHAUSTED = ("out of memory", "ALLOC_FAILED")


@contextmanager
def explaining_memory() -> Iterator[None]:
    """Turn exhausted device memory into a message with its remedies. Also a decorator."""
    try:
        yield
    except RuntimeError as error:
        if not exhausted(error):
            raise
        raise InputError(
            "The GPU ran out of memory. Stop other work on it, choose another with --device cuda:N, "
            "give fewer or smaller samples, or use --device cpu."
        ) from error


def exhausted(error: RuntimeError) -> bool:
    """Whether the device ran out of memory."""
    return any(words in str(error) for words in EXHAUSTED)
