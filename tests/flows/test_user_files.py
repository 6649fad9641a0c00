"""No command loses a user's file, shows their machine, or answers from half an input."""

import json
import os
import shutil
import stat
import tempfile
import time

import anndata
import h5py
import numpy as np
import pandas as pd
import psutil
import pytest
from typer.testing import CliRunner

import crlflow
from crlflow import InputError, pipeline
from crlflow.api.analysis import run_analysis
from crlflow.cli.commands import application
from crlflow.data.cache import arrivals
from crlflow.data.cache.digests import FINE_TICK_SECONDS
from crlflow.execution.work import Watcher
from crlflow.settings.job import Settings

SMALL = ["--set=n_cells=20", "--set=n_controls=40", "--set=n_genes=60"]


def summary(seed=0):
    """A condition summary, the quickest kind of screen."""
    values = np.random.default_rng(seed).gamma(4, 0.3, (7, 60)).astype("float32")
    return anndata.AnnData(values, obs={"perturbation": ["control", *"ABCDEF"]})


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def command(*words):
    answer = CliRunner().invoke(application(words[:1]), list(map(str, words)))
    if answer.exception:
        raise answer.exception


@pytest.fixture
def screen(tmp_path):
    summary().write_h5ad(tmp_path / "screen.h5ad")
    return tmp_path / "screen.h5ad"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(screen, out, cache, monkeypatch):
    monkeypatch.setattr(arrivals, "QUIET_SECONDS", 0)

    def analyse(source=screen, folder=out, **settings):
        usual = {"cache": cache, "no_track": True, "workers": 1, "progress": False}
        return crlflow.analyse(source, folder, **usual | settings)

    return analyse


@pytest.fixture
def refused(run, out, monkeypatch):
    """The run is refused before any stage, and the folder stays as it is."""

    def check(message, *arguments, **settings):
        before = contents(out)
        with monkeypatch.context() as patch, pytest.raises(InputError, match=message):
            patch.delattr(pipeline, "run_stages")
            run(*arguments, **settings)
        assert contents(out) == before

    return check


@pytest.fixture
def gene_sets(tmp_path):
    (tmp_path / "sets.gmt").write_text("one\tabout\t1\t2\t3\n")
    return tmp_path / "sets.gmt"


@pytest.mark.parametrize("name", ["genes.csv", "report.html", "summary.json"])
def test_an_edited_result_is_replaced_only_when_told(run, refused, out, name):
    run()
    times = (out / name).stat()
    (out / name).write_bytes((out / name).read_bytes().replace(b"perturbation", b"PERTURBATION", 1))
    os.utime(out / name, ns=(times.st_atime_ns, times.st_mtime_ns))
    refused(f"{name}, which changed")
    run(overwrite=True)
    assert b"PERTURBATION" not in (out / name).read_bytes()


def test_a_users_own_enrichment_stays(run, refused, out, gene_sets):
    run(gene_sets=gene_sets)
    (out / "enrichment.csv").write_text("mine")
    assert "enrichment.csv" not in run().summary["files"]
    refused("enrichment.csv, which crlflow did not write", gene_sets=gene_sets)
    run(overwrite=True)
    assert (out / "enrichment.csv").read_text() == "mine"


def test_results_are_replaced_from_the_same_path_and_no_other(run, refused, screen, out, tmp_path):
    first = run().summary["key"]
    summary(1).write_h5ad(screen)
    (tmp_path / "link").symlink_to(tmp_path)
    assert run(tmp_path / "link" / screen.name).summary["key"] != first
    (tmp_path / "other").mkdir()
    summary(2).write_h5ad(tmp_path / "other" / screen.name)
    refused("another input", tmp_path / "other" / screen.name)
    shutil.copytree(out, tmp_path / "other" / "out")
    assert run(tmp_path / "other" / screen.name, tmp_path / "other" / "out").summary["key"] != first


