"""Every perturbation by every gene, a few rows at a time, whatever the design that it comes from."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtr, ndtri, stdtr

from crl_core.arrays import Index, Matrix, Vector
from crl_core.inference.rates import q_values


@dataclass(frozen=True)
class GeneEffects:
    """All are (perturbations, genes), with NaN where there is no test.

    change: a log2 fold change, or a difference of measurements. z: the test's normal score.
    doubt: one over the degrees of freedom of the change's standard `error`.
    """

    change: Matrix
    error: Matrix
    z: Matrix
    doubt: Matrix

    @cached_property
    def q_value(self) -> Matrix:
        return q_values(two_sided(self.z))

    def of(self, rows: Index) -> "GeneEffects":
        return GeneEffects(self.change[rows], self.error[rows], self.z[rows], self.doubt[rows])


# From the places of some perturbations to their effects.
GeneTable = Callable[[Index], GeneEffects]


@dataclass(frozen=True)
class Contrasts:
    """One context's single perturbations against its controls. The vectors have an entry for each.

    genes: the effects of the perturbations at some places.
    gene_share: the share of the error rate that the tests of the genes get.
    p_value: of any further tests, over their shares. NaN if a perturbation cannot be tested at all.
    """

    perturbations: list[str]
    n_cells: Vector
    effect: Vector
    own_gene: Index
    genes: GeneTable
    p_value: Vector
    gene_share: float = 1.0


def from_student(t: Matrix, freedom: Matrix) -> Matrix:
    """The normal scores with the same tails as these t statistics."""
    return -np.sign(t) * ndtri(stdtr(freedom, -np.abs(t)))


def two_sided(z: Matrix) -> Matrix:
    return 2 * ndtr(-np.abs(z), dtype=float)


def simes(q: Matrix) -> Vector:
    """Each row's least q-value, which is Simes's p-value for any change. NaN if it has none."""
    return np.fmin.reduce(q, axis=1, initial=np.nan)
