"""The list of a store's files, by which damage is found. Zarr itself would read a lost chunk as zeros."""

import json
import os
from pathlib import Path

from crlflow.data.cache.digests import checksum

# Each file's size, and each file's checksum. Stores from version 0.1 have only the first.
MANIFEST = "manifest.json"
CHECKSUMS = "checksums.json"


def files_in(folder: Path) -> dict[str, Path]:
    """Every file under `folder` by its relative name. Links to folders are not followed."""
    files = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return {file.relative_to(folder).as_posix(): file for file in files}


def write_manifest(store: Path) -> None:
    files = {name: file for name, file in files_in(store).items() if name != MANIFEST}
    (store / CHECKSUMS).write_text(json.dumps({name: checksum(file) for name, file in files.items()}))
    sizes = {name: (store / name).stat().st_size for name in (*files, CHECKSUMS)}
    (store / MANIFEST).write_text(json.dumps(sizes))


def read_manifest(store: Path) -> dict[str, int] | None:
    return _read(store / MANIFEST)


def find_damage(store: Path, thorough: bool = False) -> str | None:
    """What is wrong with a store, if anything.

    Unless `thorough`, only files that were written to after the manifest have their content read.
    """
    if not (sizes := read_manifest(store)):
        return f"{MANIFEST} is missing or unreadable"
    try:
        sealed = (store / MANIFEST).stat().st_mtime_ns
        found = {name: (store / name).stat() for name in sizes}
        if resized := next((name for name in sizes if found[name].st_size != sizes[name]), None):
            return f"{resized} has {found[resized].st_size:,} bytes, not {sizes[resized]:,}"
        doubtful = [name for name in sizes if thorough or found[name].st_mtime_ns > sealed]
        if not doubtful or CHECKSUMS not in sizes:
            return None
        expected = _read(store / CHECKSUMS) or {}
        altered = (n for n in doubtful if n != CHECKSUMS and checksum(store / n) != expected.get(n))
        return next((f"the content of {name} has changed" for name in altered), None)
    except (FileNotFoundError, NotADirectoryError) as error:
        return f"{Path(error.filename).relative_to(store)} is missing"


def _read(path: Path) -> dict | None:
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    return content if isinstance(content, dict) else None
