"""The stages `factors`, `fit` and `graph`, through the real wiring."""

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData

from crl_core.fits import CONTRADICTED
from crl_core.graphs import closure
from crl_core.metrics import match_latents, mcc
from crl_core.preprocessing.normalisation import dense
from crl_core.simulation.counts import thin
from crlflow.api.simulation import simulate
from crlflow.data.simulated.screens import simulate_screen
from crlflow.tasks.effects import Effects
from crlflow.tasks.factors import Factors
from crlflow.tasks.fit import UNMET, Fitted
from crlflow.tasks.graph import Graph
from crlflow.tasks.programs import Programs

SMALL = {"n_programs": 3, "edge_probability": 0.7, "n_genes": 300, "n_cells": 400, "n_controls": 600}
EDGE_COLUMNS = ["source", "target", "weight", "support", "q_value", "kind", "evidence"]


def matrix(refs, name):
    return refs["fit"].matrix(name).read(slice(None))


def called(refs, latents):
    """The called edges between the true latents that the programs match."""
    names = refs["programs"].load(Programs).names
    node = {
        names[found]: true
        for true, found, _ in zip(*match_latents(latents, matrix(refs, "latents")), strict=True)
    }
    return sorted(
        [node[edge.source], node[edge.target]] for edge in refs["graph"].load(Graph).edges.itertuples()
    )


def logged(screen, base=np.e):
    screen, counts = screen.copy(), screen.X.toarray()
    screen.X = (np.log1p(1e4 * counts / counts.sum(axis=1, keepdims=True)) / np.log(base)).astype(np.float32)
    return screen


@pytest.fixture(scope="module")
def screen():
    return simulate_screen(3, **SMALL, n_batches=2, n_inert=1)


@pytest.fixture(scope="module")
def refs(stages, screen):
    return stages(screen, until="graph", intervention="hard")


def test_the_planted_graph_is_called_with_its_evidence(refs, screen):
    graph = refs["graph"].load(Graph)
    assert called(refs, screen.obsm["latents"]) == np.argwhere(screen.uns["graph"]).tolist() != []
    assert list(graph.edges) == EDGE_COLUMNS and set(graph.edges["kind"]) == {"direct"}
    assert (graph.edges["support"] >= 0.8).all() and (graph.edges["q_value"] <= 0.01).all()
    assert "resampling the cells, a change of dimension, leaving out a batch and a placebo" in graph.verdict


def test_fewer_samples_than_columns_are_reported_and_qualify_the_guarantee(stages):
    labels = np.repeat(["control", "A", "B"], 25)
    values = np.random.default_rng(0).normal(size=(75, 40))
    values[:, :2] += 4 * (labels[:, None] == ["A", "B"])
    data = AnnData(values, obs=pd.DataFrame({"perturbation": labels}, index=np.arange(75).astype(str)))
    fitted = stages(data, until="fit", scale="continuous")["fit"].load(Fitted)
    assert "too few samples" in fitted.fit.warnings[0] and fitted.fit.guarantee.endswith(UNMET)


def test_latents_and_loadings_are_the_planted_ones_turned_the_perturbations_way(refs, screen):
    fitted = refs["fit"].load(Fitted)
    true, found, correlations = match_latents(screen.obsm["latents"], matrix(refs, "latents"))
    assert correlations.min() > 0.94 and fitted.fit.warnings == []
    loadings = fitted.loadings.set_index("gene")
    planted = screen.varm["loadings"][screen.var_names.get_indexer(loadings.index)]
    # The simulated perturbations lower their latents.
    assert np.diag(np.corrcoef(-planted[:, true].T, loadings.to_numpy()[:, found].T), 3).min() > 0.85


def test_responders_are_told_from_escapers(refs, screen):
    fractions, probability = refs["fit"].load(Fitted).responder_fraction, matrix(refs, "responder")[:, 0]
    assert fractions == pytest.approx(dict.fromkeys(["P1", "P2", "P3"], 0.7), abs=0.1)
    active = screen.obs["perturbation"].isin(list(fractions)).to_numpy()
    assert (np.isnan(probability) == ~active).all()
    assert ((probability > 0.5) == screen.obs["responder"])[active].mean() > 0.8


