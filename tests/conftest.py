import os
from pathlib import Path

# Test workers share the cores, and small matrices gain nothing from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest


@pytest.fixture(scope="session")
def shared():
    """The folder of real public data: CRLFLOW_TEST_DATA, or `shared/data` beside the checkout."""
    folder = Path(os.environ.get("CRLFLOW_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the real data sets are not here; set CRLFLOW_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="session")
def stages(cache, tmp_path_factory):
    """Run the real wiring on an AnnData, a path or a list of paths, and return each stage's reference."""

    def run(source, until="report", **settings):
        from crlflow.pipeline import compute
        from crlflow.settings.job import Settings

        if not isinstance(source, str | Path | list):
            path = tmp_path_factory.mktemp("input") / "screen.h5ad"
            source.write_h5ad(path)
            source = path
        inputs = source if isinstance(source, list) else [source]
        defaults = {"no_track": True, "no_umap": True, "workers": 1, "cache": cache}
        return compute(Settings(inputs=inputs, **defaults | settings), until)

    return run
