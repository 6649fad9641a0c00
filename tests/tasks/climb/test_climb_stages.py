"""What the stages make of a fit and its refits. tests/flows/test_counterfactuals.py runs them whole."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from crl_core.environments import Environments
from crl_core.fits import Fit, FitOptions
from crl_core.methods.climb.agreement import Agreement
from crlflow.tasks.climb import findings, graph
from crlflow.tasks.climb.features import fit_features

NAMES, CHAIN = ["a", "b", "c"], np.eye(3, k=1, dtype=bool)


@pytest.fixture
def fitted():
    """A chain a -> b -> c. A refit calls both edges, but what it has for c is another factor."""
    agreed = [Agreement(np.array([0.99, 0.95, 0.4]), np.ones(3), CHAIN, 0.8)]
    tests = np.zeros((2, 3, 3))
    fit = Fit(np.eye(3), np.zeros(3), CHAIN, 1.0 * CHAIN, *tests, tests[0], "direct", "exact", "If so.", "")
    return SimpleNamespace(
        fit=replace(fit, support=findings.support(agreed)),
        grouping=findings.grouping(NAMES, pd.DataFrame(np.zeros((0, 3))), agreed),
        options=FitOptions(),
        misfit=[],
    )


def test_an_edge_needs_both_its_factors_to_be_found_again(fitted):
    found = graph.run(None, fit=SimpleNamespace(load=lambda _: fitted))
    assert (list(found.edges["target"]), list(found.rejected["target"])) == (["b"], ["c"])
    assert "1 of the 2" in found.verdict and "If so." in found.verdict and "batch" not in found.verdict


def test_a_factor_that_is_not_found_again_is_not_said_to_be_identified(fitted):
    kept = findings.confirmed(fitted.fit, fitted.grouping)
    assert kept.recovery == "none" and kept.edges[0, 1] and "do not find 'c' again" in kept.guarantee
    lost = findings.confirmed(replace(fitted.fit, support=np.zeros((3, 3))), fitted.grouping)
    assert not lost.identified and not lost.edges.any() and "If so." not in lost.guarantee


def test_counterfactuals_warn_of_the_edges_that_were_not_kept(fitted):
    assert findings.cautions(fitted.fit, fitted.grouping)[0].endswith("again: 'b -> c'.")


@pytest.mark.parametrize(("pictures", "warned"), [(499, False), (600, True), (800, False)])
def test_pictures_too_few_to_resample_get_a_warning(pictures, warned):
    data = Environments(np.zeros((pictures, 4)), np.zeros(pictures), [], image=(2, 2, 1))
    assert bool(findings.resampling_warnings(data)) == warned


def test_batches_with_too_few_controls_are_not_removed():
    rows, block = np.arange(40), np.random.default_rng(0).normal(5, 2, (40, 1))
    cells = pd.DataFrame({"batch": (rows // 2).astype(str), "depth": 1.0})
    screen = SimpleNamespace(genes=["x"], scale="continuous", image=None, cells=cells, covariates=cells[[]])
    features = fit_features(screen, [0], rows, block, rows, batched=False)
    expected = (block - block.mean()) / block.std()
    np.testing.assert_allclose(features.standardised(screen, rows, block), expected, atol=1e-5)
