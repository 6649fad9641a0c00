import json
import shutil
import sys
from dataclasses import replace

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import crlflow
from crlflow import InputError
from crlflow.cli.commands import main
from crlflow.data.cache.records import save_file
from crlflow.data.cache.store import Ref, build
from crlflow.data.results.activities import FILE_NAME, FORMAT_VERSION, MATRIX, TABLE, load_scorer
from crlflow.data.vocabulary import Screen
from crlflow.tasks import activities
from crlflow.tasks.fit import Fitted
from crlflow.tasks.programs import Programs

pytestmark = pytest.mark.filterwarnings(
    "ignore:Observation names", "ignore::anndata.ImplicitModificationWarning"
)


@pytest.fixture(scope="module")
def analyse(cache, tmp_path_factory):
    quick = {"cache": cache, "no_track": True, "no_umap": True, "workers": 1, "progress": False}
    return lambda screen, **named: crlflow.analyse(screen, tmp_path_factory.mktemp("out"), **quick | named)


@pytest.fixture(scope="module")
def screen():
    sizes = {"n_genes": 150, "n_cells": 150, "n_controls": 400, "depth": 1000}
    return crlflow.simulate("screen", n_programs=2, n_active=4, edge_probability=0, **sizes)


@pytest.fixture(scope="module")
def result(analyse, screen):
    return analyse(screen)


@pytest.fixture
def bare(screen):
    return anndata.AnnData(screen.X.copy(), pd.DataFrame(index=screen.obs_names), screen.var.copy())


def logged(adata):
    counts = adata.X.toarray()
    return np.log1p(1e4 * counts / counts.sum(axis=1, keepdims=True), dtype=np.float32)


def assert_agrees(cells, result, rows=slice(None)):
    np.testing.assert_allclose(cells.obsm[MATRIX], result.cells.obsm[MATRIX][rows], atol=2e-3)


def test_activities_follow_the_planted_programs_and_their_genes(result, screen):
    table, found = result.cells.uns[TABLE], result.cells.obsm[MATRIX]
    controls = (screen.obs["perturbation"] == "control").to_numpy()
    assert np.abs(np.corrcoef(screen.obsm["latents"].T, found.T)[:2, 2:]).max(axis=1).min() > 0.85
    np.testing.assert_allclose([found[controls].mean(axis=0), found[controls].std(axis=0) - 1], 0, atol=1e-3)
    assert list(table["program"]) == list(result.programs)[1:]
    for row, activity, latent in zip(table.itertuples(), found.T, result.cells.obsm["X_crl"].T, strict=True):
        genes = logged(screen)[:, screen.var_names.get_indexer(row.genes.split())]
        assert np.corrcoef(activity, genes.mean(axis=1))[0, 1] > 0.7
        assert row.sign * np.corrcoef(activity, latent)[0, 1] > 0.85
        np.testing.assert_array_equal(result.cells.obs[row.key], activity)


def test_the_same_cells_in_any_form_get_the_same_activities(result, bare, tmp_path):
    counts, rng = bare.X, np.random.default_rng(0)
    extra = anndata.AnnData(sparse.csr_matrix(rng.poisson(9.0, (bare.n_obs, 40))), obs=bare.obs)
    var = pd.DataFrame({"symbol": bare.var_names}, [f"ENSG{n:011}" for n in range(bare.n_vars)])
    bare.write_h5ad(path := tmp_path / "cells.h5ad")
    bare.to_df().to_csv(tmp_path / "cells.csv")
    forms = [
        bare[:, rng.permutation(bare.n_vars)],
        anndata.concat([extra, bare], axis=1),
        anndata.AnnData(counts.tocsc(), var=var),
        anndata.AnnData(counts.toarray().astype(int), var=bare.var.rename(index=str.lower)),
        anndata.AnnData(logged(bare), var=bare.var),
        anndata.AnnData(rng.normal(size=bare.shape), var=bare.var, layers={"counts": counts}),
        anndata.read_h5ad(path, backed="r"),
        path,
        tmp_path / "cells.csv",
    ]
    for form in forms:
        assert_agrees(result.transform(form), result)
    for form in (bare, forms[4], forms[6]):
        assert_agrees(result.transform(form[[7]]), result, [7])
    assert not bare.obs.size and not bare.obsm and not bare.uns and forms[0].is_view


def test_values_that_have_lost_their_depth_are_taken_at_the_runs(result, bare):
    bare.X = np.expm1(logged(bare))
    with pytest.warns(match="fractional"):
        assert np.abs(result.transform(bare).obsm[MATRIX] - result.cells.obsm[MATRIX]).mean() < 0.05


def test_a_program_without_its_genes_is_nan_and_says_so(result, bare):
    first, second = result.programs.set_index("gene").abs().T.to_numpy()
    genes = result.programs["gene"][(first < 0.1 * first.max()) | (second > first)]
    with pytest.warns(match="are NaN.*% covered"):
        cells = result.transform(bare[:, genes])
    assert np.isnan(cells.obsm[MATRIX][:, 0]).all() and cells.uns[TABLE]["coverage"].iloc[0] < 0.5
    assert np.corrcoef(cells.obsm[MATRIX][:, 1], result.cells.obsm[MATRIX][:, 1])[0, 1] > 0.95


