"""What lies behind log-normalised values: the base of the logarithm, and often the counts themselves."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from crl_core.arrays import Block, Matrix
from crl_core.preprocessing.normalisation import LARGEST_LOG, dense

BASES = (np.e, 2.0, 10.0)
# Counts up to this one show the base. Larger ones are blurred when a table keeps only a few decimals.
SMALL_COUNT = 6
# A recovered count may be this far from a whole number. By chance the distance averages a quarter.
WHOLE = 0.05
# A cell whose smallest count is not 1 is recovered only up to a factor; this share must be whole.
RECOVERED_SHARE = 0.9
# Normalising gives every cell one total, up to rounding. Undone in another base, the totals differ far more.
EQUAL_TOTALS = 0.005


@dataclass(frozen=True)
class Logs:
    """Values that are `log(1 + expression)` in some base."""

    base: float = np.e
    counted: bool = False  # expression is counts over a size, so the counts can be recovered
    totalled: bool = False  # expression has the same total in every cell

    @property
    def undone(self) -> bool:
        """Whether the tests undo the logarithm, and normalise the cells anew."""
        return self.counted or self.totalled

    def undo(self, block: Block) -> Block:
        """The counts where they can be recovered, and otherwise the expression."""
        rows = sparse.csr_array(block)
        values = np.expm1(np.minimum(rows.data * np.log(self.base), LARGEST_LOG))
        if self.counted and len(values):
            sizes = np.diff(rows.indptr)
            least = np.minimum.reduceat(np.where(values > 0, values, np.inf), rows.indptr[:-1][sizes > 0])
            values /= np.repeat(least, sizes[sizes > 0])
            values = np.where(np.abs(values - np.rint(values)) < WHOLE * values, np.rint(values), values)
        undone = sparse.csr_array((values.astype(np.float32), rows.indices, rows.indptr), rows.shape)
        return undone if sparse.issparse(block) else dense(undone)


def as_tested(block: Block, logs: Logs | None) -> Block:
    """A block on the scale `Screen.tested_scale`."""
    return logs.undo(block) if logs and logs.undone else block


def read_logs(sample: Matrix) -> Logs:
    """Judge a sample of cells. Where it shows no base, the logarithm is taken to be natural."""
    sample = sample[(sample > 0).any(axis=1) & np.isfinite(sample).all(axis=1)].astype(float)
    if not len(sample):
        return Logs()
    linear = {base: np.expm1(np.minimum(sample * np.log(base), LARGEST_LOG)) for base in BASES}
    misses = {base: _misses(values) for base, values in linear.items()}
    base = min(misses, key=lambda base: np.median(misses[base]))
    if np.mean(misses[base] < WHOLE) > RECOVERED_SHARE:
        return Logs(base, counted=True)
    spread = {base: values.sum(axis=1).std() / values.sum(axis=1).mean() for base, values in linear.items()}
    base = min(spread, key=lambda base: spread[base])
    return Logs(base, totalled=True) if spread[base] < EQUAL_TOTALS else Logs()


def _misses(linear: Matrix) -> Matrix:
    """For each cell with small multiples of its least value, their mean distance from whole numbers."""
    counts = linear / np.where(linear > 0, linear, np.inf).min(axis=1, keepdims=True)
    small = (counts > 1) & (counts < SMALL_COUNT + 0.5)
    distance = np.sum(np.abs(counts - np.maximum(np.rint(counts), 2)), axis=1, where=small)
    shown = small.any(axis=1)
    return distance[shown] / small.sum(axis=1)[shown] if shown.any() else np.ones(1)
