import json
import sys
from itertools import combinations
from xml.etree import ElementTree

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import openpyxl
import pandas as pd
import pytest
from PIL import Image

import crlflow
from crlflow.api.plotting import file_name, save, write_figures
from crlflow.cli.commands import main
from crlflow.data.results import workbook
from crlflow.tasks.figures.catalogue import Catalogue
from crlflow.tasks.figures.drawing import draw
from crlflow.tasks.figures.graphs import graph
from crlflow.tasks.figures.spec import Figure

mpl.use("agg")
ODD = "$\\é$/<b>_1"


@pytest.fixture(scope="module")
def result(cache, tmp_path_factory):
    design = {
        "n_programs": 3,
        "edge_probability": 1,
        "n_cells": 400,
        "n_genes": 100,
        "n_pairs": 3,
        "knockdown": 0.8,
    }
    screen = crlflow.simulate("screen", seed=1, **design)
    screen.obsm["X_umap"] = screen.obsm["latents"][:, :2]
    screen.var_names = screen.var_names.where(
        np.arange(100) != np.abs(screen.varm["loadings"]).sum(axis=1).argmax(), ODD
    )
    out = tmp_path_factory.mktemp("plots") / "results"
    return crlflow.analyse(screen, out, cache=cache, no_track=True, workers=1, progress=False)


@pytest.fixture(autouse=True)
def closing():
    plt.close("all")
    yield
    plt.close("all")


