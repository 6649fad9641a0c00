"""Predicted combinations: real screens, simulations with a known truth, and speed."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import anndata
import numpy as np
import pandas as pd
from scipy.stats import spearmanr

from crl_core.combinations.forecasts import forecast
from crl_core.combinations.predictor import GAIN
from crl_core.combinations.ranking import rank_pairs
from crl_core.errors import InputError
from crl_core.layout import CONTROL
from crlflow.bench import sampling
from crlflow.bench.predicting import evaluated
from crlflow.bench.runner import Bench, mean_and_error
from crlflow.data.results.model import Model, load_model
from crlflow.data.screen.record import Screen
from crlflow.data.simulated.screens import simulate_screen
from crlflow.tasks.combinations.measured import scorable
from crlflow.tasks.combinations.scorecard import CEILING, OURS, Evaluation
from crlflow.tasks.effects import cell_counts, read_means

# File -> the target error ratio, and how many of the controls' most expressed genes are kept.
SUMMARIES = {"norman2019_effects.h5ad": (0.85, None), "wessels2023_means.h5ad": (0.75, 1000)}
CELLS, CELLS_WHERE = "formats/two_studies.h5ad", "dataset=norman19"
GAINS = np.round(np.arange(0.5, 1.01, 0.05), 2).tolist()
FIRST_SEED = 1000
SEEDS = {"quick": 1, "default": 10, "full": 30}
# To check intervals, the pairs get ten times the singles' cells, so their measured means are near the truth.
FEW_CELLS, MANY_CELLS = 200, 2000


def run(bench: Bench) -> None:
    seeds = range(FIRST_SEED, FIRST_SEED + SEEDS[bench.size])
    if bench.wants("real"):
        _real(bench)
    if bench.wants("simulation"):
        _simulations(bench, seeds)
    if bench.wants("intervals"):
        _intervals(bench, seeds[: (len(seeds) + 1) // 2])
    if bench.wants("speed") and (bench.size != "quick" or bench.only):
        sampling.run(bench)


def _real(bench: Bench) -> None:
    if bench.path is None:
        bench.note(f"For the real screens, name a folder that holds {' and '.join(SUMMARIES)}.")
        return
    if missing := [name for name in SUMMARIES if not (bench.path / name).is_file()]:
        raise InputError(f"{bench.path} does not hold {' or '.join(missing)}. Name the folder that does.")
    cases = [{"path": bench.path / name, "genes": genes} for name, (_, genes) in SUMMARIES.items()]
    found, rows = bench.trials(real_summary, cases), []
    for name, own, other in zip(SUMMARIES, found, found[::-1], strict=True):
        bench.table(f"{name}: from singles alone", own["overview"])
        borrowed = int(np.argmin(other["by_gain"]))
        rows.append(
            {
                "screen": name,
                "target": SUMMARIES[name][0],
                "the other screen's gain": GAINS[borrowed],
                "error ratio with it": own["by_gain"][borrowed],
                f"with the default, {GAIN}": own["by_gain"][GAINS.index(GAIN)],
                "learning from pairs, cross-validated": own["learned"],
                "Spearman, expected and measured departure": own["ranking"],
            }
        )
    bench.table("The gain, learned on one screen and scored on the other", rows)
    if (bench.path / CELLS).is_file():
        (figures,) = bench.trials(real_cells, [{"path": bench.path / CELLS}])
        bench.table(f"{CELLS}: single cells", figures["overview"])
        bench.note(figures["verdict"])


def most_expressed(path: Path, genes: int | None) -> anndata.AnnData:
    """The summary with only that many genes, or with all."""
    summary = anndata.read_h5ad(path)
    control = summary.X[(summary.obs["perturbation"] == CONTROL).to_numpy()][0]
    return summary[:, np.sort(np.argsort(-control)[:genes])].copy()


def real_summary(path: Path, genes: int | None) -> dict[str, Any]:
    summary = most_expressed(path, genes)
    with evaluated(summary, learn_from_pairs=True) as refs:
        learned = refs["evaluate"].load(Evaluation).headline["error_ratio"]
    with evaluated(summary) as refs:
        evaluation, model = refs["evaluate"].load(Evaluation), load_model(refs["extrapolate"].files)
        screen = refs["ingest"].load(Screen)
        measured = scorable(screen, model.singles, cell_counts(screen))
        inputs = (refs["ingest"].cache.with_name("screen.h5ad"),)
        means = read_means(inputs, refs["ingest"], screen, measured.labels).values
    additive, rng = _metric(evaluation, "additive", "l2"), np.random.default_rng(FIRST_SEED)
    predicted = (forecast(replace(model.predictor, gain=gain), measured.members, rng).means for gain in GAINS)
    departures = evaluation.interactions.set_index("combination")["departure"][measured.labels]
    return {
        "overview": _overview(evaluation),
        "by_gain": [float(np.linalg.norm(each - means, axis=1).mean() / additive) for each in predicted],
        "learned": learned,
        "ranking": float(spearmanr(_expected_departures(model, measured.members), departures).statistic),
    }


def real_cells(path: Path) -> dict[str, Any]:
    with evaluated(path, where=[CELLS_WHERE]) as refs:
        evaluation = refs["evaluate"].load(Evaluation)
    return {"overview": _overview(evaluation), "verdict": evaluation.verdict}


def _expected_departures(model: Model, pairs: list[tuple[int, ...]]) -> list[float]:
    ranking = rank_pairs(model.predictor, [], len(model.singles) ** 2)
    expected = dict(zip(map(frozenset, ranking.pairs.tolist()), ranking.departure, strict=True))
    return [expected[frozenset(pair)] for pair in pairs]


def _overview(evaluation: Evaluation) -> list[dict[str, Any]]:
    return evaluation.overview.astype(object).where(evaluation.overview.notna(), "").to_dict("records")


def _metric(evaluation: Evaluation, method: str, metric: str) -> float:
    table = evaluation.table
    return float(table["value"][(table["method"] == method) & (table["metric"] == metric)].mean())


def _simulations(bench: Bench, seeds: range) -> None:
    rows = []
    for variant, used in (("refined", seeds), ("published", seeds[:3])):
        found = pd.DataFrame(bench.trials(simulation, [{"seed": seed, "variant": variant} for seed in used]))
        figures = {name: mean_and_error(found[name].tolist(), 5) for name in (OURS, "additive", CEILING)}
        rows.append(
            {
                "variant": variant,
                "seeds": len(used),
                "MMD": figures[OURS],
                "shifted controls": figures["additive"],
                "real against real": figures[CEILING],
                "ratio (target 0.5)": found[OURS].mean() / found["additive"].mean(),
                "error ratio of the mean": mean_and_error(found["error_ratio"].tolist()),
            }
        )
    bench.table("Ten pairs of the reference simulation with quadratic mechanisms", rows)


def simulation(seed: int, variant: str) -> dict[str, Any]:
    with evaluated(simulate_screen(seed, mechanism="quadratic", n_pairs=10), variant=variant) as refs:
        evaluation = refs["evaluate"].load(Evaluation)
    distances = {method: _metric(evaluation, method, "mmd") for method in (OURS, "additive", CEILING)}
    return {**distances, "error_ratio": evaluation.headline["error_ratio"]}


def _intervals(bench: Bench, seeds: range) -> None:
    rows = []
    for mechanism in ("linear", "quadratic"):
        found = bench.trials(coverage, [{"seed": seed, "mechanism": mechanism} for seed in seeds])
        covered = mean_and_error([figures["coverage"] for figures in found])
        rows.append(
            {"mechanisms": mechanism, "seeds": len(seeds), "covered": covered, "target": "0.85 to 0.95"}
        )
    bench.table(f"90% intervals of the pairs' means, from {FEW_CELLS} cells a single", rows)


def coverage(seed: int, mechanism: str) -> dict[str, Any]:
    screen = simulate_screen(seed, mechanism=mechanism, n_pairs=4, n_cells=MANY_CELLS, n_genes=500)
    labels = screen.obs["perturbation"]
    single = labels.isin(screen.uns["perturbations"].index)
    with evaluated(
        screen[~single | (labels.groupby(labels, observed=True).cumcount() < FEW_CELLS)].copy()
    ) as refs:
        return {"coverage": _metric(refs["evaluate"].load(Evaluation), OURS, "coverage")}
