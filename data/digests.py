"""Digests of inputs' content, remembered so that a rerun need not read them."""

import hashlib
import time
import uuid
from pathlib import Path

import xxhash

from crl_core.errors import InputError

# A file this young could change again within one tick of a coarse clock, leaving its times as they are.
SETTLED_SECONDS = 2


def digest(path: Path, cache: Path) -> str:
    """The digest of a file's bytes, or of the names and bytes of the files in a folder."""
    try:
        if not path.is_dir():
            return _file_digest(path, cache)
        files = sorted(file for file in path.rglob("*") if file.is_file() and cache not in file.parents)
        listing = [(file.relative_to(path).as_posix(), _file_digest(file, cache)) for file in files]
    except FileNotFoundError:
        raise InputError(_missing(path)) from None
    except (PermissionError, NotADirectoryError) as error:
        raise InputError(f"Cannot open {error.filename}: {error.strerror}.") from None
    return xxhash.xxh3_128_hexdigest(repr(listing).encode())


def _file_digest(path: Path, cache: Path) -> str:
    status = path.stat()
    identity = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    memory = cache / "digests" / xxhash.xxh3_128_hexdigest(repr(identity).encode())
    if memory.exists():
        return memory.read_text()
    settled = time.time() - status.st_ctime > SETTLED_SECONDS
    with path.open("rb") as file:
        value = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    if settled:
        memory.parent.mkdir(parents=True, exist_ok=True)
        draft = memory.with_suffix(f".{uuid.uuid4().hex}")
        draft.write_text(value)
        draft.replace(memory)
    return value


def _missing(path: Path) -> str:
    folder = next(parent for parent in path.absolute().parents if parent.is_dir())
    names = sorted(child.name for child in folder.iterdir() if not child.name.startswith("."))
    shown = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
    return f"There is no file or folder {path}. {folder} holds: {shown or 'nothing'}."
