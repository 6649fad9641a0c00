"""What given cells or images would have been under an intervention, from a finished CLIMB run."""

import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from crl_core.arrays import Index, Matrix
from crl_core.errors import InputError
from crl_core.wording import listed, suggestion
from crlflow.api.counterfactual_input import Subjects, open_subjects
from crlflow.data.cache.arrivals import Arrival
from crlflow.data.cache.records import load_stored
from crlflow.data.results.outputs import read_summary
from crlflow.data.results.ownership import Target, check_not_input, origin_of
from crlflow.data.results.predictions import Rows, check_target, to_anndata, write_h5ad
from crlflow.data.results.sharing import recall_settings
from crlflow.tasks.figures import drawn
from crlflow.tasks.fit.climb import (
    COLUMNS,
    FILE_NAME,
    FORMAT_VERSION,
    ClimbModel,
    draw_counterfactuals,
    spelt,
)

MARK = "counterfactual"
# Values handled at a time: 16 MB.
BLOCK_VALUES = 2**22
# In standard deviations. The fit saw next to nothing further out.
SUPPORTED = 3.0
# Subjects that the model redraws this many times worse than the fitted ones get a warning. So many are tried.
UNLIKE, CHECKED = 2.0, 100


def counterfactuals(
    directory: Path, held: Mapping[str, float | str], source: Path | None, cells: Sequence[str]
) -> AnnData:
    """The counterfactuals in memory."""
    with _job(directory, held, source, cells) as job:
        return to_anndata(job.model.features.genes, job.blocks(), job.notes)


def write_counterfactuals(
    directory: Path,
    held: Mapping[str, float | str],
    source: Path | None,
    cells: Sequence[str],
    out: Path,
    overwrite: bool = False,
) -> list[str]:
    """Write them to `out` a block at a time, and draw images beside it. Returns lines for the user."""
    out = out.expanduser()
    origin = origin_of([path.expanduser() for path in (directory, source) if path], out.parent)
    target = Target(out, "counterfactuals", origin, overwrite)
    check_target(target)
    picture = replace(target, path=out.with_suffix(".png"))
    with _job(directory, held, source, cells) as job:
        model, notes = job.model, job.notes()
        check_not_input([out, picture.path] if model.image else [out], job.arrival.paths)
        if model.image:
            picture.check()
        with target.writing() as draft:
            write_h5ad(draft, model.features.genes, job.blocks(), lambda: notes)
        if model.image:
            with picture.writing() as draft:
                drawn(draw_counterfactuals(model, job.sample(COLUMNS), [job.held])).save(draft)
    return [
        f"On the fitted samples the error of composition is {model.composition:.2f} of their spread, and "
        f"that of reversibility {model.reversibility:.2f}.",
        *(f"Warning: {caution}" for caution in notes["warnings"]),
        f"Counterfactuals: {out}" + f" and {picture.path}" * bool(model.image),
    ]


@dataclass(frozen=True)
class _Job:
    model: ClimbModel
    held: dict[str, float]
    subjects: Subjects
    rows: Index
    arrival: Arrival

    def blocks(self) -> Iterator[Rows]:
        model = self.model
        for rows in np.array_split(
            self.rows, math.ceil(len(self.rows) * len(model.features.genes) / BLOCK_VALUES)
        ):
            levels, values = self.subjects.read(rows)
            before = model.fit.encode(values)
            after, changed = model.counterfactual(values, self.held)
            change = (changed - model.fit.decode(before, values)) * model.features.deviation
            obs = pd.DataFrame(
                np.hstack([after, before]),
                index=self.subjects.names[rows].rename("cell"),
                columns=[*model.names, *(f"{name}_observed" for name in model.names)],
            )
            yield Rows(
                obs.assign(perturbation=spelt(self.held)),
                self._shown(levels, changed, change),
                {"change": change},
            )
        self.arrival.confirm()

    def sample(self, most: int) -> Matrix:
        return self.subjects.read(self.rows[:: math.ceil(len(self.rows) / most)])[1]

    def notes(self) -> dict[str, Any]:
        warnings = [*self.model.cautions, *self.subjects.warnings]
        if far := [name for name, value in self.held.items() if abs(value) > SUPPORTED]:
            warnings.append(
                f"The fit saw almost nothing more than {SUPPORTED:g} standard deviations out, so the result "
                f"for {listed(far)} is an extrapolation."
            )
        if (error := self._composition()) > UNLIKE * self.model.composition:
            warnings.append(
                f"These samples are unlike the fitted ones: their error of composition is {error:.2f}, "
                f"against {self.model.composition:.2f}. Check that they have the scale of the run's input."
            )
        measures = {
            "held": self.held,
            "composition": self.model.composition,
            "reversibility": self.model.reversibility,
        }
        image = {"image": np.array(self.model.image)} if self.model.image else {}
        return {MARK: measures, "warnings": warnings, **image}

    def _composition(self) -> float:
        """That of a typical subject, as a share of the fitted samples' spread."""
        fit, values = self.model.fit, self.sample(CHECKED)
        squares = np.square(fit.decode(fit.encode(values), values) - values).mean(axis=1)
        return float(np.sqrt(np.median(squares))) / self.model.spread

    def _shown(self, levels: Matrix, changed: Matrix, change: Matrix) -> Matrix:
        """An image is drawn afresh. A cell keeps what the model does not explain of it, which is most."""
        if self.model.image:
            return changed.clip(0, 1)
        return np.maximum(levels + change, 0 if self.model.features.scale == "counts" else -np.inf)


@contextmanager
def _job(
    directory: Path, held: Mapping[str, float | str], source: Path | None, cells: Sequence[str]
) -> Iterator[_Job]:
    directory = directory.expanduser()
    summary = read_summary(directory)
    if FILE_NAME not in summary["files"]:
        raise InputError(
            f"Counterfactuals need CLIMB's model of single cells or images, and {directory} has none. "
            "Run with --method climb."
        )
    model = load_stored(directory / FILE_NAME, ClimbModel, FORMAT_VERSION)
    values = _checked(held, model.names)
    run = recall_settings(summary)
    arrival = Arrival.of([source.expanduser()] if source else _own_files(run))
    with tempfile.TemporaryDirectory(prefix="crlflow-") as scratch:
        subjects = open_subjects(model, summary | {"settings": run}, source, Path(scratch))
        yield _Job(model, values, subjects, subjects.find(cells), arrival)


def _own_files(run: Mapping[str, Any]) -> list[Path]:
    files = [Path(name) for name in (*run["inputs"], *run["labels"], run["mapping"]) if name]
    if gone := [path for path in files if not path.exists()]:
        raise InputError(
            f"The run's input {gone[0]} is no longer there, or only the user who ran it knows where. Name "
            "the cells or images with --input."
        )
    return files


def _checked(held: Mapping[str, float | str], names: list[str]) -> dict[str, float]:
    if not held:
        raise InputError(f"Name a factor to intervene on, with its value. The factors are {listed(names)}.")
    values = {name: float(pd.to_numeric(value, errors="coerce")) for name, value in held.items()}
    for name, value in values.items():
        if name not in names:
            raise InputError(f"There is no factor {name!r} among {listed(names)}.{suggestion(name, names)}")
        if not abs(value) < 1 / np.finfo(np.float32).eps:
            raise InputError(
                f"{name} cannot be {held[name]!r}. Give a number of standard deviations, such as 1.5."
            )
    return values
