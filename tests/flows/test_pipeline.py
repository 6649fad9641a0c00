"""The whole analysis on one small screen: its files, its cache, and its errors."""

import json
import shutil
import sys
from dataclasses import make_dataclass
from itertools import pairwise

import anndata
import networkx as nx
import numpy as np
import pandas as pd
import pytest

import crlflow
from crl_core.methods.registry import METHODS, Method
from crlflow import InputError, keys, pipeline
from crlflow.cli.commands import main
from crlflow.data.cache import digests
from crlflow.data.cache.store import build
from crlflow.settings.job import Settings

SMALL = {"n_programs": 3, "n_inert": 1, "n_pairs": 2, "n_cells": 200, "n_controls": 400, "n_genes": 150}
STAGES = [name for name in pipeline.STAGES if name not in ("scores", "umap")]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("pipeline")
    crlflow.simulate("screen", seed=1, edge_probability=1, **SMALL).write_h5ad(home / "screen.h5ad")
    return home


@pytest.fixture(scope="module")
def analyse(home):
    def run(screen=home / "screen.h5ad", out=home / "again", **settings):
        defaults = {"cache": home / "cache", "no_track": True, "no_umap": True, "workers": 1}
        return crlflow.analyse(screen, out, progress=False, **defaults | settings)

    return run


