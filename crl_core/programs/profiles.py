"""The signatures of the active perturbations and their resamples, from cells or from a summary."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import chdtri

from crl_core import progress
from crl_core.arrays import Mask, Matrix, Vector
from crl_core.blocks import Store
from crl_core.effects.calling import EffectTests
from crl_core.effects.cells import control_cells
from crl_core.effects.components import fit_baseline, hotelling, variance_direction, whitening
from crl_core.linalg import spreads_across
from crl_core.preprocessing.preparation import Preparation
from crl_core.programs.checks import guide_conflict
from crl_core.programs.clustering import SAME_PROGRAM, are_clear
from crl_core.programs.signatures import Signatures

# Resamples of the cells, with which stabilities are good to about 0.05, and of a summary's genes.
CELL_RESAMPLES, GENE_RESAMPLES = 40, 20
# A shift of measurements has a direction worth comparing when chance would give one as long this rarely.
MEASURABLE_P = 1e-3
# Below this q-value a perturbation is not among the false calls. Above this p-value its shift is not why.
SURE_Q, UNSHIFTED_P = 1e-6, 0.05
# The most programs in one causal model, which is also about the most that a person can follow in a drawing.
MOST_MODELLED = 20
# An unreplicated row also holds what is peculiar to its strain or culture, which nothing measures. At least
# this share of its squared change must be its program's.
COMMON_UNREPLICATED = 0.5
# Measurements have no counting noise to bend them, so shifts at one node are parallel up to sampling error.
SAME_NODE = 0.95
# With more rows and genes than this, a summary is compared in so many random directions. That moves a cosine
# by 0.03.
SKETCH = 1000


@dataclass(frozen=True)
class Profiles:
    """All that grouping needs. The arrays have an entry for each of the active `perturbations`."""

    perturbations: list[str]
    signatures: Signatures
    resamples: Callable[[Matrix], Iterator[Signatures]]  # each without some axes
    n_resamples: int
    strength: Vector  # the shift without its own gene, in standard deviations of the controls
    redetection: Vector
    only_own: Mask  # nothing but its own gene is seen to move
    sure: Mask  # it acts on its own gene, which the signature leaves out, or in another way than a shift
    downstream: Mask  # it changes its own gene, and so does another
    tested: int  # the perturbations among which these are the active ones
    threshold: float = SAME_PROGRAM
    common: float = 1.0  # see `Clustering`
    measurements: bool = False
    most: int = MOST_MODELLED
    whiten: Matrix | None = None  # from the components to the signatures
    guide_conflicts: dict[str, str] = field(default_factory=dict)  # perturbation -> a sentence


def profile_cells(
    prepared: Preparation,
    store: Store,
    tests: EffectTests,
    continuous: bool,
    seed: int,
    guide: np.ndarray | None = None,
) -> Profiles:
    """Measure each active single without its own gene, which no two of them share.

    store: the matrices of `prepared`. guide: each cell's or entry's, by name, to check that siblings agree.
    """
    prepared, store = prepared.compared(store)
    tests = tests.among(prepared.layout.singles)
    rng, matrix, design = np.random.default_rng(seed), store.matrix("components"), prepared.design
    active, controls = np.flatnonzero(tests.active), control_cells(prepared.layout, rng)
    reference = matrix.take(controls)
    whiten = whitening(reference)
    baseline = fit_baseline(reference @ whiten, design.rows(controls))

    inflation = prepared.variation.typical
    if prepared.joint:
        inflation = inflation * np.maximum(prepared.joint.overstatement(prepared.layout), 1)
    n, d = len(active), whiten.shape[1]
    shift, noise, measurable = np.zeros((n, d)), np.zeros(n), np.ones(n, bool)
    shared, resampled = np.zeros((n, design.basis.shape[1])), np.zeros((CELL_RESAMPLES, n, d), np.float32)
    surprise, conflicts = store.matrix("own_surprise").read(slice(None)), {}
    for row, (single, cells, components) in enumerate(prepared.by_single(matrix, active.tolist())):
        regressors, inflated = design.rows(cells), inflation[single]
        x = (components - surprise[cells] * prepared.own_loadings[single]) @ whiten
        if continuous:
            mean = baseline.residuals(x, regressors).mean(axis=0)
            # Units widen the error of the mean, which for the test is the same as a shorter mean.
            shortened = x - mean * (1 - 1 / np.sqrt(inflated))
            # Under a nonlinear mechanism a parent's variance can move just its child's mean, and the shift
            # then points at the wrong node.
            is_shifted = hotelling(baseline, shortened, regressors, pooled=False).p_value < MEASURABLE_P
            measurable[row] = is_shifted and not spreads_across(x, x.mean(axis=0), len(controls))
        if measurable[row]:
            shift[row], noise[row] = x.mean(axis=0), inflated * x.var(axis=0, ddof=1).sum() / len(x)
            shared[row] = np.sqrt(inflated) * regressors.mean(axis=0)
            draws = [np.bincount(rng.integers(len(x), size=len(x)), minlength=len(x)) for _ in resampled]
            errors = np.array(draws) @ (x - shift[row]) / len(x)
            resampled[:, row] = shift[row] + np.sqrt(inflated) * errors
        else:
            shift[row] = resampled[:, row] = variance_direction(x)
        of_fit = np.sum(regressors.mean(axis=0) ** 2)
        if guide is not None and (conflict := guide_conflict(components @ whiten, guide[cells], of_fit)):
            conflicts[tests.perturbations[single]] = conflict
        progress.report("perturbations profiled", row + 1, n)
    # Resampling the controls moves all shifts together, through the error of the control fit.
    for again in resampled:
        again += shared @ rng.standard_normal((shared.shape[1], d))
    signatures = Signatures(shift, noise, shared, measurable)
    only_own = tests.only_own[active] & ~are_clear(signatures, len(tests.active))
    unshifted = signatures.surplus < (chdtri(d, UNSHIFTED_P) - d) * signatures.variance
    # A resample carries the sample's noise as well as its own, so twice as much is taken out.
    noisier = replace(signatures, noise=2 * noise, shared=np.sqrt(2) * shared)
    return Profiles(
        perturbations=[tests.perturbations[single] for single in active],
        signatures=signatures,
        resamples=lambda axes: (
            replace(noisier, shift=again.astype(float)).without(axes) for again in resampled
        ),
        n_resamples=CELL_RESAMPLES,
        strength=np.where(
            measurable, np.sqrt(signatures.surplus.clip(min=0)), tests.effect[active] * ~only_own
        ),
        redetection=tests.redetection[active],
        only_own=only_own,
        sure=tests.moved_own[active] | ((tests.q_value[active] < SURE_Q) & unshifted) | continuous,
        downstream=tests.downstream[active],
        tested=len(tests.active),
        threshold=SAME_NODE if continuous else SAME_PROGRAM,
        measurements=continuous,
        most=_most_modelled(n, d if continuous else len(prepared.genes), continuous),
        whiten=whiten,
        guide_conflicts=conflicts,
    )


def _most_modelled(n_active: int, n_dimensions: int, continuous: bool) -> int:
    """Programs need a dimension each. Noisy expression needs as many again to tell them from nuisance.

    An experiment on measurements that could have one intervention a node is taken at its word, however large.
    """
    if not continuous:
        return max(min(MOST_MODELLED, n_dimensions // 2), 1)
    return n_active if n_active <= n_dimensions else min(MOST_MODELLED, n_dimensions)


def profile_changes(
    tests: EffectTests, changes: Matrix, variances: Matrix, noise: Vector, seed: int
) -> Profiles:
    """From a summary's denoised changes and their variances, (singles, genes). noise: each gene's."""
    rng, active = np.random.default_rng(seed), np.flatnonzero(tests.active)
    shifts, doubt = changes[active] / np.sqrt(noise), (variances @ (1 / noise))[active]
    # Denoising keeps the noise that lies along the others' changes, which would pass for a direction.
    is_noise = tests.only_own[active] & (np.einsum("id,id->i", shifts, shifts) < doubt)
    shifts[is_noise] = 0
    if min(shifts.shape) > SKETCH:
        shifts = shifts @ rng.normal(0, SKETCH**-0.5, (len(noise), SKETCH))

    def signatures(shift: Matrix) -> Signatures:
        # A posterior mean has a squared cosine of `energy / (energy + doubt)` with the truth.
        energy = np.einsum("id,id->i", shift, shift)
        lost = np.divide(energy * doubt, energy + doubt, out=np.zeros(len(shift)), where=energy > 0)
        return Signatures(shift, lost, np.zeros((len(shift), 1)), energy > 0)

    def resamples(axes: Matrix) -> Iterator[Signatures]:
        rest = signatures(shifts).without(axes)
        for genes in np.random.default_rng(seed).integers(len(axes), size=(GENE_RESAMPLES, len(axes))):
            yield replace(rest, shift=rest.shift[:, genes])

    return Profiles(
        perturbations=[tests.perturbations[single] for single in active],
        signatures=signatures(shifts),
        resamples=resamples,
        n_resamples=GENE_RESAMPLES,
        strength=np.linalg.norm(changes[active], axis=1).astype(float),
        redetection=tests.redetection[active],
        only_own=tests.only_own[active],
        sure=tests.moved_own[active],
        downstream=tests.downstream[active],
        tested=len(tests.active),
        common=COMMON_UNREPLICATED if np.isnan(tests.q_value).all() else 1.0,
    )
