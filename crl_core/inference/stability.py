"""Whether an edge survives other cells, another dimension and the loss of a batch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from crl_core.arrays import Index, Mask, Matrix
from crl_core.environments import Environments
from crl_core.fits import Fit
from crl_core.progress import report
from crl_core.wording import joined

# An edge holds in a refit if it keeps its sign and this share of its size.
KEPT_SHARE = 0.5
# It must hold in this share of the resamples. An edge three standard errors from zero holds in 93%.
MIN_SUPPORT = 0.8
RESAMPLES = 50
# More batches than this are left out in groups.
MAX_FOLDS = 8
# A refit needs this many cells of every program and of the controls to say anything.
LEAST_CELLS = 10

RESAMPLING, DIMENSION, BATCH = "resampling the cells", "a change of dimension", "leaving out a batch"

# The weights (n, n) of a fit's edges on other samples.
Refit = Callable[[Environments], Matrix]


@dataclass(frozen=True)
class Checks:
    """support: (n, n). passed: for each check that the data allow, the edges (n, n) that survived it.

    method: what was done. verdict: what came of it, where the usual account does not apply.
    """

    support: Matrix
    passed: dict[str, Mask]
    method: str
    verdict: str = ""


def check_edges(
    data: Environments, fit: Fit, refit: Refit, seed: int, others: Sequence[Matrix] = (), costly: bool = False
) -> Checks:
    """others: the edges' weights in other dimensions.

    costly: a refit is too slow to repeat on resamples, so the test's power stands in for the support.
    """
    weights = fit.edges * fit.weights
    support = fit.support if costly else bootstrap_support(data, weights, refit, np.random.default_rng(seed))
    passed = {} if np.isnan(support).all() else {RESAMPLING: support >= MIN_SUPPORT}
    if others:
        passed[DIMENSION] = np.all([holds(weights, again) for again in others], axis=0)
    if data.batch is not None and np.ptp(data.batch):
        passed[BATCH] = holds_without_batches(data, weights, refit)
    held = "half its weight" if fit.nonlinear else "its sign and half its weight"
    method = f"An edge was kept if it held {held} on {joined(list(passed), 'and')}." if passed else ""
    if RESAMPLING in passed:
        source = "as judged from the information matrix" if costly else f"of {RESAMPLES} bootstrap refits"
        method += f" Its support had to be at least {MIN_SUPPORT:.0%} {source}."
    return Checks(support, passed, method)


def holds(weights: Matrix, again: Matrix) -> Mask:
    """Which of the weights a refit bears out."""
    return (again * np.sign(weights) >= KEPT_SHARE * np.abs(weights)) & (weights != 0)


def resample(data: Environments, rng: np.random.Generator, repeats: bool = True) -> Environments:
    """Draw each environment's cells with replacement. Without the `repeats`, about 63% remain."""
    order, counts = np.argsort(data.environment, kind="stable"), data.counts
    first = np.repeat(np.cumsum(counts) - counts, counts)
    rows = order[first + rng.integers(np.repeat(counts, counts))]
    return data.take(rows if repeats else np.unique(rows))


def bootstrap_support(data: Environments, weights: Matrix, refit: Refit, rng: np.random.Generator) -> Matrix:
    """The share of resamples in which each edge holds. Returns (nodes, nodes)."""
    held = np.zeros(weights.shape)
    for done in range(RESAMPLES):
        held += holds(weights, refit(resample(data, rng)))
        report("resamples of the edges", done + 1, RESAMPLES)
    return held / RESAMPLES


def without_batches(data: Environments) -> Iterator[tuple[Environments, Mask]]:
    """The data without each batch in turn, and the nodes that this leaves too few cells to judge.

    An environment that would be left with too few keeps its cells, so that the refit stays possible.
    """
    if data.batch is None or len(np.unique(data.batch)) < 2:
        return
    fold: Index = np.unique(data.batch, return_inverse=True)[1] % MAX_FOLDS
    for left_out in range(fold.max() + 1):
        kept = fold != left_out
        starved = np.bincount(data.environment, kept) < LEAST_CELLS
        lost = (np.bincount(data.node, ~starved[1:]) == 0) | starved[0]
        yield data.take(np.flatnonzero(kept | starved[data.environment])), lost


def holds_without_batches(data: Environments, weights: Matrix, refit: Refit) -> Mask:
    """Which edges hold whichever batch is left out. One that rests on a single batch does not."""
    held = weights != 0
    for rest, lost in without_batches(data):
        held &= holds(weights, refit(rest)) & np.outer(~lost, ~lost)
    return held
