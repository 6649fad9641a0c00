"""Many guides a cell."""

import re

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import crlflow
from crlflow.bench.designs import gasperini
from crlflow.bench.truth import rand_index, recovery
from crlflow.data.vocabulary import Screen
from crlflow.tasks.effects import Effects
from crlflow.tasks.graph import Graph

RUN = {"no_track": True, "no_umap": True, "workers": 1, "progress": False}
SMALL = {"n_programs": 3, "n_active": 9, "n_inert": 31, "n_genes": 150, "n_controls": 2400, "depth": 2000}


def crowded(controls=8, by_state=0.0, linked=0.0, exactly=False):
    """30 targets, of which T0 to T9 each double a gene. Deep cells, or those in a state, show more guides."""
    rng, n = np.random.default_rng(1), 3000
    names = np.array([f"T{number}" for number in range(30)] + [f"NTC_{number}" for number in range(controls)])
    draws, depth, state = rng.random((n, len(names))), rng.normal(0, 0.6, n), rng.normal(size=n)
    carried = draws < (np.sort(draws, axis=1)[:, [6]] if exactly else 6 / len(names))
    seen = carried & (
        rng.random(carried.shape) < 1 / (1 + np.exp(-1 - 2 * depth - by_state * state))[:, None]
    )
    tied = rng.random(n) < linked
    seen[tied, 29] = seen[tied, 0]
    log_rate = 0.5 + depth[:, None] + np.outer(state + depth, rng.normal(0, 0.3, 80))
    log_rate[:, :10] += np.log(2) * carried[:, :10]
    obs = pd.DataFrame({"guide": ["|".join(names[row]) for row in seen]}).rename(index=str)
    return ad.AnnData(
        rng.poisson(np.exp(log_rate)).astype("f"),
        obs=obs,
        var=pd.DataFrame(index=[f"G{g}" for g in range(80)]),
    )


def active(refs):
    return set(refs["effects"].load(Effects).perturbations.query("active")["perturbation"])


@pytest.mark.parametrize(
    "design",
    [
        {},
        {"by_state": 2.0},
        {"linked": 0.7},
        {"controls": 0, "by_state": 2.0},
        {"controls": 0, "exactly": True},
    ],
)
def test_only_the_targets_that_act_are_called(stages, design):
    refs = stages(crowded(**design), "effects")
    assert active(refs) == {f"T{number}" for number in range(10)}
    table = ad.read_h5ad(refs["effects"].files / "effects.h5ad").to_df()
    assert np.mean([table[f"G{n}"][f"T{n}"] for n in range(10)]) == pytest.approx(1, abs=0.2)
    assert any("No control guides" in line for line in refs["ingest"].load(Screen).warnings) == (
        "controls" in design
    )


def test_targets_that_always_come_together_are_not_tested(cache):
    result = crlflow.analyse(crowded(linked=1.0), cache=cache, **RUN)
    table = result.perturbations.set_index("perturbation")
    assert table["q_value"][["T0", "T29"]].isna().all() and table["q_value"]["T1"] < 0.01
    assert np.isnan(result.effects["T29"].X).all()
    assert "same cells as T0, so it is not tested" in result.checks.set_index("perturbation")["detail"]["T29"]


def test_a_column_of_top_guides_gives_way_to_all_the_calls(stages):
    screen = crowded()
    screen.obs["perturbation"] = screen.obs["guide"].str.split("|").str[0]
    receipt = stages(screen, "ingest")["ingest"].load(Screen).receipt
    assert receipt.crowded and receipt.columns["perturbation"] == "guide"
    assert receipt.conditions["T3"] == screen.obs["guide"].str.split("|").map(lambda row: "T3" in row).sum()
    with pytest.raises(crlflow.InputError, match="--moi high"):
        stages(crowded(), "ingest", moi="low")


def test_programs_edges_and_predictions_follow(cache):
    screen = crlflow.simulate("screen-crowded", seed=3, guides_a_cell=5, edge_probability=1.0, **SMALL)
    result = crlflow.analyse(screen, intervention="hard", cache=cache, **RUN)
    assert rand_index(screen, result.perturbations.set_index("perturbation")["program"]) == 1
    figures = recovery(screen, result.cells.obsm["X_crl"], list(result.programs)[1:], result.edges)[1]
    assert figures["mcc"] > 0.9 and figures["called"] >= 2 and figures["false"] == 0
    guides = result.guides.set_index("guide")
    assert guides["agreement"]["P01_g1"] > 0.8 and np.isnan(guides["agreement"]["P40_g1"])
    first, both = result.predict(["P01", "P01+P40"], cells=0).X
    carriers = screen.obs["guide"].str.contains("P01_", na=False)
    logs = np.log1p(screen.to_df().div(screen.to_df().sum(axis=1), axis=0) * 2000)
    change = first - result.predict("P40", cells=0).X[0]
    assert np.corrcoef(change, logs[carriers].mean() - logs[~carriers].mean())[0, 1] > 0.8
    assert np.abs(both - first).mean() < np.abs(change).mean() / 2
    assert abs(result.cells.obsm["X_crl_activity"].mean(axis=0)).max() < 0.1
    assert 0.4 < result.cells.obs["crl_responder"][carriers].mean() < 0.95


def test_edges_are_withheld_where_nearly_every_cell_has_several_programs_hit(stages):
    options = SMALL | {
        "n_active": 36,
        "n_inert": 4,
        "n_cells": 400,
        "guides_a_cell": 8,
        "edge_probability": 1.0,
    }
    graph = stages(crlflow.simulate("screen-crowded", **options), "graph", intervention="hard")["graph"].load(
        Graph
    )
    assert graph.edges.empty and "too few cells carry a guide against one program" in graph.verdict


def test_contexts_and_replicates_go_with_many_guides(cache):
    screen, rng = crowded(), np.random.default_rng(0)
    screen.obs = screen.obs.assign(
        line=rng.choice(["a", "b"], len(screen)), flask=rng.choice(list("xyz"), len(screen))
    )
    silenced = (screen.obs["line"] == "b") & screen.obs["guide"].str.contains(r"\bT1\b")
    screen.X[silenced.to_numpy(), 1] = rng.binomial(screen.X[silenced.to_numpy(), 1].astype(int), 0.2)
    table = crlflow.analyse(screen, context="line", replicate="flask", cache=cache, **RUN).contexts
    assert table["perturbation"][table["q_value"] < 0.01].tolist() == ["T1"]


@pytest.mark.parametrize("moi", ["low", "high"])
def test_promoters_lower_their_genes_in_gasperini_and_decoys_do_nothing(shared, moi):
    found = gasperini(shared, moi, seed=0)
    assert found["lowered"] >= 8 and found["changed"] <= 1


def test_a_few_targets_stand_in_for_control_guides(stages):
    screen = crowded(controls=0, by_state=2.0)
    screen.obs["guide"] = screen.obs["guide"].map(lambda row: "|".join(re.findall(r"T2[2-9]", row)))
    assert active(stages(screen, "effects", moi="high")) == set()


def test_a_target_that_lowers_many_genes_does_not_seem_to_raise_the_rest(stages):
    screen, rng = crowded(), np.random.default_rng(0)
    hit = screen.obs["guide"].str.contains(r"\bT20\b").to_numpy()
    screen.X[hit, 60:] = rng.binomial(screen.X[hit, 60:].astype(int), 0.25)
    table = ad.read_h5ad(stages(screen, "effects")["effects"].files / "effects.h5ad")
    assert abs(table["T20"].X[0, 10:60].mean()) < 0.05
