"""From the perturbations' profiles to named programs, with their members."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from crl_core.arrays import Index, Vector
from crl_core.layout import cells_by
from crl_core.programs.grouping import group, orientation, stability
from crl_core.programs.profiles import Profiles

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
    ) -> Grouping:
        """labels: -1 for no program. rank: the order within programs. The first give the default names."""
        order = rank[np.argsort(labels[rank], kind="stable")][np.sum(labels < 0) :]
        members = [perturbations[row] for row in order]
        names = names or name_programs([[members[row] for row in rows] for rows in cells_by(labels[order])])
        return cls(names, members, labels[order], sign[order], strength[order], stable[order])

    @property
    def members(self) -> dict[str, list[str]]:
        """Each program's perturbations."""
        rows = zip(self.names, cells_by(self.program), strict=True)
        return {name: [self.perturbations[row] for row in own] for name, own in rows}

    def labels(self, perturbations: Sequence[str]) -> Index:
        """The program of each of these, or -1."""
        program = dict(zip(self.perturbations, self.program, strict=True))
        return np.array([program.get(name, -1) for name in perturbations], int)


def find_programs(
    profiles: Profiles, asked: int | None = None, given: Mapping[str, str] | None = None
) -> Grouping:
    """asked: the number of programs. given: each perturbation's program, in place of the learned ones.

    A given program needs an active member. They keep their order.
    """
    singles, signatures, strength = profiles.perturbations, profiles.signatures, profiles.strength
    if not singles:
        return Grouping([], [], np.empty(0, int), np.empty(0, int), np.empty(0), np.empty(0))
    regroup = partial(
        group,
        most=asked or profiles.most,
        exactly=bool(asked),
        threshold=profiles.threshold,
        optional=profiles.only_own,
    )
    if given is None:
        names, labels = None, regroup(signatures)
    else:
        active = set(singles)
        names = list(dict.fromkeys(name for single, name in given.items() if single in active))
        labels = np.array([names.index(given[single]) if single in given else -1 for single in singles])
    # The user's groups are not less stable for leaving a perturbation out.
    judged = (labels >= 0) | (given is None)
    overlap = stability(labels, profiles.resamples(), lambda again: np.where(judged, regroup(again), -1))
    sign, rank = orientation(signatures, labels, strength), np.lexsort((-strength, ~signatures.measurable))
    return Grouping.of(singles, labels, sign, strength, overlap * profiles.redetection, rank, names)


def name_programs(members: Sequence[Sequence[str]]) -> list[str]:
    """Name each program after its first members, which should be its strongest.

    >>> name_programs([["JAK2", "IFNGR1", "IFNGR2", "STAT1"], ["SMAD4"]])
    ['JAK2/IFNGR1/IFNGR2 (+1)', 'SMAD4']
    """
    names: list[str] = []
    for perturbations in members:
        shown = min(len(perturbations), MOST_NAMED)
        while shown > 1 and len("/".join(perturbations[:shown])) > LONGEST_NAME:
            shown -= 1
        name = "/".join(perturbations[:shown])
        if len(perturbations) > shown:
            name += f" (+{len(perturbations) - shown})"
        while name in (GENE_COLUMN, *names):
            name += " program"
        names.append(name)
    return names
