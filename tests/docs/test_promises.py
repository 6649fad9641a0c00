"""What the user docs of version 0.1.0 show. Programs rely on it, so nothing may leave these lists.

Its stored models are tested in tests/data.
"""

import inspect
import re
from pathlib import Path
from pkgutil import resolve_name

import anndata
import numpy as np
import pandas as pd
import pytest
from typer.main import get_command

import crl_core
import crlflow
from crlflow.cli.commands import application
from crlflow.settings.job import Settings
from crlflow.settings.loading import load

READING = "perturbation control batch guide depth covariates labels mapping ignore layer where scale"
ANALYSIS = """min-depth max-mito fdr groups programs intervention method variant scores learn-from-pairs
    cell-eval gene-sets no-umap"""
RUNNING = "cache workers scheduler device"
SCREEN = f"{READING} {ANALYSIS} {RUNNING} seed out"
FLAGS = {
    "demo": "",
    "inspect": f"{READING} method json",
    "run": f"{SCREEN} config no-track",
    "predict": "out all-pairs cells counts device",
    "counterfactual": "out set cell input",
    "simulate": "out seed set",
    "bench": f"{RUNNING} no-track quick full only",
    "batch": f"{SCREEN} config no-track settle",
    "schedule": f"{SCREEN} config cron timezone settle port",
    "ui": "cache port no-browser",
    "cache list": "cache",
    "cache verify": "cache remove",
    "cache prune": "cache older-than max-size dry-run",
}
CHOICES = {
    "scale": "counts log continuous",
    "intervention": "hard soft",
    "method": "lscale gscale climb",
    "variant": "refined published",
    "scores": "gaussian mixture ratio plain-ratio ssm exact",
    "device": "auto cpu cuda cuda:1 mps",
}
SECTIONS = """
[lscale]
threshold = 0.1
score_noise = 0.01
[gscale]
encoder = "tanh"
threshold = 2.0
[climb]
flow = "spline"
style = 2
[sampler]
steps = 400
adjusted = false
[slurm]
jobs = 2
gpu-jobs = 1
cores = 8
memory = "32GB"
walltime = "04:00:00"
partition = "general"
directives = ["--account=my-lab"]
gpu-directives = ["--gres=gpu:1"]
setup = ["module load cuda"]
interface = "ib0"
"""
SUITES = "lscale effects screens norman pairs gscale balls climb climb-images speed"
SIMULATIONS = {
    "screen screen-demo screen-many screen-pairs": """n_programs edge_probability mechanism intervention
        n_active n_inert n_pairs n_guides n_cells n_controls responders strength guide_strength opposite
        knockdown n_genes n_nuisance n_batches batch_sd depth ambient""",
    """linear-hard linear-soft linear-shift quadratic-hard quadratic-soft quadratic-shift mlp-hard mlp-soft
        mlp-shift tanh tanh-deep tanh-deep-mlp""": "nodes dimension samples density",
    "balls": "balls size samples",
    "mixture-dense": "nodes dimension samples density mechanisms error layers",
    "mixture-sparse": "nodes dimension samples density mechanisms error",
    "pendulum": "samples size",
    "morphomnist colour-morphomnist": "samples size mnist",
}
# Each callable's parameters: those that may be given by position, in order, and those given by name.
CALLS = {
    "crlflow:analyse": ("screen out", "config progress"),
    "crlflow:simulate": ("kind", "seed"),
    "crlflow:Result": ("directory", ""),
    "crlflow:Result.predict": ("self combinations", "all_pairs cells counts seed device"),
    "crlflow:Result.counterfactual": ("self values", "input cells"),
    "crl_core:Environments": ("values environment node", "image"),
    "crl_core:recover": ("data options", "method scores device"),
    "crl_core:FitOptions": ("variant intervention fdr threshold seed", "encoder coupled factors flow style"),
    "crl_core:Fit.encode": ("self values", ""),
    "crl_core:Fit.decode": ("self latents like", ""),
    "crl_core:Design": ("mechanisms intervention nodes dimension samples density", ""),
    "crl_core:simulate": ("design seed", ""),
    "crl_core:mcc": ("truth estimate", ""),
    "crl_core:shd": ("truth estimate", ""),
    "crl_core:sample": ("target start rng", "draws steps adjusted"),
}
FIT = "encoder edges weights p_values q_values support kind identified guarantee warnings node method"
SAMPLES = "values acceptance r_hat effective_size diverged"
FILES = """report.html summary.json graph.graphml cells.h5ad model.zarr.zip cell-eval-predicted.h5ad
    cell-eval-measured.h5ad"""
COLUMNS = {
    "perturbations": "perturbation n_cells effect q_value responder_fraction program",
    "genes": "perturbation gene log2_fold_change q_value",
    "programs": "gene",
    "edges": "source target weight support q_value kind",
    "checks": "perturbation check detail",
    "pairs": "combination score cosine reason",
    "evaluation": "combination method metric value",
    "interactions": "combination n_cells departure noise scale kind",
    "enrichment": "program direction gene_set overlap set_size q_value genes",
}
SUMMARY = """format_version key settings seed versions input headline findings trust guarantee misfit warnings
    methods stages files"""
METHODS = (
    "crlflow, noise ceiling, additive, 0.6 x additive, mean of its singles, mean of all singles, no change, "
    "gene-wise score sum"
)
METRICS = """l2 l2_without_targets correlation correlation_without_targets residual_correlation coverage mmd
    energy mmd_published"""
