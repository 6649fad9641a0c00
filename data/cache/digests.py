"""Digests of inputs' content, remembered so that a rerun need not read them."""

import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash

from crl_core.errors import InputError
from crlflow.data.cache.folders import private_folder, write_whole
from crlflow.data.readers.input_files import check_exists, files_read, names_read, opening
from crlflow.data.readers.links import reached

# A file can change again within one tick of its disk's clock, leaving its times as they are. A tick is at
# most 2 s where times are whole seconds (FAT), and 10 ms elsewhere.
SETTLED_SECONDS = 2
FINE_TICK_SECONDS = 0.02
# A smaller file is read as quickly as its remembered digest.
REMEMBERED_BYTES = 2**20
DIGEST = re.compile(r"[0-9a-f]{32}")
PIECE_BYTES = 2**20


@dataclass(frozen=True)
class Input:
    """A user's file or folder, with the files that are read beside it, as it was when the run began."""

    path: Path
    cache: Path
    digests: tuple[str, ...]
    first_stamp: str

    @classmethod
    def of(cls, path: Path, cache: Path) -> "Input":
        check_exists(path)
        first = stamp(files_behind([path]))
        return cls(path, cache, content(path, cache), first)

    def stamp(self) -> str:
        return stamp(files_behind([self.path]))

    def confirm(self) -> None:
        """Raise unless the content is still the same. It is read only if the files look different."""
        if self.stamp() != self.first_stamp and Input.of(self.path, self.cache).digests != self.digests:
            raise self.changed()

    def changed(self) -> Exception:
        return changed(self.path)


def files_behind(paths: Iterable[Path]) -> list[Path]:
    """Every file that is read for these inputs."""
    with opening():
        parts = (part for path in paths for part in files_read(path))
        return list(dict.fromkeys(file for part in parts for file in reached(part).values()))


def content(path: Path, cache: Path) -> tuple[str, ...]:
    """The digests of an input and of the files that are read beside it."""
    with opening():
        return (*(digest(part, cache) for part in files_read(path)), *names_read(path))


def digest(path: Path, cache: Path) -> str:
    """The digest of the places and bytes of the files that are read for one file or folder."""
    check_exists(path)
    with opening():
        files = {name: file for name, file in reached(path).items() if file.exists()}
        before = stamp(files.values())
        _settle(files.values())
        digests = {file: _file_digest(file, cache) for file in set(files.values())}
    if stamp(files.values()) != before:
        raise changed(path)
    return _digest_of([(name, digests[file]) for name, file in files.items()])


def checksum(path: Path, without: int = 0) -> str:
    """The digest of a file's bytes, read now, but for the last `without` of them."""
    digest, size = xxhash.xxh3_128(), path.stat().st_size - without
    with path.open("rb") as file:
        for start in range(0, size, PIECE_BYTES):
            digest.update(file.read(min(PIECE_BYTES, size - start)))
    return digest.hexdigest()


def stamp(files: Iterable[Path]) -> str:
    """A mark that changes whenever one of the files is written, replaced or removed. Nothing is read."""
    marks = []
    for file in files:
        with suppress(FileNotFoundError):
            marks.append((str(file), _identity(file.stat())))
    return _digest_of(sorted(marks))


def changed(path: Path) -> InputError:
    return InputError(
        f"{path} changed while it was being analysed, and may still be being copied. "
        "Run again when it is at rest."
    )


def _settle(files: Iterable[Path]) -> None:
    """Wait out the tick in which the newest file was written, after which any change shows in its times."""
    newest = max((file.stat().st_ctime_ns for file in files), default=0)
    if time.time() - newest / 1e9 < SETTLED_SECONDS:
        time.sleep(FINE_TICK_SECONDS if newest % 10**9 else SETTLED_SECONDS)


def _file_digest(path: Path, cache: Path) -> str:
    status = path.stat()
    if status.st_size < REMEMBERED_BYTES:
        return checksum(path)
    memory = cache / "digests" / _digest_of((status.st_dev, *_identity(status)))
    with suppress(OSError, UnicodeDecodeError):
        if DIGEST.fullmatch(value := memory.read_text()):
            os.utime(memory)
            return value
    value = checksum(path)
    if _identity(path.stat()) == _identity(status):
        # A failure here costs only another read.
        with suppress(OSError):
            private_folder(cache)
            write_whole(private_folder(memory.parent) / memory.name, value.encode())
    return value


def _identity(status: os.stat_result) -> tuple[int, ...]:
    """What every host sees alike of a file on a shared disk, which leaves out the device."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _digest_of(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(value).encode())
