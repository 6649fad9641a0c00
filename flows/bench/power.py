"""`crlflow bench power`: the chances that a pilot predicts, against what thinned real screens find."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anndata
import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from crl_core.errors import InputError
from crl_core.power.designs import Design
from crl_core.power.planning import Choice, planned
from crl_core.power.questions import Activity
from crl_core.preprocessing.normalisation import group_sums
from crlflow.bench.designs import ANGELES, FRANGIEH, GASPERINI
from crlflow.bench.runner import Bench, Figures, how_many
from crlflow.bench.stages import Stages, analysed
from crlflow.bench.truth import PAPALEXI
from crlflow.data.results.effects import FILE_NAME, StoredEffects
from crlflow.tasks.power.plans import EDGE, GENE, PERTURBATION, Planner

SEEDS = {"quick": 1, "default": 10, "full": 50}
# Each screen's file and flags, and the shares of its cells that the next screens get.
SCREENS: dict[str, tuple[str, dict[str, Any], tuple[float, ...]]] = {
    "Papalexi": (PAPALEXI, {}, (0.04, 0.08, 0.15, 0.27, 0.45)),
    "Norman": ("norman2019_singles.h5ad", {}, (0.07, 0.14, 0.27, 0.45)),
    "Schraivogel": ("schraivogel2020.h5ad", {}, (0.03, 0.06, 0.12, 0.25, 0.45)),
    "Frangieh": (FRANGIEH, {"where": "condition=IFNg"}, (0.2, 0.3, 0.45)),
    "Gasperini": (GASPERINI[0], {"moi": "high"}, (0.08, 0.15, 0.27, 0.45)),
}
# A pilot that shares no cell with the next screens has this share.
PILOT = 0.3
BINS = (0.2, 0.35, 0.5, 0.7, 0.9)
# Genes and edges are drawn among those with a q-value below this in the pilot, this many of each.
HINTED, PAIRS = 0.2, 60
# The cells that are summed into one bulk sample.
POOLED = 50
CASE = ["question", "perturbation", "gene", "share"]


def run(bench: Bench) -> None:
    if bench.path is None or not bench.path.is_dir():
        files = [file for file, _, _ in SCREENS.values()]
        raise InputError(f"Give a folder that holds {', '.join([*files, *GASPERINI[1:], ANGELES])}.")
    cases, limits, count = [], [], SEEDS[bench.size]
    for name in filter(bench.wants, list(SCREENS)[: 1 if bench.size == "quick" else None]):
        whole = bench.trial(forecast, folder=bench.path, name=name)
        found, pilots = (
            bench.seeded(each, count, folder=bench.path, name=name) for each in (thinned, forecast)
        )
        for calls, own, limit in zip(found["calls"], pilots["cases"], found["limits"], strict=True):
            for pilot, predicted in {"whole screen": whole["cases"], "other cells": own}.items():
                called = pd.MultiIndex.from_frame(predicted[CASE]).isin(pd.MultiIndex.from_frame(calls))
                cases.append(predicted.assign(called=called, pilot=pilot, screen=name))
            limits.append(limit.assign(effect=limit["perturbation"].map(whole["effects"]), screen=name))
    if cases:
        every = pd.concat(cases)
        bench.table("Predicted / observed, on all screens", list(_calibration(every, ["question", "pilot"])))
        of_whole = every.query("question == @PERTURBATION and pilot == 'whole screen'")
        bench.table("Perturbations, screen by screen", list(_calibration(of_whole, ["screen"])))
        bench.table(
            "Effects above the smallest that a thinned run says it could show", _limits(pd.concat(limits))
        )
    units: dict[str, tuple[Callable[..., Figures], dict[str, Any]]] = {
        "Papalexi, one guide a target": (one_guide, {}),
        "Papalexi as bulk, five new samples from three": (pooled_cells, {"following": [3, 4, 5, 6, 7]}),
        "Papalexi as bulk, two new samples from three": (pooled_cells, {"following": [3, 4]}),
        "Papalexi as bulk, two of its three samples": (pooled_cells, {"following": [0, 1]}),
        "Angeles, two of its three samples": (two_samples, {}),
    }
    if rows := [
        pd.concat(list(bench.seeded(trial, count, folder=bench.path, **own)["cases"])).assign(screen=name)
        for name, (trial, own) in units.items()
        if bench.wants(name) and bench.size != "quick"
    ]:
        bench.table("Fewer guides and replicates", list(_calibration(pd.concat(rows), ["screen"])))


def _calibration(cases: pd.DataFrame, by: list[str]) -> Iterator[Figures]:
    def binned(own: pd.DataFrame, column: str) -> pd.DataFrame:
        groups = own.groupby(pd.cut(own[column], BINS), observed=True)
        return groups.agg(predicted=(column, "mean"), observed=("called", "mean"), n=("called", "size"))

    def gap(bins: pd.DataFrame) -> float:
        return (bins["predicted"] - bins["observed"]).abs().max()

    for keys, own in cases.groupby(by, sort=False):
        bins = binned(own, "chance")
        row = dict(zip(by, keys, strict=True))
        row |= {f"{at.left} to {at.right}": f"{p:.2f} / {o:.2f} ({n})" for at, p, o, n in bins.itertuples()}
        yield row | {"largest gap (target 0.15)": gap(bins), "by the root of n": gap(binned(own, "baseline"))}


def _limits(limits: pd.DataFrame) -> list[Figures]:
    ratio = limits["effect"] / limits["detectable_effect"]
    bands = {
        "under half of it": ratio < 0.5,
        "1 to 1.25 times it": ratio.between(1, 1.25),
        "above": ratio > 1.25,
    }
    return [
        {"the whole screen's effect": band, "found": how_many(limits["found"][own])}
        for band, own in bands.items()
    ]


@contextmanager
def _analysed(
    folder: Path, name: str, seed: int | None, share: float, last: bool = False
) -> Iterator[Stages]:
    """The first cells, or the `last`, in a random order. Without a seed, all of them."""
    file, settings, _ = SCREENS[name]
    screen = anndata.read_h5ad(folder / file)
    if seed is not None:
        order = np.random.default_rng(seed).permutation(len(screen))[:: -1 if last else 1]
        screen = screen[np.sort(order[: round(share * len(screen))])].copy()
    with TemporaryDirectory() as aside:
        if file in GASPERINI:
            umis, library = (pd.read_csv(folder / each) for each in GASPERINI[1:])
            umis[umis["cell"].isin(screen.obs_names)].to_csv(path := Path(aside, "umis.csv"), index=False)
            settings = settings | {"labels": (path,), "mapping": library}
        with analysed(screen, "network", **settings) as run:
            yield run


def _planner(run: Stages) -> Planner:
    return Planner(run.effects.pilot, StoredEffects(run["effects"].files / FILE_NAME), "", Choice())


def _by_root(q_value: Any, growth: Any, fdr: float) -> Any:
    """The textbook's rule: a score grows as the root of the cells, and the bar stays where it is."""
    return ndtr(ndtri(fdr / 2) - ndtri(np.asarray(q_value, float) / 2) * np.sqrt(growth))


