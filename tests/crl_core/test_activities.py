import numpy as np
import pytest

from crl_core.activities import Expression, fit_scorer

GENES, LEADING = 60, 8


def draw(rng, activity, depth, base):
    rates = base * np.exp(np.outer(activity, np.arange(GENES) < LEADING) * 0.5)
    return rng.poisson(depth * rates * rng.gamma(5, 0.2, rates.shape)).astype(np.float32)


@pytest.fixture(scope="module")
def fitted():
    """A scorer from loadings that point against the program's genes, as a knockout's do."""
    rng = np.random.default_rng(0)
    base = rng.lognormal(0.5, 0.7, GENES)
    loadings = (-0.5 * base / (1 + base) * (np.arange(GENES) < LEADING))[:, None]
    counts = draw(rng, rng.normal(size=3000), 1, base)
    return fit_scorer(loadings, counts, np.zeros(3000, int), np.ones(3000, bool), None, "counts"), base


@pytest.mark.parametrize("size", [0.01, 1, 30])
def test_expected_logarithms_are_those_of_drawn_counts(size):
    rng, mean, dispersion = np.random.default_rng(0), np.array([0, 0.2, 5, 3e4]), np.array([1, 2, 0.3, 1e-4])
    counts = rng.poisson(size * mean * rng.gamma(1 / dispersion, dispersion, (400_000, 4)))
    expected = Expression(mean, np.ones(4), dispersion).expected(np.log([size]))[0]
    np.testing.assert_allclose(expected, np.log1p(counts / size).mean(axis=0), atol=0.005)


@pytest.mark.parametrize("depth", [0.2, 1, 10])
def test_an_activity_follows_its_genes_and_zero_stays_at_any_depth(fitted, depth):
    (scorer, base), rng = fitted, np.random.default_rng(1)
    truth = rng.normal(size=3000)
    activity = scorer.score(draw(rng, truth, depth, base), None, True)[:, 0]
    assert np.corrcoef(truth, activity)[0, 1] > 0.5 and abs(activity.mean()) < 0.15


def test_missing_genes_are_made_up_for_until_too_little_is_left(fitted):
    (scorer, base), rng = fitted, np.random.default_rng(2)
    counts = draw(rng, np.full(3000, 2.0), 1, base)
    part, share = scorer.restricted(np.arange(2, GENES), False, False)
    whole = scorer.score(counts, None, True).mean()
    assert 0.5 < share[0] < 0.9 and part.score(counts[:, 2:], None, True).mean() == pytest.approx(whole, 0.1)

    # On its own genes alone a program cannot be told from depth, unless that is given.
    own = np.arange(LEADING)
    assert scorer.restricted(own, False, True)[1][0] > 0.9
    for genes in (own, np.arange(LEADING, GENES)):
        part, share = scorer.restricted(genes, False, False)
        assert share[0] < 0.2 and np.isnan(part.score(counts[:, genes], None, True)).all()


def test_two_bulk_controls_borrow_their_unit_from_the_other_replicates():
    rng, condition = np.random.default_rng(3), np.repeat(np.arange(6), 2)
    base = rng.lognormal(6, 1, GENES)
    counts = draw(rng, -3.0 * (condition == 1), rng.uniform(0.5, 2, (12, 1)), base)
    loadings = -1.0 * (np.arange(GENES) < LEADING)[:, None]
    activity = fit_scorer(loadings, counts, condition, condition == 0, None, "counts").score(
        counts, None, True
    )
    assert abs(activity[:2].mean()) < 1e-3 and activity[2:4].max() < -5 < activity[4:].min()
