"""Find the lines that the signatures lie on, whichever way along them they push.

Only a clear signature founds or shapes a program. A group is a program if it is clearly unlike every
larger one, and no sum of them. All other signatures then join the program that they lean towards, or none.
"""

from dataclasses import dataclass

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform
from scipy.special import chdtri, ndtri

from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.blocks import pieces
from crl_core.effects.tables import two_sided
from crl_core.inference.rates import q_values
from crl_core.programs.directions import Directions, renumbered
from crl_core.programs.memberships import split
from crl_core.programs.signatures import Signatures
from crl_core.tables import row_blocks

# In simulated screens cosines were above 0.85 within a program, and seldom above 0.7 between a program and
# its child, which counting noise keeps from being orthogonal.
SAME_PROGRAM = 0.75
# The most signatures in one tree, which bounds the memory for pairs.
MOST_COMPARED = 500
# The chance that noise alone is clear anywhere in a screen, and the share of noisy members that are noise.
LEVEL = 0.01
# A program needs two clear members, or one that is so many times as clear: tails are heavier than normal.
ALONE = 1.5
# Members and directions are fitted in turn. Few members move after the second time.
ROUNDS = 3
# A group is a sum of programs if its cosine with that sum is not clearly below this.
SUMMED = 0.9
# Its parts must be twice as large, or half if it has no more members than this.
FEW = 4


def are_clear(signatures: Signatures, tested: int, alone: bool = False) -> Mask:
    """The shifts that are longer than noise would make any of the `tested`.

    To be a program `alone`, one must be well beyond that, and hold more signal than noise.
    """
    d = signatures.shift.shape[1]
    least = chdtri(d, LEVEL / max(tested, 1)) - d
    least = max(ALONE * least, d) if alone else least
    return signatures.measurable & (signatures.surplus > least * signatures.variance)


def cut_tree(cosines: Matrix, threshold: float) -> Index:
    """Clusters, from 0, whose mean |cosine| reaches the threshold."""
    if len(cosines) < 2:
        return np.zeros(len(cosines), int)
    distances = squareform(np.maximum(1 - np.abs(cosines), 0), checks=False)
    return fcluster(linkage(distances, "average"), 1 - threshold, "distance") - 1


