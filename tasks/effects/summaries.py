"""A condition summary's rows as means, and their tests where it has variances and cell counts."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from crl_core.combinations.denoising import Singles, denoise, raw_singles
from crl_core.combinations.means import Means
from crl_core.effects.calling import EffectTests, GeneCalls
from crl_core.effects.summaries import compare_means, stand_out
from crl_core.layout import CONTROL
from crl_core.preprocessing.normalisation import dense
from crlflow.data.cache.store import Ref
from crlflow.data.screen.record import Screen
from crlflow.tasks.ingest import open_matrix


def read_means(inputs: tuple[Path, ...], ingest: Ref, screen: Screen, labels: Sequence[str]) -> Means:
    """The rows of `labels`. Cell counts are used only if each of these rows has one."""
    labelled = screen.cells.assign(row=np.arange(len(screen.cells))).query("condition != ''")
    rows = labelled.set_index("condition")["row"].loc[list(labels)].to_numpy()
    values = dense(open_matrix(ingest, inputs).take(rows)).astype(float)
    variances = ingest.matrix("variance").take(rows).astype(float) if screen.has_variance else None
    cells = screen.cells["n_cells"].to_numpy(float)[rows]
    return Means(values, variances, cells if (cells > 0).all() else None)


def read_singles(inputs: tuple[Path, ...], ingest: Ref, screen: Screen) -> tuple[Means, Singles]:
    """The means of the controls and the singles, and the singles' changes."""
    means = read_means(inputs, ingest, screen, [CONTROL, *screen.singles])
    return means, raw_singles(means, screen.own_genes(screen.singles))


def cell_counts(screen: Screen) -> dict[str, float]:
    """Each condition's number of cells; NaN where the summary does not say."""
    return dict(zip(screen.cells["condition"], screen.cells["n_cells"], strict=True))


def compare_rows(
    inputs: tuple[Path, ...], ingest: Ref, screen: Screen, fdr: float
) -> tuple[EffectTests, list[GeneCalls]]:
    """Without variances and cell counts there are no gene calls, and the q-values are NaN."""
    means, raw = read_singles(inputs, ingest, screen)
    singles, n, n_cells = denoise(raw), len(screen.singles), cell_counts(screen)
    if means.variances is not None and means.cells is not None:
        q_value, calls = compare_means(
            means.values, means.variances, means.cells, screen.scale != "continuous", fdr
        )
        active = q_value <= fdr
    else:
        q_value, calls = np.full(n, np.nan), []
        active = stand_out(means.values, raw.changes, raw.sizes(), singles.sizes(), fdr)
    return EffectTests(
        perturbations=screen.singles,
        n_cells=np.round([n_cells[name] for name in screen.singles]),
        effect=np.hypot(np.linalg.norm(singles.changes, axis=1), singles.own_change),
        q_value=q_value,
        active=active,
        redetection=np.ones(n),
        only_own=np.zeros(n, bool),
    ), calls
