"""What the sampler has to tell the user, and the export for cell-eval."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from crl_core.arrays import Index, Matrix
from crl_core.combinations.forecasts import Forecast
from crl_core.combinations.latents import LARGEST_R_HAT, Latents
from crl_core.layout import CONTROL
from crl_core.preprocessing.normalisation import dense
from crl_core.wording import listed
from crlflow.data.results.model import Model
from crlflow.data.results.predictions import Rows, write_h5ad
from crlflow.tasks.combinations.cells import Cells
from crlflow.tasks.combinations.scorecard import COLUMNS

EXPORTS = ("cell-eval-predicted.h5ad", "cell-eval-measured.h5ad")
# Controls in the export, which is enough for its rank tests.
EXPORTED_CONTROLS = 2000


def sampler_table(labels: Sequence[str], latents: Sequence[Latents]) -> pd.DataFrame:
    """A row of diagnostics for each combination."""
    rows = [(each.acceptance, each.r_hat, each.effective_size, each.repaired) for each in latents]
    return pd.DataFrame(
        [(label, *row) for label, row in zip(labels, rows, strict=True)], columns=COLUMNS["sampler"]
    )


def sampler_warnings(table: pd.DataFrame) -> list[str]:
    """table: with the columns combination and repaired, and r_hat if cells were drawn."""
    warnings = []
    if repaired := table["combination"][table["repaired"].astype(bool)].tolist():
        warnings.append(
            f"The summed scores of {listed(repaired)} were no density, or their chains strayed. They were "
            "repaired with Gaussian or mixture scores, adding means and variances where those fail too."
        )
    if "r_hat" in table and (unsettled := table["combination"][table["r_hat"] > LARGEST_R_HAT].tolist()):
        warnings.append(
            f"The chains of {listed(unsettled)} did not converge (R-hat up to {table['r_hat'].max():.2f}), "
            "so their cells may be unrepresentative. Raise `steps` in the section [sampler] and run again."
        )
    return warnings


def export(
    folder: Path,
    model: Model,
    cells: Cells,
    found: Forecast,
    groups: dict[str, Index],
    controls: Index,
    rng: np.random.Generator,
) -> None:
    """Two files with the same genes, labels and numbers of cells. Both hold the same measured controls."""
    decoder, labels = model.decoder, list(groups)
    assert decoder is not None
    counts = [
        min(len(rows), len(latents.values))
        for rows, latents in zip(groups.values(), found.latents, strict=True)
    ]

    def rows(blocks: Iterator[Matrix]) -> Iterator[Rows]:
        control = dense(cells.take(controls[:EXPORTED_CONTROLS]))
        yield _labelled(CONTROL, control)
        for label, block in zip(labels, blocks, strict=True):
            yield _labelled(label, block)

    predicted = (
        decoder.draw_scaled(found.means[i], found.latents[i].values, n, rng) for i, n in enumerate(counts)
    )
    measured = (dense(cells.take(groups[label][:n])) for label, n in zip(labels, counts, strict=True))
    for name, blocks in zip(EXPORTS, (predicted, measured), strict=True):
        write_h5ad(folder / name, model.genes, rows(blocks), dict)


def _labelled(label: str, values: Matrix) -> Rows:
    """The second column is the one that cell-eval reads by default, with its word for the controls."""
    labels = {"perturbation": label, "target_gene": "non-targeting" if label == CONTROL else label}
    return Rows(pd.DataFrame(labels, index=range(len(values))), values)
