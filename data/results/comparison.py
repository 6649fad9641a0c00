"""The folder of a comparison. No seal can follow a CSV file's rows, so its summary lists the checksums."""

import json
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from crl_core.errors import InputError
from crlflow.data.cache.digests import checksum
from crlflow.data.cache.locks import locked
from crlflow.data.readers.input_files import read_object
from crlflow.data.results.ownership import REMEDY, check_writable, make_folder, mark, origin_of, replacing

FORMAT_VERSION = 1
SUMMARY, PAGE, DICTIONARY = "comparison.json", "comparison.html", "comparison_columns.csv"
TABLES = {
    "perturbations": "comparison.csv",
    "programs": "matched_programs.csv",
    "network": "compared_network.csv",
    "edges": "compared_edges.csv",
}
FILES = (*TABLES.values(), DICTIONARY, PAGE, SUMMARY)


@dataclass(frozen=True)
class Destination:
    """runs: the two results folders."""

    folder: Path
    runs: Collection[Path]
    overwrite: bool = False

    def check(self) -> None:
        """Refuse a folder in which something would be lost."""
        folder = self.folder
        check_writable(folder, "--out")
        if folder.resolve() in [run.resolve() for run in self.runs]:
            raise InputError(
                f"{folder} is one of the two runs, which are never changed. Choose another --out."
            )
        present = [name for name in FILES if (folder / name).exists()]
        if others := [name for name in present if not (folder / name).is_file()]:
            raise InputError(f"{folder / others[0]} is a folder, where a result goes. Choose another --out.")
        if self.overwrite or not present:
            return
        record = read_object(folder / SUMMARY)
        written = record["checksums"] if isinstance(record.get("checksums"), dict) else {}
        found = {
            name: _own_checksum(record) if name == SUMMARY else checksum(folder / name) for name in present
        }
        if lost := [name for name in present if written.get(name) != found[name]]:
            raise InputError(
                f"{folder} holds {', '.join(lost)}, which crlflow did not write as it is now, and would "
                f"replace. {REMEDY}"
            )
        if set(record["origin"]).isdisjoint(origin_of(self.runs, folder)):
            raise InputError(f"{folder} holds a comparison of other runs, which would be replaced. {REMEDY}")

    def write(self, writers: Mapping[str, Callable[[Path], object]], summary: Mapping[str, Any]) -> None:
        """No file is put in place before all are whole, and the summary comes last."""
        make_folder(self.folder)
        with locked(self.folder), ExitStack() as stack:
            drafts = {
                name: stack.enter_context(replacing(self.folder / name)) for name in (SUMMARY, *writers)
            }
            for name, write in writers.items():
                write(drafts[name])
            record = {**summary, "origin": origin_of(self.runs, self.folder)}
            checksums = {name: checksum(drafts[name]) for name in writers} | {SUMMARY: _own_checksum(record)}
            drafts[SUMMARY].write_text(json.dumps(record | {"checksums": checksums}, indent=2) + "\n")
            self.check()


def _own_checksum(record: Mapping[str, Any]) -> str:
    return mark(json.dumps({key: value for key, value in record.items() if key != "checksums"}))
