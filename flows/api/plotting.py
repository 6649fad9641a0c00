"""The figures of a finished run, for `crlflow.pl` and `crlflow plot`."""

import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure as Canvas

from crl_core import progress
from crl_core.arrays import Index
from crl_core.errors import InputError
from crl_core.wording import counted, listed
from crlflow.api.names import named
from crlflow.api.result import Result
from crlflow.data.results.effects import FILE_NAME as EFFECTS
from crlflow.data.results.effects import StoredEffects
from crlflow.data.results.ownership import Target, mark, origin_of
from crlflow.data.results.writers import read_csv
from crlflow.tasks.figures.catalogue import FILE_NAME, Catalogue, kept_figures
from crlflow.tasks.figures.drawing import AS_TEXT, draw, inches
from crlflow.tasks.figures.effects import EffectFigures
from crlflow.tasks.figures.spec import Figure

FORMATS = ("svg", "png", "pdf")
# Without names, this many of the strongest perturbations and of the programs get a figure each.
MOST_OF_A_KIND = 20
DOTS_AN_INCH = 200
LONGEST_FILE_NAME = 60


class Plots:
    """A results folder's figures, by the names that a user gives."""

    def __init__(self, source: Result | Path | str) -> None:
        self.result = result = source if isinstance(source, Result) else Result(source)
        result._check_unchanged()
        self.has = lambda name: name in result.summary["files"] and (result.directory / name).exists()
        table = cache(
            lambda name: read_csv(result.directory / f"{name}.csv") if self.has(f"{name}.csv") else None
        )
        stored = StoredEffects(result.directory / EFFECTS) if self.has(EFFECTS) else None
        self.catalogue = Catalogue(
            table, stored, result.summary["input"]["scale"], result.summary["settings"]["fdr"]
        )

    @property
    def effects(self) -> EffectFigures:
        if not self.catalogue.effects:
            raise InputError(f"{self.result.directory} has no {EFFECTS}. Run the analysis again to write it.")
        return self.catalogue.effects

    def kept(self) -> dict[str, Figure]:
        figures = kept_figures(self.result.directory / FILE_NAME) if self.has(FILE_NAME) else []
        return {figure.name: figure for figure in figures}

    def rows(self, perturbations: Iterable[str], context: str | None = None) -> Index:
        """Those of effects.h5ad, in one context or in each."""
        obs = self.effects.effects.obs.reset_index(drop=True)
        if context is not None:
            obs = obs[obs.get("context") == named(context, obs.get("context", []), "context")]
        names = [named(name, obs["perturbation"], "perturbation") for name in perturbations]
        return np.concatenate([obs.index[obs["perturbation"] == name] for name in dict.fromkeys(names)])

    def measured(self, perturbation: str, context: str | None = None) -> list[int]:
        """Its rows that have changes to draw."""
        rows = self.rows([perturbation], context)
        if not (found := rows[np.isfinite(self.effects.effects.rows(rows)[0]).any(axis=1)].tolist()):
            raise InputError(
                f"{perturbation!r} was not tested: it has too few cells, or no controls of its own."
            )
        return found

    def every(self, perturbations: Sequence[str]) -> Iterator[Figure]:
        """The report's figures of the whole screen, and those of some perturbations and programs."""
        rows = [row for name in perturbations for row in self.measured(name)]
        yield from [*self.catalogue.overview(), *(kept := self.kept()).values()]
        if "pictures-programs" not in kept:
            yield from list(self.catalogue.programs().values())[:MOST_OF_A_KIND]
        if effects := self.catalogue.effects:
            yield from map(effects.volcano, rows or effects.ranked[:MOST_OF_A_KIND])


def file_name(name: str) -> str:
    """One that any disk takes. Names that had to be changed stay apart."""
    plain = re.sub(r"[^\w+-]+", "_", name)[:LONGEST_FILE_NAME]
    return plain if plain == name else f"{plain}-{mark(name)[:6]}"


def save(canvas: Canvas, path: Path) -> None:
    with mpl.rc_context(AS_TEXT):
        canvas.savefig(path, dpi=DOTS_AN_INCH, bbox_inches="tight")


def write_figures(
    directory: Path, out: Path | None, formats: Sequence[str], perturbations: Sequence[str], overwrite: bool
) -> list[str]:
    """Returns what to tell the user. Nothing is written if any file is in the way."""
    if unknown := [each for each in formats if each not in FORMATS]:
        raise InputError(f"There is no format {listed(unknown)}. Choose from {listed(FORMATS)}.")
    plots = Plots(directory)
    folder = out.expanduser() if out else plots.result.directory / "figures"
    origin, jobs, taken = origin_of([plots.result.directory], folder), [], set[str]()
    for figure in {figure.name: figure for figure in plots.every(perturbations)}.values():
        # Some disks take no notice of letter case.
        name = file_name(figure.name)
        name += f"-{mark(figure.name)[:6]}" * (name.casefold() in taken)
        taken.add(name.casefold())
        jobs.append(
            (figure, [Target(folder / f"{name}.{each}", "figures", origin, overwrite) for each in formats])
        )
    for target in (target for _, targets in jobs for target in targets):
        target.check()
    with warnings.catch_warnings(record=True) as raised:
        warnings.simplefilter("always")
        for number, (figure, targets) in enumerate(jobs):
            canvas = Canvas(inches(figure))
            draw(figure, canvas.subplots())
            for target in targets:
                with target.writing() as draft:
                    save(canvas, draft)
            progress.report("figures drawn", number + 1, len(jobs))
    cautions = {
        f"Without {EFFECTS} there are no heat maps or volcano plots. Run the analysis again.": not plots.has(
            EFFECTS
        ),
        "The font lacks letters of some names, which are boxes in PNG and PDF. SVG keeps them.": any(
            "Glyph" in str(each.message) for each in raised
        ),
    }
    written = f"{counted(len(jobs) * len(formats), 'file')} in {folder}"
    return [*(f"Warning: {line}" for line, holds in cautions.items() if holds), written]