def test_a_screen_in_memory_is_known_by_its_content(run, refused):
    run(summary())
    assert run(summary(), fdr=0.05).summary["settings"]["fdr"] == 0.05
    refused("another input", summary(1))


def test_a_rerun_keeps_permissions(run, out, gene_sets):
    run()
    for file in out.iterdir():
        file.chmod(0o440 if file.name == "genes.csv" else 0o600)
    run(gene_sets=gene_sets)
    modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in out.iterdir()}
    assert (modes.pop("genes.csv"), modes.pop("enrichment.csv"), set(modes.values())) == (
        0o440,
        0o600,
        {0o600},
    )


def during_the_last_stage(action, **settings):
    class Hook(Watcher):
        def finished(self, name, outcome):
            if name == "report":
                action()

    return run_analysis(Settings(no_track=True, workers=1, **settings), Hook())


def test_a_file_that_is_edited_during_the_run_stays(run, screen, out, cache):
    run()
    with pytest.raises(InputError, match="which changed"):
        during_the_last_stage(
            lambda: (out / "genes.csv").write_text("mine"), inputs=[screen], out=out, cache=cache
        )
    assert (out / "genes.csv").read_text() == "mine"


def test_results_without_checksums_are_kept_aside(run, refused, screen, out, tmp_path):
    old = run().summary
    del old["checksums"], old["origin"]
    old["settings"] |= {"inputs": [str(screen)], "out": str(out), "slurm": {"setup": ["TOKEN=secret"]}}
    (out / "genes.csv").write_text("edited, and then copied with the rest")
    (out / "summary.json").write_text(json.dumps(old))
    time.sleep(FINE_TICK_SECONDS)
    (out / "pairs.csv").write_text("edited")
    refused("pairs.csv, which changed")
    (out / "pairs.csv").unlink()
    refused("another input", shutil.copy(screen, tmp_path / "other.h5ad"))
    for _ in range(2):
        assert list(run().genes.columns[:2]) == ["perturbation", "gene"]
    (aside,) = out.glob("earlier*")
    assert (aside / "genes.csv").read_text().startswith("edited, and")
    assert crlflow.Result(aside).summary["key"] == old["key"]
    assert "secret" not in (aside / "summary.json").read_text()


def test_results_of_an_anndata_without_checksums_are_kept_aside(run, out, cache):
    old = run(summary()).summary
    del old["checksums"], old["origin"]
    old["settings"]["inputs"] = [str(cache / "leases" / f"{'0' * 32}.lease" / "screen.h5ad")]
    (out / "summary.json").write_text(json.dumps(old))
    assert run(summary(), fdr=0.05).summary["settings"]["fdr"] == 0.05
    assert crlflow.Result(out / "earlier-results").summary["key"] == old["key"]


def test_results_show_no_path_and_no_secret(run, out, tmp_path, cache, gene_sets):
    slurm = {"jobs": 0, "setup": ["export TOKEN=secret"], "directives": ["--export=TOKEN=secret"]}
    assert run(gene_sets=gene_sets, slurm=slurm).summary["settings"]["inputs"] == ["screen.h5ad"]
    for name, content in contents(out).items():
        assert not any(word.encode() in content for word in ("secret", tmp_path.name, str(cache))), name


def test_simulate_replaces_only_its_own_unchanged_file(screen):
    real = screen.read_bytes()
    with pytest.raises(InputError, match="not a file of simulated data"):
        command("simulate", "screen", "--out", screen, *SMALL)
    assert screen.read_bytes() == real
    screen.chmod(0o640)
    command("simulate", "screen", "--out", screen, *SMALL, "--overwrite")
    command("simulate", "screen", "--out", screen, *SMALL, "--seed", 5)
    assert json.loads(anndata.read_h5ad(screen).uns["simulation"])["seed"] == 5
    assert stat.S_IMODE(screen.stat().st_mode) == 0o640
    with h5py.File(screen, "r+") as file:
        file["uns/note"] = "mine"
    with pytest.raises(InputError, match="changed"):
        command("simulate", "screen", "--out", screen, *SMALL)


