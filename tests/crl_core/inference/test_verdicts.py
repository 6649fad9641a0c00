from dataclasses import replace

import numpy as np
import pytest

from crl_core.fits import CONTRADICTED, Fit, FitOptions
from crl_core.inference.restarts import Agreement, check_restarts, confirmed
from crl_core.inference.stability import RESAMPLING, Checks
from crl_core.inference.verdicts import judge

CHAIN = np.eye(3, k=1, dtype=bool)


def chain(q_value=1e-5, **more):
    tests = np.full((3, 3), q_value)
    known = (CHAIN, 0.5 * CHAIN, tests, tests, 1.0 * CHAIN, "direct", "exact", "If so.", "")
    return Fit(np.eye(3), np.zeros(3), *known, **more)


def trust(fit, passed, **options):
    return judge(fit, FitOptions(**options), lambda: Checks(fit.support, passed, ""), noisy=False).trust


def test_the_verdict_names_only_the_checks_that_failed():
    said = trust(chain(), {"resampling": CHAIN, "a batch": ~CHAIN})
    assert said == "The fit suggested 2 edges, which did not survive a batch."


def test_direct_edges_of_soft_interventions_are_not_said_to_be_hard():
    said = trust(chain(nonlinear=True), {RESAMPLING: CHAIN})
    assert "acts nonlinearly" in said and "hard" not in said


@pytest.mark.parametrize(("q_value", "untested"), [(np.nan, True), (1e-5, False)])
def test_a_published_fit_is_called_untested_only_if_it_has_no_q_values(q_value, untested):
    fit = chain(q_value)
    assert ("no error rate" in trust(fit, {RESAMPLING: CHAIN}, variant="published")) == untested
    empty = replace(fit, edges=0 * CHAIN)
    assert ("test of an edge" in trust(empty, {}, variant="published")) != untested


def test_withheld_weights_and_the_decoder_turn_with_their_latents():
    fit = chain(decoder=np.eye(3)).without({CONTRADICTED: CHAIN}).turned(np.array([2.0, -0.1, 0.0]))
    assert fit.proposed[CHAIN].tolist() == [-0.5, -0.5] and np.diag(fit.decoder).tolist() == [1, -1, 1]


def test_the_noise_of_a_linear_fit_is_what_the_parents_leave():
    noise = np.random.default_rng(0).normal(size=(5, 3))
    np.testing.assert_allclose(chain().exogenous(noise @ np.linalg.inv(np.eye(3) - 0.5 * CHAIN)), noise)


def test_an_edge_needs_both_its_factors_to_be_found_again():
    """A refit calls both edges of a -> b -> c, but what it has for c is another factor."""
    fit = confirmed(chain(), [Agreement(np.array([0.99, 0.95, 0.4]), np.ones(3), CHAIN)], list("abc"))
    assert fit.recovery == "none" and "do not find 'c' again" in fit.guarantee
    verdict = judge(fit, FitOptions(factors=3), lambda: check_restarts(fit), noisy=False)
    assert verdict.edges.called.tolist() == [True, False] and len(verdict.failures) == 1
    assert "1 of the 2" in verdict.trust and "If so." in verdict.trust and "batch" not in verdict.trust


def test_a_fit_with_no_edge_that_is_found_again_claims_nothing():
    lost = confirmed(chain(), [Agreement(np.array([0.99, 0.4, 0.95]), np.ones(3), CHAIN)], list("abc"))
    assert not lost.identified and not lost.edges.any() and "If so." not in lost.guarantee
