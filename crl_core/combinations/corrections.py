"""What measured combinations have taught a predictor. `learning` fits it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from crl_core.arrays import Matrix, Vector
from crl_core.combinations.denoising import Singles
from crl_core.combinations.sharing import saturated

Sets = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Correction:
    """Adds gain * the predicted change + saturation * `losses` + kernel(combination, members) @ coefficients.

    members: the combinations that were learned from. coefficients: (combinations, genes).
    surprise: the size of what is still unforeseen, in place of `forecasts.SURPRISE`.
    """

    members: list[list[int]]
    gain: float
    coefficients: Matrix
    saturation: float = 0.0
    surprise: float | None = None

    def __call__(self, singles: Singles, combinations: Sets, changes: Matrix) -> Matrix:
        """What to add to the `changes` (combinations, genes) that the singles alone predict."""
        alike = kernel(singles, combinations, self.members) @ self.coefficients
        # Losses grow with the partners, so a larger combination than any learned from gets only that one's.
        partners = np.array([[max(len(members) - 1, 1)] for members in combinations])
        share = np.minimum((max(map(len, self.members)) - 1) / partners, 1)
        return self.gain * changes + share * self.saturation * losses(singles, combinations) + alike


def losses(singles: Singles, combinations: Sets) -> Matrix:
    """What saturation without a limit does to each sum, (combinations, genes)."""
    each = map(np.array, combinations)
    return np.array([(saturated(singles, r, np.ones(len(r))) - 1) @ singles.changes[r] for r in each])


def kernel(singles: Singles, left: Sets, right: Sets) -> Matrix:
    """A constant, the cosine of the summed changes and its square, and the share of members in common."""

    def direction(members: Sequence[int]) -> Vector:
        summed = singles.whitened(np.array(members)).sum(axis=0, dtype=float)
        return summed / (np.linalg.norm(summed) + 1e-30)

    def holds(sets: Sets) -> sparse.csr_array:
        sizes = np.array(list(map(len, sets)))
        entries = np.repeat(sizes**-0.5, sizes), np.concatenate(sets), np.r_[0, np.cumsum(sizes)]
        return sparse.csr_array(entries, (len(sets), len(singles.changes)))

    cosine = np.array([direction(each) for each in left]) @ np.array([direction(each) for each in right]).T
    common = (holds(left) @ holds(right).T).toarray()
    return (1 + cosine + cosine**2 + common) / 4
