"""`crlflow bench compare`: screens cut in two and run apart, as they are and with planted differences."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anndata
import numpy as np
import pandas as pd
from anndata import AnnData

from crl_core.arrays import Mask
from crl_core.layout import CONTROL, MIN_CELLS
from crl_core.preprocessing.normalisation import dense
from crlflow.api.comparison import compare
from crlflow.bench.designs import ANGELES, FDR, FRANGIEH, GASPERINI, INTERFERON
from crlflow.bench.runner import Bench, Figures
from crlflow.bench.stages import analysed
from crlflow.bench.truth import PAPALEXI
from crlflow.data.results.effects import FILE_NAME, StoredEffects, label_effects
from crlflow.data.results.outputs import publish
from crlflow.data.simulated.screens import simulate_screen

SEEDS = {"quick": 1, "default": 4, "full": 20}
RANDOM, FEW, UNEVEN, PANELS = "at random", "20 to 50 cells", "4 to 1, at 30% depth", "two panels"
GUIDE, REPLICATE, SAMPLE, DILUTED, THIN = "by guide", "by replicate", "by sample", "diluted", "thin"
SIMULATED = "Simulated, 5,000 genes"
SIMULATION: dict[str, Any] = {"n_genes": 5000, "n_active": 15, "n_inert": 15, "n_cells": 300, "depth": 2500.0}
# Each screen's file, its controls' label, and the ways in which it is cut.
SCREENS = {
    "Papalexi": (PAPALEXI, "non-targeting", (RANDOM, FEW, UNEVEN, PANELS, GUIDE, REPLICATE, DILUTED, THIN)),
    "Norman": ("norman2019_singles.h5ad", "NTC", (RANDOM, FEW, UNEVEN, REPLICATE, DILUTED)),
    "Schraivogel": ("schraivogel2020.h5ad", CONTROL, (RANDOM, FEW, PANELS)),
    "Frangieh, IFNg": (FRANGIEH, CONTROL, (RANDOM, UNEVEN)),
    "Gasperini": (GASPERINI[0], CONTROL, (RANDOM,)),
    "Angeles": (ANGELES, CONTROL, (SAMPLE,)),
    SIMULATED: ("", CONTROL, (RANDOM, FEW, THIN)),
}
DEPTH_COLUMNS, REPLICATE_COLUMNS = ["total_umi", "total_counts"], ["bio_rep", "gemgroup"]
# A thin difference: under so many perturbations, this share of the genes keep this share of their molecules.
THIN_PERTURBATIONS, THIN_GENES, THIN_KEPT = 3, 0.5, 0.6
# The plain rule for "the same": the fold changes of all genes correlate this well.
CORRELATED = 0.5


def run(bench: Bench) -> None:
    count, folder = SEEDS[bench.size], bench.path
    if folder is None:
        bench.note("To run the rows on real screens, give the folder of the public screens.")
    elif bench.wants("whole runs"):
        trials = bench.seeded(papalexi_halves, count, folder=folder)
        bench.table("Whole runs of Papalexi's random halves", list(trials.to_dict("records")))
        bench.table("Whole runs of Frangieh's two conditions", [bench.trial(two_conditions, folder=folder)])
    rows = {
        (name, cut): bench.seeded(halves, count, folder=folder if file else None, name=name, cut=cut).sum()
        for name, (file, _, cuts) in SCREENS.items()
        for cut in cuts[: 1 if bench.size == "quick" else None]
        if (folder or not file) and bench.wants(f"{name} {cut}")
    }
    nulls = {key: sums for key, sums in rows.items() if key[1] not in (DILUTED, THIN)}
    tables = {
        f"One screen cut in two, summed over {count} seeds": (nulls, {
            "compared": "tested", "differs": "differs", "baseline: active in just one": "one_sided",
            "active in both": "active", "same": "same",
        }),
        "The same with the second's labels shuffled, where either perturbation is active": (nulls, {
            "compared": "moved", "differs": "moved_differs", "same": "moved_same",
            f"baseline: correlation over {CORRELATED}": "moved_correlated",
        }),
        "At the margin: half of each perturbation's cells in the second are controls": (
            {key: sums for key, sums in rows.items() if key[1] == DILUTED},
            {"active in both": "active", "differs": "differs", "same": "same",
             f"baseline: correlation over {CORRELATED}": "correlated"},
        ),
        f"A thin difference: {THIN_GENES:.0%} of the genes lose {1 - THIN_KEPT:.0%}": (
            {key: sums for key, sums in rows.items() if key[1] == THIN},
            {"planted": "planted", "found": "found", "baseline: by single genes": "found_by_gene",
             "others that differ": "others"},
        ),
    }  # fmt: skip
    for title, (own, columns) in tables.items():
        lines = [
            {"screen": name, "cut": cut} | {shown: int(sums[each]) for shown, each in columns.items()}
            for (name, cut), sums in own.items()
        ]
        bench.table(title, lines)


def papalexi_halves(folder: Path, seed: int) -> Figures:
    parts = _cut(anndata.read_h5ad(folder / PAPALEXI), RANDOM, "", np.random.default_rng(seed))
    with _runs(parts, "report") as runs:
        found = compare(*runs)
    table, programs = found.perturbations, found.programs.query("match == 'matched'")
    interferon = programs[programs["perturbations"].map(lambda names: "JAK2" in names.split())]
    edges = found.network["verdict"]
    return {
        "seed": seed,
        "differs (target: at most 1)": int((table["verdict"] == "differs").sum()),
        "baseline: active in just one": int(_one_sided(table).sum()),
        "same": " ".join(sorted(table["perturbation"][table["verdict"] == "same"])),
        "interferon programs matched, cosine": float(interferon["similarity"].max()),
        "matches": len(programs),
        "of them without a common member": int((programs["perturbations"] == "").sum()),
        "edges in both": f"{sum(edges == 'both')} of {len(edges)}",
        "contradicted": sum(edges == "contradicted"),
    }


def two_conditions(folder: Path) -> Figures:
    screen = anndata.read_h5ad(folder / FRANGIEH)
    with _runs(
        [screen[screen.obs["condition"] == each].copy() for each in ("IFNg", "untreated")], "report"
    ) as runs:
        table = compare(*runs).perturbations
    rules = {
        "crlflow compare": table["verdict"] == "differs",
        "baseline: active in just one": _one_sided(table),
    }
    figures: Figures = {}
    for rule, holds in rules.items():
        names = set(table["perturbation"][holds])
        figures[rule] = (
            f"{len(names & {*INTERFERON})} of {len(INTERFERON)}, and {len(names - {*INTERFERON})} others"
        )
    return {"pathway": ", ".join(INTERFERON)} | figures


def halves(folder: Path | None, name: str, cut: str, seed: int) -> Figures:
    (file, control, _), rng, settings = SCREENS[name], np.random.default_rng(seed), dict[str, Any]()
    screen = anndata.read_h5ad(folder / file) if folder else simulate_screen(seed, **SIMULATION)
    if file == FRANGIEH:
        screen = screen[screen.obs["condition"] == "IFNg"].copy()
    if folder and file == GASPERINI[0]:
        settings = {
            "labels": (folder / GASPERINI[1],),
            "mapping": pd.read_csv(folder / GASPERINI[2]),
            "moi": "high",
        }
    first, second = _cut(screen, cut, control, rng)
    planted = _plant_thinly(second, control, rng) if cut == THIN else []
    with _runs([first, second], "effects", **settings) as runs:
        table = _compared(*runs)
        obs = StoredEffects(runs[1] / FILE_NAME).obs
        order = rng.permutation(len(obs))
        labels = obs["perturbation"].to_numpy(object)[np.roll(order, 1)][np.argsort(order)]
        label_effects(runs[1] / FILE_NAME, obs.assign(perturbation=labels).set_axis(labels))
        moved = _compared(*runs).query("first_q_value <= @FDR or second_q_value <= @FDR")
    active = table[["first_q_value", "second_q_value"]].max(axis=1) <= FDR
    differs, is_planted = table["verdict"] == "differs", table["perturbation"].isin(planted)
    counts = {
        "tested": table["q_value"].notna(),
        "differs": differs,
        "one_sided": _one_sided(table),
        "active": active,
        "same": table["verdict"] == "same",
        "correlated": table["correlated"],
        "moved": moved["q_value"].notna(),
        "moved_differs": moved["verdict"] == "differs",
        "moved_same": moved["verdict"] == "same",
        "moved_correlated": moved["correlated"],
        "planted": is_planted,
        "found": differs & is_planted,
        "found_by_gene": is_planted & (table["n_genes"] > 0),
        "others": differs & ~is_planted,
    }
    return {count: int(holds.sum()) for count, holds in counts.items()}


def _compared(first: Path, second: Path) -> pd.DataFrame:
    """The perturbations that were tested, with the plain rule's answer."""
    table = compare(first, second).perturbations.dropna(subset="q_value")
    a, b = (anndata.read_h5ad(folder / FILE_NAME).to_df() for folder in (first, second))
    correlation = a.loc[table["perturbation"]].corrwith(b.loc[table["perturbation"]], axis=1)
    return table.assign(correlated=table["perturbation"].map(correlation) > CORRELATED)


