"""Which guides a cell carries, from their UMI counts. Each count is either carried or stray.

    carried: log y ~ logistic(level[guide] + depth[cell], spread)
    stray:   y ~ negative binomial(share[guide] * soup[cell]), or now and then a burst with a power law

A cell's soup rises with its carried UMIs and with its other strays. Some cells carry nothing and the rest a
Poisson number of guides, so a second guide needs more evidence than a first in screens where it is rarer.

The fit alternates between these parameters, by shrunken moments, and the probability that each count is
carried. What a cell says about one of its counts comes from its other counts. Zeros enter through sums
alone, and cells and guides without any UMI not at all, since a long table need not list them.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import expit, gammaln, lambertw, zeta

from crl_core.arrays import Index, Mask, Vector

# A wrong label does more harm than a lost cell, so a cell needs odds of four to one to get any. Its guides
# are then called at even odds: a false second guide loses the cell, and a missed one spoils it.
LABELLED, CARRIED = 0.8, 0.5
# The screen's average weighs as much as a handful of a guide's own counts. Cells differ more than guides.
GUIDE_PRIOR, CELL_PRIOR = 5.0, 2.0
# The standard deviation of a carried log count in Gasperini et al., roughly. It matters in a tiny screen.
USUAL_SPREAD = 0.9
# The strays' shape is fixed: fitted to counts that have none, it bends to take in the weak true guides.
# The bursts match the stray counts of 3 to 5 in Schraivogel et al.; the size lets a mean be off twofold.
BURSTS, BURST_POWER, SIZE = 0.03, 3.0, 2.0
# At most this share of the strays come with depth, so that a cell without a guide has some too.
MOST_BY_DEPTH = 0.9
# Doublets alone give a second guide to more than this share of the cells.
FEWEST_SECONDS = 0.001
# The fit starts from the counts above one that reach this share of their cell's highest.
STARTING_SHARE = 0.1
# It stops when a sweep moves the probabilities by less than this on average.
TOLERANCE, MAX_SWEEPS = 2e-4, 100


@dataclass(frozen=True)
class _Counts:
    """The counts that are not zero, with cells and guides numbered without gaps. All are (entries,)."""

    cell: Index
    guide: Index
    umis: Vector

    @cached_property
    def logs(self) -> Vector:
        return np.log(self.umis)

    @cached_property
    def log_plain(self) -> Vector:
        """The part of the negative binomial's log probability that no rate changes, with its weight."""
        return gammaln(self.umis + SIZE) - gammaln(SIZE) - gammaln(self.umis + 1) + np.log(1 - BURSTS)

    @cached_property
    def burst(self) -> Vector:
        """The chance that a stray count is a burst of this size."""
        return (self.umis > 1) * self.umis**-BURST_POWER * BURSTS / (zeta(BURST_POWER) - 1)

    def by_cell(self, values: Vector) -> Vector:
        return np.bincount(self.cell, values)

    def by_guide(self, values: Vector) -> Vector:
        return np.bincount(self.guide, values)

    def others(self, values: Vector) -> Vector:
        """For each entry, the sum over the other entries of its cell."""
        return self.by_cell(values)[self.cell] - values


def carried_guides(cell: Index, guide: Index, umis: Vector) -> Mask:
    """Which counts come from a guide that the cell carries. All are (entries,), one for a cell and guide.

    Zeros change nothing, and nor do the entries' order and the numbering of cells and guides.

    >>> carried_guides(np.array([0, 0, 1, 1]), np.array([0, 1, 0, 1]), np.array([40, 1, 0, 25])).tolist()
    [True, False, False, True]
    """
    called = umis > 0
    if called.any():
        counts = _Counts(
            _without_gaps(cell[called]), _without_gaps(guide[called]), umis[called].astype(float)
        )
        probability, labelled = _fit(counts)
        called[called] = (probability > CARRIED) & (labelled > LABELLED)[counts.cell]
    return called


def _without_gaps(numbers: Index) -> Index:
    return (np.cumsum(np.bincount(numbers) > 0) - 1)[numbers]


