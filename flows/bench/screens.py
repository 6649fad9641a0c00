"""Programs and edges through the real stages: simulated counts, thinned real controls and real data."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from crl_core.arrays import Mask
from crl_core.graphs import closure
from crl_core.metrics import match_latents, mcc, shd
from crlflow.bench.effects import FIRST_SEED, PUBLIC_SCREENS, analysed, control_cells
from crlflow.bench.runner import Bench, mean_and_error
from crlflow.data.cache.store import Ref
from crlflow.data.simulated.screens import PRESETS, simulate_screen, thin_controls
from crlflow.data.vocabulary import Screen
from crlflow.tasks.fit import Fitted
from crlflow.tasks.graph import Graph
from crlflow.tasks.programs import Programs

SEEDS = {"quick": 1, "default": 20, "full": 100}
# Each row: the screen's options, whether its groups are given, and the target.
HARD: dict[str, tuple[dict[str, Any], bool, str]] = {
    "reference, 1,000 cells, groups given": ({}, True, "MCC 0.97, SHD 0.5"),
    "reference, 1,000 cells, groups learned": ({}, False, "MCC 0.97, SHD 0.5"),
    "reference, 200 cells, groups given": ({"n_cells": 200}, True, "MCC 0.97, SHD 0.5"),
    "reference, 200 cells, groups learned": ({"n_cells": 200}, False, "MCC 0.97, SHD 0.5"),
    "60 perturbations on 8 programs": (PRESETS["many"], False, "Rand 0.9, SHD 2"),
}
SOFT: dict[str, tuple[dict[str, Any], str]] = {
    "soft, 1,000 cells": ({"intervention": "soft"}, "rate 0.01, power 0.8"),
    "soft, 200 cells": ({"intervention": "soft", "n_cells": 200}, "rate 0.01"),
}
SHIFTS: dict[str, dict[str, Any]] = {
    "shifts": {"intervention": "shift"},
    "shifts, 10% ambient RNA": {"intervention": "shift", "ambient": 0.1},
}
PAPALEXI, TUNNEL, TUNNEL_TRUTH = "papalexi2021.h5ad", "light_tunnel.csv", "light_tunnel_truth.csv"
# The receptor of interferon gamma and its kinase, and two genes that it is known to induce.
INTERFERON, INDUCED = ["IFNGR1", "IFNGR2", "JAK2"], ["STAT1", "PSMB9"]


def run(bench: Bench) -> None:
    seeds = range(FIRST_SEED, FIRST_SEED + SEEDS[bench.size])
    bench.table("Hard interventions", [_hard(bench, name, seeds) for name in HARD if bench.wants(name)])
    bench.table("Soft interventions", [_soft(bench, name, seeds) for name in SOFT if bench.wants(name)])
    bench.table("Pure shifts, where no edge is identified", list(_shifts(bench, seeds)))
    if bench.path is None:
        files = ", ".join([*PUBLIC_SCREENS, TUNNEL, TUNNEL_TRUTH])
        bench.note(f"For the rows on real data, give a folder that holds {files}.")
        return
    if bench.wants("Papalexi by replicate"):
        (figures,) = bench.trials(replicates, [{"path": bench.path / PAPALEXI}])
        bench.table("Papalexi by replicate", figures["rows"])
    if bench.wants("light tunnel"):
        rows = bench.trials(tunnel, [{"path": bench.path / TUNNEL, "truth": bench.path / TUNNEL_TRUTH}])
        bench.table("The light tunnel", [row | {"target": "MCC 0.77, no edge"} for row in rows])


def _simulations(bench: Bench, seeds: range, **case: Any) -> pd.DataFrame:
    return pd.DataFrame(bench.trials(simulated, [{"seed": seed, **case} for seed in seeds]))


def _hard(bench: Bench, name: str, seeds: range) -> dict[str, Any]:
    options, given, target = HARD[name]
    trials = _simulations(bench, seeds, options=options, given=given, intervention="hard")
    return {
        "screen": name,
        "seeds": len(seeds),
        "MCC": mean_and_error(trials["mcc"].tolist()),
        "SHD": mean_and_error(trials["shd"].tolist(), 2),
        "false edges": f"{trials['false'].sum()} of {trials['called'].sum()}",
        "adjusted Rand": mean_and_error(trials["rand"].tolist()),
        "responder fraction, mean error": trials["fraction_error"].mean(),
        "target": target,
    }


def _soft(bench: Bench, name: str, seeds: range) -> dict[str, Any]:
    trials = _simulations(bench, seeds, options=SOFT[name][0], given=False, intervention="soft")
    return {
        "screen": name,
        "seeds": len(seeds),
        "false-discovery rate": (trials["false"] / trials["called"].clip(lower=1)).mean(),
        "false edges": f"{trials['false'].sum()} of {trials['called'].sum()}",
        "power": (trials["called"] - trials["false"]).sum() / max(trials["true"].sum(), 1),
        "power with implied ancestors": trials["implied"].sum() / max(trials["true"].sum(), 1),
        "MCC": mean_and_error(trials["mcc"].tolist()),
        "target": SOFT[name][1],
    }


def _shifts(bench: Bench, seeds: range) -> Iterator[dict[str, Any]]:
    def row(name: str, trials: pd.DataFrame) -> dict[str, Any]:
        return {
            "screen": name,
            "programs found, of 5": trials["programs"].mean(),
            "runs with an edge": f"{(trials['called'] > 0).sum()} of {len(trials)}",
            "before the stability checks": f"{(trials['suggested'] > 0).sum()} of {len(trials)}",
            "target": "1 of 20",
        }

    for name, options in SHIFTS.items():
        if bench.wants(name):
            yield row(name, _simulations(bench, seeds, options=options, given=False, intervention="soft"))
    for file in PUBLIC_SCREENS:
        if bench.path and bench.wants(name := f"thinned controls of {Path(file).stem}"):
            cases = [{"path": bench.path / file, "seed": seed} for seed in seeds]
            yield row(name, pd.DataFrame(bench.trials(thinned, cases)))


@contextmanager
def graphed(
    source: AnnData | Path, groups: Mapping[str, Any] | None = None, **settings: Any
) -> Iterator[dict[str, Ref]]:
    """The stages up to the graph; with `groups`, from perturbation to program, in place of learned ones."""
    with tempfile.TemporaryDirectory() as folder:
        if groups is not None:
            settings["groups"] = Path(folder) / "groups.csv"
            pd.Series(groups, name="program").rename_axis("perturbation").to_csv(settings["groups"])
        with analysed(source, until="graph", **settings) as refs:
            yield refs


def _counts(refs: dict[str, Ref]) -> dict[str, int]:
    graph = refs["graph"].load(Graph)
    return {
        "programs": len(refs["programs"].load(Programs).names),
        "called": len(graph.edges),
        "suggested": len(graph.edges) + len(graph.rejected),
    }


def _matched_graphs(
    screen: AnnData, latents: np.ndarray, names: list[str], edges: pd.DataFrame
) -> tuple[Mask, Mask]:
    """The true and the called graph on the same nodes; a program without a partner is a further node."""
    n = len(screen.uns["graph"])
    truth, found, _ = match_latents(screen.obsm["latents"], latents)
    node = dict(zip(names, range(n, n + len(names)), strict=True))
    node |= {names[column]: true for true, column in zip(truth, found, strict=True)}
    called = np.zeros((n + len(names),) * 2, bool)
    for source, target in zip(edges["source"], edges["target"], strict=True):
        called[node[source], node[target]] = True
    return np.pad(screen.uns["graph"], (0, len(names))), called


def simulated(seed: int, options: dict[str, Any], given: bool, intervention: str) -> dict[str, Any]:
    """Score one screen: against its direct edges if told that they are hard, else against its ancestors."""
    from sklearn.metrics import adjusted_rand_score

    screen = simulate_screen(seed, **options)
    plan = screen.uns["perturbations"]
    groups = {name: f"program {i}" for name, i in plan["program"].items() if i >= 0} if given else None
    with graphed(screen, groups, intervention=intervention) as refs:
        programs, fitted = refs["programs"].load(Programs), refs["fit"].load(Fitted)
        edges, counts = refs["graph"].load(Graph).edges, _counts(refs)
        latents = refs["fit"].matrix("latents").read(slice(None))
    truth, called = _matched_graphs(screen, latents, programs.names, edges)
    truth = truth if intervention == "hard" else closure(truth)
    learned = programs.members.set_index("perturbation")["program"].reindex(plan.index).fillna("")
    return counts | {
        "mcc": mcc(screen.obsm["latents"], latents),
        "shd": shd(truth, called),
        "true": int(truth.sum()),
        "false": int((called & ~truth).sum()),
        "implied": int((closure(called) & truth).sum()),
        "rand": adjusted_rand_score(plan["program"], learned),
        "fraction_error": (pd.Series(fitted.responder_fraction) - plan["responder_fraction"]).abs().mean(),
    }


def thinned(path: Path, seed: int) -> dict[str, Any]:
    screen = thin_controls(control_cells(path), seed)
    with graphed(screen, depth="depth" if "depth" in screen.obs else None) as refs:
        return _counts(refs)


def tunnel(path: Path, truth: Path) -> dict[str, Any]:
    with graphed(path, scale="continuous") as refs:
        latents, counts = refs["fit"].matrix("latents").read(slice(None)), _counts(refs)
    return {
        "MCC": mcc(pd.read_csv(truth).to_numpy(), latents),
        "programs": counts["programs"],
        "edges": counts["called"],
    }


def _interferon(refs: dict[str, Ref]) -> dict[str, Any]:
    """Whether the pathway's three knockouts share a program, and where its known targets rank in it."""
    members, fitted = refs["programs"].load(Programs).members, refs["fit"].load(Fitted)
    homes = members.set_index("perturbation")["program"].reindex(INTERFERON)
    if homes.isna().any() or homes.nunique() > 1:
        return {"interferon-gamma program": "not found"}
    rank = fitted.loadings.set_index("gene")[homes.iloc[0]].abs().rank(ascending=False)
    fractions = [fitted.responder_fraction[name] for name in INTERFERON]
    return {
        "interferon-gamma program": homes.iloc[0],
        f"ranks of {' and '.join(INDUCED)}": ", ".join(f"{rank[gene]:.0f}" for gene in INDUCED),
        "responders": f"{min(fractions):.0%} to {max(fractions):.0%}",
    }


