"""The stage cache: one immutable Zarr store for each result, which appears by atomic rename or not at all.

Zarr is imported only to read or write values, so asking what is cached stays quick.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import xxhash

from crlflow.data.cache.digests import Input, checksum, stamp
from crlflow.data.cache.folders import CACHE_REMEDY, explaining_space, private_folder, write_whole
from crlflow.data.cache.leases import is_alive, lease, lease_folder, locked
from crlflow.data.readers.input_files import read_object

if TYPE_CHECKING:
    from crlflow.data.cache.matrices import CellMatrix

FORMAT_VERSION = 1

Record = TypeVar("Record")
CHECKSUM_BYTES, PACKED_BYTES = 16, 2**20
# Each file's size, and each file's checksum. Zarr itself would read a lost chunk as zeros.
MANIFEST = "manifest.json"
CHECKSUMS = "checksums.json"
# Every stage reads this one's record, which has a row for each cell. So the last that was read is kept.
REMEMBERED = "ingest"
_remembered: dict[tuple["Ref", type], Any] = {}


@dataclass(frozen=True)
class Ref:
    """Where a stage's result is, or will be."""

    cache: Path
    stage: str
    key: str

    @property
    def path(self) -> Path:
        return self.cache / "stores" / f"{self.stage}-{self.key}.zarr"

    @property
    def files(self) -> Path:
        """The folder of finished files that this stage adds to the results."""
        return self.path / "files"

    @property
    def checkpoints(self) -> Path:
        return self.path.with_suffix(".checkpoints")

    def exists(self) -> bool:
        """Whether the store is there and whole."""
        # NFS remembers that a name was absent until its folder is opened again.
        with suppress(FileNotFoundError):
            os.scandir(self.path.parent).close()
        return find_damage(self.path) is None

    def claim(self) -> bool:
        """Whether the store exists. If so it counts as used now, and stays while the caller has a lease."""
        _mark_used(self.path, self.cache)
        return self.exists()

    def content(self) -> str:
        """A digest of what the store holds."""
        self.confirm()
        return checksum(self.path / CHECKSUMS)

    def stamp(self) -> str:
        return stamp(files_in(self.path).values())

    def confirm(self) -> None:
        if not self.exists():
            raise self.changed()

    def changed(self) -> Exception:
        return OSError(
            f"The cached stage '{self.stage}' in {self.cache} was damaged or removed during the run. "
            "The same command computes it again."
        )

    def load(self, kind: type[Record]) -> Record:
        import zarr

        from crlflow.data.cache.records import read_record

        if self.stage != REMEMBERED:
            return read_record(zarr.open_group(self.path, mode="r"), kind)
        if (record := _remembered.get((self, kind))) is None:
            record = read_record(zarr.open_group(self.path, mode="r"), kind)
            forget()
            _remembered[self, kind] = record
        return record

    def peek(self, field: str) -> Any:
        """A scalar, or a list of them, from the record, without loading the rest."""
        return json.loads((self.path / "zarr.json").read_bytes())["attributes"]["record"]["fields"][field]

    def matrix(self, name: str) -> "CellMatrix":
        from crlflow.data.cache.matrices import CellMatrix

        return CellMatrix.open(self.path / name)


@dataclass(frozen=True)
class Draft:
    """The store that a stage is writing, which nobody else can see yet."""

    path: Path
    ref: Ref

    @property
    def files(self) -> Path:
        """A folder for finished files that belong in the results."""
        folder = self.path / "files"
        folder.mkdir(exist_ok=True)
        return folder

    @property
    def checkpoints(self) -> Path:
        """A folder that outlives a killed run, and is removed when the store is published."""
        _mark_used(self.ref.checkpoints, self.ref.cache)
        return private_folder(self.ref.checkpoints)

    def matrix(self, name: str, shape: tuple[int, int], chunk_rows: int | None = None) -> "CellMatrix":
        from crlflow.data.cache.matrices import CellMatrix

        return CellMatrix.create(self.path / name, shape, chunk_rows)


@dataclass(frozen=True)
class FolderCheckpoints:
    """Where a neural fit saves itself, so that a killed run can go on. A damaged file counts as absent."""

    folder: Path

    def save(self, name: str, state: bytes) -> None:
        # A run of the same stage that finishes first removes the folder.
        with suppress(FileNotFoundError):
            write_whole(self.folder / name, xxhash.xxh3_128_digest(state) + state)

    def load(self, name: str) -> bytes | None:
        try:
            content = (self.folder / name).read_bytes()
        except FileNotFoundError:
            return None
        sealed, state = content[:CHECKSUM_BYTES], content[CHECKSUM_BYTES:]
        return state if xxhash.xxh3_128_digest(state) == sealed else None


def forget() -> None:
    """Free the record that `Ref.load` keeps."""
    _remembered.clear()


