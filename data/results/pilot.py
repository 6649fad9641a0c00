"""The screen as a pilot for the next: its noise and its clearest effects, from which `power` plans.

The file is laid out as `model.zarr.zip` is. The field names of `StoredPilot` and of the dataclasses inside it
are the format: add fields only with a default, and never rename or remove one.
"""

from dataclasses import dataclass
from pathlib import Path

from crl_core.errors import InputError
from crl_core.power.chances import Pilot
from crlflow.data.cache.records import load_stored, save_file
from crlflow.data.results.outputs import read_summary

FILE_NAME = "power.zarr.zip"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class StoredPilot:
    pilots: dict[str, Pilot]  # for each context whose noise is known
    budgets: dict[str, float]  # its cells or samples, without designed combinations
    continuous: bool  # changes are plain differences, and no log2 fold changes
    fdr: float


def save_pilot(folder: Path, stored: StoredPilot) -> None:
    save_file(folder / FILE_NAME, stored, FORMAT_VERSION)


def load_pilot(folder: Path) -> StoredPilot:
    if FILE_NAME not in read_summary(folder)["files"]:
        raise InputError(
            f"{folder} has no {FILE_NAME}. If its perturbations have q-values, run the analysis again to "
            "write it. Without tested perturbations there is no measure of noise to plan from."
        )
    return load_stored(folder / FILE_NAME, StoredPilot, FORMAT_VERSION)