def _signed_edges(refs: dict[str, Ref], pooled: pd.DataFrame) -> dict[tuple[str, str], float]:
    """Significant edges, stable or not, with each program turned the way of its pooled loadings."""
    graph, loadings = refs["graph"].load(Graph), refs["fit"].load(Fitted).loadings.set_index("gene")
    turn = np.sign((loadings * pooled).sum())
    edges = [*graph.edges.itertuples(), *graph.rejected.itertuples()]
    return {(e.source, e.target): np.sign(e.weight) * turn[e.source] * turn[e.target] for e in edges}


def replicates(path: Path) -> dict[str, Any]:
    """Fit the pooled screen, then each replicate: on its own, and again with the pooled programs."""
    with graphed(path) as refs:
        screen, members = refs["ingest"].load(Screen), refs["programs"].load(Programs).members
        edges, loadings = refs["graph"].load(Graph).edges, refs["fit"].load(Fitted).loadings.set_index("gene")
        rows = [{"cells": "pooled", **_interferon(refs), **_counts(refs)}]
    pooled = {(edge.source, edge.target): np.sign(edge.weight) for edge in edges.itertuples()}
    for replicate in sorted(screen.obs["bio_rep"].unique()):
        where = (f"bio_rep={replicate}",)
        with graphed(path, where=where) as refs:
            rows.append({"cells": replicate, **_interferon(refs), **_counts(refs)})
        with graphed(
            path, dict(zip(members["perturbation"], members["program"], strict=True)), where=where
        ) as refs:
            again = _signed_edges(refs, loadings)
        replicated = sum(again.get(e) == sign for e, sign in pooled.items())
        rows[-1] |= {
            "pooled edges replicated": f"{replicated} of {len(pooled)}",
            "reversed or of other sign (target 0)": sum(
                e[::-1] in again or again.get(e) == -sign for e, sign in pooled.items()
            ),
        }
    return {"rows": rows}
