"""The page in a real browser."""

import copy
import dataclasses
import shutil

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

import crlflow
from crl_core.effects.calling import EffectTests
from crlflow.data.cache.store import Draft
from crlflow.tasks import report
from crlflow.tasks.report.drawings import NODE_HEIGHT, NODE_WIDTH, diagram
from crlflow.tasks.report.page import write_page
from crlflow.tasks.umap import Embedding

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def study(stages, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    data = crlflow.simulate("screen", seed=1, n_programs=3, edge_probability=1, n_cells=200, n_genes=150)
    data.obs["perturbation"] = data.obs["perturbation"].cat.rename_categories({"P1": "<b>P1"})
    data.obs["dose/ml"] = 1
    loadings = data.varm["loadings"][:, 0]
    (folder / "sets.gmt").write_text("\t".join([MARKUP, "", *data.var_names[loadings < -0.2].str.lower()]))
    data.var_names = [MARKUP, *data.var_names[1:]]
    refs = stages(data, until="activities")
    # Run the stage by hand, to keep the study that it draws.
    studies = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(report, "write_page", lambda study, path: studies.append(study))
        settings = {"gene_sets": folder / "sets.gmt", "title": MARKUP, "version": "1", "fdr": 0.01, "seed": 0}
        report.run(Draft(folder, refs["activities"]), stages=refs, **settings)
    points = np.random.default_rng(0).normal(size=(data.n_obs, 2))
    studies[0].embedding = Embedding(np.arange(data.n_obs), points)
    return studies[0]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])


@pytest.fixture
def show(browser, tmp_path):
    page, problems = browser.new_page(), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on(
        "request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url)
    )

    def open_page(study):
        write_page(study, tmp_path / "report.html")
        page.goto((tmp_path / "report.html").as_uri())
        return page

    yield open_page
    assert problems == []


def test_the_page_shows_the_findings_and_keeps_names_as_text(study, show):
    page = show(study)
    assert page.inner_text("h1") == MARKUP
    assert "<b>P1" in page.inner_text("#perturbations")
    assert MARKUP in page.inner_text("#programs .sets:has(li[title])")
    assert page.locator("img, td b").count() == 0
    assert page.locator("#diagram .edge").count() == len(study.edges) > 0
    assert page.locator("#programs article").count() == 3
    page.click(".umap button >> nth=0")
    assert page.locator(".umap path:not(.faded)").count() == 1
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_two_thousand_perturbations_can_be_sorted_and_searched(study, show):
    order = np.random.default_rng(0).permutation(2000)
    ones, names = np.ones(2000), [f"K{i}" for i in order]
    tests = EffectTests(
        names, 50 * ones, ones, 10.0 ** -(order / 10), ones > 0, ones, ones < 0, ones < 0, ones < 0
    )
    larger = copy.copy(study)
    arms = pd.DataFrame({"perturbation": names, "context": "", "n_cells": 50.0}, names)
    larger.effects = dataclasses.replace(study.effects, tests=tests, arms=arms)
    vars(larger).pop("perturbations", None)
    page = show(larger)
    names = page.locator("#perturbations tbody td:first-child")
    page.click("#perturbations th:has-text('q value')")
    assert names.all_inner_texts() == [f"K{i}" for i in range(1999, 1969, -1)]
    page.click("#perturbations button:has-text('Next')")
    assert names.first.inner_text() == "K1969"
    page.fill("#perturbations input", "k1234")
    assert names.all_inner_texts() == ["K1234"]


def test_causes_are_drawn_left_of_their_effects_without_overlap():
    edges = pd.DataFrame([("a", "b"), ("b", "c"), ("a", "c"), ("d", "c")], columns=["source", "target"])
    at = {box.name: box for box in diagram(edges).boxes}
    assert all(at[source].x + NODE_WIDTH < at[target].x for source, target in edges.to_numpy())
    assert abs(at["a"].y - at["d"].y) > NODE_HEIGHT
