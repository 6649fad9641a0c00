import numpy as np
import pytest
from scipy import stats

from crl_core.programs.enrichment import enrich, leading


def test_the_test_is_fishers_and_finds_a_planted_set():
    rng = np.random.default_rng(0)
    sets = rng.random((20, 400)) < 0.08
    chosen = leading(rng.normal(size=400) + 2 * sets[3])
    table = stats.contingency.crosstab(chosen, sets[5]).count
    _, alone = enrich(chosen[None], sets[[5]])
    assert alone.item() == pytest.approx(stats.fisher_exact(table, alternative="greater").pvalue)
    assert np.flatnonzero(enrich(chosen[None], sets)[1][0] < 0.05).tolist() == [3]


def test_a_gene_that_falls_never_leads():
    assert np.flatnonzero(leading(np.r_[1.0, -np.ones(99)])).tolist() == [0]
