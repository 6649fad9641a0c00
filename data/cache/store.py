"""The stage cache: one immutable Zarr store for each result, which appears by atomic rename or not at all.

Zarr is imported only to read or write values, so asking what is cached stays quick.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from crlflow.data.cache.digests import Input, checksum, stamp
from crlflow.data.cache.disks import CACHE_REMEDY, explaining_space
from crlflow.data.cache.leases import is_alive, lease, lease_folder, locked
from crlflow.data.cache.manifests import CHECKSUMS, MANIFEST, files_in, find_damage, write_manifest
from crlflow.data.cache.privacy import private_folder

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from crlflow.data.cache.matrices import CellMatrix

FORMAT_VERSION = 1

Record = TypeVar("Record")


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

        return read_record(zarr.open_group(self.path, mode="r"), kind)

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

    def matrix(
        self, name: str, shape: tuple[int, int], dtype: "DTypeLike" = "float32", chunk_rows: int | None = None
    ) -> "CellMatrix":
        from crlflow.data.cache.matrices import CellMatrix

        return CellMatrix.create(self.path / name, shape, dtype, chunk_rows)


def build(ref: Ref, make: Callable[[Draft], Any], sources: Sequence[Ref | Input] = ()) -> None:
    """Fill a draft with `make`, which returns the record, and publish it as `ref`.

    Nothing is kept if one of the `sources` that `make` reads is harmed meanwhile.
    """
    import zarr

    from crlflow.data.cache.records import write_record

    _remove_dead_drafts(ref)
    with lease(ref.cache) as held, explaining_space(ref.cache, CACHE_REMEDY):
        draft = Draft(ref.path.with_suffix(f".draft-{held.stem}"), ref)
        try:
            group = zarr.create_group(private_folder(draft.path))
            # Zarr would quietly make a deleted draft again, without its earlier chunks or this file.
            (draft.path / MANIFEST).touch()
            with unharmed(sources, tainted=ref.checkpoints):
                record = make(draft)
            write_record(group, record, FORMAT_VERSION)
            if not (draft.path / MANIFEST).exists():
                raise ref.changed()
            write_manifest(draft.path)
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
        if draft_lease(draft).exists() and not is_alive(draft_lease(draft)):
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


def save_file(path: Path, record: Any, format_version: int = FORMAT_VERSION) -> None:
    """Write a record as one zipped Zarr store."""
    import tempfile
    import zipfile

    import zarr

    from crlflow.data.cache.records import write_record

    # Zarr rewrites a group's metadata, which a zip file cannot do in place.
    with tempfile.TemporaryDirectory(dir=path.parent) as folder, zipfile.ZipFile(path, "w") as archive:
        write_record(zarr.create_group(folder), record, format_version)
        for member in sorted(Path(folder).rglob("*")):
            if member.is_file():
                archive.write(member, member.relative_to(folder))


def load_file(path: Path, kind: type[Record], format_version: int = FORMAT_VERSION) -> Record:
    """Read what `save_file` wrote, refusing a format newer than `format_version`."""
    import zarr

    from crl_core.errors import InputError
    from crlflow.data.cache.records import read_record

    with zarr.storage.ZipStore(path, mode="r") as store:
        group = zarr.open_group(store, mode="r")
        if (found := group.attrs["format_version"]) > format_version:
            raise InputError(f"{path} has format version {found}, from a newer crlflow. Upgrade to read it.")
        return read_record(group, kind)
