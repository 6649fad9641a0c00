import shutil
from functools import partial
from itertools import combinations
from types import SimpleNamespace

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from crl_core.combinations.forecasts import sampler_warnings
from crl_core.errors import InputError
from crl_core.neural.training import Training
from crlflow.api.prediction import predict
from crlflow.bench.additive import APART, additive_screen
from crlflow.bench.stages import evaluated
from crlflow.data.results.model import load_model
from crlflow.data.simulated.screens import simulate_screen
from crlflow.tasks import evaluate, extrapolate
from crlflow.tasks.evaluate.scorecard import Evaluation
from crlflow.tasks.evaluate.single_cells import EXPORTS, singles_warnings
from crlflow.tasks.extrapolate import Extrapolation


@pytest.fixture(scope="module")
def screen():
    design = {"n_programs": 3, "n_active": 5, "n_pairs": 6, "n_genes": 120, "n_cells": 200, "n_controls": 400}
    return simulate_screen(5, n_batches=2, knockdown=0.8, **design)


@pytest.fixture(scope="module")
def refs(screen):
    with evaluated(screen, cell_eval=True) as found:
        yield found


def test_predictions_beat_the_baselines_in_mean_and_in_distribution(refs):
    evaluation = refs["evaluate"].load(Evaluation)
    assert evaluation.headline["validated"] and evaluation.headline["beats_baseline"]
    assert "beat the best simple baseline" in evaluation.verdict and "noise ceiling" in evaluation.verdict
    overview = evaluation.overview.set_index("method")
    assert overview.loc["crlflow", "mmd"] < 0.5 * overview.loc["additive", "mmd"]
    assert 0.85 < evaluation.table.query("metric == 'coverage'")["value"].mean() < 0.97
    assert evaluation.singles["mmd_generated"].mean() < 0.1 * evaluation.singles["mmd_control"].mean()
    assert len(evaluation.sampler) == 6 + 5 and evaluation.sampler["r_hat"].max() < 1.1
    assert set(evaluation.points["source"]) == {"control", "measured", "predicted"}


def test_the_strongest_interaction_is_a_pair_of_one_program(screen, refs):
    top = refs["evaluate"].load(Evaluation).interactions.iloc[0]
    assert screen.uns["perturbations"]["program"][top["combination"].split("+")].nunique() == 1
    assert top["kind"] == "buffering" and top["type"] == "redundancy" and top["q_value"] < 0.01
    assert top["combination"] == f"{top['single_1']}+{top['single_2']}"
    genes = refs.evaluation.interaction_genes.query("combination == @top.combination")
    assert len(genes) == top["n_genes"] > 0 and top["genes"].split() == genes["gene"][:10].tolist()


def test_only_unmeasured_pairs_are_suggested(screen, refs):
    pairs = refs["extrapolate"].load(Extrapolation).pairs
    assert len(pairs) == 10 - 6 and not pairs["combination"].isin(screen.obs["perturbation"]).any()
    assert pairs["score"].is_monotonic_decreasing and pairs["reason"].str.contains("tests").all()
    assert pairs["in_panel"].all()


@pytest.fixture(scope="module")
def lone(screen):
    """The same screen with its pairs under one label and their genes reversed, and --learn-from-pairs."""
    labels, spoiled = screen.obs["perturbation"].astype(str), screen.copy()
    pair = labels.str.contains("+", regex=False)
    spoiled.obs["perturbation"] = labels.where(~pair, labels[pair].iloc[0])
    counts, rows = spoiled.X.toarray(), np.flatnonzero(pair)
    counts[rows] = counts[rows, ::-1]
    spoiled.X = sparse.csr_matrix(counts)
    with evaluated(spoiled, learn_from_pairs=True, pair_budget=3) as found:
        yield found


def test_measured_pairs_do_not_reach_the_predictor_and_a_lone_pair_gets_no_verdict(refs, lone):
    first, second = (predict(r["extrapolate"].files, all_pairs=True, cells=0).X for r in (refs, lone))
    np.testing.assert_allclose(first, second, atol=1e-4)
    assert lone["extrapolate"].load(Extrapolation).pairs["in_panel"].tolist() == [True] * 3 + [False] * 6
    assert "singles alone" in lone["extrapolate"].load(Extrapolation).warnings[0]
    evaluation = lone["evaluate"].load(Evaluation)
    assert "not shown to beat" in evaluation.verdict and not evaluation.headline["beats_baseline"]