def forecast(folder: Path, name: str, seed: int | None = None) -> Figures:
    """What the whole screen predicts for each share of the cells, or with a seed what a pilot does."""
    with _analysed(folder, name, seed, PILOT, last=True) as run:
        planner, rng, widening = (
            _planner(run),
            np.random.default_rng(seed or 0),
            run.network.calibration[""]["widening"],
        )
        pilot, fdr, arms = planner.pilot, planner.stored.fdr, planner.arms.query("row >= 0")
        q_value, genes = planner.effects.rows(arms["place"].to_numpy())[1], planner.effects.genes
        pairs = [
            (arms.index[row], gene, q_value[row, gene])
            for row, gene in rng.permutation(np.argwhere(q_value < HINTED))
        ]
        edges = [pair for pair in pairs if pair[1] in planner.nodes.genes and genes[pair[1]] != pair[0]]
        asked = [(GENE, *pair, planner.gene(*pair[:2])) for pair in pairs[:PAIRS]]
        asked += [(EDGE, *pair, planner.edge(*pair[:2], widening)) for pair in edges[:PAIRS]]
        cases = []
        for share in SCREENS[name][2]:
            growth, total = share / (1 if seed is None else PILOT), planner.stored.budgets[""]
            design = planned(pilot.noise, Choice(budget=growth * total), total)
            chances = Activity(pilot, arms["row"].to_numpy(), fdr).seen(design)
            each = [
                (PERTURBATION, single, "", q, c)
                for single, q, c in zip(arms.index, arms["q_value"], chances, strict=True)
            ]
            each += [
                (kind, single, genes[gene], q, own.seen(design)[0]) for kind, single, gene, q, own in asked
            ]
            cases += [(*case, share, chance, _by_root(q, growth, fdr)) for *case, q, chance in each]
        effects = arms["effect"][arms["q_value"] <= fdr].to_dict()
    return {"cases": pd.DataFrame(cases, columns=[*CASE, "chance", "baseline"]), "effects": effects}