def build(ref: Ref, make: Callable[[Draft], Any], sources: Sequence[Ref | Input] = ()) -> None:
    """Fill a draft with `make`, which returns the record, and publish it as `ref`.

    Nothing is kept if one of the `sources` that `make` reads is harmed meanwhile.
    """
    import zarr

    from crl_core.tables import resting
    from crlflow.data.cache.records import write_record
    from crlflow.data.cache.scratch import on_disk

    _remove_dead_drafts(ref)
    with lease(ref.cache) as held, explaining_space(ref.cache, CACHE_REMEDY):
        draft = Draft(ref.path.with_suffix(f".draft-{held.stem}"), ref)
        try:
            group = zarr.create_group(private_folder(draft.path))
            # Zarr would quietly make a deleted draft again, without its earlier chunks or this file.
            (draft.path / MANIFEST).touch()
            with unharmed(sources, tainted=ref.checkpoints), resting(partial(on_disk, draft.path.parent)):
                record = make(draft)
            write_record(group, record, FORMAT_VERSION, PACKED_BYTES)
            if not (draft.path / MANIFEST).exists():
                raise ref.changed()
            _write_manifest(draft.path)
            _publish(draft)
        finally:
            shutil.rmtree(draft.path, ignore_errors=True)


@contextmanager
def unharmed(sources: Sequence[Ref | Input], tainted: Path | None = None) -> Iterator[None]:
    """Raise unless `sources` are what their keys say from the start of the block to its end.

    Their error replaces the block's own, which it explains. The folder `tainted` is then removed.
    """
    stamps = [source.stamp() for source in sources]
    for source in sources:
        source.confirm()
    try:
        yield
    finally:
        for source, before in zip(sources, stamps, strict=True):
            if source.stamp() != before:
                if tainted:
                    shutil.rmtree(tainted, ignore_errors=True)
                raise source.changed()


def draft_lease(draft: Path) -> Path:
    """The lease of whoever writes, or wrote, a draft."""
    return lease_folder(draft.parents[1], draft.suffix.removeprefix(".draft-"))


def _remove_dead_drafts(ref: Ref) -> None:
    """A killed `ingest` can leave as much on the disk as the next attempt needs."""
    for draft in ref.path.parent.glob(f"{ref.path.stem}.draft-*"):
        if not is_alive(draft_lease(draft)):
            shutil.rmtree(draft, ignore_errors=True)


def _publish(draft: Draft) -> None:
    # Two runs may finish the same stage at once. The first one's store stands, since it may be in use.
    with locked(draft.ref.cache):
        if not draft.ref.exists():
            shutil.rmtree(draft.ref.path, ignore_errors=True)
            os.utime(draft.path)
            draft.path.rename(draft.ref.path)
        shutil.rmtree(draft.ref.checkpoints, ignore_errors=True)


def _mark_used(folder: Path, cache: Path) -> None:
    """A folder's own time is that of its last use."""
    if folder.exists():
        with locked(cache), suppress(FileNotFoundError, PermissionError):
            os.utime(folder)


def files_in(folder: Path) -> dict[str, Path]:
    """Every file under `folder` by its relative name. Links to folders are not followed."""
    files = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return {file.relative_to(folder).as_posix(): file for file in files}


def _write_manifest(store: Path) -> None:
    files = {name: file for name, file in files_in(store).items() if name != MANIFEST}
    (store / CHECKSUMS).write_text(json.dumps({name: checksum(file) for name, file in files.items()}))
    sizes = {name: (store / name).stat().st_size for name in (*files, CHECKSUMS)}
    (store / MANIFEST).write_text(json.dumps(sizes))


def find_damage(store: Path, thorough: bool = False) -> str | None:
    """What is wrong with a store, if anything.

    Unless `thorough`, only files that were written to after the manifest have their content read.
    """
    if not (sizes := read_object(store / MANIFEST)):
        return f"{MANIFEST} is missing or unreadable"
    try:
        sealed = (store / MANIFEST).stat().st_mtime_ns
        found = {name: (store / name).stat() for name in (*sizes, CHECKSUMS)}
        if resized := next((name for name in sizes if found[name].st_size != sizes[name]), None):
            return f"{resized} has {found[resized].st_size:,} bytes, not {sizes[resized]:,}"
        doubtful = [name for name in sizes if thorough or found[name].st_mtime_ns > sealed]
        expected = read_object(store / CHECKSUMS) if doubtful else {}
        altered = (n for n in doubtful if n != CHECKSUMS and checksum(store / n) != expected.get(n))
        return next((f"the content of {name} has changed" for name in altered), None)
    except (FileNotFoundError, NotADirectoryError) as error:
        return f"{Path(error.filename).relative_to(store)} is missing"
