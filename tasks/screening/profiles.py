"""The signatures of the active perturbations, their resamples, and whether their guides agree."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from crl_core import progress
from crl_core.arrays import Index, Matrix, Stack
from crl_core.effects.components import fit_baseline, hotelling
from crl_core.programs.checks import guide_conflict
from crl_core.programs.signatures import (
    Signatures,
    changes_beside,
    resampled_means,
    variance_direction,
    whitener,
)
from crlflow.data.cache.store import Ref
from crlflow.data.vocabulary import MIN_CELLS, Screen
from crlflow.tasks.preprocess import Prepared
from crlflow.tasks.screening.component_tests import control_cells

# Stabilities are then good to about 0.05.
RESAMPLES = 40
# A shift has a direction worth comparing when chance would give one as long this rarely.
MEASURABLE_P = 1e-3


@dataclass(frozen=True)
class Profiles:
    signatures: Signatures
    resampled: Stack  # (resamples, perturbations, d)
    guide_checks: list[tuple[str, str, str]]

    def resamples(self) -> Iterator[Signatures]:
        """A resample carries the sample's noise as well as its own, so twice as much is taken out."""
        first = self.signatures
        for shift in self.resampled:
            yield replace(first, shift=shift, noise=2 * first.noise, shared=np.sqrt(2) * first.shared)


def profile(preprocess: Ref, screen: Screen, prepared: Prepared, active: Index, seed: int) -> Profiles:
    """Measure the singles numbered in `active`, each without its own gene, which no two of them share."""
    rng, matrix, design = np.random.default_rng(seed), preprocess.matrix("components"), prepared.design
    controls = control_cells(prepared, rng)
    reference = matrix.take(controls)
    whiten = whitener(reference)
    baseline = fit_baseline(reference @ whiten, design.rows(controls))
    guides = screen.cells["guide"].to_numpy(object)

    n, d = len(active), len(whiten)
    shift, noise, measurable = np.zeros((n, d)), np.zeros(n), np.zeros(n, bool)
    shared, resampled = np.zeros((n, design.basis.shape[1])), np.zeros((RESAMPLES, n, d), np.float32)
    checks = []
    for row, (single, cells, components) in enumerate(prepared.by_single(matrix, active.tolist())):
        regressors, inflated = design.rows(cells), prepared.variation.typical[single]
        x = (components - np.outer(prepared.own_surprise[cells], prepared.own_loadings[single])) @ whiten
        mean = baseline.residuals(x, regressors).mean(axis=0)
        # Units widen the error of the mean, which for the test is the same as a shorter mean.
        shortened = x - mean * (1 - 1 / np.sqrt(inflated))
        measurable[row] = hotelling(baseline, shortened, regressors, pooled=False).p_value < MEASURABLE_P
        if measurable[row] and screen.scale == "continuous":
            measurable[row] = not changes_beside(x, len(controls))
        if measurable[row]:
            shift[row], noise[row] = x.mean(axis=0), inflated * x.var(axis=0, ddof=1).sum() / len(x)
            shared[row] = np.sqrt(inflated) * regressors.mean(axis=0)
            resampled[:, row] = shift[row] + np.sqrt(inflated) * resampled_means(
                rng, x - shift[row], RESAMPLES
            )
        else:
            shift[row] = resampled[:, row] = variance_direction(x)
        if detail := _guides_disagree(components @ whiten, guides[cells], regressors):
            checks.append((prepared.singles[single], "guides disagree", detail))
        progress.report("perturbations profiled", row + 1, n)
    # Resampling the controls moves all shifts together, through the error of the control fit.
    resampled += shared @ rng.standard_normal((RESAMPLES, shared.shape[1], d))
    return Profiles(Signatures(shift, noise, shared, measurable), resampled, checks)


def _guides_disagree(cells: Matrix, guide: np.ndarray, regressors: Matrix) -> str:
    counts = pd.Series(guide).value_counts()
    names = sorted(name for name, count in counts.items() if name and count >= MIN_CELLS)
    if len(names) < 2:
        return ""
    conflict = guide_conflict([cells[guide == name] for name in names], np.sum(regressors.mean(axis=0) ** 2))
    if conflict is None:
        return ""
    return (
        f"Guide {names[conflict.weakest]} repeats {max(conflict.share, 0):.0%} of the effect of guide "
        f"{names[conflict.strongest]}. One may have failed, or the other may hit something else."
    )
