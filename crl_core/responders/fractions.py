"""How far the data pin down a responder fraction.

The responder model's own likelihood is too sure of it: the direction was fitted to the same cells, real
controls are not Gaussian, and a few far cells can pass for the only responders. So the interval comes from
a profile likelihood in one dimension that guards against each. On a scale that makes the controls normal,
`z ~ (1 - f) N(0, 1) + f responders`, where the responders are normal or else are the controls, shifted.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtri, ndtr, rel_entr

from crl_core.arrays import Index, Mask, Matrix, Stack, Vector
from crl_core.progress import report
from crl_core.responders.model import SHARPNESS_PRECISION

LEVEL = 0.95
# A wider interval cannot tell half of the cells from three quarters.
WIDEST_PINNED = 0.25
# So many of a perturbation's cells may be doublets or carry an unseen guide, and lie anywhere far out.
OUTLIERS = 0.05
# The controls are made normal at these scores. A few dozen cells say nothing of quantiles further out.
KNOTS = np.linspace(-2, 2, 17)
# The fractions that are tried, to the per cent that is reported, and bins much narrower than a mode.
FRACTIONS, BINS = np.arange(1, 101) / 100, 32
# Cells further below the controls than this are counted here, so that one of them cannot stretch the bins.
LOWEST = -3.5
# At a fixed fraction EM has no ridge to crawl along, and is done within these.
SWEEPS = 20
# The plain shifts that are tried, in standard errors from the one that gives the cells' mean.
OFFSETS = np.linspace(-2, 2, 9)
# These fix the controls' quantiles well, and each perturbation has to sort them.
MOST_CONTROLS = 10_000
# Keeps a length off zero, and a probability off zero and one.
TINY = 1e-12


def fraction_intervals(cells: Matrix, which: Index, controls: Matrix, estimates: Vector) -> Matrix:
    """The lowest and highest responder fractions that fit, widened if need be to hold the `estimates`.

    cells: (n, k) and controls: (m, k), in coordinates in which the controls are white. which: (n,), each
    cell's perturbation. estimates: (perturbations,). Returns (perturbations, 2).
    """
    controls = controls[:: int(np.ceil(len(controls) / MOST_CONTROLS))]
    centre = controls.mean(axis=0)
    controls, groups = (
        controls - centre,
        np.split(np.argsort(which, kind="stable"), np.cumsum(np.bincount(which))[:-1]),
    )
    low, high = np.empty((2, len(groups)))
    for number, rows in enumerate(groups):
        low[number], high[number] = _interval(cells[rows] - centre, controls)
        report("responder fractions bounded", number + 1, len(groups))
    return np.column_stack([np.minimum(low, estimates), np.maximum(high, estimates)])


def pinned(intervals: Matrix) -> Mask:
    """Which intervals are narrow, to the per cent that a reader is shown."""
    return np.ptp(intervals.round(2), axis=1).round(2) <= WIDEST_PINNED


@dataclass(frozen=True)
class _Bins:
    """A perturbation's cells, of which the highest are only counted."""

    counts: Vector  # (BINS,)
    edges: Vector  # (BINS + 1,)
    beyond: int

    @property
    def centres(self) -> Vector:
        return (self.edges[1:] + self.edges[:-1]) / 2

    def mixture(self, responding: Stack, tail: Matrix) -> tuple[Stack, Matrix]:
        """From the responders' density (..., fractions, bins) and share beyond the bins, all cells'."""
        density = np.outer(1 - FRACTIONS, _normal(self.centres)) + FRACTIONS[:, None] * responding
        return density, ((1 - FRACTIONS) * ndtr(-self.edges[-1]) + FRACTIONS * tail).clip(TINY, 1 - TINY)

    def log_likelihood(self, density: Stack, above: Matrix) -> Matrix:
        """Too few cells beyond the bins count against a mixture. Too many do not: they may be outliers."""
        inside = self.counts.sum()
        share = np.maximum(above, self.beyond / (inside + self.beyond))
        censored = self.beyond * np.log(share) + inside * np.log((1 - share) / (1 - above))
        return np.log(density) @ self.counts + censored


