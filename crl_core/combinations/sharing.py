"""How much of each single's change is left beside its partners'.

A perturbation loses what a partner upstream has done already, where the screen shows that route. What is left
saturates, the more so the harder the partners push the same genes.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.combinations.denoising import Singles

# Two singles that each contain nine tenths of the other have settled to 0.002 after this many sweeps.
SWEEPS = 30
# The saving is only an estimate, and too high where genes vary together. So this share of it is spent.
SPENT = 0.5


@dataclass(frozen=True)
class Routes:
    """What the network and the fitted graph say of the singles.

    pushes: (singles, singles), how far the row moves the column's gene, as a share of the column's own push.
    pathway: (singles,), a code shared by the singles of one program that the network connects.
    upstream: (programs, programs), whether the fitted model has a path from the row to the column.
    """

    pushes: sparse.csr_array
    pathway: Index
    upstream: Mask

    @classmethod
    def of(cls, pushes: sparse.csr_array, program: Index, upstream: Mask) -> "Routes":
        """pushes: negative where the row moves the gene the other way. That too connects a pathway."""
        source, target = pushes.nonzero()
        inside = (program[source] == program[target]) & (program[source] >= 0)
        within = sparse.csr_array((np.ones(inside.sum()), (source[inside], target[inside])), pushes.shape)
        return cls(pushes, connected_components(within, directed=False)[1], upstream)

    def limits(self, rows: Index) -> Matrix:
        """The largest share of the column's change that the row can make through it, (r, r)."""
        pushes = self.pushes[rows][:, rows].toarray()
        indirect = (self.pathway[rows, None] == self.pathway[rows]) & (np.maximum(pushes, pushes.T) <= 0)
        return np.where(indirect, np.inf, pushes.clip(min=0))


def counted_once(gram: Matrix, limits: Matrix) -> Vector:
    """The weights at which no single's change is made twice. gram: (r, r), the changes' inner products.

    A makes a share u of B's change, as far as `limits` allow and as its own change contains B's. In a linear
    model with knockouts, B's weight is then 1 - u times A's. Of two that contain each other, the stronger
    holds.

    >>> counted_once(np.array([[4.0, 2], [2, 1]]), np.full((2, 2), np.inf)).tolist()
    [1.0, 0.0]
    """
    through = np.clip(gram / (np.diag(gram) + 1e-30), 0, limits) * (1 - np.eye(len(gram)))
    weights = np.ones(len(gram))
    for member in np.tile(np.argsort(np.diag(gram)), SWEEPS * through.any()):
        weights[member] = max(1 - weights @ through[:, member], 0)
    return weights


def saturated(singles: Singles, rows: Index, weights: Vector) -> Vector:
    """Each weight over 1 + load, as in Michaelis and Menten's law.

    The load is the partners' push on the genes that the single moves, in either direction, as a share of the
    screen's strongest change. So a partner that is inert, or moves other genes, takes nothing.
    """
    sizes = np.abs(singles.whitened(rows), dtype=float)
    gram = sizes @ sizes.T
    load = (gram @ weights - np.diag(gram) * weights) / (np.sqrt(np.diag(gram)) * singles.reach + 1e-30)
    return weights / (1 + load)


def affordable(singles: Singles, rows: Index, move: Vector) -> float:
    """The share of a `move` (genes,) from the sum that costs at most `SPENT` of what denoising has saved.

    Singles cannot show whether their pairs add. If they do, a prediction that keeps within this limit is
    still as good as the sum of the measured changes.
    """
    if singles.saved is None:
        return 0.0
    saved = singles.saved[1 + rows].sum() + (len(rows) - 1) ** 2 * singles.saved[0]
    return float(min(np.sqrt(SPENT * max(saved, 0) / (move @ move + 1e-30)), 1))
