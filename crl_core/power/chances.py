"""The chance that a screen of some design calls a perturbation, a gene or an edge."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtr, ndtri

from crl_core.arrays import Index, Matrix, Vector
from crl_core.effects.noise import JointTest, Noise
from crl_core.power import beliefs
from crl_core.power.beliefs import Belief
from crl_core.power.designs import Design, Errors

# How much a screen will call, which sets its bar, is reckoned from at most this many perturbations.
MOST_SAMPLED = 200
# That bar settles in this many rounds.
ROUNDS = 4
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(11)


@dataclass(frozen=True)
class Pilot:
    """One context of a finished screen. The results keep it, so its field names are a format."""

    singles: list[str]
    noise: Noise
    leading: Index  # (singles, a few): the genes with the largest scores
    scores: Matrix  # theirs

    @cached_property
    def n_tests(self) -> int:
        return int(np.sum(~np.isnan(self.noise.sd)))

    @cached_property
    def rows(self) -> Index:
        return np.arange(len(self.singles))

    @cached_property
    def sampled(self) -> Index:
        return self.rows[:: 1 + (len(self.rows) - 1) // MOST_SAMPLED]

    @cached_property
    def _beliefs(self) -> list[Belief]:
        genes = beliefs.of_genes(self.noise, self.rows, self.leading, self.scores, self.n_tests)
        return [genes, *(beliefs.of_joint(self.noise, test) for test in self.noise.tests)]

    def level(self, design: Design, fdr: float) -> float:
        """The p-value that a perturbation needs."""
        scale = len(self.rows) / len(self.sampled)
        return bar(lambda level: self.chances(design, level, self.sampled) * scale, fdr, len(self.rows))

    def chances(self, design: Design, level: float, rows: Index) -> Vector:
        """That each of the `rows` is active, by any of its genes or any joint test."""
        errors, (genes, *joint) = Errors(self.noise, design, rows), (each.of(rows) for each in self._beliefs)
        tests = [gene_test(errors, self.leading[rows], genes, self.for_a_gene(level))]
        for test, belief in zip(self.noise.tests, joint, strict=True):
            kept = errors.kept(test)
            held = Belief(belief.real, belief.shift * kept, belief.variance * kept**2)
            tests.append(joint_test(errors, test, held, level, 1 + (test.spread[rows, None] - 1) * kept**2))
        return any_of(Test(*map(np.hstack, zip(*(vars(test).values() for test in tests), strict=True))))

    def for_a_gene(self, level: float) -> float:
        """The p-value with which one gene makes its perturbation active."""
        return level * self.noise.gene_share / self.n_tests


@dataclass(frozen=True)
class Test:
    """All are (rows, tests). A `shift` that is `real` is called if its measurement passes `critical`."""

    real: Matrix
    shift: Matrix
    critical: Matrix
    along: Matrix  # the measurement's variance along the shift
    across: Matrix  # what other features, and the doubt in its standard error, add
    efficacy: Matrix  # what the choice of guides adds

    @property
    def variance(self) -> Matrix:
        return self.along + self.across + self.efficacy

    @property
    def chance(self) -> Matrix:
        """With the right sign."""
        return self.real * np.nan_to_num(ndtr((np.abs(self.shift) - self.critical) / np.sqrt(self.variance)))


def gene_test(errors: Errors, genes: Index, belief: Belief, level: float) -> Test:
    shift = belief.shift
    along, critical = belief.variance + errors.sampling(genes, shift), errors.critical(genes, level, shift)
    return Test(
        belief.real, shift, critical, along, errors.of_scale(genes, critical), errors.efficacy * shift**2
    )


def joint_test(errors: Errors, test: JointTest, belief: Belief, level: float, spread: Matrix) -> Test:
    critical, across = errors.joint_critical(test, level * test.share, spread)
    along = belief.variance + errors.joint(test, spread)[1]
    return Test(belief.real, belief.shift, critical, along, across, errors.efficacy * belief.shift**2)


def any_of(tests: Test) -> Vector:
    """The chance that some test of a row calls it.

    The tests rise and fall together with the cells' strength along the whole shift. A feature's correlation
    with that strength is its own shift over the whole one's length, and given it they count as independent.
    """
    whole = np.max(tests.real * tests.shift**2, axis=1, keepdims=True) + np.finfo(float).tiny
    together = np.minimum(tests.shift**2 / whole, 1) * tests.along + tests.efficacy
    # Quadrature cannot follow a step, which a correlation of 1 would be.
    share = np.minimum(np.nan_to_num(together / tests.variance), 0.8)
    margin, loading, rest = ndtri(tests.chance), np.sqrt(share), np.sqrt(1 - share)
    missed = [np.prod(ndtr((loading * node - margin) / rest), axis=1) for node in NODES]
    return np.clip(1 - WEIGHTS @ np.array(missed) / WEIGHTS.sum(), 0, 1)


def bar(chances: Callable[[float], Matrix], fdr: float, n_tests: int) -> float:
    """The p-value that Benjamini and Hochberg's rule will ask for, if tests pass one with these `chances`."""
    level = fdr
    for _ in range(ROUNDS):
        level = fdr * min((1 + chances(level).sum()) / n_tests, 1)
    return level


def shift_of(noise: Noise, genes: Index, change: Matrix | float) -> Matrix:
    """The shift that a change makes: a log2 fold change of expression, or else a plain difference."""
    if noise.mean is None:
        return change / noise.sd[genes]
    mean = noise.mean[genes]
    return (np.log1p(np.expm1(mean) * np.exp2(change)) - mean) / noise.sd[genes]
