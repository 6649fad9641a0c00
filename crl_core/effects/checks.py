"""Whether a perturbation's cells differ from the controls in batch, in depth or in their mix of types."""

import numpy as np
from scipy.special import ndtr
from scipy.stats import false_discovery_control

from crl_core.arrays import Matrix, Vector
from crl_core.layout import Layout, cells_by
from crl_core.preprocessing.cell_types import differ
from crl_core.preprocessing.normalisation import group_sums
from crl_core.preprocessing.nuisance import make_design
from crl_core.preprocessing.preparation import Preparation
from crl_core.preprocessing.units import choose_plots, deflate, fit_excess, fit_probes, loads

# Standard errors by which a departure must stand out: about one false flag in a thousand.
CHECK_Z = 3.0
# Batches are lopsided when half of a perturbation's cells would have to move to match the controls.
LOPSIDED = 0.5
# Beyond this ratio, what the regression leaves of depth moved the components of thinned cells.
DEPTH_RATIO = 1.25


def lopsided(cells: Vector, controls: Vector) -> bool:
    """Whether a perturbation's cells lie in other batches than the controls. Both are counts by batch."""
    moved = np.abs(cells / cells.sum() - controls / controls.sum()).sum() / 2
    return bool(moved >= LOPSIDED) and differ(cells, controls)


def depth_ratios(prepared: Preparation) -> Vector:
    """Each single's depth over that of the controls in its batches; exactly 1 unless it is clearly off."""
    design, single = prepared.design, prepared.layout.single
    if not prepared.depth_removed:
        return np.ones(len(prepared.layout.singles))
    raw = design.group_means(np.flatnonzero(single >= 0), single[single >= 0])
    gap = (raw - design.matched(raw))[:, design.levels.shape[1]]
    error = np.array([design.terms[cells, 0].std(ddof=1) / np.sqrt(len(cells)) for cells in cells_by(single)])
    return np.exp(gap * (np.abs(gap) > np.maximum(np.log(DEPTH_RATIO), CHECK_Z * error)))


def compare_shares(layout: Layout, types: Matrix) -> tuple[Matrix, Matrix, Vector]:
    """Each single's shares of the types, those of controls from its batches, and the q-value of a change.

    types: (cells, types), 1 for a cell's own.
    """
    code, control = layout.code, layout.control
    design, cells = make_design(layout.batch, np.empty((len(code), 0)), control), np.flatnonzero(code > 0)
    group, sizes = code[cells] - 1, np.bincount(code[cells] - 1)[:, None]
    fit, q = (
        design.rows(np.flatnonzero(control)).T @ types[control],
        design.group_means(cells, group) @ design.basis,
    )
    shares, expected = group_sums(types[cells], group, len(sizes)) / sizes, q @ fit
    variance = np.maximum(types[code >= 0].var(axis=0), 1 / len(code))
    # A share near zero has a small variance, so each side's own is the least that is assumed.
    own, shared = np.maximum(shares * (1 - shares), variance) / sizes, np.sum(q**2, axis=1, keepdims=True)
    z = (shares - expected) / np.sqrt(own + variance * shared)
    excesses, load = [], np.zeros((len(sizes), 0))
    for unit in layout.units.values():
        plot = choose_plots(code, unit, np.random.default_rng(0))
        if len(studied := np.flatnonzero(plot >= 0)):
            probes = fit_probes(design, code, unit, plot, np.ones(len(sizes) + 1, bool))
            if len(probes.load):
                values = probes.of_cells(studied, types[studied]) - probes.rows @ fit
                excesses.append(fit_excess(values / np.sqrt(variance), probes.load))
                load = np.column_stack([load, loads(design, unit, cells, group)])
    largest = np.abs(deflate(z, excesses, load)).max(axis=1)
    return shares, expected, false_discovery_control(np.minimum(2 * ndtr(-largest) * z.shape[1], 1))