@dataclass(frozen=True)
class Clustering:
    """clear: see `are_clear`. founders: clear enough to be a program alone.

    threshold: the least cosine of a member with its program, without noise.
    common: the share of a member's squared shift that its program has, where nothing measures the rest.
    """

    signatures: Signatures
    clear: Mask
    founders: Mask
    threshold: float
    common: float = 1.0

    @classmethod
    def among(cls, signatures: Signatures, tested: int, threshold: float, common: float) -> "Clustering":
        return cls(
            signatures,
            are_clear(signatures, tested),
            are_clear(signatures, tested, alone=True),
            threshold,
            common,
        )

    def labels(self) -> Index:
        """Each signature's program, or -1."""
        labels, clear = np.full(len(self.clear), -1), np.flatnonzero(self.clear)
        for number in range(ROUNDS):
            if number:
                labels[clear] = self._joined(Directions(self.signatures, labels), clear)
            labels = self._programs(self._founded(renumbered(labels))) if len(clear) else labels
            if (labels < 0).all():
                return labels
        directions = Directions(self.signatures, labels)
        # A founder that is left was like a program, or a sum of some.
        labels, left = labels.copy(), np.flatnonzero(self.founders & (labels < 0))
        labels[left] = directions.nearest(left)[0]
        noisy = np.flatnonzero(self.signatures.measurable & (labels < 0))
        labels[noisy] = np.where(self._lean(directions, noisy), self._joined(directions, noisy), -1)
        return labels

    def _bar(self, first: Matrix | int, second: Matrix | int) -> Matrix:
        """The threshold between the means of so many members, which their own shares make less alike."""
        shares = (n * self.common / (1 + (n - 1) * self.common) for n in (first, second))
        return self.threshold * np.minimum(np.sqrt(next(shares) * next(shares)) / SAME_PROGRAM, 1)

    def _reaches(
        self, cosine: Matrix, bar: Matrix | float, *errors: Matrix, clear: Mask | bool = True
    ) -> Mask:
        """Whether a cosine is short of the bar by no more than the unluckiest member's would be.

        Doubt alone unites nothing `clear`: that needs the cosine of two members that both lie on the bar.
        """
        z, size = -ndtri(0.5 / (self.clear.sum() + 1)), np.abs(cosine)
        return (size + z * np.sqrt(sum(error**2 for error in errors)) >= bar) & (size >= clear * bar**2)

    def _joined(self, directions: Directions, rows: Index) -> Index:
        """The nearest program of each, or -1 if it is clearly unlike that."""
        program, cosine = directions.nearest(rows)
        own, theirs = (each.error_at(self.threshold) for each in (self.signatures, directions.pooled))
        others = np.maximum(directions.sizes[program] - (directions.labels[rows] == program), 1)
        alike = self._reaches(
            cosine, self._bar(1, others), own[rows], theirs[program], clear=self.clear[rows]
        )
        return np.where(alike, program, -1)

    def _lean(self, directions: Directions, rows: Index) -> Mask:
        """Which of these lie further along some program than noise would."""
        (program, cosine), each, pooled = directions.nearest(rows), self.signatures, directions.pooled
        reliability = pooled.energy / (pooled.energy + each.shift.shape[1] * pooled.variance)
        z = cosine * np.sqrt(reliability[program] * each.energy[rows] / (each.variance[rows] + 1e-300))
        return q_values(np.minimum(two_sided(z) * len(directions.sizes), 1)) <= LEVEL

    def _founded(self, labels: Index) -> Index:
        """The clear signatures that fit no program make new groups, the clearest first."""
        free = self.signatures.clearest(self.clear & (labels < 0))
        for number, rows in enumerate(free[part] for part in pieces(len(free), MOST_COMPARED)):
            if number:
                labels[rows] = self._joined(Directions(self.signatures, labels.copy()), rows)
                rows = rows[labels[rows] < 0]
            labels[rows] = (
                labels.max() + 1 + cut_tree(self.signatures.cosines(rows, rows), float(self._bar(1, 1)))
            )
        return labels

    def _programs(self, labels: Index) -> Index:
        """Without the groups that are too faint, sums of others, or like a larger one."""
        directions = Directions(self.signatures, labels)
        order = np.lexsort((directions.pooled.error, -directions.sizes))
        groups, sizes, every = directions.pooled.take(order), directions.sizes[order], np.arange(len(order))
        kept = (sizes > 1) | np.isin(order, labels[self.founders])
        error = groups.error_at(self.threshold)
        parts = [every[part] for part in row_blocks((len(order), len(order)))]
        for rows in reversed(parts):
            sources = self._summed_from(groups, sizes, rows, kept)
            for place in np.flatnonzero(kept[rows] & (sources[:, 1] >= 0))[::-1]:
                kept[rows[place]] = not kept[sources[place][sources[place] >= 0]].all()
        for rows in parts:
            bar = self._bar(sizes[rows, None], sizes)
            alike = self._reaches(groups.cosines(rows, every), bar, error[rows, None], error)
            alike &= every < rows[:, None]
            for place in np.flatnonzero(alike.any(axis=1)):
                kept[rows[place]] &= not (alike[place] & kept).any()
        return renumbered(np.where(np.isin(labels, order[kept]), labels, -1))

    def _summed_from(self, groups: Signatures, sizes: Vector, rows: Index, kept: Mask) -> Index:
        """For each of some groups the others whose sum it is, padded with -1.

        Counting noise can leave a program in the span of its relatives. But a sum's parts are nearly
        orthogonal, and few perturbations hit the same ones in the same proportions.
        """
        every, bar = np.arange(len(sizes)), max(SUMMED, self.threshold**0.5)
        least = sizes[rows] * np.where(sizes[rows] > FEW, 2, 0.5)
        allowed = kept & (sizes >= least[:, None]) & (every != rows[:, None])
        cosines = groups.cosines(rows, every) * allowed
        found = split(groups.take(rows), groups, cosines, np.abs(cosines).argmax(axis=1), allowed)
        plain = np.sum(np.take_along_axis(cosines, found.program, axis=1) ** 2 * (found.program >= 0), axis=1)
        is_sum = self._reaches(
            np.sqrt(np.abs(found.explained.clip(max=plain))), bar, groups.error_at(bar)[rows]
        )
        return np.where(is_sum[:, None], found.program, -1)
