import numpy as np
import pytest
from scipy import stats

from crl_core.programs.matching import by_chance, match_programs


def matched(first, second, shared=False, own_only=False):
    shape = first.shape[1], second.shape[1]
    aimed = np.zeros(first.shape, bool), np.zeros(second.shape, bool)
    return match_programs(first, second, np.full(shape, shared), np.full(shape, own_only), aimed, 0.01)


def test_programs_are_found_in_another_order_and_sign():
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(300, 5)) * (rng.random((300, 5)) < 0.2)
    first, second = truth[:, :4], truth[:, [4, 2, 0]] * [1, -3, 1] + 0.1 * rng.normal(size=(300, 3))
    found = matched(first, second)
    assert found.pairs.tolist() == [[2, 1], [0, 2]]
    assert np.sign(found.similarity[*found.pairs.T]).tolist() == [-1, 1]
    assert not found.parts.size


def test_the_weaker_half_of_a_split_is_a_part():
    rng = np.random.default_rng(1)
    whole = rng.normal(size=(300, 1))
    found = matched(whole, whole + rng.normal(size=(300, 2)) * [0.6, 0.3])
    assert (found.pairs.tolist(), found.parts.tolist()) == ([[0, 1]], [[0, 0]])


def test_one_common_gene_needs_a_common_perturbation():
    first, second = np.random.default_rng(2).normal(0, 0.002, (2, 300, 1))
    first[7] = second[7] = 1
    assert not matched(first, second).pairs.size
    assert matched(first, second, shared=True).pairs.size


def test_a_common_perturbation_is_not_enough_unless_only_its_gene_moved():
    first, second = np.random.default_rng(3).normal(size=(2, 300, 1))
    assert not matched(first, second, shared=True).pairs.size
    assert matched(first, second, shared=True, own_only=True).pairs.size


def test_with_loadings_of_one_size_chance_is_students():
    first, second = np.random.default_rng(4).choice([-1.0, 1.0], (2, 30, 1))
    cosine = np.mean(first * second)
    t = cosine * np.sqrt(29 / (1 - cosine**2))
    assert by_chance(first, second).item() == pytest.approx(2 * stats.t.sf(abs(t), 29))


def test_unrelated_loadings_with_long_tails_are_seldom_significant():
    rng = np.random.default_rng(5)
    first, second = rng.normal(size=(2, 60, 100)) * np.exp(2 * rng.normal(size=(60, 1)))
    assert np.mean(by_chance(first, second) <= 0.01) < 0.015
