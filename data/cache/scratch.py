"""Arrays in files without a name, which the system drops from memory when it needs the room."""

import os
import tempfile
from math import prod
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike


def on_disk(folder: Path, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Zeros. The file goes with the array, also if the process is killed."""
    with tempfile.TemporaryFile(dir=folder) as file:
        # A full disk is an error now, where it would be a crash at some later write.
        if reserve := getattr(os, "posix_fallocate", None):
            reserve(file.fileno(), 0, prod(shape) * np.dtype(dtype).itemsize)
        return np.asarray(np.memmap(file, dtype, "r+", shape=shape))