def thinned(folder: Path, name: str, seed: int) -> Figures:
    """What is called with each share of the cells, and the smallest effects that those runs state."""
    calls, limits = list[tuple](), []
    for share in SCREENS[name][2]:
        with _analysed(folder, name, seed, share) as run:
            active = run.effects.perturbations.query("active")["perturbation"]
            calls += [(PERTURBATION, single, "", share) for single in active]
            calls += [(GENE, *pair, share) for pair in run.effects.genes[["perturbation", "gene"]].to_numpy()]
            calls += [(EDGE, *pair, share) for pair in run.network.edges[["source", "target"]].to_numpy()]
            stated = _planner(run).limits()
            limits.append(stated.assign(found=stated.index.isin(active)).reset_index(names="perturbation"))
    return {"calls": pd.DataFrame(calls, columns=CASE), "limits": pd.concat(limits)}


def one_guide(folder: Path, seed: int) -> Figures:
    """Papalexi's controls, and one of each target's guides."""
    screen = anndata.read_h5ad(folder / PAPALEXI)
    guides = (
        screen.obs.drop_duplicates("guide")
        .groupby("perturbation", observed=True)
        .sample(1, random_state=seed)
    )
    kept = screen.obs["guide"].isin(guides["guide"]) | (screen.obs["perturbation"] == "non-targeting")
    with analysed(screen[kept].copy(), "effects") as run:
        found = run.effects.perturbations.set_index("perturbation")
    with analysed(screen, "effects") as run:
        planner = _planner(run)
    pilot, arms, fdr = planner.pilot, planner.arms.loc[found.index], planner.stored.fdr
    cells = found["n_cells"].reindex(pilot.singles, fill_value=1).to_numpy(float)
    design = replace(Design.of(pilot.noise), n_cells=cells, guides=np.ones(len(cells)))
    cases = {
        "chance": Activity(pilot, arms["row"].to_numpy(), fdr).seen(design),
        "baseline": _by_root(arms["q_value"], (found["n_cells"] / arms["n_cells"]).to_numpy(float), fdr),
    }
    return {"cases": pd.DataFrame(cases | {"called": found["active"].to_numpy()})}


def two_samples(folder: Path, seed: int) -> Figures:
    """Angeles's bulk samples, of which each condition keeps two thirds."""
    screen = anndata.read_h5ad(folder / ANGELES)
    kept = screen.obs.groupby(["perturbation", "batch"], observed=True).sample(frac=2 / 3, random_state=seed)
    return _of_samples(screen, screen[kept.index].copy(), 2 / 3, seed)


def pooled_cells(folder: Path, following: list[int], seed: int) -> Figures:
    """Papalexi's cells summed into eight bulk samples for each label. The first three are the pilot."""
    screen = anndata.read_h5ad(folder / PAPALEXI)
    cells = screen.obs.assign(row=np.arange(len(screen))).groupby("perturbation", observed=True)
    cells = cells.filter(lambda own: len(own) >= 8 * POOLED).groupby("perturbation", observed=True)
    drawn = cells.sample(8 * POOLED, random_state=seed)
    counts = group_sums(
        screen.X[drawn["row"].to_numpy()], np.arange(len(drawn)) // POOLED, len(drawn) // POOLED
    )
    samples = anndata.AnnData(counts, drawn[["perturbation"]][::POOLED], screen.var)
    place = np.arange(len(samples)) % 8
    pilot, next_ones = samples[place < 3].copy(), samples[np.isin(place, following)].copy()
    return _of_samples(pilot, next_ones, len(following) / 3, seed)


def _of_samples(pilot: anndata.AnnData, following: anndata.AnnData, growth: float, seed: int) -> Figures:
    """The genes that the `following` samples find changed."""
    with analysed(following, "effects") as run:
        called = set(map(tuple, run.effects.genes[["perturbation", "gene"]].to_numpy()))
    with analysed(pilot, "effects") as run:
        planner, cases = _planner(run), []
        design, q_value = planner.design.scaled(growth), planner.effects.rows(planner.arms["place"])[1]
        for row, gene in np.random.default_rng(seed).permutation(np.argwhere(q_value < HINTED))[:PAIRS]:
            single, baseline = (
                planner.arms.index[row],
                _by_root(q_value[row, gene], growth, planner.stored.fdr),
            )
            chance = planner.gene(single, gene).seen(design)[0]
            cases.append((chance, baseline, (single, planner.effects.genes[gene]) in called))
    return {"cases": pd.DataFrame(cases, columns=["chance", "baseline", "called"])}