def test_only_a_weak_perturbations_fraction_is_flagged(stages):
    mixed = simulate_screen(3, **SMALL, intervention="shift", strength=(0.4, 2.6))
    shift, fitted = mixed.uns["perturbations"]["shift"], stages(mixed, until="fit")["fit"].load(Fitted)
    assert all(low <= 0.7 <= high for low, high in fitted.responder_interval.values())
    flagged = [name for name, _, _ in fitted.checks]
    assert shift.idxmax() in flagged and shift.idxmin() not in flagged
    assert repr(shift.idxmax()) in fitted.warnings[-1] and "of its cells may respond" in fitted.checks[0][2]


def test_stat2_is_flagged_and_the_strong_knockouts_are_not(stages, shared):
    fitted = stages(shared / "papalexi2021.h5ad", until="fit")["fit"].load(Fitted)
    flagged = {name for name, _, _ in fitted.checks}
    assert "STAT2" in flagged and not flagged & {"IFNGR1", "IFNGR2", "JAK2", "STAT1"}


@pytest.mark.parametrize("base", [np.e, 2])
def test_log_values_give_the_graph_of_their_counts(stages, screen, base):
    refs = stages(logged(screen, base), until="graph", intervention="hard")
    assert called(refs, screen.obsm["latents"]) == np.argwhere(screen.uns["graph"]).tolist()


def test_log_values_that_hide_no_counts_give_programs_but_no_edges(stages, screen):
    corrected = logged(screen)
    corrected.X = dense(corrected.X) * np.random.default_rng(0).uniform(0.9, 1, corrected.shape)
    refs = stages(corrected, until="graph", scale="log", intervention="hard")
    graph = refs["graph"].load(Graph)
    assert mcc(screen.obsm["latents"], matrix(refs, "latents")) > 0.9
    assert graph.edges.empty and "raw counts" in graph.verdict and refs["factors"].load(Factors).warnings


def test_shifts_with_ambient_rna_give_an_empty_graph_and_the_reason(stages):
    refs = stages(simulate_screen(3, **SMALL, intervention="shift", ambient=0.1), until="graph")
    graph = refs["graph"].load(Graph)
    assert graph.edges.empty and list(graph.edges) == EDGE_COLUMNS and "a mere shift" in graph.verdict
    assert "No edge is called" not in graph.verdict  # The report says that just before.


@pytest.mark.parametrize(("active", "reason"), [(0, "There is no program"), (1, "only one program")])
def test_no_program_or_one_is_a_valid_result(stages, active, reason):
    screen = simulate_screen(
        0, n_programs=1, n_active=active, n_inert=1, n_genes=60, n_cells=200, n_controls=300
    )
    refs = stages(screen, until="graph")
    assert reason in refs["graph"].load(Graph).verdict
    assert matrix(refs, "latents").shape == (screen.n_obs, active)
    assert refs["fit"].load(Fitted).loadings.shape[1] == 1 + active
    assert "edges were called" not in refs["fit"].load(Fitted).method


def test_more_programs_than_genes_finish_with_the_reason(stages, tmp_path):
    screen = simulate_screen(0, n_programs=2, n_active=8, n_genes=6, n_cells=200, depth=300.0)
    rng, counts = np.random.default_rng(0), screen.X.toarray()
    effect = rng.uniform(0.1, 1, (9, 6))[screen.obs["perturbation"].cat.codes]
    screen.X = rng.binomial(counts.astype(int), effect).astype(np.float32)
    names = screen.uns["perturbations"].index
    pd.DataFrame({"perturbation": names, "program": names}).to_csv(tmp_path / "groups.csv", index=False)
    refs = stages(screen, until="graph", scale="counts", groups=tmp_path / "groups.csv")
    assert "not identified" in refs["graph"].load(Graph).verdict
    assert np.isfinite(matrix(refs, "latents")).all() and matrix(refs, "latents").shape[1] == 8


def test_the_published_variant_runs_on_counts_without_a_responder_model(stages, screen):
    refs = stages(screen, until="graph", variant="published", intervention="hard")
    assert refs["fit"].load(Fitted).responder_fraction == {}
    assert "published algorithm" in refs["graph"].load(Graph).verdict


