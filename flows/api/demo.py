"""The demo's screen, and how much of its planted truth a result recovered."""

from pathlib import Path

import anndata
import numpy as np

from crl_core.metrics import match_latents
from crlflow.api.analysis import check_out
from crlflow.api.result import Result
from crlflow.api.simulation import simulate
from crlflow.data.results.outputs import write_h5ad
from crlflow.data.results.ownership import Target
from crlflow.settings.job import Settings


def write_screen(settings: Settings) -> None:
    """The screen is replaced only if its results may be too."""
    check_out(settings)
    with Target(settings.inputs[0], "the demo's cells", overwrite=settings.overwrite).writing() as draft:
        write_h5ad(simulate("screen-demo", seed=settings.seed), draft)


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
