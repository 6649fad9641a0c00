"""Which files crlflow may replace: those that it wrote, unchanged, from the same input.

A single file says so in a seal, one line after its content, which HDF5, PNG, HTML and Markdown all pass over.
"""

import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from crl_core.errors import InputError
from crlflow.data.cache.digests import checksum
from crlflow.data.cache.folders import OUT_REMEDY, explaining_space

REMEDY = "Choose another --out, or give --overwrite."
SEAL = re.compile(rb"\n<!-- crlflow ([0-9a-f ]*) checksum ([0-9a-f]{32}) -->\n\Z")
LONGEST_SEAL = 256


def mark(*words: str) -> str:
    """Stands for the words without showing them."""
    return hashlib.sha256(os.fsencode("\0".join(sorted(words)))).hexdigest()[:32]


def origin_of(inputs: Collection[Path], folder: Path) -> tuple[str, ...]:
    """Marks of the inputs' paths: as named, past their links, and as seen from the output's `folder`.

    Two outputs are from the same input if they share a mark, so a project can move with its results.
    """
    named = [os.path.normpath(path.absolute()) for path in inputs]
    resolved = [str(path.resolve()) for path in inputs]
    return (
        mark(*named),
        mark(*resolved),
        mark(*(os.path.relpath(path, folder.resolve()) for path in resolved)),
    )


@dataclass(frozen=True)
class Target:
    """One file to write. `what` it holds is for messages, and with `origin` tells it from our other files."""

    path: Path
    what: str
    origin: tuple[str, ...] = ()
    overwrite: bool = False

    def check(self) -> None:
        """Refuse to replace what would be lost."""
        path = self.path
        check_writable(path.parent, "--out")
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is a folder or a device. Name a file.")
        if self.overwrite or not path.exists() or not path.stat().st_size:
            return
        if not (seal := _read_seal(path)):
            cause = f"is not a file of {self.what} as this crlflow writes them, or has been changed"
        elif checksum(path, len(seal[0])) != seal[2].decode():
            cause = "has been changed since crlflow wrote it"
        elif set(seal[1].decode().split()).isdisjoint(self._marks):
            cause = f"is not a file of {self.what} from this input"
        else:
            return
        raise InputError(f"{path} exists and {cause}. {REMEDY}")

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """A path to write to, which is sealed and put in place if the block succeeds and nothing is lost."""
        with replacing(self.path) as draft:
            yield draft
            content = checksum(draft)
            with draft.open("ab") as file:
                file.write(f"\n<!-- crlflow {' '.join(self._marks)} checksum {content} -->\n".encode())
            try:
                self.check()
            except InputError:
                if not self.path.is_file() or checksum(self.path) != content:
                    raise

    @property
    def _marks(self) -> list[str]:
        return [mark(self.what, each) for each in self.origin or [""]]


def check_not_input(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """An input is never changed, not even when told to overwrite."""
    places = [path.resolve() for path in outputs]
    for path in inputs:
        if path.resolve() in places:
            raise InputError(f"The results would replace the input {path}. Move it, or choose another --out.")
        if inside := [place for place in places if place.is_relative_to(path.resolve())]:
            raise InputError(
                f"{inside[0].parent} is inside the input {path}, which is never changed. "
                "Choose another --out."
            )


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the place and the permissions of `path` if the block succeeds."""
    make_folder(path.parent)
    draft = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        with explaining_space(path.parent, OUT_REMEDY), permitted_as(path, draft):
            yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def permitted_as(model: Path, draft: Path) -> Iterator[None]:
    """If `model` exists, keep `draft` private during the block, then give it the same owners and access."""
    if model.is_file():
        draft.touch(0o600)
    yield
    with suppress(FileNotFoundError, PermissionError):
        status = model.stat()
        # Only root may give a file away, but anyone may give it to a group of their own.
        for owners in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):
                os.chown(draft, *owners)
        shutil.copystat(model, draft)
        os.utime(draft)


def check_writable(folder: Path, flag: str) -> None:
    """Refuse a folder that could not be created or written to."""
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise InputError(f"{existing} is a file, where a folder is needed. Choose another {flag}.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"You may not write to {existing}. Choose another {flag}.")


def make_folder(folder: Path) -> None:
    check_writable(folder, "--out")
    folder.mkdir(parents=True, exist_ok=True)


def _read_seal(path: Path) -> re.Match[bytes] | None:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - LONGEST_SEAL, 0))
        return SEAL.search(file.read())
