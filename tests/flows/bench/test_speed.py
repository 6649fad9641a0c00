import sys

import anndata
import numpy as np
import pytest

from crlflow.bench.speed import measure
from crlflow.bench.speed_data import Shape, write_screen


def test_the_meter_counts_a_grandchild_and_reports_a_failure():
    hog = "import time; held = b'x' * 100_000_000; time.sleep(1)"
    cost = measure(
        [sys.executable, "-c", f"import subprocess, sys; subprocess.run([sys.executable, '-c', {hog!r}])"]
    )
    assert 0.1 < cost.memory < 0.2
    with pytest.raises(ChildProcessError, match="no luck"):
        measure([sys.executable, "-c", "raise SystemExit('no luck')"])


def test_a_written_screen_moves_the_genes_of_the_planted_program_only(tmp_path):
    write_screen(tmp_path / "x.h5ad", Shape(2, 1, 1500, 1500, 400), seed=0)
    data = anndata.read_h5ad(tmp_path / "x.h5ad")
    values = np.log1p(data.to_df()).groupby(data.obs["perturbation"], observed=True)
    means, errors = values.mean(), values.sem()
    z = ((means - means.loc["control"]) / np.sqrt(errors**2 + errors.loc["control"] ** 2)).abs().fillna(0)
    assert z.loc["P1"].iloc[:4].max() > 5 > max(z.loc["P2"].max(), z.loc["P1"].iloc[32:].max())
