"""What a cache holds, and removing it.

Users point --cache at folders with files of their own. So a thing counts as crlflow's only if its place, its
name and its content all say so, and a link never does.
"""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from crlflow.data.cache.digests import DIGEST
from crlflow.data.cache.leases import HOLDER, is_alive, locked
from crlflow.data.cache.store import MANIFEST, draft_lease, files_in
from crlflow.data.readers.input_files import read_object

KEY = DIGEST.pattern
# What only a killed run leaves behind. A draft goes before the lease that tells of its death.
LEFTOVERS = ("draft", "lease")
# A run without --out leaves its results in the cache, and their summary lists them.
SUMMARY = "summary.json"
# These files show whose a folder is, so they go last.
MARKS = ("zarr.json", MANIFEST, SUMMARY, HOLDER)


@dataclass(frozen=True)
class Entry:
    """One thing that can be removed by itself. `size` counts its `files`, and `used` is its last use."""

    kind: str
    path: Path
    files: tuple[Path, ...]
    size: int
    used: float


@dataclass(frozen=True)
class Pruned:
    """`spared` would have gone but for a live run, and `refused` but for the disk's permissions."""

    removed: list[Entry]
    spared: list[Entry]
    refused: list[Entry]
    left: int


def entries(cache: Path) -> list[Entry]:
    """Everything in the cache that is crlflow's, least recently used first."""
    found = []
    for kind, (folder, name, own_files) in KINDS.items():
        for path in _children(cache / folder, name):
            # A live run may remove or rename it at any moment.
            with suppress(FileNotFoundError, PermissionError):
                if (files := own_files(path)) is not None:
                    size = sum(file.lstat().st_size for file in files)
                    found.append(Entry(kind, path, tuple(files), size, path.stat().st_mtime))
    return sorted(found, key=lambda entry: entry.used)


def usage(cache: Path) -> Callable[[Entry], bool]:
    """A test of whether the runs that are alive now may need an entry.

    A run marks each thing before it uses it. So it can need only what was marked since it started.
    """
    starts = []
    for folder in cache.glob("leases/*.lease"):
        if is_alive(folder):
            with suppress(FileNotFoundError, NotADirectoryError):
                starts.append((folder / HOLDER).stat().st_mtime)

    def in_use(entry: Entry) -> bool:
        try:
            if entry.kind == "lease":
                return is_alive(entry.path)
            if entry.kind == "draft":
                return is_alive(draft_lease(entry.path))
            return any(entry.path.stat().st_mtime >= start for start in starts)
        except FileNotFoundError:
            return True

    return in_use


def prune(cache: Path, age: float | None = None, size: int | None = None, dry: bool = False) -> Pruned:
    """Remove leftovers, what was unused for `age` seconds, and the least recently used past `size` bytes."""
    ranks = {kind: rank for rank, kind in enumerate(LEFTOVERS)}
    found = sorted(entries(cache), key=lambda entry: ranks.get(entry.kind, len(ranks)))
    removed, spared, refused = list[Entry](), list[Entry](), list[Entry]()
    left, now = sum(entry.size for entry in found), time.time()
    for entry in found:
        unwanted = (age is not None and now - entry.used > age) or (size is not None and left > size)
        if not unwanted and entry.kind not in LEFTOVERS:
            continue
        try:
            gone = not usage(cache)(entry) if dry else remove(cache, entry)
        except PermissionError:
            refused.append(entry)
            continue
        if gone:
            removed.append(entry)
            left -= entry.size
        elif entry.kind not in LEFTOVERS:
            spared.append(entry)
    return Pruned(removed, spared, refused, left)


def remove(cache: Path, entry: Entry) -> bool:
    """Remove an entry's own files, and the folders that this empties, unless a live run may need it."""
    with locked(cache):
        if usage(cache)(entry):
            return False
        for file in sorted(entry.files, key=lambda file: file.parent == entry.path and file.name in MARKS):
            file.unlink(missing_ok=True)
        for folder, _, _ in os.walk(entry.path, topdown=False):
            with suppress(OSError):
                Path(folder).rmdir()
    return True


def _children(folder: Path, name: str) -> Iterator[Path]:
    if folder.is_dir() and not folder.is_symlink():
        yield from (
            path for path in folder.iterdir() if re.fullmatch(name, path.name) and not path.is_symlink()
        )


def _all_files(folder: Path) -> list[Path] | None:
    return list(files_in(folder).values()) if folder.is_dir() else None


def _store_files(store: Path) -> list[Path] | None:
    if listed := read_object(store / MANIFEST):
        return [file for name, file in files_in(store).items() if name in listed or name == MANIFEST]
    attributes = read_object(store / "zarr.json").get("attributes")
    is_ours = isinstance(attributes, dict) and {"format_version", "record"} <= attributes.keys()
    return _all_files(store) if is_ours else None


def _result_files(folder: Path) -> list[Path] | None:
    summary = read_object(folder / SUMMARY)
    if summary.get("key") != folder.name:
        return None
    return [file for name, file in files_in(folder).items() if name in summary.get("files", ())]


def _digest_files(memory: Path) -> list[Path] | None:
    own = memory.is_file() and memory.stat().st_size == len(memory.stem)
    return [memory] if own and DIGEST.fullmatch(memory.read_text("latin-1")) else None


# Each kind's folder, the pattern of its name, and which of its files are crlflow's: None if it is not ours.
KINDS: dict[str, tuple[str, str, Callable[[Path], list[Path] | None]]] = {
    "store": ("stores", rf"[a-z]+-{KEY}\.zarr", _store_files),
    "checkpoints": ("stores", rf"[a-z]+-{KEY}\.checkpoints", _all_files),
    "draft": ("stores", rf"[a-z]+-{KEY}\.draft-{KEY}", _all_files),
    "results": ("results", KEY, _result_files),
    "digest": ("digests", rf"{KEY}(\.{KEY})?", _digest_files),
    "lease": ("leases", rf"{KEY}\.lease", _all_files),
}
