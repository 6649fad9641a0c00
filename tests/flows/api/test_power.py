import shutil
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import crlflow
from crl_core.power.designs import Design
from crl_core.power.questions import Activity
from crlflow.bench.stages import analysed
from crlflow.cli.commands import application
from crlflow.data.cache.records import load_stored
from crlflow.data.results.pilot import FORMAT_VERSION, StoredPilot
from crlflow.data.results.writers import read_csv

# Written from a simulated screen. Never regenerate it: every release must open it.
VERSION_1 = Path(__file__).parents[2] / "data" / "power_version_1.zarr.zip"
GENES = [f"G{number}" for number in range(40)]
CELLS = {"control": 600, "G0": 300, "G1": 300, "INERT": 600, "FEW": 25, "LOST": 5}


def screen(seed, cells=CELLS, off_target=0.0):
    """G0 lowers itself and G1 to G5, and G1 and FEW lower G6 by 30%."""
    rng, label = np.random.default_rng(seed), np.repeat(list(cells), list(cells.values()))
    guide = pd.Series(label) + "_g" + rng.integers(4, size=len(label)).astype(str)
    rate = np.full((len(label), len(GENES)), 4.0)
    rate[label == "G0", :6] *= 0.6
    rate[np.char.startswith(label, "G1") | (label == "FEW"), 6] *= 0.7
    rate *= np.exp(rng.normal(0, off_target, (4 * len(cells), len(GENES))))[pd.factorize(guide)[0]]
    obs = pd.DataFrame(
        {"perturbation": label, "guide": guide.to_numpy()}, [f"c{n}" for n in range(len(label))]
    )
    return anndata.AnnData(rng.poisson(rate).astype(np.float32), obs, pd.DataFrame(index=GENES))


@pytest.fixture(scope="module")
def analyse(cache, tmp_path_factory):
    options = {"cache": cache, "no_track": True, "no_umap": True, "progress": False, "workers": 1}
    return lambda data, **flags: crlflow.analyse(data, tmp_path_factory.mktemp("out"), **options, **flags)


@pytest.fixture(scope="module")
def result(analyse):
    return analyse(screen(0))


def command(*words):
    arguments = ["power", *map(str, words)]
    return CliRunner().invoke(application(arguments), arguments, catch_exceptions=False).output


def test_a_null_is_told_from_too_few_cells(result):
    limit = result.perturbations.set_index("perturbation")["detectable_effect"]
    assert limit["INERT"] < 0.4 < 1 < limit["FEW"]
    statement = result.summary["findings"]["power"]
    assert "LOST (has 5); FEW (has 25)." in statement and "INERT" not in statement
    assert "FEW (has 25, needs " in result.report.read_text()


def test_the_file_the_api_and_the_command_agree(result, tmp_path):
    moved = shutil.copytree(result.directory, tmp_path / "moved")
    assert "FEW was not detected." in command(moved, "--perturbation", "few", "--out", tmp_path / "a.csv")
    command(moved, "--out", tmp_path / "all.csv")
    assert (tmp_path / "all.csv").read_bytes() == (moved / "power.csv").read_bytes()
    assert list(read_csv(tmp_path / "a.csv")["cells_needed"]) == list(result.power("FEW")["cells_needed"])


def test_new_screens_find_an_effect_as_often_as_predicted():
    """Forty perturbations with one weak effect, so that a single screen gives a rate."""

    def cells(each):
        return {"control": 1500} | {f"G1x{number}": each for number in range(40)}

    with analysed(screen(1, cells(600)), "effects") as run:
        pilot = run.effects.pilot.pilots[""]
    for seed, each in enumerate((40, 55, 75), 2):
        design = Design(np.full(40, float(each)), 1500.0, pilot.noise.guides, None)
        with analysed(screen(seed, cells(each)), "effects") as run:
            found = run.effects.tests.active.mean()
        assert Activity(pilot, pilot.rows, 0.01).seen(design).mean() == pytest.approx(found, abs=0.15)


@pytest.mark.parametrize("n_moved", [15, 100])
def test_an_effect_in_unrelated_genes_is_found_from_its_own_limit_on(analyse, n_moved):
    """Among 1,000 genes, which 40 components do not span."""

    def scattered(seed, size):
        rng, label = np.random.default_rng(seed), np.repeat(np.arange(-1, 20), [600] + [60] * 20)
        shifts = np.zeros((21, 1000))
        for shift in shifts[:20]:
            shift[rng.choice(1000, n_moved, False)] = rng.choice([-1, 1], n_moved) * size / n_moved**0.5
        obs = pd.DataFrame(
            {"perturbation": np.where(label < 0, "control", np.char.add("K", label.astype(str)))}
        )
        counts = rng.poisson(9 + 3 * shifts[label]).astype(np.float32)
        return analyse(anndata.AnnData(counts, obs.rename(index=str))).perturbations

    limits = scattered(0, 0)[["detectable_effect", "detectable_scattered"]].median()
    found = [(scattered(1, limit)["q_value"] <= 0.01).mean() for limit in limits]
    assert found[0] < 0.3 and found[1] >= 0.75


