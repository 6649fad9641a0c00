import numpy as np
import pytest

from crl_core.errors import InputError
from crl_core.simulation.balls import render, simulate


def test_a_ball_has_the_papers_radius_and_lies_at_its_coordinates():
    ink = (255.0 - render(np.array([[0.51, -1.0]]), 64)[0, :, :, 1]) / (255 - 23)
    rows, columns = np.indices(ink.shape) + 0.5
    assert ink.sum() == pytest.approx(np.pi * 8**2, rel=0.01)
    assert np.average(columns, weights=ink) == pytest.approx(32 + 0.51 * 24, abs=0.02)
    assert np.average(rows, weights=ink) == pytest.approx(56, abs=0.02)


def test_a_later_ball_hides_an_earlier_one():
    stacked, apart = render(np.array([[0, 0, 0, 0], [-1, 0, 0, 0]]), 32)
    assert (stacked[16, 16] == apart[16, 16]).all() and (stacked[16, 16] != apart[16, 4]).all()


def test_interventions_cut_the_parents_and_scale_the_noise_inside_the_box():
    drawn = simulate(0, balls=2, size=8, samples=3000)
    assert drawn.model.graph.sum() == 6 and np.abs(drawn.latents).max() <= 1
    for node, noise in enumerate(drawn.model.variances):
        narrow, wide = (drawn.latents[drawn.environment == 2 * node + m, node] for m in (1, 2))
        assert (narrow.var(), wide.var()) == pytest.approx((noise / 4, 4 * noise), rel=0.15)
    data = drawn.environments()
    assert data.image == (8, 8, 3) and data.values.dtype == np.float32 and data.values.max() == 1


@pytest.mark.parametrize(
    "wrong", [{"balls": 0}, {"size": 4}, {"samples": 1}, {"samples": 10**9}, {"seed": -1}]
)
def test_an_impossible_design_is_refused(wrong):
    with pytest.raises(InputError, match=next(iter(wrong))):
        simulate(**{"seed": 0, "balls": 2, "size": 8, "samples": 5} | wrong)
