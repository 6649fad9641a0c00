"""Named programs with their members, and how alike two groupings are."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from crl_core.arrays import Index, Mask, Vector
from crl_core.layout import cells_by, crossed

Resample = TypeVar("Resample")

# Names longer than this crowd a graph's nodes.
LONGEST_NAME = 24
MOST_NAMED = 3
# programs.csv has a column of this name beside one for each program.
GENE_COLUMN = "gene"


@dataclass(frozen=True)
class Grouping:
    """The arrays have an entry for each of the `perturbations`: by program, and the strongest first."""

    names: list[str]
    perturbations: list[str]
    program: Index  # into `names`
    sign: Index  # +1 is the way of the program's strongest
    strength: Vector
    stability: Vector

    @classmethod
    def of(
        cls,
        perturbations: list[str],
        labels: Index,
        sign: Index,
        strength: Vector,
        stable: Vector,
        rank: Index,
        names: list[str] | None = None,
    ) -> "Grouping":
        """labels: -1 for no program. rank: the order within programs. The first give the default names."""
        order = rank[np.argsort(labels[rank], kind="stable")][np.sum(labels < 0) :]
        members = [perturbations[row] for row in order]
        names = names or name_programs([[members[row] for row in rows] for rows in cells_by(labels[order])])
        return cls(names, members, labels[order], sign[order], strength[order], stable[order])

    @property
    def members(self) -> dict[str, list[str]]:
        """Each program's perturbations."""
        members: dict[str, list[str]] = {name: [] for name in self.names}
        for perturbation, program in zip(self.perturbations, self.program, strict=True):
            members[self.names[program]].append(perturbation)
        return members

    def labels(self, perturbations: Sequence[str]) -> Index:
        """The program of each of these, or -1."""
        program = dict(zip(self.perturbations, self.program, strict=True))
        return np.array([program.get(name, -1) for name in perturbations], int)

    def first(self, programs: int, without: Iterable[str] = ()) -> "Grouping":
        """The first programs alone, less some members. Each program keeps its strongest."""
        leads = np.diff(self.program, prepend=-1) > 0
        kept = (self.program < programs) & (leads | ~np.isin(self.perturbations, list(without)))
        arrays = (each[kept] for each in (self.program, self.sign, self.strength, self.stability))
        return Grouping(
            self.names[:programs], [self.perturbations[row] for row in np.flatnonzero(kept)], *arrays
        )


def name_programs(members: Sequence[Sequence[str]]) -> list[str]:
    """Name each program after its first members, which should be its strongest.

    >>> name_programs([["JAK2", "IFNGR1", "IFNGR2", "STAT1"], ["SMAD4"]])
    ['JAK2/IFNGR1/IFNGR2 (+1)', 'SMAD4']
    """
    names = {GENE_COLUMN: None}
    for perturbations in members:
        shown = min(len(perturbations), MOST_NAMED)
        while shown > 1 and len("/".join(perturbations[:shown])) > LONGEST_NAME:
            shown -= 1
        name = "/".join(perturbations[:shown])
        if len(perturbations) > shown:
            name += f" (+{len(perturbations) - shown})"
        while name in names:
            name += " program"
        names[name] = None
    return list(names)[1:]


def stability(labels: Index, resamples: Iterable[Resample], regroup: Callable[[Resample], Index]) -> Vector:
    """For each perturbation, the mean Jaccard index of its program with its program in a resample."""
    return np.mean([overlap(labels, regroup(resample)) for resample in resamples], axis=0)


def overlap(labels: Index, again: Index) -> Vector:
    """For each perturbation, the Jaccard index of its two programs."""
    both = _group_sizes(crossed(labels, again))
    return (again >= 0) * both / (_group_sizes(labels) + _group_sizes(again) - both)


def stays(labels: Index, again: Index) -> Mask:
    """Whether each one is again with at least half of those in its program that have a program again."""
    return (again >= 0) & (
        2 * _group_sizes(crossed(labels, again)) >= _group_sizes(crossed(labels, again >= 0))
    )


def _group_sizes(labels: Index) -> Index:
    _, inverse, counts = np.unique(labels, return_inverse=True, return_counts=True)
    return counts[inverse]
