"""The mathematics of contexts, bulk samples and many guides a cell, against closed forms."""

import numpy as np
import pytest
from scipy import sparse, stats

from crl_core.blocks import Held
from crl_core.effects.contexts import welch
from crl_core.effects.samples import SampleDesign, compare_samples, least_squares, variance_prior
from crl_core.inference.rates import q_values
from crl_core.layout import Guides, Layout
from crl_core.preprocessing.joint import Joint
from crl_core.preprocessing.nuisance import make_design


def test_q_values_are_scipys_among_what_was_tested():
    p = np.random.default_rng(0).random((3, 40)) ** 4
    p[1, ::3] = p[2] = np.nan
    q = q_values(p)
    np.testing.assert_allclose(q[0], stats.false_discovery_control(p[0]))
    np.testing.assert_allclose(q[1][~np.isnan(p[1])], stats.false_discovery_control(p[1][~np.isnan(p[1])]))
    assert np.array_equal(np.isnan(q), np.isnan(p))


def test_two_contexts_are_welchs_t_test_and_a_missing_one_is_passed_over():
    rng = np.random.default_rng(0)
    groups = rng.normal(0, 1, 5), rng.normal(1, 3, 9)
    rows = [(x.mean(), stats.sem(x), 1 / (len(x) - 1)) for x in groups] + [(np.nan,) * 3]
    assert welch(*np.transpose(rows)) == pytest.approx(stats.ttest_ind(*groups, equal_var=False).pvalue)
    assert np.isnan(welch(*np.transpose(rows[1:])))


def test_four_contexts_keep_the_level():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4, 8, 20_000)) * np.array([1, 1, 2, 4])[:, None, None]
    p = welch(x.mean(axis=1), stats.sem(x, axis=1), np.full((4, 1), 1 / 7))
    assert np.mean(p < 0.05) == pytest.approx(0.05, abs=0.01)


def test_least_squares_is_that_of_the_whole_design():
    rng, condition = np.random.default_rng(0), np.arange(18) % 4
    regressors = np.column_stack([np.eye(2)[rng.integers(2, size=18)], rng.normal(size=18)])
    values, weights = rng.normal(size=(18, 3)), rng.uniform(0.2, 3, (18, 3))
    design = SampleDesign.of(condition, regressors)
    fit, x = (
        least_squares(design, values, weights),
        np.column_stack([np.eye(4)[condition][:, 1:], regressors]),
    )
    assert design.freedom == 18 - 6
    for gene in range(3):
        inverse = np.linalg.inv(x.T * weights[:, gene] @ x)
        expected = inverse @ x.T @ (weights * values)[:, gene]
        np.testing.assert_allclose(fit.levels[1:, gene] - fit.levels[0, gene], expected[:3])
        np.testing.assert_allclose(fit.variances[:, gene], np.diag(inverse)[:3])


def test_a_condition_is_estimable_through_another_that_shares_its_batch():
    condition, batch = np.array([0, 0, 1, 1, 2, 2, 3, 3]), np.array([0, 0, 0, 1, 1, 1, 2, 2])
    assert SampleDesign.of(condition, np.eye(3)[batch]).estimable.tolist() == [True, True, False]


def test_the_prior_of_variances_is_recovered():
    rng = np.random.default_rng(0)
    scale, freedom = variance_prior(0.3 * 5 / rng.chisquare(5, 20_000) * rng.chisquare(2, 20_000) / 2, 2)
    assert scale.mean() == pytest.approx(0.3, rel=0.05) and freedom == pytest.approx(5, rel=0.2)


def test_two_samples_a_side_keep_the_level_with_negative_binomial_counts():
    rng, size = np.random.default_rng(0), np.array([0.5, 1, 2, 1])
    mean = np.exp(rng.normal(4, 2, 20_000))
    shape = 1 / ((0.02 + 1 / mean**0.5 / 10) * 6 / rng.chisquare(8, len(mean)))
    counts = rng.poisson(rng.gamma(shape, size[:, None] * mean / shape)).astype(float)
    z = compare_samples(SampleDesign.of(np.array([0, 0, 1, 1]), np.empty((4, 0))), counts, size, "counts").z
    assert 0.004 < np.nanmean(np.abs(z[~np.isnan(z)]) > stats.norm.isf(0.005)) < 0.015


def test_joint_effects_are_those_of_one_regression():
    rng = np.random.default_rng(0)
    carried = sparse.csr_array((rng.random((200, 5)) < 0.5).astype("f"))
    layout = Layout.of_guides(
        Guides(list("abcde"), ["A", "A", "B", "C", "control"], carried), np.arange(200) % 2
    )
    terms, values, kept = rng.normal(size=(200, 1)), rng.normal(size=(200, 2)), layout.kept
    joint = Joint.of(layout, make_design(layout.batch, terms, kept))
    x = np.column_stack([layout.members.toarray(), np.eye(2)[layout.batch], terms])[kept]
    np.testing.assert_allclose(
        joint.regress(Held(values))[0], np.linalg.lstsq(x, values[kept])[0][:3], atol=1e-6
    )
    np.testing.assert_allclose(joint.variance, np.diag(np.linalg.inv(x.T @ x))[:3], rtol=1e-5)