def _fit(counts: _Counts) -> tuple[Vector, Vector]:
    """The probability that each count is carried, and that each cell carries any guide."""
    top = np.zeros(counts.cell.max() + 1)
    np.maximum.at(top, counts.cell, counts.umis)
    probability = 1.0 * ((counts.umis > 1) & (counts.umis >= STARTING_SHARE * top[counts.cell]))
    labelled, molecules = 1.0 * (top > 1), counts.umis
    for _ in range(MAX_SWEEPS):
        before, strays = probability, (1 - probability) * molecules
        abundance = counts.by_guide(probability) + 1
        abundance /= abundance.sum()
        stray, molecules = _stray(counts, _stray_means(counts, probability, strays, abundance))
        ratio = _carried(counts, probability) / stray * abundance[counts.guide]
        probability, labelled = _posterior(counts, ratio, probability.sum(), labelled.sum(), strays.sum())
        if np.abs(probability - before).mean() < TOLERANCE:
            break
    return probability, labelled


def _carried(counts: _Counts, probability: Vector) -> Vector:
    """The density of each count if it is carried."""
    total = probability.sum()
    residual = counts.logs - (probability @ counts.logs + counts.logs.max()) / (total + 1)
    level = counts.by_guide(probability * residual) / (counts.by_guide(probability) + GUIDE_PRIOR)
    residual -= level[counts.guide]
    residual -= counts.others(probability * residual) / (counts.others(probability) + CELL_PRIOR)
    variance = (probability @ residual**2 + GUIDE_PRIOR * USUAL_SPREAD**2) / (total + GUIDE_PRIOR)
    scale = np.sqrt(3 * variance) / np.pi
    tail = np.exp(-np.abs(residual) / scale)
    return tail / ((1 + tail) ** 2 * scale * counts.umis)


def _stray(counts: _Counts, mean: Vector) -> tuple[Vector, Vector]:
    """The probability of each count if it is stray, and its molecules then, of which a burst has one."""
    odds = mean / SIZE
    zero = (1 + odds) ** -SIZE
    plain = zero * np.exp(counts.log_plain + counts.umis * np.log(odds / (1 + odds)))
    total = plain + (1 - zero) * counts.burst
    return total, 1 + plain / total * (counts.umis - 1)


def _stray_means(counts: _Counts, probability: Vector, strays: Vector, abundance: Vector) -> Vector:
    """Each entry's expected stray molecules. A guide's share of them is drawn towards its abundance.

    strays: (entries,), the stray molecules that each is taken to hold. abundance: (guides,), with sum one.
    """
    carried, in_cell = probability * counts.umis, counts.by_cell(strays)
    depth = counts.by_cell(carried)
    mean, centred = (in_cell.sum() + 1) / len(depth), depth - depth.mean()
    slope = np.clip(centred @ in_cell / (centred @ centred + 1), 0, MOST_BY_DEPTH * mean / (depth.mean() + 1))
    by_depth = mean + slope * centred
    soup = (in_cell + CELL_PRIOR) / (1 + CELL_PRIOR / by_depth)
    # Strays cannot be seen where the guide is carried.
    exposure = soup.sum() - counts.by_guide(probability * soup[counts.cell])
    shares = (counts.by_guide(strays) + GUIDE_PRIOR) / (exposure + GUIDE_PRIOR / abundance)
    share = shares[counts.guide]
    elsewhere = shares.sum() - share - counts.others(probability * share)
    prior = by_depth[counts.cell] - slope * carried
    return share * (in_cell[counts.cell] - strays + CELL_PRIOR) / (elsewhere + CELL_PRIOR / prior)


def _posterior(
    counts: _Counts, ratio: Vector, guides: float, carriers: float, strays: float
) -> tuple[Vector, Vector]:
    """What `_fit` returns, given the screen's numbers of carried guides, their cells and stray molecules.

    ratio: (entries,), each count's likelihood ratio times its guide's abundance.
    """
    mean = max((guides + 2) / (carriers + 1), 1 + FEWEST_SECONDS)
    # The rate of the Poisson distribution that has this mean without its zeros.
    rate = mean + lambertw(-mean * np.exp(-mean)).real
    odds = rate * ratio
    evidence = counts.by_cell(np.log1p(odds)) + np.finfo(float).tiny
    some, cells = -np.expm1(-evidence), len(evidence)
    # A cell without a guide is among the counts only if it caught a stray.
    empty = (cells - carriers + 1) / -np.expm1(-(strays + 1) / cells)
    prior = np.log((carriers + 1) / empty / -np.expm1(-rate)) - rate
    labelled = expit(prior + evidence + np.log(some))
    return odds / (1 + odds) * (labelled / some)[counts.cell], labelled
