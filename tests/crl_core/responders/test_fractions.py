import numpy as np
import pytest

from crl_core.responders.fractions import fraction_intervals, pinned

FACTORS = 12


def intervals(shift, fraction, cells=400, perturbations=1, far=0.0, draw="normal", estimate=None):
    """Perturbations that shift the first factor of their responders. A share `far` lie five further out."""
    rng = np.random.default_rng(0)
    size = (cells * perturbations + 2000, FACTORS)
    values = rng.standard_t(5, size) * 0.6**0.5 if draw == "heavy" else rng.standard_normal(size)
    controls, values = values[:2000], values[2000:]
    values[:, 0] += shift * (rng.random(len(values)) < fraction) + 5 * (rng.random(len(values)) < far)
    estimates = np.full(perturbations, estimate or fraction)
    return fraction_intervals(values, np.arange(len(values)) % perturbations, controls, estimates)


@pytest.mark.parametrize("shift", [4.0, -4.0])
@pytest.mark.parametrize("fraction", [0.3, 0.7, 1.0])
def test_a_strong_shift_pins_its_fraction(shift, fraction):
    assert pinned(intervals(shift, fraction, perturbations=5)).all()


@pytest.mark.parametrize("draw", ["normal", "heavy"])
@pytest.mark.parametrize("shift", [0.8, 2.0, 4.0])
def test_the_truth_is_covered_without_help_from_the_estimate(shift, draw):
    low = intervals(shift, 0.6, perturbations=40, draw=draw, estimate=1.0)[:, 0]
    high = intervals(shift, 0.6, perturbations=40, draw=draw, estimate=0.01)[:, 1]
    assert ((low <= 0.6) & (high >= 0.6)).mean() >= 0.9


@pytest.mark.parametrize(("shift", "cells"), [(0.0, 400), (0.6, 400), (1.0, 40), (3.0, 1)])
def test_a_weak_shift_or_few_cells_do_not(shift, cells):
    assert not pinned(intervals(shift, 0.6, cells, perturbations=10)).any()


def test_a_few_far_cells_do_not_pass_for_the_only_responders():
    low, high = intervals(0.3, 1.0, cells=700, far=0.035, estimate=0.035)[0]
    assert low <= 0.035 and high > 0.9
