"""Learning from measured combinations what the singles alone get wrong, by kernel ridge regression."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from crl_core.arrays import Matrix, Vector
from crl_core.combinations.denoising import Singles

# Leave-one-out chooses among these. The last is as good as learning nothing.
RIDGES = np.r_[2.0 ** np.arange(-3, 7), 1e6]
# With fewer, leave-one-out is a coin toss.
FEWEST_COMBINATIONS = 5
FOLDS = 10

Sets = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Correction:
    """Adds gain * the predicted change + kernel(combination, members) @ coefficients.

    members: the combinations that were learned from. coefficients: (combinations, genes).
    """

    members: list[list[int]]
    gain: float
    coefficients: Matrix

    def __call__(self, singles: Singles, combinations: Sets, changes: Matrix) -> Matrix:
        """What to add to the `changes` (combinations, genes) that the singles alone predict."""
        return self.gain * changes + _kernel(singles, combinations, self.members) @ self.coefficients


def learn(singles: Singles, combinations: Sets, predicted: Matrix, measured: Matrix) -> Correction:
    """predicted, measured: the means (combinations, genes), the first from the singles alone."""
    changes, residuals = predicted - singles.control, measured - predicted
    gain = float((changes * residuals).sum() / ((changes**2).sum() + 1e-30))
    rest, kernel = residuals - gain * changes, _kernel(singles, combinations, combinations)
    inverses = [np.linalg.inv(kernel + ridge * np.eye(len(kernel))) for ridge in RIDGES]
    best = min(
        inverses, key=lambda inverse: (np.linalg.norm(inverse @ rest, axis=1) / np.diag(inverse)).mean()
    )
    return Correction([list(members) for members in combinations], gain, (best @ rest).astype(np.float32))


def cross_validate(
    singles: Singles, combinations: Sets, predicted: Matrix, measured: Matrix, rng: np.random.Generator
) -> Matrix:
    """Each combination's correction from a fit, ridge and gain included, that never saw it."""
    fold, corrections = rng.permutation(len(combinations)) % FOLDS, np.empty_like(predicted)
    for number in np.unique(fold):
        seen, unseen = np.flatnonzero(fold != number).tolist(), np.flatnonzero(fold == number).tolist()
        fitted = learn(singles, [combinations[i] for i in seen], predicted[seen], measured[seen])
        changes = predicted[unseen] - singles.control
        corrections[unseen] = fitted(singles, [combinations[i] for i in unseen], changes)
    return corrections


def _kernel(singles: Singles, left: Sets, right: Sets) -> Matrix:
    """A constant, the cosine of the summed changes and its square, and the share of members in common."""

    def direction(members: Sequence[int]) -> Vector:
        summed = singles.whitened(np.array(members)).sum(axis=0, dtype=float)
        return summed / (np.linalg.norm(summed) + 1e-30)

    cosine = np.array([direction(each) for each in left]) @ np.array([direction(each) for each in right]).T
    common = np.array([[len({*a} & {*b}) / np.sqrt(len(a) * len(b)) for b in right] for a in left])
    return (1 + cosine + cosine**2 + common) / 4
