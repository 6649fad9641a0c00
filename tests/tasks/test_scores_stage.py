"""Continuous data from `crlflow simulate`, through the real stages."""

import numpy as np
import pytest

import crlflow
from crl_core.errors import InputError
from crl_core.fits import FitOptions
from crl_core.methods.lscale import method
from crl_core.metrics import mcc
from crl_core.neural.training import Training
from crl_core.scores.estimators import summarise
from crl_core.scores.exact import ExactEstimator
from crl_core.simulation.experiments import Design, simulate
from crlflow.data.cache.store import FolderCheckpoints
from crlflow.tasks.graph import Graph
from crlflow.tasks.scores import Estimated

SIZES = {"nodes": 3, "dimension": 12, "samples": 2500, "density": 1.0}
CONTINUOUS = {"scale": "continuous", "intervention": "hard"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, data = tmp_path_factory.mktemp("continuous"), {}
    for mechanisms in ("linear", "quadratic"):
        adata = crlflow.simulate(f"{mechanisms}-hard", seed=1, **SIZES)
        adata.write_h5ad(folder / f"{mechanisms}.h5ad")
        data[mechanisms] = folder / f"{mechanisms}.h5ad", adata
    return data


@pytest.mark.parametrize(
    ("mechanisms", "settings", "estimator"),
    [
        ("linear", {}, "gaussian"),
        ("linear", {"scores": "exact", "variant": "published"}, "exact"),
        ("quadratic", {}, "ratio"),
    ],
)
def test_a_run_is_as_accurate_as_the_library(stages, files, mechanisms, settings, estimator):
    path, adata = files[mechanisms]
    refs = stages(path, until="graph", **CONTINUOUS, **settings)
    assert refs["scores"].load(Estimated).summary.estimator == estimator
    truth, edges = adata.uns["truth"], refs["graph"].load(Graph).edges
    planted = {(truth["names"][i], truth["names"][j]) for i, j in np.argwhere(truth["graph"])}
    assert set(zip(edges["source"], edges["target"], strict=True)) == planted

    simulation = simulate(Design(mechanisms, **SIZES), seed=1)
    data = simulation.data
    exact = ExactEstimator(simulation.truth()).estimate(data, Training())
    options = FitOptions(settings.get("variant", "refined"), "hard")
    library = method.from_scores(data, summarise("exact", exact, data), options).encode(data.values)
    latents = refs["fit"].matrix("latents").take(np.arange(adata.n_obs))
    assert mcc(library, latents) > 0.9995 and mcc(adata.obsm["Z"], latents) > 0.99


def test_exact_scores_need_a_simulated_file(stages, files):
    adata = files["linear"][1].copy()
    del adata.uns["truth"]
    with pytest.raises(InputError, match="ground truth"):
        stages(adata, until="scores", scores="exact", **CONTINUOUS)


def test_checkpoints_keep_the_last_state_only(tmp_path):
    checkpoints = FolderCheckpoints(tmp_path)
    assert checkpoints.load("scores") is None
    checkpoints.save("scores", b"first")
    checkpoints.save("scores", b"second")
    assert FolderCheckpoints(tmp_path).load("scores") == b"second"
    assert [path.name for path in tmp_path.iterdir()] == ["scores"]
