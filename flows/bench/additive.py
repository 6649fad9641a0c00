"""Screens whose pairs add exactly, in each form of input, for the suites `pairs` and `interactions`."""

from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from crl_core.layout import CONTROL
from crlflow.data.simulated.screens import simulate_screen

SINGLES, PAIRS, GENES = 8, 24, 300
# Counts whose log rates add: each single shifts a program of its own.
COUNTS: dict[str, dict[str, Any]] = {
    "counts, 2,000 cells": {"n_cells": 2000, "n_controls": 4000, "responders": (1, 1), "strength": (1, 2)},
    "counts, 300 cells": {"n_cells": 300},
    "counts, 40 shallow cells": {"n_cells": 40, "depth": 500.0, "n_batches": 3},
    "counts, uneven guides": {"n_cells": 300, "n_guides": 3, "guide_strength": (0.7, 1.3), "knockdown": 0.8},
}
# The first of those as a summary, and log values that add, with singles that mix three programs.
SUMMARY, BARE, OVERLAPPING, BULK = "their summary", "their means alone", "overlapping means", "bulk samples"
APART = "counts, pairs in their own batch"
DESIGNS = (*COUNTS, APART, SUMMARY, BARE, OVERLAPPING, BULK)


def additive_screen(seed: int, design: str) -> tuple[AnnData, dict[str, Any]]:
    """The input of one of `DESIGNS`, and its settings."""
    if design in (OVERLAPPING, BULK):
        return _log_values(np.random.default_rng(seed), design == BULK), {"scale": "log"}
    options = (
        {"n_cells": 300, "n_controls": 500}
        if design == APART
        else COUNTS.get(design, next(iter(COUNTS.values())))
    )
    cells = simulate_screen(
        seed, intervention="shift", n_programs=SINGLES, n_pairs=PAIRS, n_genes=GENES, **options
    )
    if design == APART:
        labels = cells.obs["perturbation"].astype(str)
        is_later = labels.str.contains("+", regex=False) | (
            (labels == CONTROL) & (np.arange(len(labels)) % 5 == 0)
        )
        cells.obs["batch"] = np.where(is_later, "later", "first")
    if design in (*COUNTS, APART):
        return cells, {}
    counts = cells.to_df().astype(float)
    depth = counts.sum(axis=1)
    groups = np.log1p(counts.div(depth / depth.median(), axis=0)).groupby(
        cells.obs["perturbation"].astype(str)
    )
    summary = AnnData(groups.mean().to_numpy(), obs=_labels(groups.size().index.tolist()))
    if design == SUMMARY:
        summary.obs["n_cells"], summary.layers["variance"] = groups.size().to_numpy(), groups.var().to_numpy()
    return summary, {"scale": "log"}


def _log_values(rng: np.random.Generator, is_bulk: bool) -> AnnData:
    programs = rng.normal(0, 0.6, (3, GENES)) * (rng.random((3, GENES)) < 0.15)
    effects = {f"P{n}": rng.normal(0, 0.6, 3) @ programs for n in range(SINGLES)}
    pairs = rng.permutation(list(combinations(effects, 2)))[:PAIRS]
    effects |= {f"{a}+{b}": effects[a] + effects[b] for a, b in pairs} | {CONTROL: np.zeros(GENES)}
    means, sd = 4 + np.array(list(effects.values())), rng.lognormal(np.log(0.3), 0.3, GENES)
    if is_bulk:
        return AnnData(
            rng.normal(means.repeat(3, axis=0), sd / 3), obs=_labels(np.repeat(list(effects), 3).tolist())
        )
    cells = rng.integers(100, 1000, len(means))
    values, obs = (
        rng.normal(means, sd / np.sqrt(cells)[:, None]),
        _labels(list(effects)).assign(n_cells=cells),
    )
    return AnnData(values, obs=obs, layers={"variance": np.tile(sd**2, (len(means), 1))})


def _labels(names: list[str]) -> pd.DataFrame:
    return pd.DataFrame({"perturbation": names}).rename(index=str)
