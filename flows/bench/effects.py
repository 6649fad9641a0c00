"""The test of effect on real controls and perturbations, and the grouping on simulated screens."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from crl_core.graphs import closure
from crl_core.layout import CONTROL
from crlflow.bench.runner import Bench, mean_and_error
from crlflow.data.cache.store import Ref
from crlflow.data.screen.record import Screen
from crlflow.data.simulated.screens import PRESETS, simulate_screen
from crlflow.pipeline import compute
from crlflow.settings.job import Settings
from crlflow.tasks.effects import Effects
from crlflow.tasks.ingest import open_matrix
from crlflow.tasks.programs import Programs

# Seeds below this were used to develop the method.
FIRST_SEED = 1000
SEEDS = {"quick": 1, "default": 20, "full": 100}
SPLITS = {"quick": 5, "default": 100, "full": 1000}
NULL_LABELS = 12
# The fewest perturbations that the test should find in each public screen.
PUBLIC_SCREENS = {"papalexi2021.h5ad": 15, "schraivogel2020.h5ad": 12, "norman2019_singles.h5ad": 95}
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


def _simulated(bench: Bench, name: str) -> dict[str, Any]:
    options, share, target = SIMULATED[name]
    seeds = range(FIRST_SEED, FIRST_SEED + max(int(SEEDS[bench.size] * share), 1))
    trials = pd.DataFrame(bench.trials(grouping, [{"seed": seed, "options": options} for seed in seeds]))
    return {
        "screen": name,
        "seeds": len(seeds),
        "adjusted Rand index": mean_and_error(trials["rand"].tolist()),
        "lowest": trials["rand"].min(),
        "target": target,
        "programs": mean_and_error(trials["programs"].tolist(), 1),
        "active found": trials["power"].mean(),
        "false among calls": trials["false_calls"].mean(),
        "false among genes": trials["false_genes"].mean(),
    }


def _real(bench: Bench, path: Path) -> dict[str, Any]:
    (whole,) = bench.trials(found, [{"path": path}])
    seeds = range(FIRST_SEED, FIRST_SEED + SPLITS[bench.size])
    splits = bench.trials(null_split, [{"path": path, "seed": seed} for seed in seeds])
    return {
        "screen": path.stem,
        "found": f"{whole['active']} of {whole['tested']}",
        "target": PUBLIC_SCREENS.get(path.name, ""),
        "programs": whole["programs"],
        "control splits with no program (target 95%)": _clean(splits),
    }


def _clean(trials: list[dict[str, Any]]) -> str:
    return f"{sum(trial['programs'] == 0 for trial in trials)} of {len(trials)}"


def grouping(seed: int, options: dict[str, Any]) -> dict[str, Any]:
    """Score a simulated screen. Inert perturbations count as one group, and so do those given no program."""
    from sklearn.metrics import adjusted_rand_score

    screen = simulate_screen(seed, **options)
    with analysed(screen) as refs:
        effects, programs = refs["effects"].load(Effects), refs["programs"].load(Programs)
    truth = screen.uns["perturbations"]["program"]
    learned = programs.members.set_index("perturbation")["program"].reindex(truth.index).fillna("")
    called = effects.perturbations.set_index("perturbation")["active"].reindex(truth.index)
    reached = closure(screen.uns["graph"]) | np.eye(len(screen.uns["graph"]), dtype=bool)
    # The last column, of no genes, is the inert perturbations'.
    moves = np.pad((screen.varm["loadings"] != 0) @ reached.T, ((0, 0), (0, 1)))
    true_genes = moves[
        screen.var_names.get_indexer(effects.genes["gene"]), truth[effects.genes["perturbation"]]
    ]
    return {
        "rand": adjusted_rand_score(truth, learned),
        "programs": len(programs.names),
        "power": called[truth >= 0].mean(),
        "false_calls": called[truth < 0].sum() / max(called.sum(), 1),
        "false_genes": np.sum(~true_genes) / max(len(true_genes), 1),
    }


def found(path: Path) -> dict[str, Any]:
    with analysed(path) as refs:
        active = refs["effects"].load(Effects).perturbations["active"]
        n_programs = len(refs["programs"].load(Programs).names)
    return {"active": int(active.sum()), "tested": len(active), "programs": n_programs}


def null_split(path: Path, seed: int) -> dict[str, Any]:
    """Deal the control cells evenly to a control label and a dozen others."""
    controls = control_cells(path)
    labels = np.array([CONTROL, *(f"L{number}" for number in range(NULL_LABELS))])
    dealt = labels[np.random.default_rng(seed).permutation(len(controls)) % len(labels)]
    screen = AnnData(controls.X, obs=controls.obs.assign(perturbation=dealt), var=controls.var)
    with analysed(screen, depth="depth" if "depth" in screen.obs else None) as refs:
        return {"programs": len(refs["programs"].load(Programs).names)}


@lru_cache(maxsize=1)
def control_cells(path: Path) -> AnnData:
    """A screen's control cells, with their batches and depth."""
    with analysed(path, until="ingest") as refs:
        screen = refs["ingest"].load(Screen)
        rows = np.flatnonzero(screen.cells["condition"] == CONTROL)
        values = open_matrix(refs["ingest"], (path,)).take(rows)
    columns = ["batch"] * (screen.cells["batch"].nunique() > 1) + ["depth"] * screen.has_depth
    return AnnData(values, obs=screen.cells.iloc[rows][columns], var=pd.DataFrame(index=screen.genes))


@contextmanager
def analysed(source: AnnData | Path, until: str = "programs", **settings: Any) -> Iterator[dict[str, Ref]]:
    with tempfile.TemporaryDirectory() as folder:
        path = source if isinstance(source, Path) else Path(folder) / "screen.h5ad"
        if isinstance(source, AnnData):
            source.write_h5ad(path)
        yield compute(
            Settings(inputs=(path,), no_track=True, workers=1, cache=Path(folder), **settings), until
        )
