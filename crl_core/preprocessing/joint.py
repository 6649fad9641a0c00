"""Many guides a cell: every perturbation is estimated beside the others, in one linear regression.

Deep cells show more of their guides, and differ in expression too (Barry et al. 2021). Depth is therefore a
regressor, and so is the number of guides that a cell shows. Given that number, which guides they are is
chance, so no state of the cell can pass for an effect: a target is compared with a control guide in its
place.

An *entry* is one guide in one cell. Less what the cell's other guides did, it is like a cell with that guide
alone, and the tests and fits for one guide a cell take entries as their cells.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.blocks import Chunked, Writable, pieces
from crl_core.layout import CONTROL, MIN_CELLS, Guides, Layout, indicator
from crl_core.preprocessing.genes import BLOCK_VALUES, beyond_chance
from crl_core.preprocessing.nuisance import BLOCK_CELLS, Regressors
from crl_core.preprocessing.strata import CellGroups, find_units

# In cells. It leaves a perturbation that is never seen apart from another a huge variance, and no NaN.
RIDGE = 1e-6
# A perturbation that keeps less than this many cells' worth of information of its own is not tested.
LEAST_OWN_CELLS = MIN_CELLS / 4
# Among fewer singles than this, being like the median one is no sign of doing nothing.
FEWEST_QUIET = 3


@dataclass(frozen=True)
class Entries:
    """In the order of the cells. The layout has a row for each, and one perturbation a row."""

    cell: Index
    guide: Index  # -1 where the cell stands in for a control guide
    layout: Layout

    @property
    def has_control_guides(self) -> bool:
        return bool((self.guide >= 0).all())


def guides_a_cell(layout: Layout, guides: Guides) -> Vector | None:
    """Each cell's number of guides, if the control guides can be the baseline."""
    return (
        (layout.n_carried + guides.n_controls).astype(float)
        if guides.serve_as_baseline(layout.kept)
        else None
    )


def find_entries(layout: Layout, groups: CellGroups) -> Entries:
    """Without control guides for a baseline, every cell less all of its guides is a control."""
    assert groups.guides
    condition, (cell, guide) = (
        groups.guides.target_among([CONTROL, *layout.singles]),
        groups.guides.carried.nonzero(),
    )
    has_controls = guides_a_cell(layout, groups.guides) is not None
    used = layout.kept[cell] & (condition[guide] >= (0 if has_controls else 1))
    extra = np.flatnonzero(layout.kept & (not has_controls))
    cell, guide = np.r_[cell[used], extra], np.r_[guide[used], np.full(len(extra), -1)]
    order = np.argsort(cell, kind="stable")
    cell, guide = cell[order], guide[order]
    code = np.append(condition, 0)[guide]
    single = Layout(layout.singles, indicator(code - 1), code == 0, layout.batch[cell], arms=layout.arms)
    units = find_units(single, replace(replace(groups, guides=None).take(cell), guide=guide))
    return Entries(cell, guide, replace(single, units=units))


