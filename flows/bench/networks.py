"""`crlflow bench networks`: the network between genes on other people's data, beside plain baselines."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData, read_h5ad

from crl_core.arrays import Matrix
from crl_core.effects.tables import two_sided
from crl_core.graphs import closure
from crl_core.inference.rates import q_values
from crl_core.layout import CONTROL, MIN_CELLS
from crl_core.preprocessing.normalisation import dense
from crl_core.targets import aimed
from crlflow.bench.runner import Bench, Figures, how_many
from crlflow.bench.stages import analysed
from crlflow.bench.truth import PAPALEXI
from crlflow.data.simulated.screens import simulate_screen

FRANGIEH, NORMAN = "frangieh2021.h5ad", "norman2019_effects.h5ad"
# Each simulator's files, the settings that its README asks for, and the target for average precision.
SIMULATED: dict[str, tuple[list[str], dict[str, str], float]] = {
    "DREAM4": (["dream4_1", "dream4_2", "dream4_3"], {"scale": "continuous"}, 0.45),
    "Aguirre": (["aguirre2025"], {"direction": "down"}, 0.57),
    "haematopoiesis": (["haematopoiesis"], {"scale": "continuous"}, 0.85),
}
UPSTREAM = ("IFNGR1", "IFNGR2", "JAK1", "JAK2", "STAT1")
OUTPUTS = ("HLA-A", "HLA-B", "HLA-C", "HLA-E", "B2M", "CD274")
INTERFERON = [(source, target) for source in UPSTREAM for target in ("STAT1", *OUTPUTS) if source != target]
# The file, its settings, and the activating edges that the literature gives.
REAL: dict[str, tuple[str, dict[str, Any], list[tuple[str, str]]]] = {
    "Frangieh, IFNg": (FRANGIEH, {"where": "condition=IFNg"}, INTERFERON),
    "Frangieh, untreated": (FRANGIEH, {"where": "condition=untreated"}, INTERFERON),
    "Papalexi": (PAPALEXI, {}, [(source, "STAT1") for source in ("IFNGR1", "IFNGR2", "JAK2")]),
    "Norman": (NORMAN, {}, [("CEBPA", "SPI1"), ("MAPK1", "ETS2")]),
}
# The real screens that have control cells.
WITH_CONTROLS: dict[str, tuple[str, dict[str, Any]]] = {
    name: (file, settings) for name, (file, settings, _) in REAL.items() if file != NORMAN
} | {"Schraivogel": ("schraivogel2020.h5ad", {})}
SPLITS = {"quick": 2, "default": 100, "full": 500}
SEEDS = {"quick": 1, "default": 20, "full": 100}
# The targets are measured genes, which may also lie in other programs than their own.
ANCHORED: dict[str, Any] = {
    "intervention": "shift",
    "knockdown": 0.8,
    "n_genes": 120,
    "n_cells": 400,
    "n_active": 10,
}
HALVINGS = {"quick": 1, "default": 5, "full": 25}
BASELINES = ("difference of means", "correlation in controls", "plain z at 5%")


def run(bench: Bench) -> None:
    if bench.wants("lifted"):
        totals = bench.seeded(lifted, SEEDS[bench.size]).sum().astype(int)
        bench.table("Edges between programs under pure shifts of measured targets", [totals.to_dict()])
    if (folder := bench.path) is None:
        bench.note("For the rows on other people's data, give the folder of the public screens.")
        return
    bench.table(
        "Networks with a known truth", [_simulated(bench, folder, n) for n in SIMULATED if bench.wants(n)]
    )
    cases = [{"folder": folder, "name": name} for name in REAL if bench.wants(name)]
    bench.table("Textbook edges in real screens", bench.trials(textbook, cases))
    if bench.wants("halves"):
        halves = [bench.seeded(half, HALVINGS[bench.size], folder=folder, side=side) for side in (0, 1)]
        row = {name: how_many(column) for name, column in pd.concat(halves).items()}
        bench.table("Edges between programs in halves of Frangieh's IFNg cells", [row])
    rows = [
        {"screen": name, "splits with an edge (target: 5%)": how_many(trials["edges"] > 0)}
        | {BASELINES[2]: how_many(trials["plain"] > 0)}
        for name in WITH_CONTROLS
        if bench.wants(f"relabelled {name}")
        for trials in [bench.seeded(relabelled, SPLITS[bench.size], folder=folder, name=name)]
    ]
    bench.table("Controls dealt to the screen's targets", rows)


def _simulated(bench: Bench, folder: Path, name: str) -> Figures:
    files, settings, target = SIMULATED[name]
    cases = [{"folder": folder / "networks", "file": file, "settings": settings} for file in files]
    return {"data": name, "target": target} | pd.DataFrame(
        bench.trials(against_truth, cases)
    ).mean().to_dict()


def average_precision(hits: np.ndarray, n_true: int) -> float:
    """hits: whether each call is true, the first-ranked first. The true edges not among them are missed."""
    return float(np.sum(np.cumsum(hits) / np.arange(1, len(hits) + 1) * hits) / n_true)


def against_truth(folder: Path, file: str, settings: dict[str, Any]) -> Figures:
    screen, known = read_h5ad(folder / f"{file}.h5ad"), pd.read_csv(folder / f"{file}_edges.csv")
    screen, genes = (
        screen[~screen.obs["perturbation"].str.contains("+", regex=False)].copy(),
        screen.var_names,
    )
    truth = np.zeros((len(genes),) * 2)
    truth[genes.get_indexer(known["source"]), genes.get_indexer(known["target"])] = known["sign"]
    np.fill_diagonal(truth, 0)
    with analysed(screen, "network", **settings) as run:
        edges = run.network.edges
    pairs = genes.get_indexer(edges["source"]), genes.get_indexer(edges["target"])
    hit, n_true = truth[pairs] != 0, int(np.count_nonzero(truth))
    figures = {
        "average precision": average_precision(hit, n_true),
        "calls": len(edges),
        "on a true path": closure(truth != 0)[pairs].mean(),
        "signs right": np.mean((np.sign(edges["weight"]) == truth[pairs])[hit]),
        "direct calls that are edges": hit[edges["kind"] == "direct"].mean(),
    }
    for name, scores in _baselines(screen, is_counts="scale" not in settings).items():
        order = np.argsort(-scores[scores > 0], kind="stable")
        figures[name] = average_precision((truth != 0)[scores > 0][order], n_true)
    return figures


def _baselines(screen: AnnData, is_counts: bool) -> dict[str, Matrix]:
    """Each one's score for every (source, target) among the genes, 0 where it gives no edge."""
    values, labels = dense(screen.X).astype(float), screen.obs["perturbation"].astype(str).to_numpy()
    if is_counts:
        depth = screen.obs["depth"].to_numpy() if "depth" in screen.obs else values.sum(axis=1)
        values = np.log1p(values / np.maximum(depth, 1)[:, None] * np.median(depth))
    controls, shape = values[labels == CONTROL], (screen.n_vars,) * 2
    mean, variance = controls.mean(axis=0), controls.var(axis=0, ddof=1) + 1e-12
    difference, z = np.zeros(shape), np.zeros(shape)
    for label in np.unique(labels):
        if (gene := aimed(label)[0]) in screen.var_names:
            row, own = screen.var_names.get_loc(gene), values[labels == label]
            change = np.abs(own.mean(axis=0) - mean)
            error = np.sqrt(np.maximum(own.var(axis=0), variance) / len(own) + variance / len(controls))
            difference[row], z[row] = (
                np.maximum(difference[row], change / variance**0.5),
                np.maximum(z[row], change / error),
            )
    others, centred = ~np.eye(screen.n_vars, dtype=bool), (controls - mean) / variance**0.5
    tested = others & z.any(axis=1, keepdims=True)
    called = q_values(np.where(tested, two_sided(z), np.nan).ravel()).reshape(shape) <= 0.05
    return dict(
        zip(BASELINES, (difference * others, np.abs(centred.T @ centred) * others, z * called), strict=True)
    )