@pytest.fixture(scope="module")
def result(analyse, home):
    return analyse(out=home / "results")


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["crlflow", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


def computed(result):
    return [stage["name"] for stage in result.summary["stages"] if not stage["cached"]]


def test_the_results_are_the_designed_files(result, home):
    columns = {
        "perturbations": "perturbation n_cells effect q_value responder_fraction program "
        "responder_low responder_high direction shared_response detectable_effect detectable_change "
        "detectable_scattered",
        "memberships": "perturbation program weight se support sign",
        "hierarchy": "program family n_perturbations stability modelled",
        "guides": "guide perturbation n_cells knockdown agreement",
        "genes": "perturbation gene log2_fold_change q_value",
        "edges": "source target weight support q_value kind evidence",
        "network": "source target weight support q_value kind",
        "evaluation": "combination method metric value",
    }
    for name, expected in columns.items():
        assert list(getattr(result, name).columns) == expected.split()
    names = list(result.programs.columns[1:])
    assert set(result.perturbations["program"].dropna()) == set(names)
    assert result.perturbations["program"].isna().sum() == 1
    network = nx.read_graphml(result.directory / "graph.graphml")
    assert list(network) == names
    assert (
        set(network.edges) == set(zip(result.edges["source"], result.edges["target"], strict=True)) != set()
    )
    screen = anndata.read_h5ad(home / "screen.h5ad")
    pd.testing.assert_frame_equal(result.cells.obs[screen.obs.columns], screen.obs)
    assert result.cells.obsm["X_crl"].shape == (screen.n_obs, 3)
    assert result.summary["format_version"] == 1
    assert computed(result) == STAGES


def test_a_rerun_is_cached_and_starts_no_server(result, analyse, monkeypatch):
    monkeypatch.delattr(pipeline, "execute")
    again = analyse(no_track=False)
    assert [stage["name"] for stage in again.summary["stages"] if stage["cached"]] == STAGES


def test_a_run_digests_its_input_once(result, home, stages, monkeypatch):
    digested, digest = [], digests.digest
    monkeypatch.setattr(digests, "digest", lambda path, cache: digested.append(path) or digest(path, cache))
    shutil.rmtree(next(home.glob("cache/stores/fit-*.zarr")))
    stages(home / "screen.h5ad", cache=home / "cache")
    assert digested == [home / "screen.h5ad"]


def test_a_neural_fit_that_comes_out_otherwise_is_not_joined_to_the_old_graph(result, home):
    def graph_key(weight):
        for step in pipeline.steps(
            Settings(inputs=[home / "screen.h5ad"], cache=home / "cache", method="gscale"), "graph"
        ):
            if step.ref.stage == "fit":
                shutil.rmtree(step.ref.path, ignore_errors=True)
                build(step.ref, lambda draft: make_dataclass("Fitted", [("weight", float)])(weight))
                fit = step.ref
        shutil.rmtree(fit.path)
        return step.ref.key

    assert graph_key(1.0) == graph_key(1.0) != graph_key(-1.0)


def test_the_predictor_s_scores_do_not_retrain_a_method_that_has_no_use_for_them(result, home):
    def key(**more):
        settings = Settings(
            inputs=[home / "screen.h5ad"], cache=home / "cache", method="climb", no_track=True, **more
        )
        pipeline.compute(settings, "ingest")
        return next(step.ref.key for step in pipeline.steps(settings) if step.ref.stage == "fit")

    assert key() == key(scores="gaussian") != key(programs=2)


def test_a_gpu_that_is_not_there_fails_before_any_stage(analyse, tmp_path):
    with pytest.raises(InputError, match="cuda:99"):
        analyse(device="cuda:99", cache=tmp_path)
    assert not list(tmp_path.glob("stores/*"))


def test_a_sampler_setting_reruns_only_from_extrapolation(result, analyse):
    assert computed(analyse(sampler={"steps": 123})) == ["extrapolate", "evaluate", "report"]


def test_a_deleted_store_is_rebuilt_alone(result, analyse, home):
    (store,) = (home / "cache" / "stores").glob("effects-*.zarr")
    shutil.rmtree(store)
    assert computed(analyse()) == ["effects"]


def test_changed_code_reruns_its_stage_and_none_upstream(result, analyse, tmp_path, monkeypatch):
    locate, module = keys._locate, "crlflow.tasks.graph"
    (tmp_path / "graph.py").write_bytes(locate(module).read_bytes() + b"# changed\n")
    monkeypatch.setattr(
        keys, "_locate", lambda name: tmp_path / "graph.py" if name == module else locate(name)
    )
    monkeypatch.setattr(keys, "source_digest", keys.source_digest.__wrapped__)
    assert computed(analyse())[0] == "graph"


def edit(monkeypatch, *parts):
    """Let every source file with one of these in its path look changed."""
    digest = keys._file_digest
    monkeypatch.setattr(keys, "source_digest", keys.source_digest.__wrapped__)
    monkeypatch.setattr(
        keys, "_file_digest", lambda path: digest(path) + "!" * any(part in str(path) for part in parts)
    )


def test_editing_another_method_leaves_a_default_run_cached(result, analyse, monkeypatch):
    edit(monkeypatch, "/climb", "/gscale", "/lscale", "/registry.py")
    assert computed(analyse()) == []


@pytest.mark.parametrize(
    ("method", "part"),
    [
        ("lscale", "methods/responders.py"),
        ("gscale", "gscale/images/coder.py"),
        ("climb", "climb/model.py"),
        ("climb", "fit/climb.py"),
    ],
)
def test_editing_the_chosen_method_changes_the_fits_key(result, home, monkeypatch, method, part):
    def key():
        settings = Settings(inputs=[home / "screen.h5ad"], cache=home / "cache", method=method, no_track=True)
        pipeline.compute(settings, "ingest")
        return next(step.ref.key for step in pipeline.steps(settings) if step.ref.stage == "fit")

    before = key()
    edit(monkeypatch, part)
    assert key() != before


TOY = """
import numpy as np
from dataclasses import dataclass
from crl_core import Fit

@dataclass(frozen=True)
class Own(Fit):
    more: int = 0

def fit(data, options, training, scores=None):
    \"Each latent is a mean shift, and each is said to drive the next.\"
    n, means = options.factors or data.nodes, data.moments().means
    edges, untested = np.eye(n, k=1, dtype=bool), np.full((n, n), np.nan)
    encoder = means[data.leaders[:n]] - means[0]
    words = "ancestral", "none", "Nothing is promised.", "A toy ran."
    return Own(encoder, means[0], edges, 0.5 * edges, untested, untested, untested, *words)
"""


@pytest.mark.parametrize("needs", [("programs", "factors"), ("programs", "values"), ("factors",)])
def test_a_method_is_one_module_and_one_line(result, home, command, tmp_path, monkeypatch, needs):
    name = "_".join(("toy", *needs))
    (tmp_path / f"{name}.py").write_text(TOY)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(METHODS, "toy", Method(name, needs))
    how = ("--cache", home / "cache", "--no-track", "--no-umap", "--workers", 1)
    status, *_ = command("run", home / "screen.h5ad", "--method", "toy", "--out", tmp_path / "out", *how)
    toy = crlflow.Result(tmp_path / "out")
    assert status == 0 and "A toy ran." in toy.summary["methods"]
    names = list(toy.programs.columns[1:])
    assert toy.cells.obsm["X_crl"].shape[1] == len(names) == 3
    assert list(zip(toy.edges["source"], toy.edges["target"], strict=True)) == list(pairwise(names))
    assert (toy.edges["support"] == 1).all()


def test_two_workers_and_an_anndata_give_the_same_results(result, analyse, home, tmp_path):
    screen = anndata.read_h5ad(home / "screen.h5ad")
    screen.obs["perturbation"] = screen.obs["perturbation"].astype(str)
    screen.obs["note/day"] = ["late", None] + [np.nan] * (screen.n_obs - 2)
    screen.obs[7] = pd.cut(np.arange(screen.n_obs), 2)
    screen.obs["made"] = pd.Timestamp("2020-01-01")
    other = analyse(screen, None, workers=2, cache=tmp_path)
    assert screen.obs["perturbation"].dtype == object
    for table in result.directory.glob("*.csv"):
        assert table.read_bytes() == (other.directory / table.name).read_bytes(), table.name
    np.testing.assert_array_equal(result.cells.obsm["X_crl"], other.cells.obsm["X_crl"])


def test_moved_results_are_enough_to_predict(result, command, tmp_path):
    moved = shutil.copytree(result.directory, tmp_path / "moved")
    first, second = sorted(result.perturbations.dropna(subset="program")["perturbation"])[:2]
    assert command("predict", moved, f"{second}+{first}", "--out", tmp_path / "pair.h5ad")[0] == 0
    written = anndata.read_h5ad(tmp_path / "pair.h5ad")
    assert set(written.obs["perturbation"]) == {f"{first}+{second}"}
    np.testing.assert_array_equal(written.X, crlflow.Result(moved).predict(f"{first}+{second}").X)


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        (["missing.h5ad"], "screen.h5ad"),
        (["screen.h5ad", "--perturbation", "target"], "perturbation"),
        (["screen.h5ad", "--control", "mock"], "control"),
        (["screen.h5ad", "--fdr", "5"], "less than 1"),
        (["screen.h5ad", "--groups", ""], "needs a path"),
        (["cache"], "stores"),
    ],
)
def test_a_wrong_call_exits_2_and_keeps_the_results(result, home, command, monkeypatch, words, shown):
    monkeypatch.chdir(home)
    monkeypatch.delattr(pipeline, "execute")
    before = {path: path.read_bytes() for path in [home / "screen.h5ad", *result.directory.iterdir()]}
    status, out, error = command("run", *words, "--out", result.directory, "--cache", home / "cache")
    assert (status, out) == (2, "")
    assert shown in error
    assert all(path.read_bytes() == content for path, content in before.items())


