"""Both linear models, on systems that break an assumption and on cells that share guides."""

from dataclasses import replace

import numpy as np
import pytest

from crl_core.environments import Environments
from crl_core.errors import InputError
from crl_core.fits import FitOptions
from crl_core.inference.units import inflation
from crl_core.library import recover
from crl_core.responders.fitting import refine

HARD, CELLS = FitOptions(intervention="hard"), 1500
# 0 -> 1 -> 2 -> 3.
CHAIN = 0.8 * np.eye(4, k=1)


def system(weights=CHAIN, hits=((0,), (1,), (2,), (3,)), kept=0.0, draw=None):
    """Each environment shifts the nodes that it hits, which keep a share of their parents' drive."""
    rng, blocks = np.random.default_rng(0), []
    for nodes in ((), *hits):
        hit, noise = np.isin(range(4), nodes), (draw or np.random.Generator.normal)(rng, size=(CELLS, 4))
        drive = weights * np.where(hit, kept, 1)
        blocks.append(np.where(hit, noise / 2 + 2.5, noise) @ np.linalg.inv(np.eye(4) - drive))
    return Environments(np.vstack(blocks), np.repeat(np.arange(5), CELLS), np.arange(4))


def in_guides(data, shift=0.0, scale=0.0):
    """Ten control guides and three of each intervention, which shift and rescale every variable."""
    rng = np.random.default_rng(1)
    guide = 10 * data.environment + rng.integers(np.where(data.environment, 3, 10))
    shifts, scales = rng.normal(size=(2, 50, 4))[:, guide]
    return replace(data, values=data.values * np.exp(scale * scales) + shift * shifts, units=guide[:, None])


def measured(data):
    return recover(data, HARD, scores="gaussian")


def counted(data):
    return refine(data, HARD)


both = pytest.mark.parametrize("fit", [measured, counted])


@both
def test_programs_in_a_loop_get_no_edge(fit):
    weights = CHAIN - 0.7 * np.eye(4, k=-2) * (np.arange(4) == 0)
    result = fit(system(weights))
    assert not result.edges.any() and result.set_aside


@both
def test_a_perturbation_of_two_programs_gives_no_false_edge(fit):
    data = system(0.8 * np.eye(4, k=2))
    data.values[data.environment == 1] += np.array([0, 1.2, 0, 0.96])
    data.values[data.environment == 1, 3] -= 0.3 * data.values[data.environment == 1, 1]
    result = fit(data)
    assert not (result.edges & ~np.eye(4, k=2, dtype=bool)).any() and result.set_aside


def test_two_programs_for_one_variable_are_not_joined():
    result = measured(system(hits=((0,), (1,), (2,), (1,))))
    assert not result.edges[[1, 3]].any() and result.set_aside


def test_heavy_tails_alone_cost_no_edge():
    data = system(draw=lambda rng, size: rng.laplace(size=size))
    assert np.array_equal(measured(data).edges, CHAIN != 0)


@both
@pytest.mark.parametrize("nuisance", [{"shift": 0.2}, {"scale": 0.1}])
def test_guides_that_vary_add_no_edge_and_hide_none(fit, nuisance):
    assert not fit(in_guides(system(kept=1.0), **nuisance)).edges.any()
    assert np.array_equal(fit(in_guides(system(), **nuisance)).edges, CHAIN != 0)


def test_a_lone_guide_borrows_the_design_effect_of_the_controls():
    rng, environment = np.random.default_rng(0), np.repeat([0, 1], [2000, 500])
    guide = np.r_[np.arange(2000) % 20, np.full(500, 20)]
    values = rng.normal(size=(2500, 100)) + rng.normal(0, 0.2, (21, 100))[guide]
    data = Environments(values, environment, [0], units=guide[:, None])
    factors = inflation(data, data.samples).by_environment.mean(axis=1)
    np.testing.assert_allclose(factors, 1 + 0.04 * np.array([99, 499]), rtol=0.1)


def test_one_kind_of_unit_may_be_a_vector_and_must_match_the_samples():
    data = in_guides(system(), shift=0.2)
    flat = replace(data, units=data.units[:, 0])
    np.testing.assert_array_equal(measured(flat).q_values, measured(data).q_values)
    with pytest.raises(InputError, match="a row for each sample"):
        replace(data, units=data.units[1:])
