from itertools import combinations

import numpy as np
import pytest

from crl_core.combinations import scoring
from crl_core.combinations.distances import PUBLISHED_WIDTHS, Space, discrepancies, published_mmd
from crl_core.combinations.means import Means


def test_distances_match_their_closed_forms_and_only_the_published_one_is_biased():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 300, 40, 1))
    widths = np.array([2, 1, 0.5, 0.25])
    exact = np.mean(2 * np.sqrt(widths / (widths + 4)) * (1 - np.exp(-4 / (widths + 4))))
    moved = np.mean([discrepancies(a, b + 2, 1.0) for a, b in zip(x, y, strict=True)], axis=0)
    # 2 E|N(2, 2)| - 2 E|N(0, 2)| = 1.944
    np.testing.assert_allclose(moved, [exact, 1.944], rtol=0.04)
    same = np.mean([discrepancies(a, b, 1.0) for a, b in zip(x, y, strict=True)], axis=0)
    np.testing.assert_allclose(same, 0, atol=0.006)
    bias = 2 / 32 * (1 - np.exp(-2000 / PUBLISHED_WIDTHS)).sum()
    assert published_mmd(*rng.normal(size=(2, 64, 1000))) == pytest.approx(bias, abs=0.01)


def test_cells_on_a_line_have_one_axis_and_are_still_drawn_in_a_plane():
    along = np.random.default_rng(0).normal(size=(50, 1))
    cells = along * [3, 4, 0]
    space = Space.of(cells, cells)
    assert space.axes.shape == (3, 1)
    expected = np.hstack([5 * np.abs(along - along.mean()), np.zeros((50, 1))])
    np.testing.assert_allclose(np.abs(space.plane([cells[:25], cells[25:]])), expected, atol=1e-5)


def test_baselines():
    found = scoring.baselines(Means(np.array([[1.0], [2], [4], [9]])), [(0, 1)])
    assert {name: value.item() for name, value in found.items()} == {
        "additive": 4,
        "no change": 0,
        "mean of all singles": 4,
        "mean of its singles": 2,
        "0.6 x additive": 2.4,
    }


def test_targets_can_be_left_out():
    measured, predicted = np.array([[9.0, 1, 2, 3]]), np.array([[5.0, 1, 2, 3]])
    scores = scoring.score_changes(predicted, measured, 0 * measured, np.array([[False, True, True, True]]))
    assert scores["l2"] == 4 and scores["l2_without_targets"] == 0
    assert scores["correlation"] == pytest.approx(np.corrcoef(predicted, measured)[0, 1])
    assert scores["correlation_without_targets"] == pytest.approx(1)


def test_both_ceilings_are_what_the_truth_scores():
    truth, first, second = np.random.default_rng(1).normal(size=(3, 1, 20_000))
    measured, everywhere = truth + (first + second) / 2, np.ones(truth.shape, bool)
    attained = scoring.score_changes(truth, measured, 0 * truth, everywhere)
    for ceiling in (
        scoring.ceiling_from_halves(truth + first, truth + second, everywhere),
        scoring.ceiling_from_errors(np.full(truth.shape, 0.5), measured, everywhere),
    ):
        for metric, value in ceiling.items():
            assert value == pytest.approx(attained[metric], rel=0.02)


@pytest.mark.parametrize("targets", [4, 12])
def test_the_interval_covers_when_pairs_share_their_targets_errors(targets):
    rng, pairs = np.random.default_rng(2), list(combinations(range(targets), 2))
    resamples, covered = scoring.resample_targets(pairs, rng), 0
    for _ in range(300):
        errors = (
            1 + rng.normal(0, 0.07, targets)[np.array(pairs)].sum(axis=1) + rng.normal(0, 0.1, len(pairs))
        )
        found = scoring.error_ratio(errors, np.outer([1, 2], np.ones(len(pairs))), resamples)
        covered += found.low < 1 < found.high
    assert 0.9 < covered / 300 < 0.99
