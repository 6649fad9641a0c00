"""Whether a perturbation's cells differ from the controls in batch, in depth or in their mix of types."""

import numpy as np
from scipy.special import ndtr

from crl_core.arrays import Matrix, Vector
from crl_core.inference.rates import q_values
from crl_core.layout import Layout, cells_by
from crl_core.preprocessing.filters import differ
from crl_core.preprocessing.normalisation import group_means
from crl_core.preprocessing.nuisance import make_design
from crl_core.preprocessing.preparation import Preparation
from crl_core.preprocessing.units import choose_plots, deflate, learn_variation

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
    raw = design.group_means(single)
    gap = (raw - design.matched(raw))[:, design.levels.shape[1]]
    error = np.array([design.terms[cells, 0].std(ddof=1) / np.sqrt(len(cells)) for cells in cells_by(single)])
    return np.exp(gap * (np.abs(gap) > np.maximum(np.log(DEPTH_RATIO), CHECK_Z * error)))


def compare_shares(layout: Layout, types: Matrix) -> tuple[Matrix, Matrix, Vector]:
    """Each single's shares of the types, those of controls from its batches, and the q-value of a change.

    types: (cells, types), 1 for a cell's own.
    """
    code, control = layout.code, layout.control
    design = make_design(layout.batch, np.empty((len(code), 0)), control)
    fit = design.rows(np.flatnonzero(control)).T @ types[control]
    sizes, q = np.bincount(layout.single + 1)[1:, None], design.group_means(layout.single) @ design.basis
    shares, expected = group_means(types, layout.single), q @ fit
    variance = np.maximum(types[code >= 0].var(axis=0), 1 / len(code))
    # A share near zero has a small variance, so each side's own is the least that is assumed.
    own, shared = np.maximum(shares * (1 - shares), variance) / sizes, np.sum(q**2, axis=1, keepdims=True)
    z = (shares - expected) / np.sqrt(own + variance * shared)
    plots = [choose_plots(code, unit, np.random.default_rng(0)) for unit in layout.units.values()]
    means = [(plot, group_means(types, plot)) for plot in plots]
    variation = learn_variation(layout, design, means, fit, variance, np.ones(len(variance), bool))
    largest = np.abs(deflate(z, variation.excesses, variation.load)).max(axis=1)
    return shares, expected, q_values(np.minimum(2 * ndtr(-largest) * z.shape[1], 1))
