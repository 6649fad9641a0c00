"""The stage cache: one immutable Zarr store for each result, which appears by atomic rename or not at all.

Zarr is imported only to read or write values, so asking what is cached stays quick.
"""

import json
import shutil
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from crlflow.data.matrices import CellMatrix

FORMAT_VERSION = 1
MANIFEST = "manifest.json"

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

    def exists(self) -> bool:
        """Whether the store is there and whole. Zarr itself would read a lost chunk as zeros."""
        try:
            sizes = json.loads((self.path / MANIFEST).read_bytes())
            return all((self.path / name).stat().st_size == size for name, size in sizes.items())
        except (FileNotFoundError, json.JSONDecodeError):
            return False

    def load(self, kind: type[Record]) -> Record:
        import zarr

        from crlflow.data.records import read_record

        return read_record(zarr.open_group(self.path, mode="r"), kind)

    def peek(self, field: str) -> Any:
        """A scalar, or a list of them, from the record, without loading the rest."""
        return json.loads((self.path / "zarr.json").read_bytes())["attributes"]["record"]["fields"][field]

    def matrix(self, name: str) -> "CellMatrix":
        from crlflow.data.matrices import CellMatrix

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
        folder = self.ref.path.with_suffix(".checkpoints")
        folder.mkdir(exist_ok=True)
        return folder

    def matrix(
        self, name: str, shape: tuple[int, int], dtype: "DTypeLike" = "float32", chunk_rows: int | None = None
    ) -> "CellMatrix":
        from crlflow.data.matrices import CellMatrix

        return CellMatrix.create(self.path / name, shape, dtype, chunk_rows)


def build(ref: Ref, make: Callable[[Draft], Any]) -> None:
    """Fill a draft with `make`, which returns the record, and publish it as `ref`."""
    import zarr

    from crlflow.data.records import write_record

    draft = Draft(ref.path.with_suffix(f".draft-{uuid.uuid4().hex}"), ref)
    try:
        group = zarr.create_group(draft.path)
        write_record(group, make(draft), FORMAT_VERSION)
        files = (path for path in draft.path.rglob("*") if path.is_file())
        sizes = {path.relative_to(draft.path).as_posix(): path.stat().st_size for path in files}
        (draft.path / MANIFEST).write_text(json.dumps(sizes))
        _publish(draft)
    finally:
        shutil.rmtree(draft.path, ignore_errors=True)


def _publish(draft: Draft) -> None:
    from filelock import FileLock

    # Two runs may finish the same stage at once. The first one's store stands, since it may be in use.
    with FileLock(draft.ref.cache / "publish.lock"):
        if not draft.ref.exists():
            shutil.rmtree(draft.ref.path, ignore_errors=True)
            draft.path.rename(draft.ref.path)
        shutil.rmtree(draft.checkpoints, ignore_errors=True)


def save_file(path: Path, record: Any, format_version: int = FORMAT_VERSION) -> None:
    """Write a record as one zipped Zarr store."""
    import tempfile
    import zipfile

    import zarr

    from crlflow.data.records import write_record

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
    from crlflow.data.records import read_record

    with zarr.storage.ZipStore(path, mode="r") as store:
        group = zarr.open_group(store, mode="r")
        if (found := group.attrs["format_version"]) > format_version:
            raise InputError(f"{path} has format version {found}, from a newer crlflow. Upgrade to read it.")
        return read_record(group, kind)
