"""Screens with several contexts: each has its own controls, effects, edges and predictions."""

import anndata as ad
import networkx as nx
import numpy as np
import pandas as pd
import pytest

import crlflow
from crlflow.bench.designs import INTERFERON, split_at_random, two_conditions
from crlflow.tasks.effects import Effects
from crlflow.tasks.programs import Programs

RUN = {"no_track": True, "no_umap": True, "workers": 1, "progress": False}


@pytest.fixture(scope="module")
def screen():
    """P1 and P2 act in both contexts, and P3 only when stimulated. At rest every gene has another level."""
    options = {"n_programs": 3, "edge_probability": 1.0, "n_genes": 150, "n_cells": 900, "n_controls": 1400}
    screen = crlflow.simulate("screen", seed=2, n_inert=1, n_pairs=1, n_nuisance=1, **options)
    rng, obs = np.random.default_rng(1), screen.obs.astype({"perturbation": str})
    obs["medium"] = rng.choice(["rest", "1.5"], len(obs))
    rest = (obs["medium"] == "rest").to_numpy()
    obs.loc[rest & (obs["perturbation"] == "P3"), "perturbation"] = "nan"
    obs.loc[rest & (obs["perturbation"] == "P4"), "perturbation"] = "P3"
    counts = screen.to_df().to_numpy().astype(int)
    counts[rest] = rng.binomial(counts[rest], rng.uniform(0.4, 1, 150))
    return ad.AnnData(counts.astype("f"), obs=obs, var=screen.var, uns={"weights": screen.uns["weights"]})


@pytest.fixture(scope="module")
def result(screen, cache, tmp_path_factory):
    out = tmp_path_factory.mktemp("contexts")
    return crlflow.analyse(screen, out, context="medium", intervention="hard", cache=cache, **RUN)


def test_only_what_acts_differently_is_called(result):
    table = result.contexts.set_index("perturbation")
    assert list(result.contexts.columns[:3]) == ["perturbation", "effect", "q_value"]
    assert table["q_value"]["P3"] < 1e-6 and (table["q_value"][["P1", "P2"]] > 0.01).all()
    assert table["effect"]["P3"] > 1 and table["n_genes"]["P1"] == 0
    assert table.loc["P4", ["effect", "q_value"]].isna().all()


def test_contexts_share_programs_and_have_a_row_each(result):
    table = result.perturbations
    assert table.columns[-1] == result.genes.columns[-1] == result.checks.columns[-1] == "context"
    programs = table.pivot(index="perturbation", columns="context", values="program").fillna("")
    assert programs.to_dict("list") == {"1.5": ["P1", "P2", "P3", ""], "rest": ["P1", "P2", "", ""]}
    absent = table.query("perturbation == 'P4' and context == 'rest'").iloc[0]
    assert absent["n_cells"] == 0 and np.isnan(absent["q_value"])
    effects = result.effects
    assert np.isnan(effects["P4 in rest"].X).all() and not effects.obs["tested"]["P4 in rest"]
    assert "1 pairing of target and context could not be tested" in result.summary["trust"]["effects"]
    assert "Differences between contexts" in result.report.read_text()


def test_a_context_gives_what_it_gives_alone(screen, result, cache):
    alone = crlflow.analyse(screen, where="medium=rest", cache=cache, **RUN).effects
    np.testing.assert_allclose(result.effects["P1 in rest"].layers["se"], alone["P1"].layers["se"], rtol=1e-4)
    np.testing.assert_allclose(result.effects["P1 in rest"].X, alone["P1"].X, atol=1e-4)


def test_each_context_has_its_own_edges(screen, result):
    edges, weights = result.edges, screen.uns["weights"]
    assert set(edges["context"]) == {"1.5", "rest"}
    assert "P3" not in edges.query("context == 'rest'")[["source", "target"]].to_numpy()
    for edge in edges.itertuples():
        assert edge.weight * weights[int(edge.source[1]) - 1, int(edge.target[1]) - 1] > 0
    assert nx.read_graphml(result.directory / "graph.graphml").number_of_edges() == len(edges)


def test_predictions_are_of_each_context(screen, result):
    means = result.predict(["P1+P2", "P4"], cells=0)
    assert means.obs.to_numpy().tolist() == [["P1+P2", "1.5"], ["P4", "1.5"], ["P1+P2", "rest"]]
    assert means.uns["warnings"] == ["P4 is not predicted in 'rest', where not all of it was tested."]
    assert np.abs(means.X[0] - means.X[2]).mean() > 0.05
    assert set(result.predict("P1", cells=5, context="rest").obs["context"]) == {"rest"}
    assert set(result.evaluation["context"]) == {"1.5", "rest"}
    with pytest.raises(crlflow.InputError, match="no context 'hot'"):
        result.predict("P1", context="hot")
    result.annotate(cells := screen.copy())
    assert cells.obs["crl_context"].tolist() == cells.obs["medium"].tolist()
    assert {"P1", "control"} < set(cells.obs["crl_condition"])


