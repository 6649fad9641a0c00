from pathlib import Path

import numpy as np

from crlflow.data.cache.records import load_stored
from crlflow.data.results.activities import FORMAT_VERSION, StoredScorer

# Written from a simulated screen. Never regenerate it: every release must open it.
VERSION_1 = Path(__file__).with_name("activities_version_1.zarr.zip")


def test_a_scorer_of_format_version_1_still_scores():
    scorer = load_stored(VERSION_1, StoredScorer, FORMAT_VERSION).scorer
    found = scorer.score(np.arange(30, dtype=np.float32)[None], None, True)
    np.testing.assert_allclose(found, [[0.617, 0.860]], atol=0.002)