def test_an_empty_cell_is_nan(result, bare):
    bare.X = bare.X.toarray() * (np.arange(bare.n_obs) > 0)[:, None]
    with pytest.warns(match="NaN in 1 cell"):
        assert np.isnan(result.transform(bare).obsm[MATRIX]).any(axis=1).tolist()[:2] == [True, False]


def test_cells_that_cannot_be_scored_are_refused(result, bare):
    values = logged(bare)
    refused = {
        "has 0 of the run's": anndata.AnnData(bare.X),
        "need counts or log": anndata.AnnData(
            (values - values.mean(axis=0)) / values.std(axis=0), var=bare.var
        ),
        "NaN or infinite": anndata.AnnData(np.where(values > 6, np.nan, values), var=bare.var),
        "no matrix": result.cells,
        "no cells": bare[:0],
        "not a ndarray": values,
    }
    for message, given in refused.items():
        with pytest.raises(InputError, match=message):
            result.transform(given)
    with pytest.raises(InputError, match="does not fit"):
        result.transform(bare, scale="log")
    with pytest.raises(InputError, match="sizes from the genes"):
        result.transform(bare, depth="umis")


def test_a_panel_is_sized_by_its_depth_column(analyse, screen):
    panel = screen[:, :80].copy()
    panel.obs["umis"] = screen.X.sum(axis=1).A1
    result = analyse(panel, depth="umis")
    assert_agrees(result.transform(panel), result)
    panel.obs = panel.obs.rename(columns={"umis": "all"})
    assert_agrees(result.transform(panel, depth="all"), result)
    with pytest.warns(match="judged from the genes"):
        found = result.transform(panel).obsm[MATRIX]
    assert np.corrcoef(found[:, 0], result.cells.obsm[MATRIX][:, 0])[0, 1] > 0.95


@pytest.mark.parametrize("scale", ["log", "continuous"])
def test_other_scales_get_activities(analyse, screen, scale):
    other = screen.copy()
    noise = np.random.default_rng(0).normal(1, 0.05, screen.shape).astype(np.float32)
    other.X = logged(screen) * noise - 2 * (scale == "continuous")
    result = analyse(other, scale=scale)
    assert_agrees(result.transform(other), result)
    genes = other[:, result.cells.uns[TABLE]["genes"].iloc[0].split()].X.mean(axis=1)
    assert np.corrcoef(genes, result.cells.obsm[MATRIX][:, 0])[0, 1] > 0.7


def test_samples_without_a_fit_or_controls_are_centred_on_them_all(stages, screen, tmp_path):
    screen.write_h5ad(path := tmp_path / "screen.h5ad")
    refs = stages(path, "fit")
    read, programs = refs["ingest"].load(Screen), refs["programs"].load(Programs)
    records = {
        "ingest": replace(read, cells=read.cells.replace({"condition": {"control": "P1+P2"}})),
        "programs": replace(
            programs, genes=replace(programs.genes, loadings=refs["fit"].load(Fitted).loadings)
        ),
    }
    given = {name: Ref(tmp_path, name, "key") for name in records}
    for name, record in records.items():
        build(given[name], lambda _, record=record: record)
    made = Ref(tmp_path, "activities", "key")
    build(
        made, lambda draft: activities.run(draft, inputs=(path,), preprocess=None, fit=None, seed=0, **given)
    )
    np.testing.assert_allclose(made.matrix("activities").read(slice(None)).mean(axis=0), 0, atol=1e-3)


def test_annotate_matches_cells_by_name_and_scanpy_plots_them(result, screen, tmp_path):
    scanpy = pytest.importorskip("scanpy")
    adata = screen[::-3].copy()
    adata.obs_names = ["stranger", *adata.obs_names[1:]]
    adata.obsm["X_umap"], own = adata.obsm["latents"], list(adata.obs)
    for _ in range(2):
        result.annotate(adata)
    keys = ["crl_condition", "crl_responder", *adata.uns[TABLE]["key"]]
    assert list(adata.obs) == [*own, *keys] and "/" in adata.uns[TABLE]["program"].iloc[0]
    assert adata.obs[keys].iloc[0].isna().all() and np.isnan(adata.obsm["X_crl"][0]).all()
    known = result.cells[adata.obs_names[1:]]
    pd.testing.assert_frame_equal(adata.obs[keys][1:], known.obs[keys], check_categorical=False)
    np.testing.assert_array_equal(adata.obsm["X_crl"][1:], known.obsm["X_crl"])
    scanpy.pl.umap(adata, color=keys, show=False)
    scanpy.pl.violin(adata, keys[-1], groupby="crl_condition", show=False)
    adata.write_h5ad(tmp_path / "mine.h5ad")
    for again in (anndata.read_h5ad(tmp_path / "mine.h5ad", backed="r"), adata[1:9], anndata.concat([adata])):
        result.annotate(again)
        assert list(again.obs) == list(adata.obs) and "latents" in again.obsm


