import json
import shutil
import subprocess
import sys
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest

import crlflow
from crlflow import InputError
from crlflow.data.results import comparison as files
from crlflow.data.results.writers import read_csv, write_csv
from crlflow.data.simulated.screens import simulate_screen
from crlflow.tasks.comparison.names import paired_arms, paired_contexts

HOSTILE = "=<script>alert(1)</script>$x$"


@pytest.fixture(scope="module")
def runs(tmp_path_factory, cache):
    """Halves of one screen. In the second, the last program's perturbation has failed."""
    root = tmp_path_factory.mktemp("runs")
    design = {"n_programs": 3, "n_inert": 6, "n_genes": 150, "n_cells": 700, "n_controls": 1400}
    screen = simulate_screen(0, knockdown=0.8, strength=(1.5, 1.5), edge_probability=0, **design)
    program = screen.uns["perturbations"]["program"]
    active, inert = list(program.index[program >= 0]), list(program.index[program < 0])
    label, second = screen.obs["perturbation"].astype(str), np.arange(len(screen)) % 2 == 1
    label[second] = label[second].replace({active[2]: "gone", inert[0]: active[2], inert[1]: HOSTILE})
    screen.obs = pd.DataFrame({"perturbation": label, "half": np.where(second, "b", "a")})
    screen[label != "gone"].copy().write_h5ad(root / "screen.h5ad")
    for half in "ab":
        options = {"no_track": True, "no_umap": True, "workers": 1, "cache": cache, "progress": False}
        crlflow.analyse(root / "screen.h5ad", root / half, where=f"half={half}", **options)
    return root / "a", root / "b", active, inert


@pytest.fixture
def copy(runs, tmp_path):
    return shutil.copytree(runs[1], tmp_path / "copy")


def verdicts(found, column="verdict"):
    return found.perturbations.set_index("perturbation")[column]


def edit_effects(folder, change):
    change(effects := anndata.read_h5ad(folder / "effects.h5ad"))
    effects.write_h5ad(folder / "effects.h5ad")


def edit_table(path, change):
    write_csv(change(read_csv(path)), path)


def edit_summary(folder, change):
    change(summary := json.loads((folder / "summary.json").read_text()))
    (folder / "summary.json").write_text(json.dumps(summary))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_command_finds_what_was_planted_and_says_which_run_is_which(runs, tmp_path):
    first, second, active, inert = runs
    before = contents(first)
    call = [Path(sys.executable).with_name("crlflow"), "compare", first, second, "--out", tmp_path]
    printed = subprocess.run(call, capture_output=True, text=True, check=True).stdout
    table = read_csv(tmp_path / "comparison.csv")
    assert list(table)[:4] == ["perturbation", "correlation", "q_value", "verdict"]
    table = table.set_index("perturbation")
    assert list(table["verdict"][active]) == ["same", "same", "differs"]
    assert set(table["verdict"].drop(active)) == {"undecided"}
    assert list(table["reason"][[inert[1], HOSTILE]]) == ["only in the first run", "only in the second run"]
    programs = read_csv(tmp_path / "matched_programs.csv").set_index("first")
    assert list(programs["match"][active]) == ["matched", "matched", "none"]
    page = (tmp_path / "comparison.html").read_text()
    assert all(
        "half=a" in text and "half=b" in text and "replication" not in text for text in (printed, page)
    )
    warned = [line.partition(".")[0] for line in printed.splitlines() if line.startswith("Warning")]
    assert warned == [
        f"Warning: The {side} run names no guides or replicates" for side in ("first", "second")
    ]
    assert "<script" not in page and "&lt;script&gt;" in page
    assert contents(first) == before and set(contents(tmp_path)) == set(files.FILES)
    assert not any(str(first.parent).encode() in content for content in contents(tmp_path).values())
    described = read_csv(tmp_path / files.DICTIONARY).groupby("file")["column"].agg(list)
    assert all(list(read_csv(tmp_path / name)) == described[name] for name in files.TABLES.values())


def test_other_spellings_and_fewer_genes_change_no_verdict(runs, copy):
    first, _, active, _ = runs
    effects = anndata.read_h5ad(copy / "effects.h5ad")[::-1, :10:-1].copy()
    effects.var_names = effects.var_names.str.lower()
    effects.obs["perturbation"] = effects.obs["perturbation"].astype(str).str.lower() + "_KD"
    effects.write_h5ad(copy / "effects.h5ad")
    edit_table(
        copy / "programs.csv",
        lambda t: (-t.set_index(t.pop("gene").str.lower())).add_prefix("x").reset_index(),
    )
    found = crlflow.compare(crlflow.Result(first), copy)
    assert list(verdicts(found)[active]) == ["same", "same", "differs"]
    matches = found.programs.set_index("first").loc[active[:2]]
    assert list(matches["second"]) == [f"x{name}" for name in active[:2]] and set(matches["sign"]) == {-1}
    assert found.report is None


