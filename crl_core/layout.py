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


def arm(condition: str, context: str) -> str:
    """The name of a condition in one context, beside the same condition in others."""
    return f"{condition} in {context}" if context and condition not in (CONTROL, "") else condition


@dataclass(frozen=True)
class Guides:
    """The guides that the cells carry. One with several targets is listed once for each."""

    names: list[str]
    targets: list[str]  # a perturbation, or "control"
    carried: sparse.csr_array  # (cells, guides)

    def take(self, rows: Index) -> Guides:
        return replace(self, carried=self.carried[rows])

    def in_arms(self, context: Index, contexts: Sequence[str]) -> Guides:
        """Each guide once for each context. context: each cell's."""
        targets = [arm(target, name) for name in contexts for target in self.targets]
        return Guides(self.names * len(contexts), targets, _by_context(self.carried, context, len(contexts)))

    @property
    def n_controls(self) -> Index:
        """Each cell's number of control guides."""
        return (self.carried @ (self.target_among([CONTROL]) == 0)).astype(int)

    def serve_as_baseline(self, cells: Mask) -> bool:
        """Whether these cells have enough control guides, in about as much company as other guides have."""
        each, controls = self.carried.sum(axis=1)[cells], self.n_controls[cells]
        others = each - controls
        return bool(
            controls.sum() >= MIN_CELLS
            and 2 * (controls @ each) * others.sum() >= (others @ each) * controls.sum()
        )

    def target_among(self, conditions: Sequence[str]) -> Index:
        """Each guide's place in `conditions`, or -1."""
        number = {name: place for place, name in enumerate(conditions)}
        return np.array([number.get(name, -1) for name in self.targets], int)


@dataclass(frozen=True)
class Layout:
    """A cell that is no control and carries nothing is left out of the analysis.

    If it is `crowded`, cells carry many guides by chance, and every cell informs each of its perturbations.
    Otherwise a cell with several is a combination, which informs none.
    """

    perturbations: list[str]  # sorted
    carries: sparse.csr_array  # (cells, perturbations)
    control: Mask  # (cells,)
    batch: Index  # (cells,): each batch has a baseline of its own
    units: dict[str, Index] = field(default_factory=dict)  # kind, such as guides -> each cell's, or -1
    crowded: bool = False
    arms: dict[str, tuple[str, str]] = field(default_factory=dict)  # perturbation -> its target and context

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

    @classmethod
    def of_guides(cls, guides: Guides, batch: Index) -> Layout:
        """The crowded layout. A cell that has only control guides is a control."""
        names = sorted(set(guides.targets) - {CONTROL})
        carries = (guides.carried @ indicator(guides.target_among(names), len(names)) > 0).astype(np.float32)
        control = (guides.carried.sum(axis=1) > 0) & (carries.sum(axis=1) == 0)
        return cls(names, carries.sorted_indices(), control, batch, crowded=True)

    def in_arms(self, context: Index, contexts: Sequence[str]) -> Layout:
        """With a perturbation for each target in each context. context: each cell's."""
        arms = {arm(target, name): (target, name) for name in contexts for target in self.perturbations}
        order = np.argsort(list(arms))
        carries = _by_context(self.carries, context, len(contexts))[:, order].sorted_indices()
        return replace(self, perturbations=sorted(arms), carries=carries, arms=arms)

    @cached_property
    def n_carried(self) -> Index:
        return np.diff(self.carries.indptr)

    @cached_property
    def kept(self) -> Mask:
        return self.control | (self.n_carried > 0)

    @cached_property
    def singles(self) -> list[str]:
        """The perturbations whose own effect the cells can show."""
        return [self.perturbations[j] for j in self._shown]

    @cached_property
    def _shown(self) -> Index:
        return np.unique((self.carries if self.crowded else self.carries[self.n_carried == 1]).indices)

    @cached_property
    def members(self) -> sparse.csr_array:
        """(cells, singles), 1 where the cell informs the single."""
        return self.carries[:, self._shown] if self.crowded else indicator(self.single, len(self.singles))

    @cached_property
    def single(self) -> Index:
        """The place in `singles` of what each cell carries alone, or -1."""
        single, alone = np.full(len(self.control), -1), self.n_carried == 1
        single[alone] = np.searchsorted(self._shown, self.carries[alone].indices)
        return single

    def target(self, perturbation: str) -> str:
        return self.arms.get(perturbation, (perturbation, ""))[0]

    def context(self, perturbation: str) -> str:
        return self.arms.get(perturbation, (perturbation, ""))[1]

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
        cells = {"carries": self.carries[rows], "control": self.control[rows], "batch": self.batch[rows]}
        return replace(self, units=units, **cells)

    def as_controls(self) -> Layout:
        """The kept cells, as if none carried anything."""
        return Layout([], self.carries[:, :0], self.kept, self.batch)

    def without(self, cells: Mask) -> Layout:
        """The same rows, with these cells left out."""
        carries = sparse.csr_array(self.carries * ~cells[:, None])
        carries.eliminate_zeros()
        units = {kind: np.where(cells, -1, unit) for kind, unit in self.units.items()}
        return replace(self, carries=carries, control=self.control & ~cells, units=units)


def _by_context(table: sparse.csr_array, context: Index, n_contexts: int) -> sparse.csr_array:
    """A block of columns for each context, with each cell's entries in its own."""
    columns = table.indices + table.shape[1] * np.repeat(context, np.diff(table.indptr))
    shape = table.shape[0], table.shape[1] * n_contexts
    return sparse.csr_array((table.data, columns.astype(np.int32), table.indptr), shape)


def indicator(code: Index, n_codes: int | None = None) -> sparse.csr_array:
    """(cells, codes), 1 at each cell's code. The row of a cell with -1 is empty."""
    # With wider indices here, SciPy would widen those of a whole block of cells to match.
    offsets, known = np.r_[0, np.cumsum(code >= 0)].astype(np.int32), code[code >= 0].astype(np.int32)
    shape = len(code), code.max(initial=-1) + 1 if n_codes is None else n_codes
    return sparse.csr_array((np.ones(len(known), np.float32), known, offsets), shape)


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