def test_the_checks_keep_the_true_edges_of_measurements(stages):
    data = simulate("linear-hard", seed=1, nodes=4, dimension=8, samples=1500)
    refs = stages(data, until="graph", scale="continuous", intervention="hard")
    assert called(refs, data.obsm["Z"]) == np.argwhere(data.uns["truth"]["graph"]).tolist() != []


def test_noisy_measurements_also_face_a_change_of_dimension(stages):
    data = simulate("linear-hard", seed=1, nodes=4, dimension=8, samples=1500)
    data.X = np.asarray(data.X) + np.random.default_rng(0).normal(0, 1e-3, data.shape)
    refs = stages(data, until="graph", scale="continuous", intervention="hard")
    assert called(refs, data.obsm["Z"]) == np.argwhere(data.uns["truth"]["graph"]).tolist()
    assert "change of dimension" in refs["graph"].load(Graph).verdict


@pytest.mark.parametrize(
    ("file", "settings"), [("networks/haematopoiesis.h5ad", {}), ("sachs2005.csv", {"control": "cd3cd28"})]
)
def test_networks_that_contradict_the_model_give_no_edge_from_covariance(stages, shared, file, settings):
    refs = stages(shared / file, until="graph", scale="continuous", **settings)
    graph, fitted, programs = (
        refs["graph"].load(Graph),
        refs["fit"].load(Fitted),
        refs["programs"].load(Programs),
    )
    assert set(graph.edges["evidence"]) <= {"means"}
    assert graph.rejected.empty and CONTRADICTED in graph.verdict
    assert fitted.fit.guarantee.startswith("Neither the latent variables nor the graph is identified")
    leaders = programs.members.drop_duplicates("program").merge(refs["effects"].load(Effects).genes)
    loadings = fitted.loadings.melt("gene", var_name="program").merge(leaders)
    assert (loadings["value"] * loadings["log2_fold_change"] > 0).all()


def with_guides(screen, log_change):
    """Ten control guides and three a target, each with its own `log_change(guide, rng)` (cells, genes)."""
    rng, labels = np.random.default_rng(0), screen.obs["perturbation"].astype(str)
    number = rng.integers(np.where(labels == "control", 10, 3))
    screen.obs["guide"] = labels + "_g" + number.astype(str)
    change = log_change(pd.factorize(screen.obs["guide"])[0], rng)
    screen.X = thin(rng, screen.X.toarray(), np.minimum(change, np.quantile(change, 0.995, axis=0)))
    return screen


def test_guides_that_rescale_the_programs_give_no_edge(stages):
    screen = simulate_screen(2, **SMALL | {"n_cells": 900}, intervention="shift")
    latents, loadings = screen.obsm["latents"], screen.varm["loadings"]
    screen = with_guides(
        screen, lambda guide, rng: rng.normal(0, 0.25, (19, 3))[guide] * latents @ loadings.T
    )
    refs = stages(screen, until="graph")
    assert len(refs["programs"].load(Programs).names) == 3 and refs["graph"].load(Graph).edges.empty


def test_soft_edges_are_found_beside_guides_that_change_every_gene(stages):
    screen = simulate_screen(0, n_programs=4, n_genes=300, n_cells=900, intervention="soft")
    screen = with_guides(screen, lambda guide, rng: rng.normal(0, 0.1, (22, screen.n_vars))[guide])
    found = called(stages(screen, until="graph"), screen.obsm["latents"])
    assert len(found) >= 5 and all(closure(screen.uns["graph"])[i, j] for i, j in found)


def test_the_light_tunnel_gives_its_lights_and_no_edge(stages, shared):
    refs = stages(shared / "light_tunnel.csv", until="graph", scale="continuous", scores="gaussian")
    assert mcc(pd.read_csv(shared / "light_tunnel_truth.csv").to_numpy(), matrix(refs, "latents")) > 0.77
    # Its covariances do change, so pure shifts would be a false reason.
    assert "do not fit the model of the covariances" in refs["graph"].load(Graph).verdict
    assert refs["graph"].load(Graph).edges.empty
