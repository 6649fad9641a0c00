"""GSCALE-I on screens, through the whole pipeline, beside LSCALE-I on the same cells and programs."""

import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import mannwhitneyu, spearmanr

from crl_core.metrics import mcc
from crlflow.bench.effects import FIRST_SEED
from crlflow.bench.runner import Bench, mean_and_error
from crlflow.bench.screens import INDUCED, INTERFERON, PAPALEXI
from crlflow.data.cache.store import Ref
from crlflow.data.screen.record import CONTROL, Screen
from crlflow.data.simulated.screens import simulate_screen
from crlflow.pipeline import compute
from crlflow.settings.job import Settings
from crlflow.tasks.fit import Fitted
from crlflow.tasks.fit.gscale import TWO
from crlflow.tasks.graph import Graph
from crlflow.tasks.preprocess import Prepared
from crlflow.tasks.programs import Programs

METHODS = {"lscale": "LSCALE-I", "gscale": "GSCALE-I"}
SEEDS = {"quick": 0, "default": 3, "full": 10}
TWO_EACH = {"n_active": 10, "n_cells": 500, "strength": (0.7, 1.5)}
SCREENS: dict[str, dict[str, Any]] = {
    "screen, one perturbation a program": {},
    "screen, two perturbations a program": TWO_EACH,
    "screen, two pure shifts a program": TWO_EACH | {"intervention": "shift"},
}
LEADING_GENES = 50


@dataclass(frozen=True)
class _Run:
    refs: dict[str, Ref]
    latents: np.ndarray
    seconds: float


def run(bench: Bench) -> None:
    """The rows of the suite `gscale` that are about screens."""
    seeds = range(FIRST_SEED, FIRST_SEED + SEEDS[bench.size])
    rows = [_row(bench, name, seeds) for name in SCREENS if seeds and bench.wants(name)]
    bench.table("GSCALE-I on simulated screens", rows)
    if not bench.wants("Papalexi"):
        return
    if bench.path is None:
        bench.note(f"For the row on a real screen, give a folder that holds {PAPALEXI}.")
        return
    (figures,) = bench.trials(interferon, [{"path": bench.path / PAPALEXI, "device": bench.device}])
    bench.table("The interferon-gamma latent of Papalexi et al.", figures["methods"])
    bench.table("Agreement of the two latents", [figures["agreement"]])


def _row(bench: Bench, name: str, seeds: range) -> dict[str, Any]:
    cases = [{"seed": seed, "options": SCREENS[name], "device": bench.device} for seed in seeds]
    trials = pd.DataFrame(bench.trials(simulated, cases))
    scores = {f"MCC, {title}": mean_and_error(trials[method].tolist()) for method, title in METHODS.items()}
    return {"data": name, "seeds": len(seeds), **scores, "edges called": int(trials["edges"].sum())}


def simulated(seed: int, options: dict[str, Any], device: str) -> dict[str, Any]:
    screen = simulate_screen(seed, **options)
    with tempfile.TemporaryDirectory() as folder:
        screen.write_h5ad(path := Path(folder, "screen.h5ad"))
        runs = dict(_both(path, Path(folder), device=device, intervention="hard"))
        edges = len(runs["gscale"].refs["graph"].load(Graph).edges)
    return {method: mcc(screen.obsm["latents"], found.latents) for method, found in runs.items()} | {
        "edges": edges
    }


def interferon(path: Path, device: str) -> dict[str, Any]:
    """The latent of the program that holds the receptor's knockout, by both methods."""
    with tempfile.TemporaryDirectory() as folder:
        runs = dict(_both(path, Path(folder), device=device))
        refs = runs["gscale"].refs
        programs, condition = refs["programs"].load(Programs), refs["preprocess"].load(Prepared).condition
        screen, prepared = refs["ingest"].load(Screen), refs["preprocess"].load(Prepared)
        counts, fitted = refs["preprocess"].matrix("values").read(slice(None)), refs["fit"].load(Fitted)
    name = programs.members.set_index("perturbation")["program"][INTERFERON[0]]
    controls, hit, used = condition == CONTROL, np.isin(condition, INTERFERON), condition != ""
    latent = {method: found.latents[:, programs.names.index(name)] for method, found in runs.items()}
    # Both methods report the responder model's loadings, so the genes are ranked by correlation instead.
    genes = pd.DataFrame(
        np.log1p(counts[used] / prepared.size[used, None]), columns=np.array(screen.genes)[prepared.genes]
    )
    ranks = {
        method: genes.corrwith(pd.Series(z[used])).abs().rank(ascending=False) for method, z in latent.items()
    }
    methods = [
        {
            "method": title,
            "program": name,
            "knockouts against controls, AUC": mannwhitneyu(
                latent[method][hit], latent[method][controls]
            ).statistic
            / (hit.sum() * controls.sum()),
            f"ranks of {' and '.join(INDUCED)}": ", ".join(f"{ranks[method][gene]:.0f}" for gene in INDUCED),
            "seconds for fit and graph": round(runs[method].seconds),
        }
        for method, title in METHODS.items()
    ]
    pair = np.array(list(latent.values()))
    shared = (ranks["lscale"] <= LEADING_GENES) & (ranks["gscale"] <= LEADING_GENES)
    others = [
        np.corrcoef([found.latents[used, node] for found in runs.values()])[0, 1]
        for node, other in enumerate(programs.names)
        if other != name
    ]
    standing = fitted.exhibits[0].table
    assert standing is not None
    agreement = {
        "correlation, all cells": np.corrcoef(pair[:, used])[0, 1],
        "rank correlation": spearmanr(*pair[:, used]).statistic,
        "correlation, controls": np.corrcoef(pair[:, controls])[0, 1],
        f"of the {LEADING_GENES} leading genes, shared": int(shared.sum()),
        "correlation of the other programs": f"{min(others):.2f} to {max(others):.2f}",
        "programs with two interventions that differ": f"{(standing['has'] == TWO).sum()} of {len(standing)}",
    }
    return {"methods": methods, "agreement": agreement}


def _both(path: Path, cache: Path, **options: Any) -> Iterator[tuple[str, _Run]]:
    """Each method's stages up to the graph. They share those before the fit, which are not timed."""
    for method in METHODS:
        options["method"] = method
        settings = Settings(inputs=(path,), no_track=True, workers=1, cache=cache, **options)
        compute(settings, "factors")
        start = time.process_time()
        refs = compute(settings, "graph")
        yield method, _Run(refs, refs["fit"].matrix("latents").read(slice(None)), time.process_time() - start)
