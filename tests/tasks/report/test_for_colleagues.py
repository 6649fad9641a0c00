"""The table of cells, the dictionary, the pathways' names and the methods."""

import json
import shutil

import anndata
import networkx as nx
import numpy as np
import pandas as pd
import pytest

import crlflow
from crlflow.data.results import writers
from crlflow.tasks.report.dictionary import dictionary
from crlflow.tasks.report.study import ENRICHMENT_COLUMNS, Study

DESIGN = {"n_programs": 3, "n_cells": 300, "n_controls": 600, "n_genes": 150, "edge_probability": 0}
NAMES = {"P1": "condition", "P2": "=γ", "P3": "plain"}  # noqa: RUF001


def analysed(screen, cache, **settings):
    return crlflow.analyse(
        screen, cache=cache, no_track=True, no_umap=True, workers=1, progress=False, **settings
    )


@pytest.fixture(scope="module")
def screen():
    screen = crlflow.simulate("screen", seed=1, n_batches=2, **DESIGN)
    screen.obs["perturbation"] = screen.obs["perturbation"].cat.rename_categories({"control": "NT"})
    screen.obs["keep"] = np.where(np.arange(len(screen)) % 10, "<b>yes", "no")
    screen.obs_names = ["no", "=1+1", 'a,"b"', "NA", *screen.obs_names[4:]]
    return screen


@pytest.fixture(scope="module")
def result(screen, cache, tmp_path_factory):
    """Of two sets, one has the genes that the first perturbation lowers most."""
    folder, loadings = tmp_path_factory.mktemp("colleagues"), screen.varm["loadings"]
    sets = {
        "FIRST_PATHWAY": np.argsort(-loadings[:, 0])[:10],
        "OTHER": np.argsort(np.abs(loadings).sum(1))[:10],
    }
    (folder / "sets.gmt").write_text(
        "".join("\t".join([name, "", *screen.var_names[genes]]) + "\n" for name, genes in sets.items())
    )
    pd.Series(NAMES, name="program").rename_axis("perturbation").to_csv(folder / "groups.csv")
    screen.write_h5ad(folder / "screen.h5ad")
    files = {"gene_sets": folder / "sets.gmt", "groups": folder / "groups.csv", "out": folder / "out"}
    return analysed(folder / "screen.h5ad", cache, where="keep=<b>yes", **files)


@pytest.fixture(scope="module")
def bulk(screen, cache):
    labels = [screen.obs["perturbation"].astype(str), np.arange(len(screen)) % 3]
    sums = screen.to_df().groupby(labels).sum()
    obs = pd.DataFrame({"perturbation": sums.index.get_level_values(0)}).rename(index=str)
    return analysed(anndata.AnnData(sums.to_numpy(), obs, screen.var[[]]), cache)


def test_the_table_of_cells_has_the_latent_values_whatever_the_names(result):
    table, programs = result.cell_programs, list(result.programs)[1:]
    assert list(table) == [
        "cell",
        "condition",
        "responder",
        *(p + "-1" * (p == "condition") for p in programs),
    ]
    assert list(table["cell"]) == list(result.cells.obs_names) and "NA" in set(table["cell"])
    assert list(table["condition"].fillna("")) == list(result.cells.obs["crl_condition"])
    np.testing.assert_allclose(table.iloc[:, 3:], result.cells.obsm["X_crl"], atol=1e-4)
    raw = pd.read_csv(result.directory / "cell_programs.csv")
    assert raw["cell"][0] == "'=1+1" and f"'{NAMES['P2']}" in raw


def test_a_long_table_is_the_same_in_any_pieces(tmp_path, monkeypatch):
    table = pd.DataFrame(
        {"cell": ["-a", "b\nc", "d"], "condition": pd.Categorical(["@", "x", "@"]), "=x": [1.5, np.nan, -2]}
    )
    monkeypatch.setattr(writers, "WRITTEN_VALUES", 3)
    writers.write_long_csv(table, tmp_path / "long.csv")
    pd.testing.assert_frame_equal(
        writers.read_csv(tmp_path / "long.csv"), table.astype({"condition": object})
    )


def test_bulk_samples_get_activities_that_rise_with_the_perturbation(bulk):
    means = bulk.cell_programs.drop(columns="cell").groupby("condition").mean()
    own = bulk.perturbations.dropna(subset="program")
    assert len(own) == 3 and all(means.loc[row.perturbation, row.program] > 2 for row in own.itertuples())


