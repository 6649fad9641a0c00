"""The demo's screen, and how much of its planted truth a result recovered."""

from pathlib import Path

import anndata

from crlflow.api.analysis import check_out
from crlflow.api.result import Result
from crlflow.api.simulation import simulate
from crlflow.bench.truth import recovery
from crlflow.data.results.ownership import Target
from crlflow.data.results.writers import write_h5ad
from crlflow.settings.job import Settings


def write_screen(settings: Settings) -> None:
    """The screen is replaced only if its results may be too."""
    check_out(settings)
    with Target(settings.inputs[0], "the demo's cells", overwrite=settings.overwrite).writing() as draft:
        write_h5ad(simulate("screen-demo", seed=settings.seed), draft)


def score(screen: Path, results: Path) -> list[str]:
    """Compare the results with the truth, which only this function reads."""
    truth, result = anndata.read_h5ad(screen), Result(results)
    names, kept = list(result.programs.columns[1:]), (result.cells.obs["crl_condition"] != "").to_numpy()
    match, figures = recovery(truth[kept], result.cells.obsm["X_crl"][kept], names, result.edges)
    planted = truth.uns["perturbations"]["program"]
    found = result.perturbations.set_index("perturbation")["program"].reindex(planted.index)
    active, grouped = planted >= 0, (found.map(match) == planted).sum()
    right = figures["called"] - figures["false"]
    return [
        "",
        "Against the planted truth:",
        f"  programs       {len(names)} found, {len(truth.uns['graph'])} planted",
        f"  grouping       {grouped} of {active.sum()} active perturbations in the right program; "
        f"{found[~active].notna().sum()} of {(~active).sum()} inert ones given one",
        f"  latent values  mean correlation (MCC) {figures['mcc']:.3f}",
        f"  edges          {right} of {figures['true']} planted edges found; {figures['false']} false",
    ]
