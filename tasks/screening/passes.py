"""What the passes over all cells share: when to use compiled loops, and how to cut a pass into tasks."""

import numpy as np

from crl_core.preprocessing.normalisation import Scale, uncapped

# Cells times genes from which the compiled loops save more time than loading them takes. It depends on the
# shape alone, so that every format of one screen gives the same digits.
COMPILED_FROM = 2**28
# Enough tasks to keep a few dozen workers busy, and few enough that each is worth sending.
MOST_TASKS = 64


def worth_compiling(shape: tuple[int, int], scale: Scale) -> bool:
    return scale != "continuous" and shape[0] * shape[1] >= COMPILED_FROM


def load_compiled() -> None:
    """Load Numba and the loops ahead of their use, by running one on a single value."""
    from crlflow.tasks.screening import kernels

    kernels.select(np.ones((1, 1), np.float32), np.zeros(1, int), uncapped("counts", 1), np.ones(1))


def spans(chunks: list[slice]) -> list[slice]:
    """The rows of each task: whole chunks, so that no two tasks write to one."""
    parts = np.array_split(np.arange(len(chunks)), min(len(chunks), MOST_TASKS))
    return [slice(chunks[part[0]].start, chunks[part[-1]].stop) for part in parts]
