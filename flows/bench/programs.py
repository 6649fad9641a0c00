"""`crlflow bench programs`: the grouping of genome-wide screens, beside a plain cut of the cosines."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import adjusted_rand_score

from crl_core.programs.clustering import SAME_PROGRAM, cut_tree
from crlflow.bench.runner import Bench, Figures, how_many, mean_and_error
from crlflow.bench.stages import Stages, analysed
from crlflow.data.simulated.screens import PRESETS, simulate_screen
from crlflow.tasks.preprocess import Prepared
from crlflow.tasks.summaries import open_summary

SEEDS = {"quick": 1, "default": 10, "full": 50}
SMALL = PRESETS["many"] | {"n_active": 240, "n_inert": 60, "n_cells": 80, "n_genes": 500}
STRESSED = {"n_programs": 20, "edge_probability": 0.1, "n_active": 200, "n_inert": 40, "n_controls": 3000}
# Each simulated screen's options, the share of the seeds that it gets, and its target.
SIMULATED: dict[str, tuple[dict[str, Any], float, str]] = {
    "300 perturbations on 8 programs": (SMALL, 1, "true number in 9 of 10"),
    "240 on 20, with a shared response": (PRESETS["genome"] | STRESSED | {"stress": 1.5}, 0.5, ""),
    "2,000 on 50": (PRESETS["genome"], 0.3, "Rand 0.9, 80% assigned, 45 to 55"),
    "2,000 on 50, a fifth on two": (PRESETS["genome"] | {"two_programs": 0.2}, 0.3, "F1 0.85"),
}
KEMMEREN = "kemmeren2014.h5ad"
COMPLEXES = {
    "HIR": ("YBL008W", "YOR038C", "YJR140C"),
    "HAP": ("YGL237C", "YBL021C", "YKL109W", "YOR358W"),
    "RTG": ("YOL067C", "YBL103C"),
}


def run(bench: Bench) -> None:
    names = list(SIMULATED)[: 2 if bench.size == "quick" else None]
    bench.table("Simulated screens", [_simulated(bench, name) for name in names if bench.wants(name)])
    if bench.path is None:
        bench.note(f"For the yeast deletions, give a folder that holds {KEMMEREN}.")
    elif bench.wants("Kemmeren"):
        rows = bench.trial(complexes, path=bench.path / KEMMEREN)["rows"]
        bench.table("Kemmeren's yeast deletions: each complex whole, in a program of at most 12", rows)


def _simulated(bench: Bench, name: str) -> Figures:
    options, share, target = SIMULATED[name]
    trials = bench.seeded(grouping, max(int(SEEDS[bench.size] * share), 1), options=options)
    return {
        "screen": name,
        "seeds": len(trials),
        "programs": f"{trials['programs'].min()} to {trials['programs'].max()}",
        "true number": how_many(trials["programs"] == options["n_programs"]),
        "active detected": trials["detected"].mean(),
        "detected assigned": trials["assigned"].mean(),
        "adjusted Rand": mean_and_error(trials["rand"]),
        "F1 of memberships": mean_and_error(trials["f1"]),
        "second programs found": trials["seconds"].mean(),
        "plain cut: groups": round(trials["plain_groups"].mean()),
        "plain cut: Rand": trials["plain_rand"].mean(),
        "target": target,
    }


def grouping(seed: int, options: dict[str, Any]) -> Figures:
    """Rand is among the assigned that have one program. F1 counts every planted membership."""
    screen = simulate_screen(seed, **options)
    truth = screen.uns["perturbations"].reindex(columns=["program", "second"], fill_value=-1)
    with analysed(screen, "programs") as run:
        program, table, plain = run.program_of, run.programs.memberships, _plain_cut(run)
    pure = truth["program"][truth["second"] < 0]

    def rand(found: pd.Series) -> float:
        found = found[found.index.isin(pure.index)]
        return float(adjusted_rand_score(pure[found.index], found))

    # A planted program is matched with the one that holds most of its members, so a split counts as false.
    matched = program.groupby(pure[pure >= 0]).agg(lambda names: names.mode().iloc[0])
    planted = [
        {(name, matched.get(node)) for name, node in nodes.items() if node >= 0} for _, nodes in truth.items()
    ]
    found, true = set(zip(table["perturbation"], table["program"], strict=True)), set.union(*planted)
    return {
        "programs": program.nunique(),
        "detected": truth.index[truth["program"] >= 0].isin(plain.index).mean(),
        "assigned": len(program) / len(plain),
        "rand": rand(program),
        "f1": 2 * len(found & true) / (len(found) + len(true)),
        "seconds": len(found & planted[1]) / len(planted[1]) if planted[1] else np.nan,
        "plain_groups": plain.nunique(),
        "plain_rand": rand(plain),
    }


def complexes(path: Path) -> Figures:
    with analysed(path, "programs") as run:
        found = {"crlflow": run.program_of, "plain cut": _plain_cut(run)}
    rows = []
    for method, program in found.items():
        sizes = program.value_counts()
        homes = {name: sizes[program[list(members)].unique()] for name, members in COMPLEXES.items()}
        said = {
            name: f"whole, among {own.iloc[0]}" if len(own) == 1 else f"split in {len(own)}"
            for name, own in homes.items()
        }
        rows.append({"method": method, "programs": len(sizes), "largest": int(sizes.max()), **said})
    return {"rows": rows}


def _plain_cut(run: Stages) -> pd.Series:
    """The baseline: average linkage on the cosines of the active perturbations' changes, gene by gene."""
    tests = run.effects.tests
    if "preprocess" in run:
        changes = (
            run["preprocess"].matrix("gene_z").read(slice(None))[:, run["preprocess"].load(Prepared).genes]
        )
    else:
        changes = open_summary(run.settings.inputs, run["ingest"], run.screen).raw.changes
    units = changes[tests.active] / np.linalg.norm(changes[tests.active], axis=1, keepdims=True)
    return pd.Series(cut_tree(units @ units.T, SAME_PROGRAM), np.array(tests.perturbations)[tests.active])
