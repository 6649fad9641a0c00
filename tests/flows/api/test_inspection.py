import json
import shlex

import pytest
from typer.testing import CliRunner

from crlflow.api import inspection
from crlflow.cli.commands import application
from crlflow.data.simulated.screens import simulate_screen
from crlflow.data.vocabulary import Screen
from crlflow.settings.job import Settings


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    adata = simulate_screen(0, n_programs=2, n_cells=40, n_controls=60, n_genes=30, n_batches=2)
    adata.X = adata.X.toarray()
    adata.X[0], adata.X[:, 0] = 0, 0
    adata.write_h5ad(path := tmp_path_factory.mktemp("inspect") / "my screen.h5ad")
    return path


def test_inspect_shows_the_receipt_that_run_stores(stages, path):
    settings = Settings(inputs=[path])
    receipt = inspection.inspect_input(settings)
    assert receipt == stages(path, until="ingest")["ingest"].load(Screen).receipt
    assert json.loads(inspection.as_json(receipt, settings))["dropped_cells"] == {"empty": 1}
    text = inspection.as_text(receipt, settings)
    assert "1 cell: empty" in text and "1 gene: constant" in text and "whole numbers" in text


def test_a_large_matrix_is_only_sampled_and_the_receipt_says_so(path, monkeypatch):
    monkeypatch.setattr(inspection, "SCANNED_VALUES", 100)
    monkeypatch.setattr("crlflow.data.readers.stored.Stored.blocks", None)
    settings = Settings(inputs=[path])
    receipt = inspection.inspect_input(settings)
    assert not receipt.scanned and sum(receipt.conditions.values()) == 140
    assert "the run counts them" in inspection.as_text(receipt, settings)


def test_the_printed_command_reads_the_input_in_the_same_way(path):
    flags = ["--control", "control", "--batch", "", "--covariates", "batch", "--where", "perturbation=P1"]
    first = CliRunner().invoke(
        application(["inspect"]), ["inspect", str(path), *flags, "--where", "perturbation=control", "--json"]
    )
    words = shlex.split(json.loads(first.stdout)["command"])
    assert (
        CliRunner().invoke(application(["inspect"]), ["inspect", *words[2:-2], "--json"]).stdout
        == first.stdout
    )


def test_the_command_survives_a_shell(path):
    settings = Settings(inputs=[path], control="", covariates="a, b", where=["type=T cell", "x=$HOME"])
    assert shlex.split(inspection.run_command(settings))[2:] == [
        *(str(path), "--control", "", "--covariates", "a,b"),
        *("--where", "type=T cell", "--where", "x=$HOME", "--out", "results"),
    ]