def test_the_demo_leaves_a_folder_of_other_results_alone(run, out):
    run()
    before = contents(out)
    with pytest.raises(InputError, match="another input"):
        command("demo", "--out", out)
    assert contents(out) == before


def test_predictions_of_another_run_stay(run, out, tmp_path):
    run()
    other, file = shutil.copytree(out, tmp_path / "other"), tmp_path / "pairs.h5ad"
    command("predict", out, "A+B", "--out", file)
    with pytest.raises(InputError, match="from this input"):
        command("predict", other, "A+C", "--out", file)
    assert list(anndata.read_h5ad(file).obs["perturbation"]) == ["A+B"]
    command("predict", other, "A+C", "--out", file, "--overwrite")
    assert list(anndata.read_h5ad(file).obs["perturbation"]) == ["A+C"]


@pytest.mark.parametrize("name", ["lscale-quick.md", "lscale-figure-7.png"])
def test_a_benchmark_is_refused_before_it_would_replace_a_users_file(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="not a file of benchmark results"):
        command("bench", "lscale", "--quick", "--out", tmp_path, "--cache", tmp_path / "cache")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


@pytest.fixture
def lines():
    data = summary()
    return pd.concat([data.obs, data.to_df().add_prefix("G")], axis=1).to_csv(index=False).splitlines(True)


@pytest.mark.skipif(not psutil.LINUX, reason="other systems do not tell how a file is open")
def test_a_table_that_is_being_written_is_refused(run, refused, tmp_path, lines):
    with (tmp_path / "table.csv").open("w") as copy:
        print(*lines[:-2], sep="", end="", file=copy, flush=True)
        refused("open for writing", tmp_path / "table.csv")
    with tempfile.NamedTemporaryFile("w", suffix=".csv") as whole:
        print(*lines, sep="", end="", file=whole, flush=True)
        assert len(run(whole.name).perturbations) == 6


def test_a_copy_that_goes_on_after_the_table_was_read_gives_no_result(run, tmp_path, out, cache, lines):
    table = tmp_path / "table.csv"
    table.write_text("".join(lines[:-2]))
    settings = {"inputs": [table], "out": out, "cache": cache}
    with pytest.raises(InputError, match="being copied"):
        during_the_last_stage(lambda: table.write_text("".join(lines)), **settings)
    assert not out.exists()
    assert len(during_the_last_stage(table.touch, **settings).perturbations) == 6


def test_a_table_that_breaks_off_is_told_from_one_without_a_last_line_break(run, refused, tmp_path, lines):
    table, text = tmp_path / "table.csv", "".join(lines).rstrip()
    table.write_text(text)
    assert len(run(table).perturbations) == 6
    table.write_text("\n" * (-len(text[:-3]) % arrivals.COPIED_BLOCK) + text[:-3])
    refused("breaks off", table)
    table.write_text(text)
    (tmp_path / "groups.csv").write_text("perturbation,program\nA,one\nB")
    refused("groups.csv breaks off", table, groups=tmp_path / "groups.csv")


@pytest.mark.parametrize(("delimiter", "pair"), [("\t", "A,B"), (",", "A;B"), (",", '"A,B"')])
def test_a_last_label_without_the_sign_of_a_pair_is_whole(tmp_path, delimiter, pair):
    table, labels = tmp_path / "labels.csv", ["guide", *"ABAB", *[pair] * 12, "control"]
    text = "\n".join(f"cell{at}{delimiter}{label}" for at, label in enumerate(labels))
    table.write_text(text)
    assert arrivals.Arrival.of([table]).paths == [table]
    table.write_text(text.removesuffix(f"{delimiter}control"))
    with pytest.raises(InputError, match="breaks off"):
        arrivals.Arrival.of([table])
