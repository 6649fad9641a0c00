"""The page in a real browser, on screens that are made to be awkward."""

import base64
import gzip
from xml.etree import ElementTree

import anndata
import numpy as np
import pandas as pd
import pytest

import crlflow
from crlflow.api.plotting import Plots
from crlflow.data.results.effects import StoredEffects
from crlflow.tasks.figures.effects import EffectFigures
from crlflow.tasks.report import lookup

MARKUP = "</script><img src=x onerror=alert(1)><b>$a$ &amp;"
LONG = [f"{'Long_name_' * 3}{n}{'_of_a_gene' * 3}" for n in (1, 2)]
ODD = {"P1": "<i>P1", "P2": "=1#?%20&é", "P3": "constructor"}


def analysed(screen, cache, **settings):
    return crlflow.analyse(
        screen, cache=cache, no_track=True, workers=1, progress=False, **{"no_umap": True} | settings
    )


@pytest.fixture(scope="module")
def awkward(cache, tmp_path_factory):
    folder = tmp_path_factory.mktemp("awkward")
    screen = crlflow.simulate(
        "screen", seed=1, n_programs=3, edge_probability=1, n_cells=400, n_genes=150, n_pairs=3
    )
    labels = screen.obs["perturbation"].cat.categories
    screen.obs["perturbation"] = screen.obs["perturbation"].cat.rename_categories(
        ["+".join(ODD.get(each, each) for each in label.split("+")) for label in labels]
    )
    loadings, names = screen.varm["loadings"][:, 0], screen.var_names.to_numpy(object)
    names[np.argsort(-np.abs(loadings))[:4]] = MARKUP, "a;b", *LONG
    screen.var_names, screen.obsm["X_umap"] = names, screen.obsm["latents"][:, :2]
    screen.obs["dose/ml"] = 1
    screen.write_h5ad(folder / "<b>screen.h5ad")
    (folder / "sets.gmt").write_text("\t".join([MARKUP, "", *names[loadings < -0.2]]))
    groups = pd.DataFrame({"perturbation": list(ODD.values()), "program": ["x;y", *LONG]})
    groups.to_csv(folder / "groups.csv", index=False)
    return analysed(
        folder / "<b>screen.h5ad",
        cache,
        gene_sets=folder / "sets.gmt",
        groups=folder / "groups.csv",
        no_umap=False,
    )


def test_names_stay_text_in_the_page_its_links_and_its_downloads(awkward, reader):
    page = reader.open(awkward.report)
    assert page.inner_text("h1") == "<b>screen.h5ad" and "dose\N{DIVISION SLASH}ml" in awkward.cells.obs
    assert MARKUP in page.inner_text("#programs .sets:has(li[title])")
    for name in ODD.values():
        reader.search(name.upper(), name)
        assert page.locator("main img, main i, td b").count() == 0
    reader.open(awkward.report, "perturbation", "<i>P1")
    assert reader.rows("genes-<i>P1", "onerror")[0][0] == MARKUP
    page.get_by_role("link", name=MARKUP).locator("visible=true").click()
    reader.arrive(f"The gene {MARKUP}")
    saved = reader.save(f"movers-{MARKUP}", "CSV")
    assert saved.path().read_bytes().startswith(b"\xef\xbb\xbf") and "<" not in saved.suggested_filename
    table = pd.read_csv(saved.path())
    assert set(table["gene"]) == {MARKUP} and "'=1#?%20&é" in set(table["perturbation"])
    reader.search("<i>p1 + constructor", "<i>P1+constructor")
    assert page.inner_text("#view code >> nth=-1").endswith("-- '<i>P1+constructor'")
    title = "<i>P1 against constructor"
    drawn = ElementTree.parse(reader.save(title, "SVG").path())
    assert title in ["".join(each.itertext()) for each in drawn.iter("{http://www.w3.org/2000/svg}text")]


def test_long_names_stay_apart_and_a_semicolon_splits_none(awkward, reader):
    page = reader.open(awkward.report)
    labels = reader.labels("Perturbations by genes")
    assert {"a;b", "<i>P1"} <= set(labels) and all(
        any(f"name_{n}_of" in each for each in labels) for n in (1, 2)
    )
    assert {*awkward.edges["source"], *awkward.edges["target"]} == set(reader.labels("The graph of programs"))
    assert "“x;y”" in page.inner_text(".findings")
    reader.search("X;Y", "The program x;y")
    assert "a;b" in reader.labels("The genes of x;y")


def test_a_group_of_cells_can_be_picked_out(awkward, reader):
    page = reader.open(awkward.report)
    page.get_by_label("Pick out a group").select_option("x;y")
    traces = reader.figure("The cells").locator(".scatterlayer .trace")
    assert sorted(traces.evaluate_all("each => each.map(one => +one.style.opacity)")) == [0.06] * 4 + [1]


