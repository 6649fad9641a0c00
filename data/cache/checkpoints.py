"""Where a neural fit saves itself, so that a killed run can go on."""

import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash

CHECKSUM_BYTES = 16


@dataclass(frozen=True)
class FolderCheckpoints:
    """Checkpoints as files that are replaced atomically. A damaged one counts as absent."""

    folder: Path

    def save(self, name: str, state: bytes) -> None:
        unfinished = self.folder / uuid.uuid4().hex
        # A run of the same stage that finishes first removes the folder.
        with suppress(FileNotFoundError):
            unfinished.write_bytes(xxhash.xxh3_128_digest(state) + state)
            unfinished.replace(self.folder / name)

    def load(self, name: str) -> bytes | None:
        try:
            content = (self.folder / name).read_bytes()
        except FileNotFoundError:
            return None
        checksum, state = content[:CHECKSUM_BYTES], content[CHECKSUM_BYTES:]
        return state if xxhash.xxh3_128_digest(state) == checksum else None
