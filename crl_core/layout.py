"""The design of a screen: what each cell carries, and which other cells it shares a batch or a unit with."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from crl_core.arrays import Index, Mask

CONTROL = "control"
# Fewer cells than this give no usable covariance, for the controls or for a perturbation.
MIN_CELLS = 20


@dataclass(frozen=True)
class Layout:
    """A cell that is no control and carries nothing is left out of the analysis."""

    perturbations: list[str]  # sorted
    carries: sparse.csr_array  # (cells, perturbations)
    control: Mask  # (cells,)
    batch: Index  # (cells,): each batch has a baseline of its own
    units: dict[str, Index] = field(default_factory=dict)  # kind, such as guides -> each cell's, or -1

    @classmethod
    def of(
        cls, conditions: Sequence[str], code: Index, combinations: Mapping[str, Sequence[str]], batch: Index
    ) -> Layout:
        """code: (cells,), into `conditions`: "control", a perturbation, a combination, or "" to leave out.

        >>> layout = Layout.of(["control", "B", "A+B"], np.arange(3), {"A+B": "AB"}, np.zeros(3, int))
        >>> layout.perturbations, layout.singles, layout.code.tolist()
        (['A', 'B'], ['B'], [0, 1, -1])
        """
        rows = [[] if name in (CONTROL, "") else combinations.get(name, [name]) for name in conditions]
        names, column = np.unique(np.array([name for row in rows for name in row], str), return_inverse=True)
        entries = np.ones(len(column), np.float32), column, np.cumsum([0, *map(len, rows)])
        carries = sparse.csr_array(entries, (len(rows), len(names)))
        return cls(names.tolist(), carries[code], (np.array(conditions) == CONTROL)[code], batch)

    @cached_property
    def n_carried(self) -> Index:
        return np.diff(self.carries.indptr)

    @cached_property
    def kept(self) -> Mask:
        return self.control | (self.n_carried > 0)

    @cached_property
    def singles(self) -> list[str]:
        """The perturbations that some cells carry alone."""
        return [self.perturbations[j] for j in np.unique(self.carries[self.n_carried == 1].indices)]

    @cached_property
    def single(self) -> Index:
        """Each cell's place in `singles`, or -1."""
        single, alone = np.full(len(self.control), -1), self.n_carried == 1
        single[alone] = np.unique(self.carries[alone].indices, return_inverse=True)[1]
        return single

    @cached_property
    def code(self) -> Index:
        """0 for a control, then the singles; -1 for any other cell."""
        return np.where(self.control | (self.single >= 0), self.single + 1, -1)

    @cached_property
    def conditions(self) -> tuple[list[str], Index]:
        """The same with the combinations after the singles: the labels, and each cell's number or -1."""
        code, several = self.code.copy(), self.n_carried > 1
        spelt = ["+".join(self.perturbations[j] for j in row) for row in self.carries[several].tolil().rows]
        combinations, which = np.unique(np.array(spelt, str), return_inverse=True)
        code[several] = 1 + len(self.singles) + which
        return [CONTROL, *self.singles, *combinations.tolist()], code

    @cached_property
    def condition(self) -> np.ndarray:
        """Each cell's label; "" if it is left out."""
        labels, code = self.conditions
        return np.array([*labels, ""])[code]

    @property
    def unit_table(self) -> Index:
        """The units as (cells, kinds)."""
        return np.array(list(self.units.values()), int).reshape(-1, len(self.control)).T

    def environment(self, perturbations: Sequence[str]) -> Index:
        """0 for a control, 1..m for a cell that carries one of these alone, and -1 for any other."""
        number = {name: m for m, name in enumerate(perturbations, 1)}
        return np.array([0, *(number.get(name, -1) for name in self.singles), -1])[self.code]

    def take(self, rows: Index) -> Layout:
        units = {kind: unit[rows] for kind, unit in self.units.items()}
        return Layout(self.perturbations, self.carries[rows], self.control[rows], self.batch[rows], units)

    def without(self, cells: Mask) -> Layout:
        """The same rows, with these cells left out."""
        carries = sparse.csr_array(self.carries * ~cells[:, None])
        carries.eliminate_zeros()
        units = {kind: np.where(cells, -1, unit) for kind, unit in self.units.items()}
        return replace(self, carries=carries, control=self.control & ~cells, units=units)


def cells_by(code: Index) -> list[Index]:
    """The rows that have each code from 0 up."""
    return np.split(np.argsort(code, kind="stable"), np.cumsum(np.bincount(code + 1))[:-1])[1:]


def crossed(first: Index, *others: Index) -> Index:
    """A code from 0 up for each combination of the codes that occurs."""
    for code in others:
        first = np.unique(first * (code.max() + 2) + code + 1, return_inverse=True)[1]
    return first


def cross_table(first: Index, second: Index) -> Index:
    """The number of cells with each pair of codes. Those with -1 in `first` do not count."""
    table = np.zeros((first.max() + 2, second.max() + 1), int)
    np.add.at(table, (first, second), 1)
    return table[:-1]


def refines(fine: Index, coarse: Index) -> bool:
    """Whether each code of `fine` lies within one code of `coarse`."""
    within = np.zeros(fine.max(initial=0) + 2, int)
    within[fine] = coarse
    return bool((within[fine] == coarse).all())
