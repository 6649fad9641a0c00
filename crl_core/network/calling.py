"""Which total effects are real. A source that moves many genes needs less evidence for one more."""

import numpy as np
from scipy.special import expit, logit, logsumexp

from crl_core import progress
from crl_core.arrays import Mask, Matrix, Vector
from crl_core.effects.tables import two_sided
from crl_core.inference.rates import q_values
from crl_core.tables import by_rows, row_blocks, table

# The sizes of real effects' scores are a mixture of normals, learned from the screen. None is centred on
# zero, so a screen whose effects are all strong gives no credit to a weak score.
CENTRES = 2.5 * 1.5 ** np.arange(8)
WIDTHS = np.hypot(1, CENTRES / 5)
# Scores are tabulated in these steps up to this size, beyond which no doubt is left.
STEP, LARGEST = 0.02, 40.0
# A source's share of real effects leans on the screen's as if on this many pairs.
PRIOR_PAIRS = 10
ROUNDS = 20


def any_effect(z: Vector) -> float:
    """Simes's p-value for there being any effect. It needs no model of the real ones."""
    return float(q_values(two_sided(z)).min(initial=1))


def null_chances(z: Matrix, tested: Mask) -> Matrix:
    """Each pair's local false-discovery rate (Efron et al. 2001), or 1 if it is not tested.

    The prior share of real effects comes from the source's other pairs, so no pair speaks for itself.
    """
    sizes = np.arange(0, LARGEST + STEP, STEP)
    either = (-(((sizes[:, None] - sign * CENTRES) / WIDTHS) ** 2) / 2 for sign in (1, -1))
    ratios = np.logaddexp(*either) - np.log(2 * WIDTHS) + sizes[:, None] ** 2 / 2
    step = by_rows(
        lambda z, on: (np.minimum(np.abs(np.where(on, z, 0)), LARGEST) / STEP).astype(np.int16), z, tested
    )
    weights, pairs = np.full(len(WIDTHS), 1 / len(WIDTHS)), tested.sum(axis=1, keepdims=True)
    # Each pair's chance of being real, and in the end that of being null.
    chances, share = table(z.shape), None
    for number in range(1, ROUNDS + 1):
        mixed, by_step = logsumexp(ratios, b=weights, axis=1), np.zeros(len(sizes))
        for rows in row_blocks(z.shape):
            evidence = mixed.astype(np.float32)[step[rows]]
            if share is None:
                evidence += np.float32(logit(0.03))
            else:
                others = (
                    chances[rows].sum(axis=1, keepdims=True) - chances[rows] + np.float32(PRIOR_PAIRS * share)
                )
                prior = np.clip(others / (pairs[rows] + PRIOR_PAIRS).astype(np.float32), 1e-7, 0.5)
                evidence += np.log(prior / (1 - prior))
            if number == ROUNDS:
                chances[rows] = np.where(tested[rows], expit(-evidence), 1)
            else:
                chances[rows] = tested[rows] / (1 + np.exp(-evidence))
                by_step += np.bincount(step[rows].ravel(), chances[rows].ravel(), len(sizes))
        share, weights = (
            by_step.sum() / max(pairs.sum(), 1),
            by_step @ np.exp(ratios - mixed[:, None]) * weights,
        )
        weights = (weights + 1e-3) / np.sum(weights + 1e-3)
        progress.report("rounds of the mixture of effects", number, ROUNDS)
    return chances


def running_rate(chances: Vector) -> Vector:
    """For each, the mean chance of being null among it and those with less: its q-value (Storey 2003).

    >>> running_rate(np.array([0.5, 0.0, 0.1])).round(2).tolist()
    [0.2, 0.0, 0.05]
    """
    order, rate = np.argsort(chances, kind="stable"), np.empty(len(chances))
    rate[order] = np.cumsum(chances[order], dtype=float) / np.arange(1, len(order) + 1)
    return rate