@pytest.mark.parametrize("kind", ["result", "bulk", "contexts", "pairs"])
def test_every_column_has_a_meaning_and_a_unit(request, screen, cache, kind):
    if kind == "contexts":
        found = analysed(screen, cache, context="batch")
    elif kind == "pairs":
        found = analysed(
            crlflow.simulate("screen", **DESIGN | {"n_pairs": 1, "n_cells": 80}), cache, cell_eval=True
        )
    else:
        found = request.getfixturevalue(kind)
    listed = found.columns.groupby("file")["column"].agg(list)
    assert found.columns.notna().all(axis=None), found.columns[found.columns.isna().any(axis=1)]
    for path in found.directory.glob("*.csv"):
        assert listed[path.name] == list(writers.read_csv(path))
    for path in found.directory.glob("*.h5ad"):
        data = anndata.read_h5ad(path)
        given = {f"obs/{name}" for name in data.obs if path.stem == "cells" and not name.startswith("crl_")}
        parts = (
            f"{part}/{name}" for part in ("obs", "obsm", "layers", "uns") for name in getattr(data, part)
        )
        assert set(listed[path.name]) - {"X", "obs/(any other)"} == set(parts) - given


def test_an_unknown_column_gets_no_meaning():
    table = dictionary({"": {"known": ("Known", "It is.", "cells")}}, {"new.csv": ["known", "new"]})
    assert list(table["meaning"][:2]) == ["It is.", ""]


def test_units_follow_the_input(result, bulk):
    cells, samples = (each.columns.set_index(["file", "column"])["unit"] for each in (result, bulk))
    assert cells["perturbations.csv", "effect"] == cells["cell_programs.csv", "plain"]
    assert "standard deviations" in cells["perturbations.csv", "effect"]
    assert (
        "log1p" in samples["perturbations.csv", "effect"]
        and samples["perturbations.csv", "n_cells"] == "samples"
    )


def test_two_genes_name_no_program_and_the_clearest_set_wins():
    study = Study.__new__(Study)
    rows = [
        ("A", "up", "pair", 2, 3, 1e-9),
        ("B", "up", "vague", 9, 90, 1e-3),
        ("B", "down", "clear", 5, 9, 1e-6),
    ]
    study.enrichment = pd.DataFrame(rows, columns=ENRICHMENT_COLUMNS[:-1])
    assert study.pathways == {"B": "clear down"}


def test_a_pathway_stands_beside_its_program(result, bulk):
    table = result.hierarchy.set_index("program")
    assert table["pathway"].dropna().to_dict() == {"condition": "FIRST_PATHWAY"}
    assert table["pathway_direction"]["condition"] == "down"
    assert "condition [FIRST_PATHWAY down]" in result.summary["findings"]["programs"]
    assert dict(nx.read_graphml(result.directory / "graph.graphml").nodes(data="pathway")) == {
        name: "FIRST_PATHWAY" if name == "condition" else None for name in NAMES.values()
    }
    assert "pathway" not in bulk.hierarchy


def test_the_methods_say_what_ran_and_cite_just_that(result, bulk):
    text = (result.directory / "methods.txt").read_text(encoding="utf-8")
    assert text == result.methods + "\n"
    for said in ("crlflow 0.", "keep=<b>yes", "labelled 'NT'", "“batch” for the batches", "2 gene sets"):
        assert said in text
    assert not any(word in text for word in ("mitochondrial", "UMAP", "Langevin", "Norman", "Kori"))
    for each in (result, bulk):
        paragraph, _, *references = each.methods.split("\n\n")
        assert references and all(reference.split()[0] in paragraph for reference in references)
    assert "Journal of Machine Learning Research" in text and "Varici" not in bulk.methods


def test_the_page_leads_with_the_verdict_and_says_what_was_selected(result, reader):
    page = reader.open(result.report)
    assert page.inner_text("h1") == "screen.h5ad, where keep=<b>yes" and "keep=<b>yes" in page.inner_text(
        "#input"
    )
    assert result.summary["findings"]["quality"] in page.locator("#findings article").first.inner_text()
    assert [row[:2] for row in reader.rows("quality")] == result.quality[["check", "verdict"]].values.tolist()
    assert "FIRST_PATHWAY down" in reader.search("first pathway", "The program condition")


def test_a_folder_without_the_new_tables_opens_and_a_users_own_is_not_taken_for_one(result, cache, tmp_path):
    folder = shutil.copytree(result.directory, tmp_path / "out")
    summary = json.loads((folder / "summary.json").read_text())
    summary["files"].remove("quality.csv")
    del summary["checksums"]["quality.csv"], summary["findings"]["quality"], summary["quality"]
    (folder / "summary.json").write_text(json.dumps(summary))
    (folder / "quality.csv").write_text("mine\n")
    earlier = crlflow.Result(folder)
    assert "programs" in repr(earlier)
    with pytest.raises(crlflow.InputError, match=r"has no quality\.csv\. Run the analysis again"):
        _ = earlier.quality
    with pytest.raises(crlflow.InputError, match=r"quality\.csv, which crlflow did not write"):
        analysed(result.directory.with_name("screen.h5ad"), cache, out=folder)
    assert (folder / "quality.csv").read_text() == "mine\n"
