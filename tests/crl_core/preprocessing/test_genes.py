import numpy as np
import pytest
from scipy import stats

from crl_core.preprocessing.genes import GeneNoise, select_genes, unskew


def test_unskewing_matches_the_gamma_tail_and_spares_the_short_one():
    shape, z = 4.0, np.array([3.0, 5.0, 7.0])
    exact = stats.norm.isf(stats.gamma.sf(shape + z * np.sqrt(shape), shape))
    assert unskew(z, 2 / np.sqrt(shape)) == pytest.approx(exact, rel=0.02)
    assert unskew(-z, 2 / np.sqrt(shape)) == pytest.approx(-z)


def test_selection_keeps_moved_and_targeted_genes_however_little_they_vary():
    variance = np.linspace(1, 2, 400)
    noise = GeneNoise(np.ones(400), variance, None, np.zeros(400))
    z = np.zeros((2, 400))
    z[0, 100:200], z[1, 0] = 30, -6
    chosen = select_genes(z, noise, np.arange(400) != 399, np.array([-1, 1]), 40)
    assert len(chosen) == 40
    assert {0, 1} <= set(chosen)
    assert 399 not in chosen
