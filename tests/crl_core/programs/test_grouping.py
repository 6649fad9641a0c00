import numpy as np
import pytest

from crl_core.effects.checks import lopsided
from crl_core.programs.checks import guide_conflict, mixtures
from crl_core.programs.grouping import group, name_programs, orientation, stability
from crl_core.programs.signatures import Signatures

D = 30
AXES = np.eye(D)


def noisy(shifts, cells=300, controls=1000, seed=0):
    rng = np.random.default_rng(seed)
    n = len(shifts)
    error = rng.normal(size=(n, D)) / np.sqrt(cells) + rng.normal(size=D) / np.sqrt(controls)
    shared = np.full((n, 1), controls**-0.5)
    return Signatures(np.array(shifts) + error, np.full(n, D / cells), shared, np.ones(n, bool))


def test_cosines_are_unbiased_by_own_and_shared_noise():
    pair = np.arange(3)
    cosines = [
        noisy([AXES[0], 0.6 * AXES[0] + 0.8 * AXES[1], AXES[2]], 150, 150, s).cosines(pair, pair)[0]
        for s in range(300)
    ]
    assert np.mean(cosines, axis=0) == pytest.approx([1, 0.6, 0], abs=0.04)


def test_opposite_and_weak_members_join_their_program():
    signatures = noisy([3 * AXES[0], -2 * AXES[0], 0.4 * AXES[0], 1.5 * AXES[1], 0.4 * AXES[2]])
    labels = group(signatures, 20)
    assert labels.tolist() == [0, 0, 0, 1, 2]
    assert orientation(signatures, labels, signatures.energy).tolist() == [1, -1, 1, 1, 1]


def test_a_crowd_keeps_the_real_programs_apart():
    real = [2 * AXES[0]] * 400 + [AXES[0] + 1.7 * AXES[1]] * 400 + [AXES[2]] * 10
    oddities = list(np.random.default_rng(1).normal(size=(100, D)) / 4)
    optional = np.arange(910) >= 900
    labels = group(noisy(real + oddities), 5, optional=optional)
    assert [len(set(part)) for part in np.split(labels[:810], [400, 800])] == [1, 1, 1]
    assert len({labels[0], labels[400], labels[800]}) == 3
    assert np.sum(labels[810:] >= 0) < 10
    assert set(group(noisy(real + oddities), 5, exactly=True, optional=optional)[~optional]) == set(range(5))
    assert set(labels[optional]) == {-1}


@pytest.mark.parametrize(("asked", "made"), [(1, 1), (2, 2), (3, 3), (4, 4), (9, 4)])
def test_an_exact_number_is_met_as_far_as_there_are_perturbations(asked, made):
    signatures = noisy([2 * AXES[0], AXES[0], 2 * AXES[1], 1.7 * AXES[1] + AXES[2]])
    assert set(group(signatures, asked, exactly=True)) == set(range(made))


def test_a_member_on_the_border_is_unstable():
    shifts = [2 * AXES[0]] * 2 + [2 * AXES[1]] * 3 + [0.75 * AXES[1] + 0.66 * AXES[2]]
    resamples = (noisy(shifts, seed=seed) for seed in range(30))
    stable = stability(np.array([0, 0, 1, 1, 1, 1]), resamples, lambda signatures: group(signatures, 9))
    assert stable[:2].tolist() == [1, 1]
    assert 0.4 < stable[5] < 0.8 < stable[2]


def test_only_the_sum_of_two_programs_is_a_mixture():
    signatures = noisy([2 * AXES[0], AXES[0], 2 * AXES[1], 2 * AXES[2], AXES[0] - AXES[1]])
    found = mixtures(signatures, np.array([0, 0, 1, 2, 3]), np.ones(5))
    assert list(found) == [4]
    assert list(found[4]) == [0, 1]


@pytest.mark.parametrize(
    ("second", "conflict"), [(0 * AXES[0], True), (AXES[1], True), (1.2 * AXES[0], False)]
)
def test_guides_conflict_when_one_fails_or_points_elsewhere(second, conflict):
    rng = np.random.default_rng(0)
    guides = [rng.normal(size=(200, D)) + shift for shift in (2 * AXES[0], second)]
    assert bool(guide_conflict(np.vstack(guides), np.repeat(["a", "b"], 200), 0.0)) == conflict


def test_batches_are_lopsided_only_beyond_chance():
    assert lopsided(np.array([95, 5, 0]), np.array([300, 300, 300]))
    assert not lopsided(np.array([1, 0, 0] * 20), np.full(60, 3))


def test_names_are_short_distinct_and_never_the_gene_column():
    members = [["A", "B"], ["A/B"], ["gene"], ["A_VERY_LONG_TARGET", "ANOTHER_LONG_ONE", "C"]]
    assert name_programs(members) == ["A/B", "A/B program", "gene program", "A_VERY_LONG_TARGET (+2)"]
