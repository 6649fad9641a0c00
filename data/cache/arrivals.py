"""Whether a user's files have arrived whole.

A table or a folder that is half copied can be read as a smaller one, so the copying itself must be seen.
"""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from crl_core.errors import InputError
from crlflow.data.cache.digests import changed, files_behind, stamp
from crlflow.data.readers.input_files import HDF5, NUMPY, PARQUET, TEXT, check_exists

# A copy that has paused this long is not told from a finished one. Most runs take longer anyway.
QUIET_SECONDS = 3
# Copies between disks and over networks go in multiples of a memory page.
COPIED_BLOCK = 4096
# These say how long they are, so their readers refuse a part of one.
KNOW_THEIR_END = (*HDF5, *PARQUET, *NUMPY, ".gz")
LINES = (*TEXT, ".mtx", ".gmt")
# Holds the last rows of a table of labels. The reader of wider tables counts every row's fields itself.
TAIL_BYTES, TAIL_LINES = 2**16, 10


@dataclass(frozen=True)
class Arrival:
    """Inputs that nothing showed to be incomplete when the work on them began."""

    paths: Sequence[Path]
    stamps: list[str]

    @classmethod
    def of(cls, paths: Sequence[Path]) -> "Arrival":
        """Refuses files that are being written, or at which a copy broke off."""
        for path in paths:
            check_exists(path)
        arrival, files = cls(paths, _stamps(paths)), files_behind(paths)
        if found := writer(files):
            raise InputError(
                f"{found[0]} has {found[1]} open for writing, so it may still be being copied. Run again "
                "when it is closed."
            )
        if cut := next(filter(_breaks_off, files), None):
            raise InputError(
                f"{cut} breaks off within a line, so it is truncated or still being copied. Copy it again. "
                "If it is whole, end its last line with a line break."
            )
        return arrival

    def confirm(self, same_content: Callable[[], bool] = lambda: False) -> None:
        """Raise if a copy has gone on since. `same_content` is asked only if a file was touched."""
        _await_quiet(files_behind(self.paths))
        pairs = zip(self.paths, self.stamps, _stamps(self.paths), strict=True)
        if (touched := [path for path, then, now in pairs if then != now]) and not same_content():
            raise changed(touched[0])


def writer(files: Iterable[Path]) -> tuple[str, str] | None:
    """A program on this machine that holds one of the files open for writing, and that file."""
    import psutil

    wanted, this = {str(file.resolve()) for file in files}, psutil.Process()
    callers = {process.pid for process in (this, *this.parents())}
    for process in psutil.process_iter(["name", "open_files"]):
        # Python keeps a temporary file open in both directions while it hands us its name.
        harmless = ("r", "r+") if process.pid in callers else ("r",)
        for file in process.info["open_files"] or ():
            # Only Linux tells the mode.
            if file.path in wanted and getattr(file, "mode", "r") not in harmless:
                return f"{process.info['name']} (process {process.pid})", file.path
    return None


def _stamps(paths: Iterable[Path]) -> list[str]:
    return [stamp(files_behind([path])) for path in paths]


def _await_quiet(files: Iterable[Path]) -> None:
    """Give a copy that has only paused the time to go on, and so to be noticed."""
    doubtful = (file for file in files if file.suffix.lower() not in KNOW_THEIR_END and file.exists())
    age = time.time() - max((file.stat().st_ctime for file in doubtful), default=0)
    time.sleep(min(max(QUIET_SECONDS - age, 0), QUIET_SECONDS))


def open_end(file: Path) -> list[bytes]:
    """The last lines of a text file that does not end with a line break, and nothing for any other file."""
    if file.suffix.lower() not in LINES or not os.access(file, os.R_OK) or not file.is_file():
        return []
    with file.open("rb") as stream:
        start = stream.seek(max(file.stat().st_size - TAIL_BYTES, 0))
        tail = stream.read()
    lines = [] if tail.endswith((b"\n", b"\r")) else list(filter(None, tail.splitlines()))
    return lines[bool(start) :][-TAIL_LINES:] or lines


def _breaks_off(file: Path) -> bool:
    """Editors leave out the last line break too, but not at a block's end or before a row's last field."""
    if not (lines := open_end(file)):
        return False
    is_table = file.suffix.lower() in TEXT
    return file.stat().st_size % COPIED_BLOCK == 0 or (is_table and _lacks_fields(file, lines))


def _lacks_fields(table: Path, lines: list[bytes]) -> bool:
    """Whether the last line has fewer fields than the rows before it, which agree."""
    from crlflow.data.readers.tables import find_delimiter

    *rows, last = lines
    if len(rows) < 2 or not last.strip() or last.startswith(b"#"):
        return False
    try:
        delimiter = find_delimiter(table).encode()
    except InputError:  # Its reader says why, if it is no mere note beside pictures.
        return False
    *widths, short = (b"".join(line.split(b'"')[::2]).count(delimiter) for line in lines)
    return short < min(widths) == max(widths)
