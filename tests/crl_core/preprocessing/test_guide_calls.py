import numpy as np
import pytest

from crl_core.preprocessing.guide_calls import carried_guides


def planted(cells=2000, guides=50, umis=60, ambient=0.03, per_cell=None):
    """Gamma-Poisson counts over a log-normal soup, unlike the model. One guide a cell, or `per_cell`."""
    rng = np.random.default_rng(0)
    depth, level = rng.lognormal(0, 0.7, (cells, 1)), rng.lognormal(0, 0.4, guides)
    carried = rng.random((cells, guides)) < (per_cell or 0.05) / guides
    if not per_cell:
        carried[np.arange(cells), rng.integers(guides, size=cells)] |= rng.random(cells) < 0.9
    own = rng.poisson(carried * umis * depth * level * rng.gamma(2, 0.5, carried.shape))
    soup = ambient * umis * (per_cell or 1) * (1 + depth) / 2 * rng.lognormal(0, 0.6, (cells, 1))
    return own + rng.poisson(soup * rng.dirichlet(3 * level)), own > 0


def call(counts):
    cell, guide = np.indices(np.shape(counts)).reshape(2, -1)
    return carried_guides(cell, guide, np.ravel(counts)).reshape(np.shape(counts))


@pytest.mark.parametrize(
    "design",
    [
        {},
        {"umis": 1000, "ambient": 0.1},
        {"guides": 4, "umis": 200, "ambient": 0.1},
        {"cells": 500, "guides": 500, "umis": 20, "per_cell": 28},
        {"cells": 40, "guides": 4},
    ],
)
def test_planted_guides_are_found(design):
    counts, truth = planted(**design)
    called = call(counts)
    assert truth[called].mean() > 0.98 and called[truth].mean() > 0.94


def test_a_guide_that_contaminates_every_cell_needs_more_umis():
    counts, truth = planted()
    counts[:, 0] += np.random.default_rng(1).poisson(6, len(counts))
    called = call(counts)
    with_another = truth[:, 1:].any(axis=1) & ~truth[:, 0]
    assert called[with_another, 0].mean() < 0.02 and called[truth[:, 0], 0].mean() > 0.9
    assert called[:, 1:][truth[:, 1:] & (counts[:, 1:] == 6)].mean() > 0.8


@pytest.mark.parametrize("per_cell", [None, 10])
@pytest.mark.parametrize("cells", [30, 2000])
def test_without_strays_every_count_of_three_is_called(cells, per_cell):
    counts, _ = planted(cells, umis=20, ambient=0, per_cell=per_cell)
    assert call(counts)[counts > 2].all()


def test_zeros_order_and_numbering_change_nothing():
    counts, _ = planted()
    cell, guide = np.random.default_rng(1).permutation(np.argwhere(counts)).T
    assert (carried_guides(3 * cell, 99 - guide, counts[cell, guide]) == call(counts)[cell, guide]).all()


@pytest.mark.parametrize(
    "counts", [[[0, 0]], [[50]], [[50, 1]], [[40, 30], [0, 0]], [[10**7, 1], [1, 10**7]]]
)
def test_the_smallest_inputs_give_the_obvious_calls(counts):
    assert (call(counts) == (np.array(counts) > 1)).all()
