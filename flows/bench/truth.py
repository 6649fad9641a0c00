"""Programs and edges against a truth: that planted in a simulation, and what is known of public screens."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from crl_core.arrays import Matrix
from crl_core.benchmarks.measures import edge_figures
from crl_core.graphs import closure
from crl_core.metrics import match_latents

PAPALEXI = "papalexi2021.h5ad"
# The fewest perturbations that the test of effect should find in each public screen.
PUBLIC_SCREENS = {PAPALEXI: 15, "schraivogel2020.h5ad": 12, "norman2019_singles.h5ad": 95}
# The receptor of interferon gamma and its kinase, and two genes that it is known to induce.
INTERFERON, INDUCED = ["IFNGR1", "IFNGR2", "JAK2"], ["STAT1", "PSMB9"]


def recovery(
    screen: AnnData, latents: Matrix, names: list[str], edges: pd.DataFrame, direct: bool = True
) -> tuple[dict[str, int], dict[str, Any]]:
    """The planted program that each of `names` matches, and the figures of the latents and the called edges.

    The truth is the planted edges if `direct`, else the planted ancestors.
    """
    n = len(screen.uns["graph"])
    planted, found, correlations = match_latents(screen.obsm["latents"], latents)
    match = {names[column]: int(program) for program, column in zip(planted, found, strict=True)}
    # A program without a partner is a further node, which has no true edge.
    node = {name: n + number for number, name in enumerate(names)} | match
    truth = np.pad(screen.uns["graph"].astype(bool), (0, len(names)))
    truth, called = truth if direct else closure(truth), np.zeros_like(truth)
    for source, target in zip(edges["source"], edges["target"], strict=True):
        called[node[source], node[target]] = True
    figures = {"mcc": float(correlations.sum() / n), "implied": int((closure(called) & truth).sum())}
    return match, figures | edge_figures(truth, called)


def rand_index(screen: AnnData, program_of: pd.Series) -> float:
    """The adjusted Rand index. Inert perturbations count as one group, and so do those given no program."""
    from sklearn.metrics import adjusted_rand_score

    planted = screen.uns["perturbations"]["program"]
    return adjusted_rand_score(planted, program_of.reindex(planted.index).fillna(""))


def induced_ranks(ranks: pd.Series) -> dict[str, str]:
    """A table's column on where the genes that interferon induces stand among all."""
    return {f"ranks of {' and '.join(INDUCED)}": ", ".join(f"{ranks[gene]:.0f}" for gene in INDUCED)}
