"""Many guides a cell: every perturbation is estimated beside the others, in one linear regression.

Deep cells show more of their guides, and differ in expression too (Barry et al. 2021). Depth is therefore a
regressor, and so is the number of guides that a cell shows. Given that number, which guides they are is
chance, so no state of the cell can pass for an effect: a target is compared with a control guide in its
place.

An *entry* is one guide in one cell. Less what the cell's other guides did, it is like a cell with that guide
alone, and the tests and fits for one guide a cell take entries as their cells.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.blocks import Chunked, Writable, pieces
from crl_core.layout import CONTROL, MIN_CELLS, Guides, Layout, indicator
from crl_core.preprocessing.nuisance import BLOCK_CELLS, Regressors
from crl_core.preprocessing.strata import CellGroups, find_units

# In cells. It leaves a perturbation that is never seen apart from another a huge variance, and no NaN.
RIDGE = 1e-6
# A perturbation that keeps less than this many cells' worth of information of its own is not tested.
LEAST_OWN_CELLS = MIN_CELLS / 4
# The tests on components take entries as independent, which holds while the variance is within this factor.
INDEPENDENT = 1.25


@dataclass(frozen=True)
class Entries:
    """In the order of the cells. The layout has a row for each, and one perturbation a row."""

    cell: Index
    guide: Index  # -1 where the cell stands in for a control guide
    layout: Layout


def guides_a_cell(layout: Layout, guides: Guides) -> Vector | None:
    """Each cell's number of guides, if control guides lie beside targets and so can be the baseline."""
    controls = guides.carried @ (guides.target_among([CONTROL]) == 0)
    if np.sum((controls > 0) & (layout.n_carried > 0)) < MIN_CELLS:
        return None
    return layout.n_carried + controls.astype(float)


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
    """With X the cells' singles and Q their orthonormal regressors, effects are `inverse (X'Y - X'Q Q'Y)`."""

    members: sparse.csr_array  # X
    design: Regressors  # its reference is every cell that is kept
    overlap: Matrix  # X'Q
    inverse: Matrix  # (singles, singles): times one cell's variance, the effects' covariance

    @classmethod
    def of(cls, layout: Layout, design: Regressors) -> "Joint":
        members, parts = layout.members.astype(float), pieces(len(layout.kept), BLOCK_CELLS)
        overlap = np.sum([members[rows].T @ design.rows(rows) for rows in parts], axis=0)
        information = (members.T @ members).toarray() - overlap @ overlap.T
        information[np.diag_indices_from(information)] += RIDGE
        return cls(layout.members, design, overlap, np.linalg.inv(information))

    @property
    def estimable(self) -> Mask:
        return np.diag(self.inverse) < 1 / LEAST_OWN_CELLS

    def entangled(self, entries: Layout) -> Mask:
        """The singles that share so many cells with another that their entries overstate what is known."""
        sizes = np.bincount(entries.code)
        return np.diag(self.inverse) > INDEPENDENT * (1 / sizes[1:] + 1 / sizes[0])

    def solve(self, sums: Matrix, fit: Matrix) -> Matrix:
        """The effects (singles, columns), given `X'Y` and `Q'Y`."""
        return self.inverse @ (sums - self.overlap @ fit)

    def regress(self, matrix: Chunked) -> tuple[Matrix, Matrix]:
        """The effects on a matrix's columns, and the regressors' coefficients beside them."""
        sums, fit = np.zeros((len(self.inverse), matrix.shape[1])), 0.0
        for rows in matrix.slices():
            block = matrix.read(rows)
            sums += self.members[rows].T @ block
            fit = fit + (self.design.rows(rows).T * self.design.reference[rows]) @ block
        effects = self.solve(sums, np.asarray(fit))
        return effects, fit - self.overlap.T @ effects

    def unmix(self, matrix: Chunked, entries: Entries, out: Writable, only: Mask | None = None) -> None:
        """Write each entry's row: its cell's, less the regressors' and the other guides' parts.

        only: the singles whose parts are taken out, in place of all that.
        """
        effects, fit = self.regress(matrix)
        if only is not None:
            effects, fit = effects * only[:, None], 0 * fit
        own = np.vstack([effects, np.zeros(effects.shape[1])])
        for rows in out.slices():
            cells = entries.cell[rows]
            others = self.members[cells] @ effects - own[entries.layout.single[rows]]
            out.write(rows, matrix.take(cells) - self.design.rows(cells) @ fit - others)

    def plot_means(self, plots: sparse.csr_array, sums: Matrix, fit: Matrix, effects: Matrix) -> Matrix:
        """The mean residuals of groups of cells. plots: (cells, plots). sums: theirs. fit: `Q'Y`."""
        parts = pieces(plots.shape[0], BLOCK_CELLS)
        regressors = np.sum([plots[rows].T @ self.design.rows(rows) for rows in parts], axis=0)
        fitted = regressors @ (fit - self.overlap.T @ effects) + (plots.T @ self.members) @ effects
        return (sums - fitted) / plots.sum(axis=0)[:, None]