def test_an_edge_that_the_other_run_missed_is_no_disagreement(runs, copy, tmp_path):
    first, (kept, _, failed), inert = shutil.copytree(runs[0], tmp_path / "first"), *runs[2:]
    genes = (
        read_csv(first / "genes.csv").query("perturbation != gene").groupby("perturbation")["gene"].agg(list)
    )
    ours = {
        (kept, "flipped"): "contradicted",
        (kept, "twice"): "both",
        (kept, genes[kept][0]): "supported",
        (failed, genes[failed][0]): "contradicted",
        (inert[2], inert[3]): "undecided",
        (inert[1], kept): "untestable",
        (kept, "unmeasured"): "untestable",
    }
    write_csv(pd.DataFrame(list(ours), columns=["source", "target"]).assign(weight=1), first / "network.csv")
    theirs = {"source": kept.lower(), "target": ["flipped", "TWICE"], "weight": [-1, 1]}
    write_csv(pd.DataFrame(theirs), copy / "network.csv")
    assert crlflow.compare(first, copy).network.set_index(["source", "target"])["verdict"].to_dict() == ours


def test_edges_between_programs_follow_the_matches_and_their_signs(runs, copy, tmp_path):
    first, (a, b, failed) = shutil.copytree(runs[0], tmp_path / "first"), runs[2]
    edit_table(copy / "programs.csv", lambda t: t.assign(**{a: -t[a]}).rename(columns={a: b, b: a}))
    edges = pd.DataFrame({"source": [a, b, a], "target": [b, a, failed], "weight": 1})
    write_csv(edges, first / "edges.csv")
    write_csv(edges[:2].assign(weight=[1, -1]), copy / "edges.csv")
    found = crlflow.compare(first, copy).edges.set_index(["source", "target"])["verdict"]
    assert found.to_dict() == {(a, b): "both", (b, a): "contradicted", (a, failed): "untestable"}


def test_each_context_meets_a_run_that_has_none(runs, copy, tmp_path):
    first, _, active, _ = runs
    both = {"a": anndata.read_h5ad(first / "effects.h5ad"), "b": anndata.read_h5ad(copy / "effects.h5ad")}
    anndata.concat(both, label="context", index_unique=" in ").write_h5ad(copy / "effects.h5ad")
    table = crlflow.compare(first, copy, tmp_path / "out").perturbations
    assert list(table)[-1] == "context"
    assert table[table["verdict"] == "differs"][["perturbation", "context"]].to_numpy().tolist() == [
        [active[2], "b"]
    ]


def test_contexts_are_paired_by_name_or_else_each_with_each():
    assert paired_contexts(["IFNg", "x"], ["ifng"]) == {"IFNg": ("IFNg", "ifng"), "x": ("x", None)}
    assert list(paired_contexts(["a", "b"], ["c"])) == ["a against c", "b against c"]


def test_a_label_is_paired_with_the_one_that_pushes_its_way():
    first = pd.DataFrame({"perturbation": ["A", "B_KD", "C", "D"], "direction": [1, -1, 0, 1]})
    second = pd.DataFrame(
        {"perturbation": ["A_KD", "A_OE", "B_OE", "KO-c", "D"], "direction": [-1, 1, 1, -1, -1]}
    )
    assert paired_arms(first, second).T.tolist() == [[0, 1], [2, 3], [3, 4], [1, -1], [-1, 0], [-1, 2]]


def without_errors(folder):
    def change(effects):
        effects.layers["se"][:] = effects.layers["q_value"][:] = effects.obs["q_value"] = np.nan

    edit_effects(folder, change)


def from_an_early_release(folder):
    for name in ("effects.h5ad", "network.csv", "checks.csv"):
        (folder / name).unlink()
    edit_table(folder / "perturbations.csv", lambda table: table.iloc[:, :6])


@pytest.mark.parametrize(
    ("change", "reason", "correlates"),
    [
        (without_errors, "no standard errors", True),
        (
            lambda run: edit_summary(run, lambda s: s["input"].update(scale="continuous")),
            "measurements",
            True,
        ),
        (from_an_early_release, "no effects.h5ad", False),
    ],
)
def test_what_cannot_be_tested_is_undecided_and_keeps_its_programs(
    runs, copy, tmp_path, change, reason, correlates
):
    change(copy)
    found, name = crlflow.compare(runs[0], copy, tmp_path / "out"), runs[2][0]
    assert set(verdicts(found)) == {"undecided"} and verdicts(found, "q_value").isna().all()
    assert reason in verdicts(found, "reason")[name] and reason in repr(found)
    assert (verdicts(found, "correlation")[name] > 0.8) == correlates
    assert sum(found.programs["match"] == "matched") == 2


def test_shared_cells_and_opposite_directions_are_warned_of(runs, copy):
    assert "same analysis" in repr(crlflow.compare(runs[1], copy))
    edit_summary(copy, lambda summary: summary.update(key="other"))
    edit_table(copy / "perturbations.csv", lambda table: table.assign(direction="up"))
    said = repr(crlflow.compare(runs[1], copy))
    assert "have the same name and label" in said and "Lowered in one run" in said


