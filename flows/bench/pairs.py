"""`crlflow bench pairs`: predicted combinations on real screens and on simulations, and their speed."""

from dataclasses import replace
from pathlib import Path

import anndata
import numpy as np
from scipy.stats import spearmanr

from crl_core.benchmarks.sampling import DIMENSIONS, GENES, PAIRS, SAMPLED, SINGLES, efficiency, timings
from crl_core.combinations.forecasts import forecast
from crl_core.combinations.ranking import rank_pairs
from crl_core.combinations.scoring import CEILING, OURS
from crl_core.errors import InputError
from crl_core.layout import CONTROL
from crlflow.bench.runner import FIRST_SEED, Bench, Figures, mean_and_error
from crlflow.bench.stages import evaluated
from crlflow.data.results.model import Model, load_model
from crlflow.data.simulated.screens import simulate_screen
from crlflow.tasks.evaluate.scorecard import Evaluation
from crlflow.tasks.extrapolate.conditions import scorable
from crlflow.tasks.summaries import open_summary

# File -> the target error ratio, and how many of the controls' most expressed genes are kept.
SUMMARIES = {"norman2019_effects.h5ad": (0.85, None), "wessels2023_means.h5ad": (0.75, 1000)}
CELLS, CELLS_WHERE = "formats/two_studies.h5ad", "dataset=norman19"
GAINS = np.round(np.arange(0.5, 1.01, 0.05), 2).tolist()
SEEDS = {"quick": 1, "default": 10, "full": 30}
COMPARED = {"MMD": OURS, "shifted controls": "additive", "real against real": CEILING}
# To check intervals, the pairs get ten times the singles' cells, so their measured means are near the truth.
FEW_CELLS, MANY_CELLS = 200, 2000


def run(bench: Bench) -> None:
    if bench.wants("real"):
        _real(bench)
    if bench.wants("simulation"):
        _simulations(bench)
    if bench.wants("intervals"):
        _intervals(bench)
    if bench.wants("speed") and (bench.size != "quick" or bench.only):
        _speed(bench)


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
        figures = bench.trial(real_cells, path=bench.path / CELLS)
        bench.table(f"{CELLS}: single cells", figures["overview"])
        bench.note(figures["verdict"])


def most_expressed(path: Path, genes: int | None) -> anndata.AnnData:
    """The summary with only that many genes, or with all."""
    summary = anndata.read_h5ad(path)
    control = summary.X[(summary.obs["perturbation"] == CONTROL).to_numpy()][0]
    return summary[:, np.sort(np.argsort(-control)[:genes])].copy()


def real_summary(path: Path, genes: int | None) -> Figures:
    summary = most_expressed(path, genes)
    with evaluated(summary, learn_from_pairs=True) as run:
        learned = run.evaluation.headline["error_ratio"]
    with evaluated(summary) as run:
        evaluation, model = run.evaluation, load_model(run["extrapolate"].files)
        summary = open_summary(run.settings.inputs, run["ingest"], run.screen)
        measured = scorable(run.screen, model.singles, summary.cell_counts)
        means = summary.means(measured.labels).values
    additive, rng = run.metric("additive", "l2").mean(), np.random.default_rng(FIRST_SEED)
    predicted = (forecast(replace(model.predictor, gain=gain), measured.members, rng).means for gain in GAINS)
    departures = evaluation.interactions.set_index("combination")["departure"][measured.labels]
    return {
        "overview": _overview(evaluation),
        "by_gain": [float(np.linalg.norm(each - means, axis=1).mean() / additive) for each in predicted],
        "learned": learned,
        "ranking": float(spearmanr(_expected_departures(model, measured.members), departures).statistic),
    }


def real_cells(path: Path) -> Figures:
    with evaluated(path, where=[CELLS_WHERE]) as run:
        return {"overview": _overview(run.evaluation), "verdict": run.evaluation.verdict}


def _expected_departures(model: Model, pairs: list[tuple[int, ...]]) -> list[float]:
    ranking = rank_pairs(model.predictor, [], len(model.singles) ** 2)
    expected = dict(zip(map(frozenset, ranking.pairs.tolist()), ranking.departure, strict=True))
    return [expected[frozenset(pair)] for pair in pairs]


def _overview(evaluation: Evaluation) -> list[Figures]:
    return evaluation.overview.astype(object).where(evaluation.overview.notna(), "").to_dict("records")


def _simulations(bench: Bench) -> None:
    rows, count = [], SEEDS[bench.size]
    for variant, seeds in (("refined", count), ("published", min(count, 3))):
        trials = bench.seeded(simulation, seeds, variant=variant)
        row = {
            "variant": variant,
            "seeds": seeds,
            **{column: mean_and_error(trials[method], 5) for column, method in COMPARED.items()},
            "ratio (target 0.5)": trials[OURS].mean() / trials["additive"].mean(),
            "error ratio of the mean": mean_and_error(trials["error_ratio"]),
        }
        rows.append(row)
    bench.table("Ten pairs of the reference simulation with quadratic mechanisms", rows)


def simulation(seed: int, variant: str) -> Figures:
    with evaluated(simulate_screen(seed, mechanism="quadratic", n_pairs=10), variant=variant) as run:
        distances = {method: float(run.metric(method, "mmd").mean()) for method in COMPARED.values()}
        return {**distances, "error_ratio": run.evaluation.headline["error_ratio"]}


def _intervals(bench: Bench) -> None:
    rows, seeds = [], (SEEDS[bench.size] + 1) // 2
    for mechanism in ("linear", "quadratic"):
        covered = mean_and_error(bench.seeded(coverage, seeds, mechanism=mechanism)["coverage"])
        rows.append({"mechanisms": mechanism, "seeds": seeds, "covered": covered, "target": "0.85 to 0.95"})
    bench.table(f"90% intervals of the pairs' means, from {FEW_CELLS} cells a single", rows)


def coverage(seed: int, mechanism: str) -> Figures:
    screen = simulate_screen(seed, mechanism=mechanism, n_pairs=4, n_cells=MANY_CELLS, n_genes=500)
    labels = screen.obs["perturbation"]
    single = labels.isin(screen.uns["perturbations"].index)
    kept = ~single | (labels.groupby(labels, observed=True).cumcount() < FEW_CELLS)
    with evaluated(screen[kept].copy()) as run:
        return {"coverage": float(run.metric(OURS, "coverage").mean())}


def _speed(bench: Bench) -> None:
    seconds = bench.trial(timings, seed=FIRST_SEED)
    sampling = f"Sample {SAMPLED} cells of {PAIRS} pairs in {DIMENSIONS} dimensions"
    rows = [
        {"job": f"Rank {SINGLES * (SINGLES - 1) // 2:,} pairs", "seconds": seconds["rank"], "target": 30},
        {"job": sampling, "seconds": seconds["sample"], "target": 60},
        {"job": f"Decode them to counts of {GENES:,} genes", "seconds": seconds["decode"]},
    ]
    bench.table("Seconds", rows)
    rates = bench.trial(efficiency, seed=FIRST_SEED)
    plain = next(iter(rates.values()))
    rows = [
        {"sampler": name, "a second": round(rate), "times the first": rate / plain}
        for name, rate in rates.items()
    ]
    bench.table("Effective samples of the worst coordinate, warm-up included (target: 10 times)", rows)
