"""The demo's screen, and how much of its planted truth a result recovered."""

from pathlib import Path

import anndata
import h5py
import numpy as np

from crl_core.errors import InputError
from crl_core.metrics import match_latents
from crlflow.data.outputs import write_h5ad
from crlflow.result import Result
from crlflow.simulation import simulate


def write_screen(path: Path, seed: int) -> None:
    if path.exists() and not _is_simulated(path):
        raise InputError(f"The demo would replace {path}, which it did not write. Choose another --out.")
    write_h5ad(simulate("screen-demo", seed=seed), path)


def recovery(screen: Path, results: Path) -> list[str]:
    """Compare the results with the truth, which only this function reads."""
    truth, result = anndata.read_h5ad(screen), Result(results)
    planted = truth.uns["perturbations"]["program"]
    found = result.perturbations.set_index("perturbation")["program"].reindex(planted.index)
    names, graph = list(result.programs.columns[1:]), truth.uns["graph"].astype(bool)

    kept = (result.cells.obs["crl_condition"] != "").to_numpy()
    rows, columns, correlations = match_latents(truth.obsm["latents"][kept], result.cells.obsm["X_crl"][kept])
    match = {names[column]: row for row, column in zip(rows, columns, strict=True)}

    active = planted >= 0
    grouped = (found.map(match) == planted).sum()
    called = {(match.get(edge.source), match.get(edge.target)) for edge in result.edges.itertuples()}
    right = len(called & set(zip(*np.nonzero(graph), strict=True)))
    return [
        "",
        "Against the planted truth:",
        f"  programs       {len(names)} found, {len(graph)} planted",
        f"  grouping       {grouped} of {active.sum()} active perturbations in the right program; "
        f"{found[~active].notna().sum()} of {(~active).sum()} inert ones given one",
        f"  latent values  mean correlation (MCC) {correlations.sum() / len(graph):.3f}",
        f"  edges          {right} of {graph.sum()} planted edges found; {len(result.edges) - right} false",
    ]


def _is_simulated(path: Path) -> bool:
    if not h5py.is_hdf5(path):
        return False
    with h5py.File(path) as file:
        return "uns/simulation" in file
