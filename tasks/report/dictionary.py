"""columns.csv: every column and field of the results, with the unit that it has in this run."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import h5py
import numpy as np
import pandas as pd

from crl_core.arrays import Matrix
from crl_core.layout import CONTROL
from crlflow.data.results.activities import PREFIX
from crlflow.tasks.report.study import Study
from crlflow.tasks.report.words import COLUMNS, IN_TABLE, OTHERS, Words

HEADER = ["file", "column", "unit", "meaning"]
DEVIATIONS = "standard deviations of the controls"
# interactions.csv has these for each member, and cells.h5ad has an activity for each program.
NUMBERED = re.compile(rf"(single|coefficient|low|high)_\d|({PREFIX[:-1]})_.*", re.DOTALL)
ADDED = re.compile(rf"crl_(condition|context|responder)|{PREFIX}.*")
# Most methods scale their latent values by the controls. Within this much of 1, they have.
UNIT_SPREAD = 0.1


def run_words(study: Study, change: str, latents: Matrix | None) -> dict[str, Words]:
    """The words of each table, and under "" those of all, for this run. change: what a gene's change is."""
    screen, rows = study.screen, study.screen.receipt.rows if study.screen.bulk else "cells"
    is_measured = screen.scale == "continuous"
    mean = "log1p of depth-normalised counts" if screen.scale == "counts" else "the input's own units"
    spread = "standard deviations of all cells" if screen.crowded else DEVIATIONS
    activity = "standard deviations within conditions, or of 20 controls or more" if screen.bulk else spread
    blanks = {
        "rows": rows,
        "Rows": rows.capitalize(),
        "fdr": study.fdr,
        "Change": change,
        "change": "difference, in the input's own units" if is_measured else change.lower(),
        "mean": mean,
        "effect": DEVIATIONS if study.prepared else mean,
        "loading": f"{mean}, " + ("for one standard deviation" if study.fitted else "as a mean change"),
        "edge": "relative change" + ", or standard deviations if values can be negative" * is_measured,
        "activity": activity,
        "value": "The program's activity." if latents is None else "The program's latent value.",
        "latent": activity if latents is None else _latent_unit(study, latents),
    }
    blanks["sought"] = DEVIATIONS if study.prepared else f"{blanks['change']}, of a well-measured gene"
    return {
        table: {column: tuple(text.format_map(blanks) for text in entry) for column, entry in own.items()}  # type: ignore[misc]
        for table, own in {"": COLUMNS, **IN_TABLE}.items()
    }


def _latent_unit(study: Study, latents: Matrix) -> str:
    controls = latents[study.conditions == CONTROL]
    is_scaled = len(controls) and np.allclose(controls.std(axis=0, dtype=float), 1, atol=UNIT_SPREAD)
    return DEVIATIONS if is_scaled else "the model's own scale"


def dictionary(words: dict[str, Words], fields: Mapping[str, Iterable[str]]) -> pd.DataFrame:
    """fields: under each file's name. An unknown one gets empty words."""
    rows = []
    for file, columns in {**fields, "columns.csv": HEADER}.items():
        own = words.get(file.removesuffix(".csv"), {})
        for column in columns:
            name = column if file.endswith(".csv") else column.split("/", 1)[-1]
            if "*" not in own and (found := NUMBERED.fullmatch(name)):
                name = found[1] or found[2]
            _, meaning, unit = own.get(name) or own.get("*") or words[""].get(name, ("", "", ""))
            rows.append((file, column, unit, meaning))
    return pd.DataFrame(rows, columns=HEADER)


def fields_of(path: Path) -> Iterator[str]:
    """Those of an h5ad file, as HDF5 names them. One stands for all that cells.h5ad took from the input."""
    with h5py.File(path, "r") as file:
        yield from ["X"] * ("X" in file)
        columns = list(file["obs"].attrs["column-order"])
        if path.name == "cells.h5ad":
            columns = [*(name for name in columns if ADDED.fullmatch(name)), OTHERS]
        yield from (f"obs/{name}" for name in columns)
        yield from (f"{group}/{name}" for group in ("layers", "obsm", "uns") for name in file.get(group, ()))