def texts(path):
    return [each.text for each in ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")]


def test_a_volcano_has_every_gene_at_its_change_on_the_axes_that_it_is_given(result):
    name, (figure, (left, right)) = result.perturbations["perturbation"][0], plt.subplots(1, 2)
    assert crlflow.pl.volcano(result, name.lower(), ax=right) is right and not left.collections
    points = np.vstack([each.get_offsets() for each in right.collections])
    np.testing.assert_allclose(np.sort(points[:, 0]), np.sort(result.effects[name].X[0]), rtol=1e-6)
    changed = sum(len(each.get_offsets()) for each in right.collections[1:])
    assert changed == (result.genes["perturbation"] == name).sum() and plt.get_fignums() == [figure.number]


def test_show_and_save_are_scanpys(result, tmp_path, monkeypatch):
    shown = []
    monkeypatch.setattr(plt, "show", lambda: shown.append(True))
    monkeypatch.chdir(tmp_path)
    before = dict(mpl.rcParams)
    assert crlflow.pl.similarity(result, save=True) is None and shown
    ax = crlflow.pl.heatmap(result.directory, genes=[ODD, "g001"], show=False, save="_v2.svg")
    assert {each.get_text() for each in ax.get_xticklabels()} == {ODD, "G001"} and len(shown) == 1
    crlflow.pl.graph(result, show=False, save=tmp_path / "own" / "mine.png")
    assert (tmp_path / "figures/similarity.pdf").read_bytes().startswith(b"%PDF") and Image.open(
        "own/mine.png"
    ).width > 500
    assert ODD in texts(tmp_path / "figures/heatmap_v2.svg") and dict(mpl.rcParams) == before
    ax.figure.savefig("later.png")
    crlflow.pl.errors(result, show=False, save="_fdr0.05")
    assert (tmp_path / "figures/errors_fdr0.05.pdf").exists()


def test_a_title_is_no_mathematics(tmp_path):
    draw(Figure("", ODD, "", x=ODD + "x", y=ODD + "y"), ax := plt.subplots()[1])
    save(ax.figure, tmp_path / "title.svg")
    assert {ODD, ODD + "x", ODD + "y"} <= set(texts(tmp_path / "title.svg"))


def test_every_function_draws_or_says_what_the_run_lacks(result):
    names, program, pl = result.perturbations["perturbation"], result.edges["source"][0], crlflow.pl
    titles = {
        "The cells": (pl.cells,),
        f"{names[0]} against {names[1]}": (pl.compare, *names[:2]),
        f"Around {program}": (pl.graph, program),
        f"The genes of {program}": (pl.program, program),
        "Predicted against measured combinations": (pl.errors,),
        "What each pair keeps of its singles": (pl.interactions,),
        f"Cells of {names[0]}+{names[1]}": (pl.predicted, f"{names[0]}+{names[1]}"),
    }
    assert [call(result, *rest, show=False).get_title() for call, *rest in titles.values()] == list(titles)
    for message, (call, *rest) in {
        "no contexts": (pl.contexts,),
        "Did you mean": (pl.volcano, names[0] + "x"),
    }.items():
        with pytest.raises(crlflow.InputError, match=message):
            call(result, *rest)


def test_plot_writes_the_reports_figures_and_keeps_an_edited_one(result, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["crlflow", "plot", str(result.directory)])
    with pytest.raises(SystemExit, match="0"):
        main()
    folder, page = result.directory / "figures", result.report.read_text()
    data = json.loads(page.partition('id="data">')[2].partition("</script>")[0])
    for figure in data["figures"].values():
        assert figure["title"] in texts(folder / f"{file_name(figure['name'])}.svg")
    assert len(data["figures"]) >= 9 and len(list(folder.glob("volcano-*.png"))) == 3
    (folder / "heatmap.svg").write_text("mine")
    with pytest.raises(crlflow.InputError, match=r"heatmap\.svg exists"):
        write_figures(result.directory, None, ["svg"], [], False)
    assert (folder / "heatmap.svg").read_text() == "mine"
    assert len({file_name(name) for name in ("a/b", "a_b", "a b", "../" + "x" * 300, "../" + "x" * 301)}) == 5


def test_a_result_shows_its_findings_as_text_in_a_notebook(result, monkeypatch):
    monkeypatch.setitem(result.summary, "warnings", ["<script>"])
    shown = result._repr_html_()
    assert "3 of 3 perturbations" in shown and "&lt;script&gt;" in shown and "<script>" not in shown


def test_the_workbook_has_names_as_text_and_every_row_that_excel_would_garble(result, tmp_path, monkeypatch):
    sheet = openpyxl.load_workbook(result.directory / "results.xlsx")["genes"]
    assert [row[1] for row in sheet.values][1:] == result.genes["gene"].tolist() and ODD in set(
        result.genes["gene"]
    )
    monkeypatch.setattr(workbook, "QUICK_CELLS", 4)
    names = ["IFN-\N{GREEK SMALL LETTER GAMMA}", "=1+1", "MARCH1", "http://x", "007"]
    tables = {
        "odd": pd.DataFrame({"gene": names, "x": [1.5, np.nan, np.inf, 0, 2]}),
        "plain": pd.DataFrame({"x": range(9)}),
    }
    workbook.write_workbook(tables, tmp_path / "book.xlsx")
    book = openpyxl.load_workbook(tmp_path / "book.xlsx")
    assert list(book["odd"].values)[1:] == list(zip(names, [1.5, None, "inf", 0, 2], strict=True))
    assert {cell.data_type for cell in book["odd"]["A"]} == {"s"}
    assert book.sheetnames == ["contents", "odd"] and "plain.csv" in book["contents"]["C3"].value


def test_causes_are_drawn_above_their_effects_and_no_edge_crosses_a_box():
    pairs = [*combinations("abc", 2), *(("a", name) for name in "defghi"), ("c", "a")]
    figure = graph(
        pd.DataFrame(pairs, columns=["source", "target"]).assign(weight=1, kind="direct"), "gene", "", ""
    )
    at = {box.name: box for box in figure.boxes}
    assert all(at[source].y < at[target].y for source, target in pairs[:-1])
    assert [line.symbol for line in figure.series] == ["triangle-down"] * 9 + ["triangle-up"]
    x, y = (np.concatenate([getattr(line, axis) for line in figure.series]) for axis in "xy")
    for box in figure.boxes:
        assert not ((np.abs(x - box.x) < box.width / 2) & (np.abs(y - box.y) < box.height / 2 - 1)).any()
    assert all(
        one.y != other.y or abs(one.x - other.x) > one.width for one, other in combinations(figure.boxes, 2)
    )


def test_a_graph_of_many_programs_is_drawn_between_their_families():
    names = [f"p{n}" for n in range(30)]
    edges = pd.DataFrame(
        {"source": names[:-1], "target": names[1:], "weight": 1, "kind": "direct", "q_value": 0.001}
    )
    tables = {
        "edges": edges,
        "hierarchy": pd.DataFrame({"program": names, "family": np.repeat(list("abc"), 10)}),
    }
    figure = Catalogue(tables.get, None, "counts", 0.01).graphs("graph")[""]
    assert [box.name for box in figure.boxes] == list("abc") and "by families" in figure.title
    assert [line.links[0][1:] for line in figure.series] == [["p9", "p10"], ["p19", "p20"]]
