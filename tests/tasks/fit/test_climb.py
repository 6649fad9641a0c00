"""What a run adds to CLIMB's fit. tests/flows/api/test_counterfactuals.py runs it whole."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from crl_core.environments import Environments
from crlflow.tasks.fit import climb
from crlflow.tasks.fit.samples import fit_features


def test_counterfactuals_warn_of_the_edges_that_were_not_kept():
    chain = np.eye(3, k=1, dtype=bool)
    fit = SimpleNamespace(edges=chain, support=np.diag([1, 0.5], k=1), identified=True, warnings=[])
    assert climb.cautions(fit, SimpleNamespace(names=list("abc"), warnings=[]))[0].endswith(
        "again: 'b -> c'."
    )


@pytest.mark.parametrize(("pictures", "warned"), [(499, False), (600, True), (800, False)])
def test_pictures_too_few_to_resample_get_a_warning(pictures, warned):
    data = Environments(np.zeros((pictures, 4)), np.zeros(pictures), [], image=(2, 2, 1))
    assert bool(climb.resampling_warnings(data)) == warned


def test_batches_with_too_few_controls_are_not_removed():
    rows, block = np.arange(40), np.random.default_rng(0).normal(5, 2, (40, 1))
    cells = pd.DataFrame({"batch": (rows // 2).astype(str), "depth": 1.0})
    screen = SimpleNamespace(genes=["x"], scale="continuous", image=None, cells=cells, covariates=cells[[]])
    features = fit_features(screen, [0], rows, block, rows, batched=False)
    expected = (block - block.mean()) / block.std()
    np.testing.assert_allclose(features.standardised(screen, rows, block), expected, atol=1e-5)