@dataclass(frozen=True)
class Joint:
    """For the cells' singles X and orthonormal regressors Q, coefficients are `inverse (X'Y - X'Q Q'Y)`."""

    members: sparse.csr_array  # X
    design: Regressors  # its reference is every cell that is kept
    overlap: Matrix  # X'Q
    inverse: Matrix  # (singles, singles)
    quiet: Vector  # (singles,): weights of those that stand in for control guides; zero beside real ones

    @classmethod
    def of(cls, layout: Layout, design: Regressors) -> "Joint":
        members, parts = layout.members.astype(float), pieces(len(layout.kept), BLOCK_CELLS)
        overlap = np.sum([members[rows].T @ design.rows(rows) for rows in parts], axis=0)
        information = (members.T @ members).toarray() - overlap @ overlap.T
        information[np.diag_indices_from(information)] += RIDGE
        return cls(layout.members, design, overlap, np.linalg.inv(information), np.zeros(len(overlap)))

    def against_the_quiet(self, shift: Matrix, variance: Vector) -> "Joint":
        """With the singles that do not differ from the median single as the baseline, if there are enough.

        Whatever goes with showing one more guide is in every coefficient. shift: those of the genes.
        """
        even = replace(self, quiet=np.full(len(shift), 1 / len(shift)))
        z = (shift - np.median(shift, axis=0)) / np.sqrt(
            even.variance[:, None] * variance + np.finfo(float).tiny
        )
        is_quiet = even.estimable & (np.abs(z).max(axis=1) < beyond_chance(len(variance)))
        return replace(self, quiet=is_quiet / is_quiet.sum()) if is_quiet.sum() >= FEWEST_QUIET else self

    @cached_property
    def variance(self) -> Vector:
        """Of each effect, over that of one cell."""
        with_quiet = self.inverse @ self.quiet
        return np.diag(self.inverse) - 2 * with_quiet + self.quiet @ with_quiet

    def effects(self, coefficients: Matrix) -> Matrix:
        return coefficients - (self.quiet @ coefficients).astype(coefficients.dtype)

    @property
    def estimable(self) -> Mask:
        return self.variance < 1 / LEAST_OWN_CELLS

    def overstatement(self, entries: Layout) -> Vector:
        """Each effect's variance over what it would be if its entries were independent cells."""
        sizes, fitted = np.bincount(entries.code), len(self.inverse) + self.design.basis.shape[1]
        left = max(1 - fitted / self.design.reference.sum(), RIDGE)
        return self.variance / (1 / sizes[1:] + 1 / sizes[0]) / left

    def solve(self, sums: Matrix, fit: Matrix) -> Matrix:
        """The coefficients (singles, columns), given `X'Y` and `Q'Y`."""
        solved = np.empty_like(sums)
        for part in pieces(sums.shape[1], 4 * BLOCK_VALUES // len(sums)):
            solved[:, part] = self.inverse @ (sums[:, part] - self.overlap @ fit[:, part])
        return solved

    def regress(self, matrix: Chunked) -> tuple[Matrix, Matrix]:
        """The singles' coefficients for a matrix's columns, and the regressors'."""
        sums, fit = np.zeros((len(self.inverse), matrix.shape[1])), 0.0
        for rows in matrix.slices():
            block = matrix.read(rows)
            sums += self.members[rows].T @ block
            fit = fit + (self.design.rows(rows).T * self.design.reference[rows]) @ block
        coefficients = self.solve(sums, np.asarray(fit))
        return coefficients, fit - self.overlap.T @ coefficients

    def unmix(
        self,
        matrix: Chunked,
        entries: Entries,
        out: Writable,
        kept: Vector | float = 1.0,
        only: Mask | None = None,
    ) -> None:
        """Write each entry's row: its cell's, less the regressors' and the other guides' parts.

        kept: the share of each single's own effect that stays.
        only: the singles whose parts are taken out, in place of all that.
        """
        parts, fit = self.regress(matrix)
        effects = self.effects(parts) * np.reshape(kept, (-1, 1))
        if only is not None:
            parts, effects, fit = effects * only[:, None], effects * only[:, None], 0 * fit
        own = np.vstack([effects, np.zeros(effects.shape[1])])
        for rows in out.slices():
            cells = entries.cell[rows]
            others = self.members[cells] @ parts - own[entries.layout.single[rows]]
            out.write(rows, matrix.take(cells) - self.design.rows(cells) @ fit - others)

    def plot_means(self, plots: sparse.csr_array, sums: Matrix, fit: Matrix, solved: Matrix) -> Matrix:
        """The mean residuals of groups of cells. plots: (cells, plots). sums: theirs. fit: `Q'Y`."""
        parts = pieces(plots.shape[0], BLOCK_CELLS)
        regressors = np.sum([plots[rows].T @ self.design.rows(rows) for rows in parts], axis=0)
        fitted = regressors @ (fit - self.overlap.T @ solved) + (plots.T @ self.members) @ solved
        return (sums - fitted) / plots.sum(axis=0)[:, None]
