import numpy as np

import crlflow
from crlflow.tasks.umap import Embedding


def test_the_map_separates_a_strong_perturbation_and_reaches_the_page(stages):
    options = {"n_programs": 1, "n_cells": 30, "n_controls": 30, "n_genes": 200, "n_nuisance": 0}
    data = crlflow.simulate("screen", responders=(1, 1), strength=(4, 4), **options)
    refs = stages(data, no_umap=False)
    found = refs["umap"].load(Embedding)
    control = (data.obs["perturbation"] == "control").to_numpy()[found.rows]
    first, second = found.points[control], found.points[~control]
    assert np.linalg.norm(first.mean(0) - second.mean(0)) > 2 * first.std(0).max()
    assert "UMAP of the cells" in (refs["report"].files / "report.html").read_text()