def test_the_noise_ceiling_leaves_out_the_controls_noise(screen, lone):
    """The 400 controls would double it."""
    counts = screen[screen.obs["perturbation"].str.contains("+", regex=False)].X.toarray()
    logs = np.log1p(counts / counts.sum(axis=1, keepdims=True) * np.median(counts.sum(axis=1)))
    table = lone["evaluate"].load(Evaluation).table.set_index(["method", "metric"])["value"]
    assert table["noise ceiling", "l2"] == pytest.approx(np.sqrt(logs.var(axis=0).sum() / 1200), rel=0.3)


def test_the_export_has_the_same_genes_labels_and_controls_in_both_files(screen, refs):
    predicted, measured = (anndata.read_h5ad(refs["evaluate"].files / name) for name in EXPORTS)
    assert list(predicted.var_names) == list(measured.var_names) == list(screen.var_names)
    pd.testing.assert_frame_equal(predicted.obs, measured.obs)
    control = predicted.obs["target_gene"] == "non-targeting"
    assert control.any() and (predicted.X[control] == measured.X[control]).all()
    assert predicted.X.min() == 0 and (predicted.X[~control] != measured.X[~control]).any()


def test_the_results_folder_alone_predicts_counts_and_their_logs(screen, refs, tmp_path):
    moved = shutil.copytree(refs["extrapolate"].files, tmp_path / "moved")
    names = load_model(moved).singles[2::-1]
    logs, counts = (predict(moved, [names], cells=600, counts=choice) for choice in (False, True))
    assert list(logs.var_names) == list(screen.var_names)
    assert set(logs.obs["perturbation"]) == {"+".join(sorted(names))}
    assert (counts.X.round() == counts.X).all()
    np.testing.assert_allclose(np.log1p(counts.X / counts.obs[["size_factor"]].to_numpy()), logs.X, rtol=1e-5)
    np.testing.assert_allclose(logs.X.mean(axis=0), logs.uns["mean"][0], atol=0.12)
    with pytest.raises(InputError, match="means are not counts"):
        predict(moved, [names], cells=0, counts=True)


def measurements(cells):
    """Two latents, the first causing the second, under hard interventions and mixed into three columns."""
    rng = np.random.default_rng(0)

    def draw(label):
        z = rng.normal(size=(cells[label], 2))
        z[:, 0] = 0.7 * z[:, 0] + 1 if "A" in label else z[:, 0]
        z[:, 1] = 0.7 * z[:, 1] - 1 if "B" in label else z[:, 1] + 0.8 * z[:, 0]
        return z @ [[1, 0.5, 0], [0, 1, 2]]

    obs = pd.DataFrame({"perturbation": np.repeat(list(cells), list(cells.values()))}).rename(index=str)
    return anndata.AnnData(np.vstack([draw(label) for label in cells]), obs=obs)


def train_for(rounds, monkeypatch):
    monkeypatch.setattr(extrapolate, "Training", partial(Training, rounds=rounds))
    monkeypatch.setattr(evaluate, "Training", partial(Training, rounds=0))


@pytest.mark.parametrize("scores", ["gaussian", "ratio"])
def test_the_published_rule_recovers_a_double_intervention_on_measurements(scores, monkeypatch):
    train_for(2, monkeypatch)
    screen = measurements({"control": 3000, "A": 3000, "B": 3000, "A+B": 1500})
    with evaluated(screen, scale="continuous", variant="published", scores=scores) as refs:
        assert all(load_model(refs["extrapolate"].files).predictor.responses.networks) == (scores == "ratio")
        assert refs["evaluate"].load(Evaluation).headline["error_ratio"] < 0.4
        cells = predict(refs["extrapolate"].files, "A+B", cells=2000)
    assert not cells.uns["warnings"]
    np.testing.assert_allclose(cells.X.std(axis=0), screen.X[-1500:].std(axis=0), rtol=0.15)


