import anndata
import numpy as np
import pytest

import crlflow
from crlflow.tasks import umap
from crlflow.tasks.figures.catalogue import kept_figures

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def data():
    options = {"n_programs": 1, "n_cells": 60, "n_controls": 60, "n_genes": 200, "n_nuisance": 0}
    return crlflow.simulate("screen", responders=(1, 1), strength=(4, 4), **options)


def with_map(data):
    data.obsm["X_umap"] = np.c_[data.obsm["latents"], np.random.default_rng(0).random(data.n_obs)]
    return data


def embedding(stages, source):
    return umap.run(None, **stages(source, until="preprocess"), seed=0)


def lanes(folder, *parts):
    for number, part in enumerate(parts):
        part.write_h5ad(folder / f"{number}.h5ad")
    return sorted(folder.glob("*.h5ad"))


def test_our_map_separates_a_strong_perturbation_and_stands_in_for_one_with_holes(stages, data):
    with_map(data).obsm["X_umap"][:3] = np.nan
    refs = stages(data, no_umap=False)
    found = refs["umap"].load(umap.Embedding)
    control = (data.obs["perturbation"] == "control").to_numpy()[found.rows]
    first, second = found.points[control], found.points[~control]
    assert np.linalg.norm(first.mean(0) - second.mean(0)) > 2 * first.std(0).max()
    page = (refs["report"].files / "report.html").read_text()
    assert "A UMAP, with" in page and "crlflow computed" in page and "no place for 3 of" in page
    assert "X_umap" not in anndata.read_h5ad(refs["report"].files / "cells.h5ad").obsm


def test_the_inputs_own_map_reaches_the_page_and_the_cells(stages, data):
    data.obs["wanted"] = np.arange(data.n_obs) >= 10
    data.obs.loc[data.obs_names[10:15], "perturbation"] = None
    with_map(data).obsm["X_umap"][:12] = np.nan
    refs = stages(data, no_umap=False, where="wanted=True")
    found, cells = refs["umap"].load(umap.Embedding), anndata.read_h5ad(refs["report"].files / "cells.h5ad")
    np.testing.assert_array_equal(cells.obsm["X_umap"], data[cells.obs_names].obsm["X_umap"])
    np.testing.assert_array_equal(found.points, cells.obsm["X_umap"][found.rows])
    page = (refs["report"].files / "report.html").read_text()
    assert "The UMAP of the input" in page and "input&#39;s own UMAP" in page and not found.warnings
    controls = kept_figures(refs["report"].files / "figures.json")[0].series[0]
    is_control = cells.obs["crl_condition"].to_numpy(str)[found.rows] == "control"
    np.testing.assert_allclose(np.transpose([controls.x, controls.y]), found.points[is_control], rtol=1e-3)


def test_no_umap_skips_the_map_even_if_the_input_has_one(stages, data):
    refs = stages(with_map(data), no_umap=True)
    page = (refs["report"].files / "report.html").read_text()
    assert "umap" not in refs and "UMAP " not in page and 'id="cells"' not in page
    assert "X_umap" not in anndata.read_h5ad(refs["report"].files / "cells.h5ad").obsm


def test_lanes_keep_their_map_only_if_it_is_one(stages, data, tmp_path):
    first, second = with_map(data)[:60].copy(), data[60:].copy()
    found = embedding(stages, lanes(tmp_path, first, second))
    np.testing.assert_array_equal(found.points, data.obsm["X_umap"][found.rows])
    # Only the map changes, so this also shows that it is part of the input's digest.
    points = second.obsm["X_umap"]
    points[:, 0] = points[:, 0].max() + points[:, 0].min() - points[:, 0]
    assert "embedded separately" in embedding(stages, lanes(tmp_path, first, second)).warnings[0]


def test_a_map_of_one_column_is_not_used(stages, data):
    data.obsm["X_umap"] = data.obsm["latents"]
    found = embedding(stages, data)
    assert not found.given and found.points.shape[1] == 2 and "no two columns" in found.warnings[0]
