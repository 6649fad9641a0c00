"""The tests of a perturbation's effects in one screen against those in another.

The tables hold no covariances. How the genes' noise goes together is read from *probes*: the scores of
perturbations that do nothing, and if those are few, the gaps between the screens under others.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import fdtrc, ndtr

from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.effects.summaries import MEDIAN_SIZE
from crl_core.effects.tables import two_sided
from crl_core.inference.rates import q_values
from crl_core.preprocessing.units import gene_overlap, normal_scores

# Guides that reach 50% of the cells in one screen and 75% in the next bring about the same response.
TOLERATED = 1.5
# The gap over the mean, where one response is half of the other. In guides.csv that is an agreement of 0.8.
MARGIN = 2 / 3
# Which cells respond is chance, and moves all genes together. These are the odds of escaping that are
# allowed for: a third of the cells, as under the weaker knockouts of Papalexi et al. (2021).
ESCAPE = 0.5
# The q-value up to which a gene counts as changed in a screen.
CHANGED = 0.05
# And up to which it shows the direction of a response.
LEANING = 0.2
# A correlation is over the changed genes, and at least so many of the strongest.
FEWEST_CORRELATED = 30
# With fewer genes, their common offset cannot be told from a change in one of them.
FEWEST_CENTRED = 10
# Beyond this error of a gap in log2 fold changes, a gene has a few molecules and its score is too narrow.
RARE = 1.0
# Fewer probes cannot show how thousands of genes go together.
FEWEST_PROBES = 8
# Scores are cut here before they serve as probes, so that a few real differences do not pass for noise.
CLIPPED = 3.0
# Among so many genes, the median gap is one of noise.
MANY_GENES = 100


@dataclass(frozen=True)
class Side:
    """Some perturbations in one screen. The matrices are (perturbations, genes), with NaN where untested.

    freedom: that of each one's errors. cells: its cells, or infinity where the rows were not cells.
    """

    change: Matrix
    error: Matrix
    q_value: Matrix
    freedom: Vector
    cells: Vector


@dataclass(frozen=True)
class Design:
    """What the two screens have in common.

    tested: their changes are in one unit, and have errors. ratios: that unit is a log2 fold change.
    offset: their size factors need not agree. bulk: one of them has a few samples, and no cells.
    """

    tested: bool = True
    ratios: bool = True
    offset: bool = True
    bulk: bool = False


@dataclass(frozen=True)
class Pair:
    """Some perturbations in both screens. An entry that either lacks has no `weight`, and changes of zero."""

    first: Side
    second: Side
    weight: Matrix  # one over the variance of the gap
    is_own: Mask
    design: Design

    @classmethod
    def of(cls, first: Side, second: Side, own_gene: Index, design: Design) -> "Pair":
        """A size factor is a weighted total, so taking out the weighted mean gives both sides the same."""
        is_own = own_gene[:, None] == np.arange(first.change.shape[1])
        variance = first.error**2 + second.error**2 if design.tested else np.ones(is_own.shape)
        known = np.isfinite(first.change + second.change + variance) & (variance > 0)
        weight = _over(known, variance * known)
        others = weight * ~is_own
        others *= design.offset & (np.sum(others > 0, axis=1, keepdims=True) >= FEWEST_CENTRED)

        def centred(side: Side) -> Side:
            change, error = np.where(known, side.change, 0), np.where(known, side.error, 1)
            mean = _over(np.sum(others * change, axis=1), others.sum(axis=1))
            return replace(side, change=(change - mean[:, None]) * known, error=error)

        return cls(centred(first), centred(second), weight, is_own, design)

    @property
    def standardised(self) -> tuple[Matrix, Matrix]:
        """Both changes, in standard errors of their gap."""
        return self.first.change * np.sqrt(self.weight), self.second.change * np.sqrt(self.weight)

    def changed(self) -> tuple[Mask, Mask]:
        """The genes that either screen finds changed, and the rows in which that is only the targeted one.

        Elsewhere it is left out: a knockdown that worked twice would hide what followed from it.
        """
        changed = (np.fmin(self.first.q_value, self.second.q_value) <= CHANGED) & (self.weight > 0)
        only_own = (changed.sum(axis=1) == 1) & (np.sum(changed & self.is_own, axis=1) == 1)
        return changed & (only_own[:, None] | ~self.is_own), only_own

    def correlation(self, changed: Mask, only_own: Mask) -> Vector:
        """The cosine over the genes that move most in either screen, a choice that favours neither sign."""
        a, b = (each * (only_own[:, None] | ~self.is_own) for each in self.standardised)
        size = np.maximum(*(_over(x**2, np.sum(x**2, axis=1, keepdims=True)) for x in (a, b)))
        place = max(size.shape[1] - FEWEST_CORRELATED, 0)
        chosen = changed | (size >= np.partition(size, place, axis=1)[:, [place]])
        ab, aa, bb = (np.sum(x * y, axis=1, where=chosen) for x, y in ((a, b), (a, a), (b, b)))
        return np.clip(_over(ab, np.sqrt(aa * bb), np.nan), -1, 1)

    def strength(self, changed: Mask) -> Vector:
        """The ratio of the lengths without their noise, or NaN if nothing is left of the first."""
        first, second = (
            np.sum((side.change**2 - side.error**2) * self.weight, axis=1, where=changed)
            for side in (self.first, self.second)
        )
        return np.sqrt(_over(np.maximum(second, 0), first, np.nan))

    def scores(self) -> Matrix:
        """Each gene's normal score against "neither change is over `TOLERATED` times the other".

        That is a cone about the diagonal, and the score is the distance from its nearer edge.
        """
        a, b = self.first, self.second
        edges, widening = [], self._widening()
        for x, y in ((1, TOLERATED), (TOLERATED, 1)):
            of_a, of_b = (x * a.error) ** 2, (y * b.error) ** 2
            doubt = (of_a**2 / a.freedom[:, None] + of_b**2 / b.freedom[:, None]) / (of_a + of_b) ** 2
            edges.append(normal_scores(x * a.change - y * b.change, (of_a + of_b) * widening, doubt))
        z = np.clip(0, np.minimum(*edges), np.maximum(*edges))
        return np.where((self.weight > 0) & self.design.tested, z, np.nan)

    def _widening(self) -> Matrix:
        """One odd culture among a few moves thousands of genes a little, and the median gap shows it."""
        gaps = np.ma.masked_array(np.subtract(*self.standardised), self.weight == 0)
        if not self.design.bulk or gaps.shape[1] < MANY_GENES:
            return np.ones((1, 1))
        return np.maximum(np.ma.median(np.abs(gaps), axis=1, keepdims=True).filled(0) / MEDIAN_SIZE, 1) ** 2

    def along_the_response(self, probes: Matrix) -> Vector:
        """The p-value against "neither response is over `TOLERATED` times the other", as a whole.

        Genes are chosen and weighted by the mean of the two, in the mixture that is independent of the gap.
        """
        p_value = np.full(len(self.weight), np.nan)
        for a, b in () if self.design.bulk else ((self.first, self.second), (self.second, self.first)):
            sd = np.hypot(a.error, TOLERATED * b.error)
            mean = (TOLERATED * a.change * b.error / a.error + b.change * a.error / b.error) / sd
            chosen = q_values(np.where(self.weight > 0, two_sided(mean), np.nan)) <= LEANING
            direction, together, doubt = _along(mean * chosen, probes)
            more, less = (np.sum(direction * side.change / sd, axis=1) for side in (a, b))
            variance = together + ESCAPE * (more**2 / a.cells + (TOLERATED * less) ** 2 / b.cells)
            doubt += together / np.maximum(chosen.sum(axis=1), 1) / np.minimum(a.freedom, b.freedom)
            z = normal_scores(more - TOLERATED * less, variance, doubt * (together / variance) ** 2)
            p_value = np.fmin(p_value, np.where(chosen.any(axis=1), 2 * ndtr(-z), np.nan))
        return p_value

    def spread_thinly(self, z: Matrix, probes: Matrix) -> Vector:
        """The p-value of the sum of squared scores, or NaN where nothing shows how the genes go together.

        The sum has the variance that the probes show, and the tail that their strongest factor gives it.
        """
        used = self.weight > self.design.ratios / RARE**2
        common = (2 * used.sum(axis=0) >= used.any(axis=1).sum()) & probes.any(axis=0)
        if len(probes) < FEWEST_PROBES or self.design.bulk or not common.any():
            return np.full(len(z), np.nan)
        used &= common
        ratio = self.first.error / self.second.error
        angle = np.arctan(ratio * TOLERATED) - np.arctan(ratio / TOLERATED)
        # The mean squared score of a gene that changes in neither screen.
        mean = np.sum(1 - (angle + np.sin(angle)) / np.pi, axis=1, where=used)
        seen, n = probes[:, common], len(probes) - 1
        shared = common.sum() * gene_overlap(seen, n)
        top = 1 + min(np.sqrt(shared), np.linalg.norm(seen, 2) ** 2 / n)
        terms = np.maximum((mean + shared) / top**2, 1)
        excess = (np.sum(z**2, axis=1, where=used) - mean) / (top * terms)
        return np.where(used.any(axis=1), fdtrc(terms, terms * n, np.maximum(1 + excess, 0)), np.nan)

    def equivalence(self, changed: Mask, probes: Matrix) -> Vector:
        """The p-value against "the gap is `MARGIN` of the mean or more", in their lengths over these genes.

        Along the response, the genes' noise goes together as in the probes, or wholly if there are none.
        """
        a, b = (each * changed for each in self.standardised)
        k, gap, mean = np.maximum(changed.sum(axis=1), 1), np.linalg.norm(a - b, axis=1), (a + b) / 2
        squared = np.maximum(np.sum(mean**2, axis=1) - k / 4, 0)
        _, together, of_probes = _along(mean, probes)
        # The noise of the mean goes with that of the gap, as far as one screen is the noisier.
        uneven = np.abs(self.first.error**2 - self.second.error**2) * self.weight
        of_genes = together * (1 + MARGIN**2 / 4 + MARGIN * np.sum(uneven, axis=1, where=changed) / k)
        variance = of_genes + ESCAPE * squared * (1 / self.first.cells + 1 / self.second.cells)
        of_errors = together / k / np.minimum(self.first.freedom, self.second.freedom)
        doubt = (of_genes / variance) ** 2 * (of_errors + of_probes) + 1e-12
        # Noise lengthens the gap, except for what lies along it.
        room = np.sqrt(MARGIN**2 * squared + k - together) - gap
        return np.where(changed.any(axis=1), ndtr(-normal_scores(room, variance, doubt)), np.nan)


def as_probes(scores: Matrix, known: Mask) -> Matrix:
    """Rows of noise with unit variance, and without what their controls add to all. That uses up one."""
    scores = np.clip(scores, -CLIPPED, CLIPPED) * known
    scores = ((scores - _over(scores.sum(axis=0), known.sum(axis=0))) * known)[known.any(axis=1)]
    freedom = known.sum() - known.any(axis=0).sum()
    return _over(scores, np.sqrt(np.sum(scores**2) / max(freedom, 1)))


def _along(vectors: Matrix, probes: Matrix) -> tuple[Matrix, Vector, Vector]:
    """Each row's direction, the variance of the scores along it, and one over its degrees of freedom.

    Without probes, or if they cannot rule it out, the genes' noise is taken to go wholly together.
    """
    direction = _over(vectors, np.linalg.norm(vectors, axis=1, keepdims=True))
    most, freedom = np.maximum(np.sum(np.abs(direction), axis=1) ** 2, 1), len(probes) - 1
    seen = np.sum((direction @ probes.T) ** 2, axis=1) / freedom if freedom > 0 else most
    return direction, np.clip(seen, 1, most), (seen < most) / max(freedom, 1)


def _over(top: Matrix, bottom: Matrix, otherwise: float = 0) -> Matrix:
    filled = np.full(np.broadcast(top, bottom).shape, otherwise, float)
    return np.divide(top, bottom, out=filled, where=bottom > 0)
