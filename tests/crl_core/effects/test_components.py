import numpy as np
import pytest
from scipy import stats

from crl_core.effects.components import Features, SpreadTest, fit_baseline, hotelling


def compare(controls, cells):
    intercept = 1 / np.sqrt(len(controls))
    baseline = fit_baseline(controls, np.full((len(controls), 1), intercept))
    return hotelling(baseline, cells, np.full((len(cells), 1), intercept))


def test_one_feature_is_students_test():
    rng = np.random.default_rng(0)
    controls, cells = rng.normal(size=(40, 1)), rng.normal(0.5, size=(25, 1))
    assert compare(controls, cells).p_value == pytest.approx(stats.ttest_ind(controls, cells).pvalue[0])


def test_distance_has_no_bias_from_sampling():
    rng = np.random.default_rng(0)
    shift = np.eye(30)[0]
    distances = [
        compare(rng.normal(size=(200, 30)), rng.normal(size=(50, 30)) + shift).distance for _ in range(100)
    ]
    assert np.mean(distances) == pytest.approx(1, abs=0.1)


def test_both_tests_are_calibrated_under_heavy_tails():
    rng = np.random.default_rng(0)
    p_values = []
    for _ in range(200):
        x = rng.normal(size=(460, 10)) / np.sqrt(rng.chisquare(2, (460, 1)))
        features = Features(x, 400)
        p_values.append(
            [
                compare(f[:400], f[400:]).p_value
                for f in (features.normal(x), features.products(features.normal(x)))
            ]
        )
    assert np.mean(np.array(p_values) < 0.05, axis=0) == pytest.approx([0.05, 0.05], abs=0.04)


def test_products_see_a_correlation_that_means_cannot():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1300, 10))
    x[1000:, 1] = 0.7 * x[1000:, 0] + 0.71 * x[1000:, 1]
    features = Features(x, 1000)
    means, products = features.normal(x), features.products(features.normal(x))
    assert (
        compare(products[:1000], products[1000:]).p_value < 1e-6 < compare(means[:1000], means[1000:]).p_value
    )


def test_spread_finds_one_narrowed_direction_among_fifty():
    rng = np.random.default_rng(0)
    test = SpreadTest(rng, rng.normal(size=(2000, 50)))
    cells, direction = rng.normal(size=(1000, 50)), np.full(50, 50**-0.5)
    assert test.p_value(rng, cells) > 0.01
    assert test.p_value(rng, cells - np.outer(cells @ direction, direction) / 2) < 1e-8