def test_inspect_gives_the_receipt_that_run_stores(result, home, command):
    status, out, _ = command("inspect", home / "screen.h5ad", "--json")
    assert status == 0
    assert json.loads(out)["conditions"] == result.summary["input"]["conditions"]


def test_a_result_does_not_mix_two_runs(result, analyse):
    first = analyse()
    analyse(sampler={"steps": 123})
    with pytest.raises(InputError, match="Another run"):
        _ = first.edges


def test_a_repeated_control_flag_names_both(result, home, command):
    other = result.perturbations["perturbation"][0]
    _, out, _ = command("inspect", home / "screen.h5ad", "--json", "--control", other, "--control", "control")
    assert set(json.loads(out)["controls"]) == {other, "control"}


def test_the_findings_give_each_edges_sign(result):
    for edge in result.edges.itertuples():
        assert f"{edge.source} {'raises' if edge.weight > 0 else 'lowers'} {edge.target}" in str(result)


def test_a_screen_without_effects_is_a_valid_result(command, tmp_path):
    options = [f"--set={option}" for option in ("n_active=0", "n_inert=3", "n_cells=60", "n_genes=80")]
    assert command("simulate", "screen", "--out", tmp_path / "inert.h5ad", *options)[0] == 0
    flags = ["--out", tmp_path / "out", "--cache", tmp_path / "cache", "--no-track", "--no-umap"]
    status, out, _ = command("run", tmp_path / "inert.h5ad", *flags)
    assert status == 0
    assert "No program was found" in out
    assert crlflow.Result(tmp_path / "out").edges.empty


def test_the_demo_never_replaces_a_users_screen(command, tmp_path):
    anndata.AnnData(np.ones((2, 2))).write_h5ad(tmp_path / "screen.h5ad")
    assert command("demo", "--out", tmp_path)[0] == 2
    assert anndata.read_h5ad(tmp_path / "screen.h5ad").shape == (2, 2)


def test_a_simulation_in_memory_keeps_its_truth_for_exact_scores(analyse):
    data = crlflow.simulate("linear-hard", nodes=2, dimension=4, samples=400, density=1)
    assert len(analyse(data, None, scale="continuous", scores="exact", intervention="hard").edges) == 1
