from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from crlflow.api.counterfactuals import Samples, counterfactuals

# Small models of the first format, with random weights so that every layer counts, and what they then gave.
# Never regenerate them: every release must open them.
VERSION_1 = Path(__file__).with_name("climb_version_1")


@pytest.mark.parametrize("kind", ["counts", "published", "pictures"])
def test_a_model_of_format_version_1_gives_the_same_counterfactuals(kind):
    folder = VERSION_1 / kind
    found = counterfactuals(folder, {"factor_1": 1.0}, next(folder.glob("input.*")), [])
    expected = pd.read_csv(folder / "expected.csv", index_col=0)
    np.testing.assert_allclose(found.obs.join(found.to_df())[expected.columns], expected, atol=2e-3)
    assert found.uns["warnings"][0] == "A caution."


def test_a_name_that_two_pictures_share_picks_both():
    assert list(Samples(pd.Index(["a", "b", "a"]), None, []).find(["a"])) == [0, 2]