def _one_sided(table: pd.DataFrame) -> pd.Series:
    return table["q_value"].notna() & ((table["first_q_value"] <= FDR) != (table["second_q_value"] <= FDR))


@contextmanager
def _runs(parts: list[AnnData], until: str, **settings: Any) -> Iterator[list[Path]]:
    """Results folders with the files of the stages up to `until`."""
    with TemporaryDirectory() as root:
        folders = [Path(root, str(number)) for number in range(len(parts))]
        for part, folder in zip(parts, folders, strict=True):
            with analysed(part, until, no_umap=True, **settings) as run:
                receipt = {
                    name: getattr(run.screen.receipt, name)
                    for name in ("scale", "summary", "bulk", "columns")
                }
                files = [file for ref in run.values() for file in ref.files.glob("*")]
                publish(folder, files, {"key": folder.name, "input": receipt, "stages": []})
        yield folders


def _cut(screen: AnnData, cut: str, control: str, rng: np.random.Generator) -> list[AnnData]:
    screen = screen[rng.permutation(len(screen))]
    obs = screen.obs
    first: Mask = rng.random(len(obs)) < (0.8 if cut == UNEVEN else 0.5)
    if cut == GUIDE:
        guides = obs.drop_duplicates("guide").sample(frac=1, random_state=rng)
        first = obs["guide"].isin(guides.sort_values("perturbation", kind="stable")["guide"][::2]).to_numpy()
    elif cut == REPLICATE:
        replicate = obs[obs.columns.intersection(REPLICATE_COLUMNS)[0]]
        first = replicate.isin(replicate.unique()[::2]).to_numpy()
    elif cut == SAMPLE:
        first = (
            obs.groupby(["batch", "perturbation"], observed=True).ngroup().rank(method="first").to_numpy() % 2
            == 0
        )
    parts = [screen[side].copy() for side in (first, ~first)]
    for number, part in enumerate(parts):
        if cut == PANELS:
            parts[number] = part[:, rng.random(part.n_vars) < 0.7].copy()
        elif cut == FEW:
            groups = part.obs.groupby("perturbation", observed=True)
            kept = groups.cumcount() < rng.integers(MIN_CELLS, 51, groups.ngroups)[groups.ngroup()]
            parts[number] = part[kept | (part.obs["perturbation"] == control)].copy()
    if cut == UNEVEN:
        parts[1].X = rng.binomial(dense(parts[1].X).astype(int), 0.3).astype(np.float32)
        for column in obs.columns.intersection(DEPTH_COLUMNS):
            parts[1].obs[column] = rng.binomial(parts[1].obs[column].astype(int), 0.3)
    return [parts[0], _diluted(parts[1], control, rng)] if cut == DILUTED else parts


