"""Whether an edge survives other cells, another dimension and the loss of a batch."""

from collections.abc import Callable, Iterator

import numpy as np

from crl_core.arrays import Index, Mask, Matrix
from crl_core.environments import Environments
from crl_core.progress import report

# An edge holds in a refit if it keeps its sign and this share of its size.
KEPT_SHARE = 0.5
# It must hold in this share of the resamples. An edge three standard errors from zero holds in 93%.
MIN_SUPPORT = 0.8
RESAMPLES = 50
# More batches than this are left out in groups.
MAX_FOLDS = 8
# A refit needs this many cells of every program and of the controls to say anything.
MIN_CELLS = 10

Refit = Callable[[Environments], Matrix]


def holds(weights: Matrix, again: Matrix) -> Mask:
    """Which of the weights a refit bears out."""
    return (again * np.sign(weights) >= KEPT_SHARE * np.abs(weights)) & (weights != 0)


def resample(data: Environments, rng: np.random.Generator) -> Environments:
    """Draw each environment's cells with replacement."""
    order, counts = np.argsort(data.environment, kind="stable"), data.counts
    first = np.repeat(np.cumsum(counts) - counts, counts)
    return data.take(order[first + rng.integers(np.repeat(counts, counts))])


def bootstrap_support(data: Environments, weights: Matrix, refit: Refit, rng: np.random.Generator) -> Matrix:
    """The share of resamples in which each edge holds. Returns (nodes, nodes)."""
    held = np.zeros(weights.shape)
    for done in range(RESAMPLES):
        held += holds(weights, refit(resample(data, rng)))
        report("resamples of the edges", done + 1, RESAMPLES)
    return held / RESAMPLES


def other_dimensions(programs: int, chosen: int, available: int) -> list[int]:
    """The dimension with half the nuisance factors dropped, and with every spare factor added."""
    return sorted({min((programs + chosen) // 2, chosen), available} - {chosen})


def without_batches(data: Environments) -> Iterator[tuple[Environments, Mask]]:
    """The data without each batch in turn, and the nodes that this leaves too few cells to judge.

    An environment that would be left with too few keeps its cells, so that the refit stays possible.
    """
    if data.batch is None or len(np.unique(data.batch)) < 2:
        return
    fold: Index = np.unique(data.batch, return_inverse=True)[1] % MAX_FOLDS
    for left_out in range(fold.max() + 1):
        kept = fold != left_out
        starved = np.bincount(data.environment, kept) < MIN_CELLS
        lost = (np.bincount(data.node, ~starved[1:]) == 0) | starved[0]
        yield data.take(np.flatnonzero(kept | starved[data.environment])), lost


def holds_without_batches(data: Environments, weights: Matrix, refit: Refit) -> Mask:
    """Which edges hold whichever batch is left out. One that rests on a single batch does not."""
    held = weights != 0
    for rest, lost in without_batches(data):
        held &= holds(weights, refit(rest)) & np.outer(~lost, ~lost)
    return held