def test_an_empty_graph_says_what_to_do_and_one_ratio_has_one_interval(cache, reader):
    design = {"n_programs": 4, "n_cells": 100, "n_genes": 100, "n_pairs": 6, "edge_probability": 0}
    result = analysed(crlflow.simulate("screen", intervention="shift", **design), cache)
    page = reader.open(result.report)
    text = page.inner_text("#graph")
    assert (
        "cannot tell which program drives which" in text
        and "What to do next" in text
        and "ovariance" not in text
    )
    page.click("#graph summary")
    assert "From covariances" in page.inner_text("#graph")
    headline = result.summary["headline"]["predictions"]
    (ours,) = (row for row in reader.rows("methods") if row[0] == "crlflow")
    assert headline["best_baseline"] == "additive"
    assert list(map(float, ours[2:4])) == pytest.approx(headline["interval"], rel=0.005)


def test_two_thousand_perturbations_fit_the_page_and_can_be_searched(cache, reader, monkeypatch):
    monkeypatch.setattr(lookup, "WHOLE_ENTRIES", 1000)
    rng, names = np.random.default_rng(0), [f"K{n}" for n in range(2000)]
    changes = rng.normal(0, 0.1, (2001, 150))
    changes[1:, :100] += np.kron(np.eye(10), np.ones(10))[np.arange(2000) % 10]
    obs = pd.DataFrame({"perturbation": ["control", *names], "n_cells": 100}).rename(index=str)
    screen = anndata.AnnData(3 + changes, obs=obs, layers={"variance": np.ones(changes.shape)})
    screen.var_names = [f"g{n}" for n in range(150)]
    result = analysed(screen, cache, scale="log", programs=10)
    assert result.report.stat().st_size < 25e6
    page = reader.open(result.report)
    page.click("#perturbations th button:text-is('Perturbation')")
    page.get_by_label("Next perturbations").click()
    assert [row[0] for row in reader.rows("perturbations")] == names[20:40]
    reader.search("k1234", "K1234")
    genes = result.genes.query("perturbation == 'K1234'")["gene"]
    assert {row[0] for row in reader.rows("genes-K1234")} == set(genes) >= {f"g{n}" for n in range(40, 50)}
    assert "Only a sample of the unchanged genes" in page.inner_text("#view")
    assert all(row[0].endswith("4") for row in reader.rows("neighbours-K1234"))


def test_what_does_not_fit_is_cut_fairly(monkeypatch, tmp_path):
    rng, obs = (
        np.random.default_rng(0),
        pd.DataFrame({"perturbation": list("ABC"), "q_value": 0.0}, list("ABC")),
    )
    q = np.where(np.arange(20_000) < np.c_[[50, 15_000, 20_000]], 10 ** rng.uniform(-30, -3, 20_000), np.nan)
    table = anndata.AnnData(
        np.float32(rng.normal(size=q.shape) + 0 * q), obs=obs, layers={"q_value": np.float32(q)}
    )
    table.write_h5ad(tmp_path / "effects.h5ad")
    monkeypatch.setattr(lookup, "TABLE_BYTES", 20_000)
    text = lookup.Entries(
        EffectFigures(StoredEffects(tmp_path / "effects.h5ad"), "", 0.01), np.full(3, -1)
    ).packed(110_550)
    assert len(text) <= 110_550
    assert np.frombuffer(gzip.decompress(base64.b64decode(text)), "<u4")[:3].tolist() == [50, 5000, 5000]

    edges = pd.DataFrame(
        {"source": "hub", "target": np.arange(5000) % 50, "context": np.repeat(["a", "b"], 2500)}
    )
    edges.loc[4999, "source"] = "last"
    source, _, context = lookup.table(edges)["values"]
    assert len(source) < 2000 and "last" in source and abs(context.count("a") - context.count("b")) < 60


def test_the_page_describes_its_figures_as_python_does(awkward, reader):
    page, plots, node = reader.open(awkward.report), Plots(awkward), awkward.edges["source"][0]
    twins = {
        "volcano(data.arms[0])": plots.effects.volcano(0),
        "comparison(data.arms[0], data.arms[1])": plots.effects.comparison(0, 1),
        (
            "neighbourhood(where('edges', (e) => [e.source, e.target].includes(node)).rows, "
            "'program', node, '')"
        ): plots.catalogue.graphs("graph", node)[""],
    }
    for call, ours in twins.items():
        theirs = page.evaluate(f"(node) => {call}", node)
        assert [theirs[key] for key in ("name", "title", "caption", "height")] == [
            ours.name,
            ours.title,
            ours.caption,
            ours.height,
        ]
        for first, second in zip(theirs["series"], ours.series, strict=True):
            assert (first.get("symbol"), set(first.get("labels", ()))) == (second.symbol, set(second.labels))
            for axis in "xy":
                np.testing.assert_allclose(
                    sorted(first[axis]), sorted(getattr(second, axis)), rtol=0.002, atol=0.002
                )


def test_a_screen_without_effects_is_not_sent_to_measure_pairs(cache, reader):
    screen = crlflow.simulate("screen", n_active=0, n_inert=4, n_genes=100, n_cells=100, n_controls=400)
    text = reader.open(analysed(screen, cache).report).inner_text("main")
    assert "Check that the guides work" in text and "the panel of" not in text and "Pairs to try" not in text