def test_groups_hold_in_every_context(screen, stages, tmp_path):
    (tmp_path / "groups.csv").write_text("perturbation,program\nP1,first\nP2,second\n")
    refs = stages(screen, "programs", context="medium", groups=tmp_path / "groups.csv")
    members = refs["programs"].load(Programs).grouping.members
    assert {name: sorted(arms) for name, arms in members.items()} == {
        "first": ["P1 in 1.5", "P1 in rest"],
        "second": ["P2 in 1.5", "P2 in rest"],
    }


def test_a_summary_has_contexts_too(cache):
    rng = np.random.default_rng(0)
    obs = pd.DataFrame(
        {"perturbation": ["control", "A", "B"] * 2, "line": np.repeat(["x", "y"], 3), "n_cells": 100}
    )
    means = rng.normal(2, 0.05, (6, 60)) + np.repeat(rng.normal(0, 0.3, (2, 60)), 3, axis=0)
    means[[1, 4, 5], :5] += 1
    summary = ad.AnnData(means, obs=obs.rename(index=str), layers={"variance": np.full((6, 60), 0.25)})
    found = crlflow.analyse(summary, context="line", cache=cache, **RUN).contexts
    assert found["perturbation"][found["q_value"] < 0.01].tolist() == ["B"]


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        ("medium == 'rest' and perturbation == 'control'", {}, "no controls where medium is 'rest'.*--where"),
        ("medium == 'rest'", {}, "no two levels"),
        (None, {"context": "perturbation"}, "no controls|holds the perturbations|Found no"),
        (None, {"method": "climb"}, "fits one context"),
    ],
)
def test_contexts_that_cannot_answer_are_refused(screen, cache, change, flags, message):
    cells = screen[~screen.obs.eval(change)].copy() if change else screen
    with pytest.raises(crlflow.InputError, match=message):
        crlflow.analyse(cells, cache=cache, **{"context": "medium"} | flags | RUN)


def test_interferon_knockouts_differ_in_frangieh_and_halves_do_not(shared):
    path = shared / "frangieh2021.h5ad"
    assert two_conditions(path)[f"of {', '.join(INTERFERON)}"] == "5 of 5"
    assert split_at_random(0, path, {"where": "condition=IFNg"})["differ"] <= 1


def test_a_gene_that_is_switched_on_alike_does_not_differ_by_the_number_of_cells(stages):
    rng, labels = np.random.default_rng(0), np.repeat(["control", "A", "control", "A"], [500, 400, 500, 40])
    rate = np.full((len(labels), 50), 2.0)
    rate[:, 0] = 3 * (labels == "A")
    obs = pd.DataFrame({"perturbation": labels, "line": np.repeat(["x", "y"], [900, 540])}).rename(index=str)
    refs = stages(ad.AnnData(rng.poisson(rate).astype("f"), obs=obs), "effects", context="line")
    effects = refs["effects"].load(Effects)
    assert effects.tests.active.all() and effects.contexts["q_value"].item() > 0.05


def test_a_state_that_only_looks_like_a_context_is_not_taken_out_of_the_effect(stages):
    rng, labels = np.random.default_rng(0), np.repeat(["control", "A"], 300)
    woken = rng.random(600) < np.where(labels == "A", 0.9, 0.3)
    obs = pd.DataFrame({"perturbation": labels, "state": np.where(woken, "activated", "resting")})
    counts = rng.poisson(2 + 4 * np.outer(woken, np.arange(60) < 10)).astype("f")
    assert (
        stages(ad.AnnData(counts, obs=obs.rename(index=str)), "effects")["effects"]
        .load(Effects)
        .tests.active.all()
    )


def test_a_dose_without_controls_makes_no_effect_even_if_it_is_not_named(stages):
    rng, labels = np.random.default_rng(0), np.repeat(["control", "A"], 300)
    dose = np.where(labels == "A", rng.choice([0, 1, 10], 600), rng.choice([0, 1], 600))
    obs = pd.DataFrame({"perturbation": labels, "dose": dose}).rename(index=str)
    screen = ad.AnnData(rng.poisson(2 + np.outer(dose, np.arange(60) < 10)).astype("f"), obs=obs)
    assert not stages(screen, "effects")["effects"].load(Effects).tests.active.any()