def _diluted(screen: AnnData, control: str, rng: np.random.Generator) -> AnnData:
    """Half of the controls are set aside, and take the place of every second perturbed cell."""
    is_control, rows = (screen.obs["perturbation"] == control).to_numpy(), np.arange(len(screen))
    spare, swapped = is_control & (rows % 2 == 0), ~is_control & (rows % 2 == 0)
    rows[swapped] = rng.choice(rows[spare], swapped.sum())
    labels = screen.obs.columns.intersection(["perturbation", "guide"])
    obs = screen.obs.iloc[rows].set_axis(screen.obs_names).assign(**screen.obs[labels])
    return AnnData(screen.X[rows], obs, screen.var)[~spare].copy()


def _plant_thinly(screen: AnnData, control: str, rng: np.random.Generator) -> list[str]:
    planted = rng.choice(
        sorted(set(screen.obs["perturbation"]) - {control}), THIN_PERTURBATIONS, replace=False
    )
    counts = dense(screen.X).astype(int)
    for name in planted:
        cells = (screen.obs["perturbation"] == name).to_numpy()
        counts[cells] = rng.binomial(
            counts[cells], np.where(rng.random(screen.n_vars) < THIN_GENES, THIN_KEPT, 1)
        )
    screen.X = counts.astype(np.float32)
    return list(planted)