def test_the_cells_needed_give_the_chance_that_was_asked_for(result):
    for asked in ({"perturbations": "G1"}, {"genes": "G9", "change": -0.3}, {"edges": [("G0", "G1")]}):
        for power in (0.8, 0.95):
            (needed,) = result.power(**asked, power=power).itertuples()
            design = {"cells": int(needed.cells_needed), "guides": int(needed.guides_needed)}
            assert power - 0.01 <= result.power(**asked, **design)["chance"][0] <= power + 0.06


def test_a_gene_and_an_edge_say_what_this_screen_found(result):
    table = result.power(["G0", "INERT"], "g1", [("g0", "G1"), ("G1", "G0")])
    assert list(table["question"]) == ["gene", "gene", "edge", "edge"]
    assert list(table["detected"]) == [True, False, True, False]
    np.testing.assert_allclose(table["sought"], [np.log2(0.6), -1, np.log2(0.6), -1], atol=0.15)
    np.testing.assert_allclose(table["chance"], [1, 0, 1, 0], atol=0.02)


def test_a_smaller_budget_finds_less(result):
    chances = [result.power("G1", budget=budget)["chance"][0] for budget in (100, 400, 4000)]
    assert chances[0] == 0 < chances[1] < 0.8 < chances[2]


def test_guides_with_effects_of_their_own_call_for_more_guides(result, analyse):
    noisy, asked = analyse(screen(0, off_target=0.05)), {"genes": "G9", "change": -0.2}
    assert result.power(**asked)["guides_needed"][0] <= 5 < 8 <= noisy.power(**asked)["guides_needed"][0]
    chances = [noisy.power(**asked, cells=2000, guides=guides)["chance"][0] for guides in (2, 20)]
    assert chances[0] + 0.4 < chances[1]


def test_bulk_samples_are_planned_as_replicates(analyse):
    cells = screen(0, dict.fromkeys(["control", "G0", "INERT"], 300))
    samples = anndata.AnnData(
        cells.X.reshape(9, 100, -1).sum(axis=1), cells.obs[["perturbation"]][::100], cells.var
    )
    result = analyse(samples)
    (row,) = result.power(genes="G9", change=0.15).itertuples()
    assert pd.isna(row.cells_needed) and 4 <= row.replicates_needed <= 12
    assert result.power(genes="G9", change=0.15, replicates=int(row.replicates_needed))["chance"][0] >= 0.79
    with pytest.raises(crlflow.InputError, match="--replicates"):
        result.power(cells=100)


def test_a_plan_speaks_of_no_others_if_all_were_detected(analyse, recwarn):
    cells = screen(0, {"control": 300} | {f"G1x{number}": 300 for number in range(6)})
    said = command(analyse(cells).directory, "--cells", 500)
    assert "6 of the 6 that were detected." in said and "the other" not in said
    assert not [each for each in recwarn if each.category is FutureWarning and "power" in each.filename]


def test_contexts_are_planned_apart_and_share_a_budget(analyse):
    parts = {"a": screen(0, {"control": 300, "G0": 100}), "b": screen(1, {"control": 100, "G0": 100})}
    result = analyse(anndata.concat(parts, label="dose", index_unique="-"), context="dose")
    table = result.power(budget=1200)
    assert list(table["context"]) == ["a", "b"] and list(table["planned_cells"]) == [200, 200]
    assert list(result.power(budget=1200, context="B")["planned_cells"]) == [600]
    assert list(result.perturbations)[-2:] == ["shared_response", "context"]


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ({"perturbations": "INRT"}, "Did you mean 'INERT'"),
        ({"genes": "FEW"}, "no measured gene"),
        ({"edges": [("G9", "G1")]}, "no perturbed gene"),
        ({"edges": [("G1", "G1")]}, "use --gene"),
        ({"power": 80}, "--power cannot be 80"),
        ({"cells": 100, "budget": 1000}, "not both"),
        ({"budget": 100, "controls": 100}, "whole --budget"),
        ({"targets": 10}, "--budget"),
        ({"replicates": 3}, "does not show how replicates vary"),
        ({"change": -1}, "give --effect"),
        ({"genes": "G1", "change": float("nan")}, "--change cannot be nan"),
        ({"context": "a"}, "no context"),
        ({"cell": 100}, "takes no cell"),
    ],
)
def test_a_wrong_call_is_refused_with_its_cause(result, arguments, cause):
    with pytest.raises(crlflow.InputError, match=cause):
        result.power(**arguments)


def test_no_file_is_replaced_unasked(result, tmp_path):
    (mine := tmp_path / "plan.csv").write_text("mine")
    for words in ([mine], [result.directory / "genes.csv", "--overwrite"]):
        with pytest.raises(crlflow.InputError):
            command(result.directory, "--out", *words)
    assert mine.read_text() == "mine"
    command(result.directory, "--out", mine, "--overwrite")
    assert len(read_csv(mine)) == 5


def test_a_pilot_of_format_version_1_still_plans():
    pilot = load_stored(VERSION_1, StoredPilot, FORMAT_VERSION).pilots[""]
    chances = Activity(pilot, pilot.rows, 0.01).seen(Design.of(pilot.noise))
    assert dict(zip(pilot.singles, chances.round(1), strict=True)) == {
        "FEW": 0.2,
        "G0": 1,
        "G1": 1,
        "INERT": 0,
    }
