"""One message for a full disk, whichever library met it."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

CACHE_REMEDY = (
    "Make room, as with `crlflow cache prune`, or choose another --cache. Finished stages are kept."
)
OUT_REMEDY = "Make room, or choose another --out. What was there before is unchanged."
# HDF5 and Arrow give the system's words without its number.
FULL = [os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


class DiskFull(OSError):
    """A write failed for lack of room. The message names the folder and the remedy."""


@contextmanager
def explaining_space(folder: Path, remedy: str) -> Iterator[None]:
    """Raise `DiskFull` for any error in the block that a lack of room led to."""
    try:
        yield
    except DiskFull:
        raise
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None:
            if reason := next((words for words in FULL if words in str(cause)), None):
                raise DiskFull(f"Cannot write to {folder}: {reason}. {remedy}") from error
            cause = cause.__context__
        raise