# From deploy/prefect.yaml. A Prefect server keeps both for as long as the deployment exists.
ENTRYPOINT = "crlflow.batch.deployment.batch"
PARAMETERS = {"source": "incoming", "out": "results", "settings": {"cache": "cache"}}


def missing(promised, present):
    return set(promised.split()) - set(present)


@pytest.fixture(scope="module")
def result(tmp_path_factory, cache):
    home = tmp_path_factory.mktemp("promises")
    screen = crlflow.simulate("screen", n_programs=2, n_pairs=1, n_genes=60, n_cells=100, n_controls=200)
    (home / "sets.gmt").write_text("\t".join(["first", "", *screen.var_names[:10]]) + "\n")
    quick = {"cache": cache, "no_track": True, "no_umap": True, "workers": 1, "progress": False}
    return crlflow.analyse(screen, home / "out", gene_sets=home / "sets.gmt", cell_eval=True, **quick)


@pytest.mark.parametrize("words", FLAGS)
def test_commands_keep_their_flags(words):
    command = get_command(application(words.split()))
    for word in words.split():
        command = command.commands[word]
    assert not missing(FLAGS[words], [flag.lstrip("-") for each in command.params for flag in each.opts])


def test_settings_keep_their_keys_and_values(tmp_path):
    assert not missing(f"{SCREEN} no-track".replace("-", "_"), Settings.model_fields)
    (tmp_path / "settings.toml").write_text(SECTIONS)
    for name, values in CHOICES.items():
        for value in values.split():
            settings = load(Settings, {"inputs": "screen.h5ad", name: value}, tmp_path / "settings.toml")
            assert getattr(settings, name) == value


def test_the_benchmarks_remain(tmp_path):
    bench = get_command(application(["bench"]))
    with pytest.raises(crlflow.InputError) as refusal:
        bench(["bench", "unknown", "--cache", str(tmp_path)], standalone_mode=False)
    assert not missing(SUITES, re.findall(r"[\w-]+", str(refusal.value)))


def test_simulations_keep_their_options():
    for kinds, options in SIMULATIONS.items():
        for kind in kinds.split():
            with pytest.raises(crlflow.InputError, match="options are") as refusal:
                crlflow.simulate(kind, unknown=1)
            assert not missing(options, re.findall(r"\w+", str(refusal.value))), kind


@pytest.mark.parametrize("name", CALLS)
def test_public_calls_keep_their_parameters(name):
    ordered, named = (names.split() for names in CALLS[name])
    signature = inspect.signature(resolve_name(name))
    assert list(signature.parameters)[: len(ordered)] == ordered
    assert set(named) <= set(signature.parameters)
    signature.bind(*ordered, **dict.fromkeys(named))


def test_the_core_keeps_its_attributes():
    assert crlflow.InputError is crl_core.InputError and issubclass(crlflow.InputError, ValueError)
    truth = crl_core.simulate(crl_core.Design("linear", "hard", 2, 3, 300, 1.0), 0)
    assert truth.latents.shape[1] == len(truth.model.graph) == 2 and truth.mixing.shape == (3, 2)
    assert not missing(FIT, dir(crl_core.recover(truth.data)))
    rng = np.random.default_rng(0)
    drawn = crl_core.sample(lambda x: (-(x**2).sum(-1) / 2, -x), np.zeros((1, 4, 1)), rng, draws=4, steps=10)
    assert not missing(SAMPLES, dir(drawn))


@pytest.mark.parametrize("table", COLUMNS)
def test_tables_start_with_their_old_columns(result, table):
    promised = COLUMNS[table].split()
    assert list(pd.read_csv(result.directory / f"{table}.csv"))[: len(promised)] == promised
    if table != "enrichment":
        assert list(getattr(result, table))[: len(promised)] == promised


def test_a_results_folder_keeps_its_files_and_keys(result):
    assert not missing(FILES, [file.name for file in result.directory.iterdir()])
    assert result.report == result.directory / "report.html"
    assert not missing(SUMMARY, result.summary)
    assert not missing("name cached seconds", result.summary["stages"][0])
    assert not missing("crl_condition crl_responder", result.cells.obs)
    assert result.cells.obsm["X_crl"].shape[1] == len(result.programs.columns) - 1
    assert "target_gene" in anndata.read_h5ad(result.directory / "cell-eval-predicted.h5ad").obs
    assert set(METHODS.split(", ")) <= set(result.evaluation["method"])
    assert not missing(METRICS, result.evaluation["metric"])


def test_predictions_keep_their_keys(result):
    cells, means = result.predict(["P1+P2"], cells=5, counts=True), result.predict(all_pairs=True, cells=0)
    assert not missing("perturbation size_factor", cells.obs)
    assert not missing("mean lower upper combinations", cells.uns)
    assert not missing("trust repaired acceptance r_hat ess", cells.uns["combinations"])
    assert not missing("lower upper", means.layers)


def test_a_registered_deployment_finds_its_flow():
    flow = resolve_name(ENTRYPOINT)
    assert flow.name == "crlflow-batch"
    accepted = flow.validate_parameters(PARAMETERS)
    assert accepted["source"] == Path("incoming")
    inspect.signature(flow.fn).bind(**accepted)