def test_networks_that_learn_nothing_are_told_of_and_few_cells_get_none(monkeypatch):
    train_for(0, monkeypatch)
    screen = measurements({"control": 300, "A": 300, "B": 36})
    with evaluated(screen, scale="continuous", scores="ssm") as refs:
        fitted = refs["extrapolate"].load(Extrapolation)
    assert "ssm scores of 'A' do not reproduce" in fitted.warnings[0] and "for 0 of the 2" in fitted.method


def test_a_screen_without_effects_or_pairs_is_unvalidated():
    screen = simulate_screen(0, n_active=0, n_inert=1, n_genes=40, n_cells=60, n_controls=100)
    with evaluated(screen, cell_eval=True) as refs:
        evaluation = refs["evaluate"].load(Evaluation)
        assert refs["extrapolate"].load(Extrapolation).pairs.empty
    assert "unvalidated" in evaluation.verdict and evaluation.table.empty and len(evaluation.singles) == 1
    assert "Nothing was exported" in evaluation.warnings[-1]


def test_trouble_with_generated_cells_is_told():
    table = pd.DataFrame({"combination": ["A+B", "A+C"], "r_hat": [1.0, 1.5], "repaired": [True, False]})
    repaired, unsettled = sampler_warnings(table)
    assert "A+B" in repaired and "A+C" in unsettled and "A+B" not in unsettled
    singles = pd.DataFrame({"mmd_generated": [0.07], "mmd_floor": 0.0, "mmd_control": 0.1})
    assert singles_warnings(singles) and not singles_warnings(singles.assign(mmd_generated=0.01))
    assert not singles_warnings(pd.DataFrame(columns=list(singles))) + sampler_warnings(pd.DataFrame())


def test_the_five_real_pairs_are_scored_cell_by_cell(shared):
    with evaluated(shared / "formats" / "two_studies.h5ad", where=["dataset=norman19"]) as refs:
        table = refs["evaluate"].load(Evaluation).table
    mmd = table.query("metric == 'mmd'").groupby("method")["value"]
    assert mmd.size()["crlflow"] == 5 and mmd.mean()["crlflow"] < 0.5 * mmd.mean()["no change"]


@pytest.mark.parametrize("rows", [3, 150])  # bulk samples, and cells
def test_additive_pairs_in_a_batch_of_their_own_are_additive(rows):
    rng = np.random.default_rng(0)
    effects = dict(zip("ABCD", rng.normal(0, 0.5, (4, 200)), strict=True)) | {"control": np.zeros(200)}
    later = [*map("+".join, combinations("ABCD", 2)), "control"]
    groups = [(name, "first") for name in effects] + [(name, "later") for name in later]
    obs = pd.DataFrame(groups, columns=["perturbation", "batch"])
    obs = obs.loc[obs.index.repeat([rows] * 11 + [max(rows // 6, 1)])]
    means = np.array([sum(effects[each] for each in name.split("+")) for name in obs["perturbation"]])
    values = rng.normal(means + np.outer(obs["batch"] == "later", rng.normal(size=200)), 0.03 * rows**0.5)
    with evaluated(
        anndata.AnnData(values, obs=obs.reset_index(drop=True).rename(index=str)), scale="continuous"
    ) as refs:
        assert refs.screen.bulk == (rows == 3) and len(table := refs.evaluation.interactions) == 6
    assert table["q_value"].min() > 0.05


def test_edges_between_a_methods_own_latents_are_no_routes(refs):
    edges = pd.DataFrame({"source": ["factor_1"], "target": ["factor_2"], "evidence": ["covariance"]})
    graph, model = (
        SimpleNamespace(load=lambda _: SimpleNamespace(edges=edges)),
        load_model(refs["extrapolate"].files),
    )
    routes = extrapolate._routes(
        refs["network"], graph, refs.programs, "", model.singles, model.predictor.program
    )
    assert not routes.upstream.any()


def test_a_later_batch_gives_its_error_to_no_pattern():
    screen, _ = additive_screen(0, APART)
    with evaluated(screen) as refs:
        assert refs.evaluation.interactions["q_value"].min() > 0.05
