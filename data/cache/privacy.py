"""Keeping the cache to its owner: it holds unpublished screens.

Users point --cache at folders with files of their own, and those keep their permissions.
"""

import os
import re
import stat
from contextlib import suppress
from pathlib import Path

import platformdirs

from crl_core.errors import InputError

# The permissions of the owner, and those of the group and of everyone else.
PRIVATE, OTHERS = 0o700, 0o077
# The names of stores, drafts, checkpoints, leases, digests and unnamed results.
ENTRY = re.compile(r"([a-z]+-)?[0-9a-f]{32}(\..+)?")
DATABASE, LOCK = "prefect.db", "publish.lock"
# What a Prefect server of ours leaves in its folder.
HISTORY = re.compile(r"prefect\.(db.*|draft)|start\.lock|memo_store\.toml|storage|ui")


def protect_cache(cache: Path) -> None:
    """Make the cache if it is new, and close to others whatever crlflow keeps in it."""
    private_folder(cache)
    if cache == platformdirs.user_cache_path("crlflow"):
        _close(cache)
    _close(cache / LOCK)
    for folder in (private_folder(cache / "leases"), private_folder(cache / "stores"), cache / "digests"):
        _close_entries(folder, and_folder=True)
    # Also a likely name for --out.
    _close_entries(cache / "results", and_folder=False)
    if any(cache.glob(f"prefect/{DATABASE}")):
        protect_history(cache / "prefect")
        if all(HISTORY.fullmatch(path.name) for path in cache.glob("prefect/*")):
            _close(cache / "prefect")


def protect_history(home: Path) -> None:
    """Make Prefect's folder if it is new. In one that exists, and may be the user's, close the database."""
    for file in private_folder(home).glob(f"{DATABASE}*"):
        _close(file)


def private_folder(folder: Path) -> Path:
    """`folder`, which is for its owner alone if it has to be made."""
    folder.mkdir(PRIVATE, parents=True, exist_ok=True)
    if not os.access(folder, os.R_OK | os.X_OK):
        raise InputError(f"{folder} is private to another user. Choose a --cache of your own.")
    return folder


def write_private(path: Path, text: str) -> Path:
    """Write a file that nobody else can read at any moment."""
    path.unlink(missing_ok=True)
    path.touch(0o600, exist_ok=False)
    path.write_text(text, encoding="utf-8")
    return path


def _close_entries(folder: Path, and_folder: bool) -> None:
    """The folder itself is ours only if all that it holds is."""
    with suppress(OSError):
        if folder.stat().st_mode & OTHERS:
            children = list(folder.iterdir())
            ours = [child for child in children if ENTRY.fullmatch(child.name)]
            for path in ours + [folder] * (and_folder and ours == children):
                _close(path)


def _close(path: Path) -> None:
    """A live run may remove the path at any moment, and some disks have no permissions."""
    with suppress(OSError):
        status = path.lstat()
        if status.st_mode & OTHERS and status.st_uid == os.geteuid() and not stat.S_ISLNK(status.st_mode):
            path.chmod(stat.S_IMODE(status.st_mode) & ~OTHERS)
