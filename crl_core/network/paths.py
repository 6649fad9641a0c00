"""Which total effects are direct: no path through other perturbed genes explains them."""

from dataclasses import dataclass

import numpy as np

from crl_core import progress
from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.network.totals import Totals
from crl_core.tables import table

# An effect is direct if this many standard errors of it are left unexplained.
DIRECT_Z = 3.0
# A gene's regression has at most this many candidate parents, the least explained ones.
MOST_PARENTS = 100


@dataclass(frozen=True)
class Paths:
    """real: (perturbations, measured nodes), the called effects. direction, anchor: (perturbations,).

    An anchor is the change in the perturbed gene's own activity, averaged over its cells.
    """

    totals: Totals
    real: Mask
    direction: Index
    anchor: Vector

    def unexplained(self) -> Matrix:
        """For each (node, measured node), the standard errors of its effect that paths leave.

        It is the mean of two readings. The best single mediator holds up where mechanisms saturate, and a
        joint regression where several paths add.
        """
        nodes, real = self.totals.nodes, np.nonzero(self.real)
        changes, left, sign = (
            table((n, self.real.shape[1])) for n in (len(self.real), *[len(nodes.names)] * 2)
        )
        changes[real], left[:] = self.totals.change[real], -np.inf
        np.add.at(sign, (nodes.of[real[0]], real[1]), changes[real] * self.direction[real[0]])
        # For each node, the perturbation that speaks for its fall and that for its rise.
        speaker = np.zeros((2, len(left)), int)
        for side, way in enumerate((-1, 1)):
            order = np.lexsort((self.real.sum(axis=1), self.direction == way))
            speaker[side, nodes.of[order]] = order
        for row in np.flatnonzero(self.real.any(axis=1)).tolist():
            targets = np.flatnonzero(self.real[row])
            through = speaker[(changes[row, targets] > 0).astype(int), targets]
            own = self._beyond_one_mediator(changes, row, targets, through)
            left[nodes.of[row], targets] = np.maximum(left[nodes.of[row], targets], own)
        for target in np.flatnonzero(self.real.any(axis=0)).tolist():
            ranked = np.argsort(-left[:, target], kind="stable")[:MOST_PARENTS]
            parents = ranked[np.isfinite(left[ranked, target])]
            jointly = self._in_regression(changes, target, parents, np.sign(sign[parents, target]))
            rest = np.minimum(left[:, target], 0)
            rest[parents] = (left[parents, target] + jointly) / 2
            left[:, target] = rest
            progress.report("targets traced", target + 1, left.shape[1])
        return left

    def _beyond_one_mediator(self, changes: Matrix, row: int, targets: Index, through: Index) -> Vector:
        """through: for each of the row's `targets`, a perturbation of that gene."""
        own, error = changes[row, targets], self.totals.error[row, targets]
        onward = changes[np.ix_(through, targets)] / self.anchor[through, None]
        shares = own[:, None] * onward / np.where(own == 0, np.inf, own)
        best, each = shares.argmax(axis=0), np.arange(len(targets))
        share = np.maximum(shares[best, each], 0)
        second = np.nan_to_num(self.totals.error[through[best], targets]) / self.anchor[through[best]]
        of_path = (own[best] * second) ** 2 + (error[best] * onward[best, each]) ** 2
        return (
            np.abs(self.totals.z[row, targets]) * (1 - share) / np.sqrt(1 + (share > 0) * of_path / error**2)
        )

    def _in_regression(self, changes: Matrix, target: int, parents: Index, sign: Vector) -> Vector:
        """The target's changes on those of its candidate parents, of which the weakest leaves in turn."""
        totals, is_measured = self.totals, parents < changes.shape[1]
        moved = np.where(is_measured, changes[:, np.where(is_measured, parents, 0)], 0)
        x = np.where(totals.nodes.of[:, None] == parents, self.anchor[:, None], moved)
        rows = totals.tested[:, target] & x.any(axis=1) & (totals.error[:, target] > 0)
        error = totals.error[rows, target].astype(float)
        x, y = x[rows] / error[:, None], totals.change[rows, target] / error
        gram = x.T @ x
        inverse = np.linalg.inv(gram + np.diag(1e-6 * np.diag(gram) + 1e-12))
        slopes, scores, kept = inverse @ (x.T @ y), np.zeros(len(parents)), np.arange(len(parents))
        while len(kept):
            scores[kept] = (sign * slopes)[kept] / np.sqrt(np.diag(inverse)[kept])
            if scores[weakest := kept[scores[kept].argmin()]] > DIRECT_Z:
                break
            pull = inverse[weakest] / inverse[weakest, weakest]
            slopes, inverse = slopes - pull * slopes[weakest], inverse - np.outer(pull, inverse[weakest])
            kept = kept[kept != weakest]
        return scores
