"""`crlflow bench nulls`: targets that do nothing, beside a simulated nuisance or as real control guides."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from crl_core.layout import CONTROL, MIN_CELLS
from crlflow.bench.runner import Bench, Figures, seeds
from crlflow.bench.stages import analysed
from crlflow.bench.truth import PAPALEXI
from crlflow.data.simulated.nuisances import INERT, NUISANCES, PLANTED, PLANTED_GENES, nuisance_screen
from crlflow.tasks.effects import Effects

SEEDS = {"quick": 1, "default": 20, "full": 100}
# The public screens with several control guides: the input, and the settings that name further files.
GUIDED: dict[str, tuple[str, dict[str, str]]] = {
    "Papalexi": (PAPALEXI, {}),
    "Schraivogel": (
        "formats/schraivogel2020/gene_expression_counts.csv",
        {"labels": "formats/schraivogel2020/assignments_t5.csv"},
    ),
    "Gasperini": (
        "gasperini2019.h5ad",
        {"labels": "gasperini2019_guide_umis.csv.gz", "mapping": "gasperini2019_guides.csv"},
    ),
}
DECOY = "decoy"
# The baseline: the same tests with every cell independent, and nothing kept apart.
UNAWARE = {"guide": "", "batch": ""}


def run(bench: Bench) -> None:
    rows = [_simulated(bench, name) for name in NUISANCES if bench.wants(name)]
    bench.table("Inert targets beside a nuisance", rows)
    if bench.path is None:
        bench.note("To take real control guides for targets, give the folder of the public screens.")
        return
    rows = [_real(bench, bench.path, name) for name in GUIDED if bench.wants(name)]
    bench.table("Each control guide in turn as a target", rows)


def _simulated(bench: Bench, name: str) -> Figures:
    _, unit, sizes = NUISANCES[name]
    count = SEEDS[bench.size]
    cases = [{"name": name, "size": size, "seed": seed} for size in sizes for seed in seeds(count)]
    trials = pd.DataFrame(bench.trials(beside_nuisance, cases))
    by_size = trials.groupby(np.repeat(range(len(sizes)), count)).sum()

    def each(column: str) -> str:
        return ", ".join(map(str, by_size[column]))

    return {
        "nuisance": name,
        "sizes": f"{unit} {', '.join(map(str, sizes))}",
        f"runs of {count} with an active target (target: a tenth)": each("false"),
        "the same, columns ignored": each("unaware"),
        "planted effect found": each("found"),
        "false among its genes": trials["false_genes"].sum() / max(trials["genes"].sum(), 1),
    }


def beside_nuisance(name: str, size: float, seed: int) -> Figures:
    null = nuisance_screen(name, size, seed)
    effects = _effects(nuisance_screen(name, size, seed, planted=True))
    genes = effects.genes["gene"][effects.genes["perturbation"] == PLANTED]
    return {
        "false": int(_any_active(_effects(null), INERT)),
        "unaware": int(_any_active(_effects(null, **UNAWARE), INERT)),
        "found": int(_any_active(effects, [PLANTED])),
        "genes": len(genes),
        "false_genes": int((~genes.isin(PLANTED_GENES)).sum()),
    }


def _real(bench: Bench, folder: Path, name: str) -> Figures:
    guides = bench.trial(control_guides, folder=folder, name=name)["guides"]
    cases = [{"folder": folder, "name": name, "guide": guide} for guide in guides]
    trials = pd.DataFrame(bench.trials(guide_as_target, cases))
    return {
        "screen": name,
        "control guides": len(trials),
        "called at 0.01 (target: 2%)": int(trials["called"].sum()),
        "least q-value": trials["q_value"].min(),
        "the same, guides ignored": trials["unaware"].min(),
    }


def control_guides(folder: Path, name: str) -> Figures:
    obs = _single_cells(folder, name).obs
    sizes = obs["guide"][obs["perturbation"] == CONTROL].value_counts()
    return {"guides": sorted(guide for guide, size in sizes.items() if guide and size >= MIN_CELLS)}


def guide_as_target(folder: Path, name: str, guide: str) -> Figures:
    """The whole screen, in which one control guide's cells have a label of their own."""
    screen = _single_cells(folder, name).copy()
    screen.obs["perturbation"] = screen.obs["perturbation"].mask(screen.obs["guide"] == guide, DECOY)
    # Under its own name the guide would be recognised as a control.
    screen.obs["guide"] = screen.obs["perturbation"] + "_g" + screen.obs["guide"].factorize()[0].astype(str)
    aware, unaware = (
        _effects(screen, perturbation="perturbation", **given)
        .perturbations.set_index("perturbation")
        .loc[DECOY]
        for given in ({}, {"guide": ""})
    )
    return {
        "called": bool(aware["active"]),
        "q_value": float(aware["q_value"]),
        "unaware": float(unaware["q_value"]),
    }


@lru_cache(maxsize=1)
def _single_cells(folder: Path, name: str) -> AnnData:
    """The controls and the singles, with their guides, batches and depth."""
    path, others = GUIDED[name]
    files: dict[str, Any] = {setting: folder / file for setting, file in others.items()}
    if "mapping" in files:
        files["mapping"] = pd.read_csv(files["mapping"])
    with analysed(folder / path, "ingest", **files) as run:
        cells = run.cells([CONTROL, *run.screen.singles], ["condition", "guide", "batch"])
    obs = cells.obs.rename(columns={"condition": "perturbation"})
    cells.obs = obs.astype(dict.fromkeys(["perturbation", "guide", "batch"], str))
    return cells


def _effects(screen: AnnData, **settings: Any) -> Effects:
    with analysed(screen, "effects", **settings) as run:
        return run.effects


def _any_active(effects: Effects, names: list[str]) -> bool:
    return bool(effects.perturbations["active"][effects.perturbations["perturbation"].isin(names)].any())