def test_annotate_refuses_strangers_and_keeps_the_users_columns(result, screen):
    with pytest.raises(InputError, match="None of these cells"):
        result.annotate(anndata.AnnData(obs=pd.DataFrame(index=["stranger"])))
    adata = screen.copy()
    adata.obs["crl_responder"] = "mine"
    with pytest.raises(InputError, match="its own 'crl_responder'"):
        result.annotate(adata)
    assert list(adata.obs) == [*screen.obs, "crl_responder"] and set(adata.obs["crl_responder"]) == {"mine"}


def test_repeated_names_are_told_apart_by_their_order(analyse, result, screen):
    twins = screen.copy()
    twins.obs_names = [f"cell{row % 600}" for row in range(screen.n_obs)]
    again = analyse(twins)
    again.annotate(twins)
    assert_agrees(twins, result)
    assert again.transform(twins).obs_names.equals(twins.obs_names)
    with pytest.raises(InputError, match="repeat"):
        again.annotate(twins[1:])


def test_a_run_without_programs_replaces_an_earlier_annotation(analyse, result, screen):
    adata = screen[screen.obs["perturbation"] == "control"].copy()
    adata.obs["perturbation"] = np.resize(["control", "A"], adata.n_obs)
    empty = analyse(adata)
    result.annotate(adata)
    with pytest.warns(match="no activities"):
        empty.annotate(adata)
    assert not adata.obs.filter(like="activity").size and MATRIX not in adata.obsm and TABLE not in adata.uns
    with pytest.raises(InputError, match="no program"):
        empty.transform(adata)


def test_an_earlier_a_damaged_and_a_newer_folder_are_explained(result, screen, tmp_path):
    folder = shutil.copytree(result.directory, tmp_path / "moved")
    save_file(folder / FILE_NAME, load_scorer(folder), FORMAT_VERSION + 1)
    with pytest.raises(InputError, match="newer crlflow"):
        crlflow.Result(folder).transform(screen)
    (folder / FILE_NAME).unlink()
    with pytest.raises(InputError, match="damaged"):
        crlflow.Result(folder).transform(screen)
    files = [name for name in result.summary["files"] if name != FILE_NAME]
    (folder / "summary.json").write_text(json.dumps(result.summary | {"files": files, "stages": []}))
    with pytest.raises(InputError, match="Run the analysis again"):
        crlflow.Result(folder).transform(screen)


def test_the_command_scores_from_a_moved_folder_and_loses_no_file(
    result, bare, tmp_path, monkeypatch, capsys
):
    def score(*words):
        monkeypatch.setattr(sys, "argv", ["crlflow", "score", "moved", *words])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or 0, "".join(capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    shutil.copytree(result.directory, "moved")
    bare.write_h5ad("new.h5ad")
    bare[:5].write_h5ad("other.h5ad")
    for _ in range(2):
        status, printed = score("new.h5ad", "--out", "scored.h5ad")
        assert status == 0 and "100% covered" in printed
    assert_agrees(anndata.read_h5ad("scored.h5ad"), result)
    assert score("other.h5ad", "--out", "scored.h5ad")[0] == 2
    assert score("other.h5ad", "--out", "scored.h5ad", "--overwrite")[0] == 0
    for out in ("new.h5ad", "moved/cells.h5ad", "scored.csv"):
        assert score("new.h5ad", "--out", out, "--overwrite")[0] == 2
    assert score("absent.h5ad", "--out", "more.h5ad")[0] == 2


def test_interferon_activity_falls_in_knockouts_and_follows_its_genes_in_controls(stages, shared):
    adata = anndata.read_h5ad(path := shared / "papalexi2021.h5ad")
    refs = stages(path, "activities")
    program = refs["programs"].load(Programs).members.set_index("perturbation")["program"]["IFNGR1"]
    table = refs["activities"].load(activities.Activities).table.set_index("program")
    activity = refs["activities"].matrix("activities").read(slice(None))[:, table.index.get_loc(program)]
    label, totals = adata.obs["perturbation"].to_numpy(), np.asarray(adata.X.sum(axis=1)).ravel()
    genes = adata[:, ["STAT1", "STAT2", "JAK2", "PSMB9", "UBE2L6"]].to_df().to_numpy()
    pathway, controls = (
        np.log1p(genes * np.median(totals) / totals[:, None]).mean(axis=1),
        label == "non-targeting",
    )
    assert table["sign"][program] == -1 and np.nanmean(activity[label == "IFNGR1"]) < -1.5
    assert np.corrcoef(activity[controls], pathway[controls])[0, 1] > 0.7
    assert abs(np.corrcoef(activity[controls], np.log(totals[controls]))[0, 1]) < 0.25