def test_without_a_shared_target_programs_are_still_matched(runs, copy, tmp_path):
    edit_effects(copy, lambda each: setattr(each, "obs", each.obs.assign(perturbation="x" + each.obs_names)))
    found = crlflow.compare(runs[0], copy, tmp_path / "out")
    assert "Only programs are compared" in repr(found) and sum(found.programs["match"] == "matched") == 2


def test_runs_without_perturbations_have_their_programs_matched(copy, tmp_path):
    anndata.read_h5ad(copy / "effects.h5ad")[:0].copy().write_h5ad(copy / "effects.h5ad")
    edit_table(copy / "perturbations.csv", lambda table: table[:0])
    found = crlflow.compare(copy, copy, tmp_path / "out")
    assert found.perturbations.empty and list(found.programs["match"][:2]) == ["matched"] * 2


def test_bad_input_is_refused_before_anything_is_written(runs, copy, tmp_path):
    def refused(message, second=copy, out=tmp_path / "out", **options):
        with pytest.raises(InputError, match=message):
            crlflow.compare(runs[0], second, out, **options)

    refused("--fdr", fdr=0.0)
    refused("no finished run", tmp_path)
    refused("one of the two runs", out=copy, overwrite=True)
    (copy / "edges.csv").write_text("mine\n1\n")
    refused("edges.csv is not as crlflow wrote it")
    edit_effects(copy, lambda effects: setattr(effects, "var_names", "ENSG" + effects.var_names))
    refused("no gene in common")
    (copy / "effects.h5ad").write_text("cut short")
    refused("effects.h5ad is not as crlflow wrote it")
    assert not (tmp_path / "out").exists()


def test_only_an_unchanged_comparison_of_the_same_runs_is_replaced(runs, copy, tmp_path, monkeypatch):
    (first, second), out = runs[:2], tmp_path / "out"
    monkeypatch.setattr("crlflow.tasks.comparison.page.render", lambda *given: "page")
    crlflow.compare(first, second, out)
    assert crlflow.compare(first, second, out, fdr=0.05).report.read_text() == "page"
    with pytest.raises(InputError, match="other runs"):
        crlflow.compare(first, copy, out)
    (out / "comparison.csv").write_text("my notes")
    before = contents(out)
    with pytest.raises(InputError, match=r"holds comparison\.csv, which"):
        crlflow.compare(first, second, out)
    with monkeypatch.context() as failing, pytest.raises(TypeError):
        failing.setattr("crlflow.tasks.comparison.page.render", lambda *given: None)
        crlflow.compare(first, second, out, overwrite=True)
    assert contents(out) == before
    crlflow.compare(first, copy, out, overwrite=True)
    assert "verdict" in read_csv(out / "comparison.csv")


def test_two_folders_of_one_name_give_away_no_folder_above_them(runs, tmp_path):
    folders = [
        shutil.copytree(run, tmp_path / f"patient {at}" / "results") for at, run in enumerate(runs[:2])
    ]
    assert "<h1>Two runs compared" in crlflow.compare(*folders, tmp_path / "out").report.read_text()
    assert not any(b"patient" in content for content in contents(tmp_path / "out").values())


def test_a_common_knockdown_matches_no_programs_and_what_is_left_open_is_said(tmp_path, cache):
    """G0 lowers itself in both screens, and other genes in each. Their cells are named by their rows."""

    def analysed(name, moved, **settings):
        label = np.tile(["control", "G0", "G1", "G0+G1"], 300)
        rate = np.full((len(label), 100), 8.0)
        rate[np.char.startswith(label, "G0"), 0] *= 0.1
        rate[np.char.endswith(label, "G1"), 1] *= 0.1
        rate[np.char.startswith(label, "G0"), moved : moved + 10] *= 0.7
        obs = pd.DataFrame({"perturbation": label, "day": np.repeat(["a", "b"], 600)}).rename(index=str)
        genes = pd.DataFrame(index=[f"G{number}" for number in range(100)])
        counts = np.random.default_rng(moved).poisson(rate).astype(np.float32)
        anndata.AnnData(counts, obs, genes).write_h5ad(path := tmp_path / f"{moved}.h5ad")
        options = {"no_track": True, "no_umap": True, "workers": 1, "cache": cache, "progress": False}
        return crlflow.analyse(path, tmp_path / name, **options, **settings)

    found = crlflow.compare(whole := analysed("whole", 10), analysed("other", 50))
    assert found.programs.set_index("first")["match"][["G0", "G1"]].tolist() == ["none", "matched"]
    assert "For 1 of the same, the targeted gene" in str(found) and "Combinations (1) are not" in str(found)
    assert "names no guides or replicates" in str(found) and "may share" not in str(found)
    assert "may share" in str(crlflow.compare(whole, analysed("part", 10, where="day=a")))
