import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import crlflow
from crlflow.data.store import Ref
from crlflow.tasks.umap import Embedding


def test_the_map_separates_a_strong_perturbation_and_reaches_the_page(tmp_path):
    options = {"n_programs": 1, "n_cells": 30, "n_controls": 30, "n_genes": 200, "n_nuisance": 0}
    data = crlflow.simulate("screen", responders=(1, 1), strength=(4, 4), **options)
    data.write_h5ad(tmp_path / "screen.h5ad")
    flags = ["--out", "out", "--cache", "cache", "--no-track", "--workers", "1"]
    command = [Path(sys.executable).with_name("crlflow"), "run", "screen.h5ad", *flags]
    # Sixty cells take less time uncompiled than the compiler does.
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"NUMBA_DISABLE_JIT": "1"}, check=True)
    (store,) = (tmp_path / "cache" / "stores").glob("umap-*.zarr")
    found = Ref(tmp_path / "cache", *store.stem.split("-")).load(Embedding)
    control = (data.obs["perturbation"] == "control").to_numpy()[found.rows]
    first, second = found.points[control], found.points[~control]
    assert np.linalg.norm(first.mean(0) - second.mean(0)) > 2 * first.std(0).max()
    assert "UMAP of the cells" in (tmp_path / "out" / "report.html").read_text()
