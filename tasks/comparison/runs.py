"""One results folder, as a comparison reads it. Whatever an earlier release did not write is empty."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
from anndata.io import read_elem

from crl_core.arrays import Index, Matrix
from crl_core.effects.comparison import fitted_freedom
from crl_core.effects.paired import Side
from crl_core.errors import InputError
from crl_core.layout import CONTROL
from crl_core.tables import row_blocks
from crl_core.targets import WAYS, aimed
from crl_core.wording import counted
from crlflow.data.labels.groupings import REPLICATE
from crlflow.data.readers.lockless import explaining_locks
from crlflow.data.results.effects import FILE_NAME as EFFECTS
from crlflow.data.results.effects import StoredEffects
from crlflow.data.results.outputs import read_summary
from crlflow.data.results.sharing import shareable
from crlflow.data.results.writers import read_csv
from crlflow.tasks.programs.wording import ONLY_OWN_GENE

FOLD_CHANGES = "log2 fold changes"
# The rows from which a run's degrees of freedom are read.
SAMPLED_ROWS = 50
# They say how a run was carried out, and not what it found.
IDLE_SETTINGS = {"inputs", "where", "overwrite", "workers", "device", "no_track", "no_umap", "slurm"}


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder, self.summary = folder, read_summary(folder)
        self.input: dict[str, Any] = self.summary.get("input", {})
        self.settings = shareable(self.summary.get("settings", {}))
        if not (self.has(EFFECTS) or self.has("programs.csv")):
            raise InputError(f"{folder} has neither {EFFECTS} nor programs.csv. Run the analysis again.")

    def has(self, name: str) -> bool:
        return name in self.summary.get("files", ()) and (self.folder / name).is_file()

    def table(self, name: str, *columns: str) -> pd.DataFrame:
        """These columns of a file, or all of them. `context` is "" where there is none."""
        try:
            table = read_csv(self.folder / name) if self.has(name) else pd.DataFrame(columns=list(columns))
        except ValueError as error:
            raise self._damaged(name) from error
        if columns and columns[0] not in table:
            raise self._damaged(name)
        table = table.reindex(columns=list(columns) or None)
        return (
            table.assign(context=table["context"].map(_text).astype(object))
            if "context" in columns
            else table
        )

    def _damaged(self, name: str) -> InputError:
        return InputError(f"{self.folder / name} is not as crlflow wrote it. Run the analysis again.")

    @cached_property
    def effects(self) -> StoredEffects | None:
        try:
            return StoredEffects(self.folder / EFFECTS) if self.has(EFFECTS) else None
        except (OSError, KeyError) as error:
            raise self._damaged(EFFECTS) from error

    @cached_property
    def loadings(self) -> pd.DataFrame:
        """(genes, programs)."""
        if not self.has("programs.csv"):
            return pd.DataFrame()
        table = self.table("programs.csv")
        try:
            return table.set_index("gene").astype(float).fillna(0)
        except (ValueError, KeyError) as error:
            raise self._damaged("programs.csv") from error

    @cached_property
    def genes(self) -> list[str]:
        return list(self.effects.genes if self.effects else self.loadings.index)

    @cached_property
    def arms(self) -> pd.DataFrame:
        """Each perturbation in each context, in the rows of effects.h5ad. direction: 0 if unknown."""
        keys = ["perturbation", "context"]
        listed = self.table("perturbations.csv", *keys, "n_cells", "q_value", "direction", "program")
        arms = listed[[*keys, "n_cells", "q_value"]]
        if self.effects:
            arms = self.effects.obs.reindex(columns=arms.columns).reset_index(drop=True)
            arms = arms.assign(**{key: arms[key].astype(object).map(_text) for key in keys})
        found = listed.drop_duplicates(keys).set_index(keys).reindex(pd.MultiIndex.from_frame(arms[keys]))
        ways = zip(arms["perturbation"], found["direction"], strict=True)
        return arms.astype({"n_cells": float, "q_value": float}).assign(
            direction=[aimed(name)[1] or WAYS.get(way, 0) for name, way in ways],
            program=found["program"].to_numpy(object),
        )

    @property
    def contexts(self) -> list[str]:
        return list(dict.fromkeys(self.arms["context"])) or [""]

    @cached_property
    def own_gene_programs(self) -> set[str]:
        """Those none of whose members changed another gene."""
        checks = self.table("checks.csv", "perturbation", "context", "check")
        checks = checks[checks["check"] == ONLY_OWN_GENE]
        flagged = set(zip(checks["perturbation"], checks["context"], strict=True))
        arms = self.arms.dropna(subset="program")
        keys = zip(arms["perturbation"], arms["context"], strict=True)
        return set(arms["program"]) - set(arms["program"][np.array([k not in flagged for k in keys], bool)])

    @property
    def combinations(self) -> set[str]:
        """Those that were measured. effects.h5ad has no rows for them."""
        return self.input.get("conditions", {}).keys() - {CONTROL, *self.arms["perturbation"]}

    @cached_property
    def unreplicated(self) -> list[str]:
        """The kinds of unit that a screen of cells has no column for."""
        columns = self.input.get("columns", {})
        has = {
            "guides": len(self.table("guides.csv")),
            "replicates": "replicate" in columns or REPLICATE.search(columns.get("batch", "")),
        }
        return [kind for kind in has if not (has[kind] or self.is_bulk)]

    @property
    def is_bulk(self) -> bool:
        return bool(self.input.get("bulk"))

    @property
    def unit(self) -> str:
        if self.input.get("scale") == "continuous":
            return "differences of measurements"
        return (
            "differences of mean logarithms"
            if self.input.get("summary") and not self.is_bulk
            else FOLD_CHANGES
        )

    @property
    def has_errors(self) -> bool:
        return bool(self.effects and self.arms["q_value"].notna().any())

    @property
    def has_depth(self) -> bool:
        """Whether its sizes are of whole cells, and so do not depend on the genes that it has."""
        return "depth" in self.input.get("columns", {})

    @cached_property
    def freedom(self) -> float:
        (tested,) = self.arms["q_value"].notna().to_numpy().nonzero()
        rows = tested[:: 1 + len(tested) // SAMPLED_ROWS]
        return fitted_freedom(*self._read(rows, slice(None))) if self.has_errors else np.inf

    def side(self, rows: Index, genes: Index) -> Side:
        cells = self.arms["n_cells"].to_numpy()[rows]
        cells = np.where(np.isnan(cells) | self.is_bulk, np.inf, cells)
        freedom = np.clip(cells - 1, 1, min(self.freedom, 1e6))
        return Side(*self._read(rows, genes), freedom, np.maximum(cells, 1))

    def entries(self, rows: Index, genes: Index) -> Matrix:
        """The changes and their errors at these places, (2, places). NaN where one is -1."""
        found = np.full((2, len(rows)), np.nan)
        known = (rows >= 0) & (genes >= 0)
        wanted = np.unique(rows[known] if self.effects else rows[:0])
        for part in row_blocks((len(wanted), len(self.genes))):
            here = known & np.isin(rows, wanted[part])
            places = np.searchsorted(wanted[part], rows[here]), genes[here]
            found[:, here] = [table[places] for table in self._read(wanted[part], slice(None))[:2]]
        return found

    def _read(self, rows: Index, genes: Index | slice) -> tuple[Matrix, Matrix, Matrix]:
        assert self.effects
        (change, error), q_value = self.effects.rows(rows, "se"), self.effects.rows(rows)[1]
        return change[:, genes].astype(float), error[:, genes].astype(float), q_value[:, genes].astype(float)

    def cell_labels(self) -> pd.Series:
        """The condition of each cell or sample that was used, under its name."""
        if not self.has("cells.h5ad") or (self.input.get("summary") and not self.is_bulk):
            return pd.Series(dtype=object)
        try:
            with explaining_locks(self.folder), h5py.File(self.folder / "cells.h5ad", "r") as file:
                obs = file["obs"]
                names, labels = (read_elem(obs[key]) for key in (obs.attrs["_index"], "crl_condition"))
        except (OSError, KeyError):  # only a warning rests on it
            return pd.Series(dtype=object)
        labels = pd.Series(np.asarray(labels, object), np.asarray(names, object)).dropna()
        return labels[(labels != "") & ~labels.index.duplicated()]

    @property
    def size(self) -> str:
        rows = "sample" if self.is_bulk else "row" if self.input.get("summary") else "cell"
        n_rows = self.summary.get("headline", {}).get("n_cells") or self.input.get("n_cells", 0)
        counts = {rows: n_rows, "gene": len(self.genes), "perturbation": self.arms["perturbation"].nunique()}
        return ", ".join(counted(int(count), noun) for noun, count in counts.items())

    def described(self) -> dict[str, str]:
        """What tells it from another run. No path is among it."""

        def shown(value: Any) -> str:
            if isinstance(value, list):
                return ", ".join(map(shown, value))
            return "" if value is None else value if isinstance(value, str) else json.dumps(value)

        settings = {name: value for name, value in self.settings.items() if name not in IDLE_SETTINGS}
        return {
            "input": shown(self.settings.get("inputs")),
            "--where": shown(self.settings.get("where")),
            "crlflow": shown(self.summary.get("versions", {}).get("crlflow")),
            **{
                f"[{name}]" if isinstance(value, dict) else f"--{name.replace('_', '-')}": shown(value)
                for name, value in settings.items()
            },
        }


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""