def lifted(seed: int) -> Figures:
    screen = simulate_screen(seed, **ANCHORED)
    planted, ancestors = screen.uns["perturbations"]["program"], closure(screen.uns["graph"])
    with analysed(screen) as run:
        node = {name: planted[members[0]] for name, members in run.programs.grouping.members.items()}
        true = [ancestors[node[edge.source], node[edge.target]] for edge in run.graph.edges.itertuples()]
    return {"called": len(true), "false": len(true) - int(sum(true)), "true ancestors": int(ancestors.sum())}


def textbook(folder: Path, name: str) -> Figures:
    file, settings, known = REAL[name]
    with analysed(folder / file, "network", **settings) as run:
        edges, checked = run.network.edges.set_index(["source", "target"]), run.network.calibration[""]
    activating = edges.index[edges["weight"] > 0]
    return {
        "screen": name,
        "known edges called": f"{sum(pair in activating for pair in known)} of {len(known)}",
        "backwards": sum((target, source) in edges.index for source, target in known if target != "STAT1"),
        "calls": len(edges),
        "direct": int((edges["kind"] == "direct").sum()),
        "withheld": len(run.network.withheld),
        "its own splits with an edge": f"{checked['failed']} of {checked['splits']}",
    }


def half(folder: Path, side: int, seed: int) -> Figures:
    screen = read_h5ad(folder / FRANGIEH)
    screen = screen[screen.obs["condition"] == "IFNg"]
    with analysed(screen[np.random.default_rng(seed).permutation(screen.n_obs)[side::2]].copy()) as run:
        edges, program = run.graph.edges, run.program_of
    interferon = set(program.reindex(UPSTREAM).dropna())
    outputs = set(program.reindex(OUTPUTS).dropna()) - interferon
    return {
        "from the interferon program to an output's": bool(
            (edges["source"].isin(interferon) & edges["target"].isin(outputs)).any()
        ),
        "the other way": bool((edges["source"].isin(outputs) & edges["target"].isin(interferon)).any()),
    }


@lru_cache(maxsize=1)
def _controls(folder: Path, name: str) -> tuple[AnnData, list[str]]:
    """With their batches and depth, and the screen's targets."""
    file, settings = WITH_CONTROLS[name]
    with analysed(folder / file, "ingest", **settings) as run:
        return run.cells([CONTROL], ["batch"] * (run.screen.cells["batch"].nunique() > 1)), run.screen.singles


def relabelled(folder: Path, name: str, seed: int) -> Figures:
    """A third stay controls. The rest go to as many of the targets as can have enough cells."""
    (controls, targets), rng = _controls(folder, name), np.random.default_rng(seed)
    screen, dealt = controls.copy(), 2 * controls.n_obs // 3
    chosen = rng.permutation(targets)[: dealt // (MIN_CELLS + 2)]
    labels = [*np.resize(chosen, dealt), *[CONTROL] * (screen.n_obs - dealt)]
    screen.obs["perturbation"] = rng.permutation(labels)
    with analysed(screen, "network") as run:
        edges = len(run.network.edges)
    if "depth" not in screen.obs:
        screen.obs["depth"] = np.ravel(screen.X.sum(axis=1))
    return {
        "edges": edges,
        "plain": int(
            np.count_nonzero(_baselines(screen[:, screen.var_names.isin(chosen)], True)[BASELINES[2]])
        ),
    }
