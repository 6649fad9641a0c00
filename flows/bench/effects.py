"""`crlflow bench effects`: the test of effect on real cells, and the grouping on simulated screens."""

from pathlib import Path
from typing import Any

import numpy as np
from anndata import AnnData

from crl_core.graphs import closure
from crl_core.layout import CONTROL
from crlflow.bench.runner import Bench, Figures, how_many, mean_and_error
from crlflow.bench.stages import analysed, control_cells
from crlflow.bench.truth import PUBLIC_SCREENS, rand_index
from crlflow.data.simulated.screens import PRESETS, simulate_screen

SEEDS = {"quick": 1, "default": 20, "full": 100}
SPLITS = {"quick": 5, "default": 100, "full": 1000}
NULL_LABELS = 12
# Each simulated screen's options, the share of the seeds that it gets, and its target.
SIMULATED: dict[str, tuple[dict[str, Any], float, str]] = {
    "60 perturbations on 8 programs": (PRESETS["many"], 1, "0.9"),
    "reference, 200 cells": ({"n_cells": 200}, 1, ""),
    "400 perturbations on 12 programs": (
        PRESETS["many"]
        | {"n_programs": 12, "edge_probability": 0.25, "n_active": 300, "n_inert": 100, "n_cells": 100}
        | {"opposite": 0.3, "n_genes": 600},
        0.25,
        "",
    ),
}


def run(bench: Bench) -> None:
    bench.table(
        "Learned programs on simulated screens", [_simulated(bench, n) for n in SIMULATED if bench.wants(n)]
    )
    if bench.path is None:
        bench.note(
            "To check the test of effect on real cells, give a screen, or a folder that holds "
            f"{', '.join(PUBLIC_SCREENS)}."
        )
        return
    paths = [bench.path / name for name in PUBLIC_SCREENS] if bench.path.is_dir() else [bench.path]
    bench.table("The test of effect on real screens", [_real(bench, p) for p in paths if bench.wants(p.name)])


def _simulated(bench: Bench, name: str) -> Figures:
    options, share, target = SIMULATED[name]
    trials = bench.seeded(grouping, max(int(SEEDS[bench.size] * share), 1), options=options)
    return {
        "screen": name,
        "seeds": len(trials),
        "adjusted Rand index": mean_and_error(trials["rand"]),
        "lowest": trials["rand"].min(),
        "target": target,
        "programs": mean_and_error(trials["programs"], 1),
        "active found": trials["power"].mean(),
        "false among calls": trials["false_calls"].mean(),
        "false among genes": trials["false_genes"].mean(),
    }


def _real(bench: Bench, path: Path) -> Figures:
    whole, splits = bench.trial(found, path=path), bench.seeded(null_split, SPLITS[bench.size], path=path)
    return {
        "screen": path.stem,
        "found": f"{whole['active']} of {whole['tested']}",
        "target": PUBLIC_SCREENS.get(path.name, ""),
        "programs": whole["programs"],
        "control splits with no program (target 95%)": how_many(splits["programs"] == 0),
    }


def grouping(seed: int, options: dict[str, Any]) -> Figures:
    """The programs, the active perturbations and their genes in one simulated screen."""
    screen = simulate_screen(seed, **options)
    with analysed(screen, "programs") as run:
        effects, programs, rand = run.effects, run.programs, rand_index(screen, run.program_of)
    truth = screen.uns["perturbations"]["program"]
    called = effects.perturbations.set_index("perturbation")["active"].reindex(truth.index)
    reached = closure(screen.uns["graph"]) | np.eye(len(screen.uns["graph"]), dtype=bool)
    # The last column, of no genes, is the inert perturbations'.
    moves = np.pad((screen.varm["loadings"] != 0) @ reached.T, ((0, 0), (0, 1)))
    true_genes = moves[
        screen.var_names.get_indexer(effects.genes["gene"]), truth[effects.genes["perturbation"]]
    ]
    return {
        "rand": rand,
        "programs": len(programs.names),
        "power": called[truth >= 0].mean(),
        "false_calls": called[truth < 0].sum() / max(called.sum(), 1),
        "false_genes": np.sum(~true_genes) / max(len(true_genes), 1),
    }


def found(path: Path) -> Figures:
    with analysed(path, "programs") as run:
        active = run.effects.perturbations["active"]
        return {"active": int(active.sum()), "tested": len(active), "programs": len(run.programs.names)}


def null_split(path: Path, seed: int) -> Figures:
    """Deal the control cells evenly to a control label and a dozen others."""
    controls, depth = control_cells(path)
    labels = np.array([CONTROL, *(f"L{number}" for number in range(NULL_LABELS))])
    dealt = labels[np.random.default_rng(seed).permutation(len(controls)) % len(labels)]
    screen = AnnData(controls.X, obs=controls.obs.assign(perturbation=dealt), var=controls.var)
    with analysed(screen, "programs", depth=depth) as run:
        return {"programs": len(run.programs.names)}
