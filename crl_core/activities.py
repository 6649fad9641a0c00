"""Program activities: pathway scores, each a weighted sum of log expression that needs only its own cell.

Unlike the latent values they are not unmixed from one another, and no label or batch enters them.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from crl_core.arrays import Block, Index, Mask, Matrix, Vector
from crl_core.layout import MIN_CELLS, indicator
from crl_core.preprocessing.normalisation import dense, group_means, size_weights, uncapped
from crl_core.preprocessing.preparation import LEAST_SD

# Expression is on a linear scale, as counts are, but its depth is lost.
Kind = Literal["counts", "expression", "measurements"]

# With less of its signal left, a score is more that of some other genes than of the program.
LEAST_COVERAGE = 0.5
# The sizes at which expected logarithms are tabulated. They reach from a bulk sample down to one cell.
LOG_SIZES = np.log(2) * np.arange(-16, 8.5, 0.5)
# The nodes of Frullani's integral. It is smooth in log t, so this step is exact to four digits.
STEP = 0.75
NODES = np.exp(np.arange(-24, 3, STEP))
# Poisson counts for all purposes, without a division by zero.
LEAST_DISPERSION = 1e-4


@dataclass(frozen=True)
class Expression:
    """What turns counts, or expression in any unit, into the logarithms that are scored."""

    mean: Vector  # (genes,): of the reference cells, at size 1
    weights: Vector  # (genes,): of the total that gives a cell's size
    dispersion: Vector | None  # (genes,): negative binomial; None unless the run had counts

    def size(self, values: Block) -> Vector:
        """Against the reference cells on the same genes, so it does not matter which others were measured."""
        return values @ self.weights / (self.mean @ self.weights or np.nan)

    def expected(self, log_sizes: Vector) -> Matrix:
        """`E log1p(counts / size)` of a reference cell, which rises with its size. Returns (sizes, genes).

        `log1p(x)` is the integral of `(1 - exp(-t x)) exp(-t) / t`, and the mean of `exp(-t x)` is known.
        """
        if (dispersion := self.dispersion) is None:
            return np.zeros((len(log_sizes), len(self.mean)))
        rates = (np.outer(-size * np.expm1(-NODES / size), self.mean) for size in np.exp(log_sizes))
        weights = STEP * np.exp(-NODES)
        return np.array([weights @ -np.expm1(-np.log1p(dispersion * rate) / dispersion) for rate in rates])

    def of_genes(self, genes: Index) -> "Expression":
        dispersion = None if self.dispersion is None else self.dispersion[genes]
        return Expression(self.mean[genes], self.weights[genes], dispersion)


@dataclass(frozen=True)
class Scorer:
    """`activity = (log1p(values / size) - expected(size) - centre) @ weights`."""

    loadings: Matrix  # (genes, programs), turned so that the leading genes rise
    weights: Matrix  # (genes, programs)
    centre: Vector  # (genes,)
    expression: Expression | None  # None for measurements, which are scored as they are

    def score(self, values: Block, size: Vector | None, counted: bool) -> Matrix:
        """The activities (cells, programs) of values (cells, genes). NaN for a cell that has no size.

        size: depth over the run's median, if known. Values that are not `counted` get the run's depth.
        """
        if self.expression is None:
            return (dense(values) - self.centre) @ self.weights
        size = self.expression.size(values) if size is None else size
        size = np.where(size > 0, size, np.nan)
        logged = uncapped("counts", values.shape[1]).logged(values, size)
        zero = np.column_stack([np.interp(np.log(size) * counted, LOG_SIZES, each) for each in self._zero.T])
        return logged @ self.weights.astype(np.float32) - zero

    @cached_property
    def _zero(self) -> Matrix:
        assert self.expression
        return (self.expression.expected(LOG_SIZES) + self.centre) @ self.weights

    def of_genes(self, genes: Index) -> "Scorer":
        expression = self.expression and self.expression.of_genes(genes)
        return Scorer(self.loadings[genes], self.weights[genes], self.centre[genes], expression)

    def signal(self, sized: bool) -> Vector:
        """How far each activity moves with one unit of its program.

        Unless cells come `sized`, their size moves with the program too, and takes that much away.
        """
        direct = np.sum(self.weights * self.loadings, axis=0)
        if sized or (known := self.expression) is None:
            return direct
        by_size = known.size((1 + known.mean) * self.loadings.T)
        return direct - by_size * (known.mean / (1 + known.mean) @ self.weights)

    def restricted(self, genes: Index, was_sized: bool, sized: bool) -> tuple["Scorer", Vector]:
        """The scorer for input that has only these genes, and the share of each program's signal they carry.

        The weights make up for what is missing. They are NaN for a program that has too little left.
        """
        part, whole = self.of_genes(genes), self.signal(was_sized)
        share = np.divide(part.signal(sized), whole, out=np.zeros(len(whole)), where=np.abs(whole) > 0)
        weights = part.weights / np.where(share >= LEAST_COVERAGE, share, np.nan)
        return replace(part, weights=weights), np.nan_to_num(share).clip(0, 1)


def gene_signs(loadings: Matrix) -> Vector:
    """+1 for a program whose leading genes have positive loadings, else -1. Cubes let those genes decide.

    >>> gene_signs(np.array([[-1.0, 1.0], [0.4, 0.0], [0.4, 0.0], [0.4, 0.0]])).tolist()
    [-1, 1]
    """
    return np.where(np.sum(loadings**3, axis=0) < 0, -1, 1)


def fit_scorer(
    loadings: Matrix, values: Matrix, condition: Index, reference: Mask, size: Vector | None, kind: Kind
) -> Scorer:
    """A scorer under which the `reference` cells have mean 0 and standard deviation 1.

    A standardised gene weighs as the signed square of its standardised loading. With plain loadings, the many
    genes that a program barely moves would bring in whatever else they follow.

    loadings: (genes, programs). values: (cells, genes), a sample. condition: (cells,), codes from 0.
    """
    loadings, counted = loadings * gene_signs(loadings), kind == "counts"
    expression, levels, expected = None, values.astype(float), np.zeros(len(loadings))
    if kind != "measurements":
        by_gene = size_weights(values, indicator(condition))
        size = values @ by_gene if size is None else size
        counts, sizes = levels[reference], size[reference, None]
        mean = counts.sum(axis=0) / sizes.sum()
        expression = Expression(mean, by_gene, _dispersion(counts, sizes * mean) if counted else None)
        levels = np.log1p(levels / size[:, None])
        expected = _shares(np.log(size[reference])) @ expression.expected(LOG_SIZES)
    spread = np.maximum(_spread(levels, condition, reference), LEAST_SD if expression else 0)
    weights = loadings * np.abs(loadings) / np.where(spread > 0, spread, np.inf)[:, None] ** 3
    scorer = Scorer(loadings, weights, levels[reference].mean(axis=0) - expected, expression)
    unit = _spread(scorer.score(values, size, counted), condition, reference)
    return replace(scorer, weights=weights / np.where(unit > 0, unit, np.nan))


def _dispersion(counts: Matrix, means: Matrix) -> Vector:
    excess = np.sum((counts - means) ** 2 - means, axis=0)
    return np.maximum(excess / np.maximum(np.sum(means**2, axis=0), 1), LEAST_DISPERSION)


def _shares(log_sizes: Vector) -> Vector:
    """What each tabulated size contributes to a mean of values interpolated at these."""
    return np.array([np.interp(log_sizes, LOG_SIZES, node).mean() for node in np.eye(len(LOG_SIZES))])


def _spread(values: Matrix, condition: Index, reference: Mask) -> Vector:
    """The reference's standard deviations. A few bulk samples borrow from all conditions' replicates."""
    if reference.sum() >= MIN_CELLS:
        return values[reference].std(axis=0)
    if not (freedom := len(values) - len(np.unique(condition))):
        return values.std(axis=0)
    return np.sqrt(np.sum((values - group_means(values, condition)[condition]) ** 2, axis=0) / freedom)
