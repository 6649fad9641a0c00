"""`crlflow bench pairs`: predicted combinations on real screens and on simulations, and their speed."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import anndata
import numpy as np
import pandas as pd
from scipy.stats import spearmanr

from crl_core.benchmarks.sampling import DIMENSIONS, GENES, PAIRS, SAMPLED, SINGLES, efficiency, timings
from crl_core.combinations.forecasts import forecast
from crl_core.combinations.learning import FEWEST_COMBINATIONS, learn
from crl_core.combinations.measured import Measured
from crl_core.combinations.predictor import Predictor, inert
from crl_core.combinations.ranking import rank_pairs
from crl_core.combinations.scoring import ADDITIVE, CEILING, OURS
from crl_core.layout import CONTROL
from crlflow.bench.additive import DESIGNS, additive_screen
from crlflow.bench.runner import FIRST_SEED, Bench, Figures, mean_and_error
from crlflow.bench.stages import Stages, evaluated
from crlflow.data.results.model import load_model
from crlflow.data.simulated.screens import simulate_screen
from crlflow.tasks.extrapolate import Extrapolation
from crlflow.tasks.summaries import open_summary

# Screen -> its file, the target error ratio, and the settings. Wessels' keeps its most expressed genes.
REAL: dict[str, tuple[str, float | str, dict[str, Any]]] = {
    "Norman": ("norman2019_effects.h5ad", 0.84, {}),
    "Wessels": ("wessels2023_means.h5ad", 0.74, {}),
    **{f"DREAM4 {n}": (f"networks/dream4_{n}.h5ad", 0.68, {"scale": "continuous"}) for n in (1, 2, 3)},
    "Angeles": ("angeles2018.h5ad", "", {}),
    "two studies": ("formats/two_studies.h5ad", "", {"where": ["dataset=norman19"]}),
}
WESSELS_GENES, PANEL = 1000, 20
# A ranking is to find this share of the measured pairs. Learning from a few is tried on so many draws.
TOP, DRAWS = 0.2, 20
SEEDS = {"quick": 1, "default": 10, "full": 30}
COMPARED = {"MMD": OURS, "shifted controls": "additive", "real against real": CEILING}
# To check intervals, the pairs get ten times the singles' cells, so their measured means are near the truth.
FEW_CELLS, MANY_CELLS = 200, 2000


def run(bench: Bench) -> None:
    if bench.wants("real"):
        _real(bench)
    if bench.wants("additive"):
        _additive(bench)
    if bench.wants("simulation"):
        _simulations(bench)
    if bench.wants("intervals"):
        _intervals(bench)
    if bench.wants("speed") and (bench.size != "quick" or bench.only):
        _speed(bench)


def _real(bench: Bench) -> None:
    if bench.path is None:
        bench.note("For the rows on other people's data, give the folder of the public screens.")
        return
    found = dict(
        zip(REAL, bench.trials(real, [{"folder": bench.path, "name": n} for n in REAL]), strict=True)
    )
    titles = {"errors": "Error ratios", "ranking": "Finding the pairs with the largest relative departure"}
    for part, title in titles.items():
        bench.table(title, [{"screen": name, **each[part]} for name, each in found.items() if part in each])
    bench.table(
        "Papalexi: predicted pairs, as multiples of their last and stronger single",
        [bench.trial(pathway, folder=bench.path)],
    )


def source(folder: Path, name: str) -> anndata.AnnData | Path:
    """The input of one of `REAL`."""
    if name != "Wessels":
        return folder / REAL[name][0]
    summary = anndata.read_h5ad(folder / REAL[name][0])
    control = summary.X[(summary.obs["perturbation"] == CONTROL).to_numpy()][0]
    return summary[:, np.sort(np.argsort(-control)[:WESSELS_GENES])].copy()


def real(folder: Path, name: str) -> Figures:
    _, target, settings = REAL[name]
    with evaluated(source(folder, name), **settings) as run:
        overview, headline = run.evaluation.overview.set_index("method"), run.evaluation.headline
        ratios = overview["error_ratio"]
        errors = {
            "pairs": headline["combinations"],
            "target": target,
            OURS: ratios[OURS],
            "interval": "{:.2f} to {:.2f}".format(*overview.loc[OURS, ["low", "high"]]),
            "without targets": overview["without_targets"][OURS],
            "best baseline": f"{ratios[headline['best_baseline']]:.3f}, {headline['best_baseline']}",
            CEILING: ratios.get(CEILING, ""),
            "covered": run.metric(OURS, "coverage").mean(),
        }
        if "preprocess" in run:
            return {"errors": errors | {f"MMD, {each}": overview["mmd"][each] for each in COMPARED.values()}}
        predictor, measured = _fitted(run)
        errors["without the network"] = _ratio(replace(predictor, routes=None), measured)
        unsaturated = replace(predictor.singles, saved=np.zeros(1 + len(predictor.program)))
        errors["without saturation"] = _ratio(replace(predictor, singles=unsaturated), measured)
        if len(measured.members) < 2 * FEWEST_COMBINATIONS:
            return {"errors": errors}
        ranking = _ranking(predictor, measured, run["extrapolate"].load(Extrapolation).pairs)
    errors[f"learning from {FEWEST_COMBINATIONS}"] = _from_a_few(predictor, measured)
    with evaluated(source(folder, name), learn_from_pairs=True, **settings) as run:
        errors["learning from all"] = run.evaluation.headline["error_ratio"]
        errors["covered then"] = run.metric(OURS, "coverage").mean()
    return {"errors": errors, "ranking": ranking}


def _fitted(run: Stages) -> tuple[Predictor, Measured]:
    fitted, summary = (
        run["extrapolate"].load(Extrapolation),
        open_summary(run.settings.inputs, run["ingest"], run.screen),
    )
    scored = fitted.combinations[""]
    measured = Measured(scored.members, fitted.singles[""], summary.means(scored.labels))
    return load_model(run["extrapolate"].files).predictor, measured


def _ratio(predictor: Predictor, measured: Measured) -> float:
    singles, found = (
        measured.singles,
        forecast(predictor, measured.members, np.random.default_rng(FIRST_SEED)),
    )
    both = np.array([found.means, singles.values[0] + singles.added(measured.members)])
    return float(np.divide(*np.linalg.norm(both - measured.means.values, axis=2).mean(axis=1)))


def _from_a_few(predictor: Predictor, measured: Measured) -> float:
    """The mean error ratio on the other pairs, after learning from a few."""
    rng, ratios = np.random.default_rng(FIRST_SEED), []
    for _ in range(DRAWS):
        seen, rest = (
            Measured([measured.members[row] for row in rows], measured.singles, measured.means.take(rows))
            for rows in np.split(rng.permutation(len(measured.members)), [FEWEST_COMBINATIONS])
        )
        correction = learn(
            predictor.singles, seen.members, forecast(predictor, seen.members, rng), seen.means
        )
        ratios.append(_ratio(replace(predictor, correction=correction), rest))
    return float(np.mean(ratios))


def _ranking(predictor: Predictor, measured: Measured, suggested: pd.DataFrame) -> Figures:
    """Relative departure is the distance from the sum of the measured singles, over its length."""
    added, pairs = measured.singles.added(measured.members), list(map(frozenset, measured.members))
    departure = measured.means.values - measured.singles.values[0] - added
    relative = np.linalg.norm(departure, axis=1) / np.linalg.norm(added, axis=1)
    ranking, count = rank_pairs(predictor, [], len(predictor.program) ** 2, PANEL), round(TOP * len(pairs))
    place = {frozenset(pair): number for number, pair in enumerate(ranking.pairs.tolist())}
    rows, row = [place[pair] for pair in pairs], Figures()
    orders = {
        "interaction": ranking.interaction[rows],
        "score": ranking.score[rows],
        "effect size": np.linalg.norm(added, axis=1),
    }
    for name, values in orders.items():
        hits = len(np.intersect1d(np.argsort(-values)[:count], np.argsort(-relative)[:count]))
        row[name] = f"{hits} of {count}; Spearman {spearmanr(values, relative).statistic:.2f}"
    uses = suggested["combination"][:PANEL].str.split("+").explode().value_counts()
    return row | {
        "random": f"{count**2 / len(pairs):.1f} of {count}",
        f"most uses in {PANEL}": int(uses.max()),
    }


def pathway(folder: Path) -> Figures:
    """Two knockouts of one pathway, and three singles beside each inert one."""
    with evaluated(folder / "papalexi2021.h5ad") as run:
        model, rng = load_model(run["extrapolate"].files), np.random.default_rng(FIRST_SEED)
    predictor, row = model.predictor, Figures()

    def multiple(*members: int) -> float:
        means = forecast(predictor, [members, members[-1:]], rng).means
        sizes = np.linalg.norm(means - predictor.singles.control, axis=1)
        return float(sizes[0] / sizes[1])

    for pair in ("JAK2+STAT1", "IFNGR1+IFNGR2", "SMAD4+STAT1"):
        row[pair] = multiple(*map(model.singles.index, pair.split("+")))
    unmoving = np.flatnonzero(inert(predictor, np.arange(len(model.singles))))
    beside = [
        multiple(int(each), model.singles.index(name))
        for name in ("STAT1", "SMAD4", "BRD4")
        for each in unmoving
    ]
    return row | {f"beside {len(unmoving)} inert singles": f"{min(beside):.3f} to {max(beside):.3f}"}


def _additive(bench: Bench) -> None:
    rows = []
    for design in DESIGNS:
        ratios = bench.seeded(additive, (SEEDS[bench.size] + 1) // 2, design=design)[OURS]
        rows.append(
            {"input": design, "error ratio": mean_and_error(ratios), "worst (target 1.05)": ratios.max()}
        )
    bench.table(f"Simulated screens whose pairs add, against the baseline {ADDITIVE!r}", rows)


def additive(seed: int, design: str) -> Figures:
    screen, settings = additive_screen(seed, design)
    with evaluated(screen, **settings) as run:
        return {OURS: run.evaluation.headline["error_ratio"]}


def _simulations(bench: Bench) -> None:
    rows, count = [], SEEDS[bench.size]
    cases = (
        ("quadratic", "refined", count),
        ("quadratic", "published", min(count, 3)),
        ("linear", "refined", count),
    )
    for mechanism, variant, seeds in cases:
        trials = bench.seeded(simulation, seeds, variant=variant, mechanism=mechanism)
        row = {
            "mechanisms": mechanism,
            "variant": variant,
            "seeds": seeds,
            **{column: mean_and_error(trials[method], 5) for column, method in COMPARED.items()},
            "ratio (target 0.5)": trials[OURS].mean() / trials["additive"].mean(),
            "error ratio of the mean": mean_and_error(trials["error_ratio"]),
        }
        rows.append(row)
    bench.table("Ten pairs of the reference simulation", rows)


def simulation(seed: int, variant: str, mechanism: str = "quadratic") -> Figures:
    with evaluated(simulate_screen(seed, mechanism=mechanism, n_pairs=10), variant=variant) as run:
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