def _interval(cells: Matrix, controls: Matrix) -> Vector:
    along, quantiles = _along_shift(cells, controls)
    z = _rescaled(along, quantiles, KNOTS)
    cut = np.quantile(z, 1 - OUTLIERS)
    counts, edges = np.histogram(z[z <= cut].clip(min=min(LOWEST, cut)), BINS)
    bins = _Bins(counts, edges, len(z) - counts.sum())
    fits = _as_normal(bins, z), _as_shifted(bins, along, quantiles)
    gain, density = (np.concatenate(parts) for parts in zip(*fits, strict=True))
    best = density.reshape(-1, BINS)[gain.argmax()]
    # The total, the fraction, the mean and the spread each take a degree of freedom.
    overdispersion = 2 * rel_entr(counts, counts.sum() * best / best.sum()).sum() / (BINS - 4)
    # The controls' distribution was taken as known, but is a sample too.
    slack = chdtri(1, 1 - LEVEL) / 2 * max(1, overdispersion) * (1 + len(cells) / len(controls))
    return FRACTIONS[gain.max(axis=0) >= gain.max() - slack][[0, -1]]


def _along_shift(cells: Matrix, controls: Matrix) -> tuple[Vector, Vector]:
    """Each cell's place along the mean shift of the other cells, and the controls' quantiles at `KNOTS`."""
    total = cells.sum(axis=0)
    others = total - cells
    along = (cells * others).sum(axis=1) / (np.linalg.norm(others, axis=1) + TINY)
    return along, np.quantile(controls @ total, ndtr(KNOTS)) / (np.linalg.norm(total) + TINY)


def _rescaled(x: Vector, old: Vector, new: Vector) -> Vector:
    """Interpolated, and with a slope of one beyond the ends."""
    return np.interp(x, old, new) + x - x.clip(old[0], old[-1])


def _as_shifted(bins: _Bins, along: Vector, quantiles: Vector) -> tuple[Matrix, Stack]:
    """Log-likelihoods (offsets, fractions) and densities for responders that keep the controls' shape."""
    shifts = np.outer(along.mean() + OFFSETS * along.std() / np.sqrt(len(along)), 1 / FRACTIONS)
    below = ndtr(_rescaled(_rescaled(bins.edges, KNOTS, quantiles) - shifts[..., None], quantiles, KNOTS))
    density, above = bins.mixture(np.diff(below) / np.diff(bins.edges) + TINY, 1 - below[..., -1])
    return bins.log_likelihood(density, above), density


def _as_normal(bins: _Bins, z: Vector) -> tuple[Matrix, Stack]:
    """The same, (1, fractions), for normal responders whose mean and spread are fitted by EM."""
    x, cut = bins.centres, bins.edges[-1]
    mean, sd = np.minimum(z.mean() / FRACTIONS, z.max()), np.ones(len(FRACTIONS))
    for _ in range(SWEEPS):
        responding, edge = _normal((x - mean[:, None]) / sd[:, None]) / sd[:, None], (cut - mean) / sd
        tail, pull = ndtr(-edge), sd * _normal(edge)
        density, above = bins.mixture(responding, tail)
        # The responders' number, sum and squares, with those beyond the cut as a truncated normal's.
        weight = bins.counts * FRACTIONS[:, None] * responding / density
        far = FRACTIONS * np.minimum(bins.beyond / above, bins.counts.sum() / (1 - above))
        number = weight.sum(axis=1) + far * tail
        first = weight @ x + far * (tail * mean + pull)
        second = weight @ x**2 + far * (tail * (mean**2 + sd**2) + pull * (cut + mean))
        mean = first / number
        sd = np.sqrt((second - first * mean + SHARPNESS_PRECISION) / (number + SHARPNESS_PRECISION))
    penalty = SHARPNESS_PRECISION * (np.log(sd) + (sd**-2 - 1) / 2)
    return (bins.log_likelihood(density, above) - penalty)[None], density[None]


def _normal(x: Vector) -> Vector:
    """The density, which stays above zero however far out."""
    return (np.exp(-(x**2) / 2) + TINY) / np.sqrt(2 * np.pi)
