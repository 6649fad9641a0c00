"""What a plan is for. Each question gives its chances under any design, for the effect seen or for others."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from scipy.special import ndtr, ndtri

from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.layout import MIN_CELLS
from crl_core.network.calling import PRIOR_PAIRS
from crl_core.power import beliefs
from crl_core.power.beliefs import Belief
from crl_core.power.chances import Pilot, bar, gene_test, joint_test, shift_of
from crl_core.power.designs import Design, Errors

# A broad effect moves its clearest gene by this share of its whole length; in Papalexi's, by 0.44 or more.
CLEAREST_GENE = 0.5
# A scattered effect moves this many genes, each as much as the others.
SCATTERED_GENES = 100


class Question(Protocol):
    """Of some `rows` of a pilot's singles."""

    @property
    def pilot(self) -> Pilot: ...

    @property
    def rows(self) -> Index: ...

    @property
    def genes(self) -> Index:
        """Those whose noise among guides and replicates matters."""

    def seen(self, design: Design) -> Vector:
        """The chance of a call, given what the pilot shows of the effect."""

    def sized(self, design: Design, sizes: Vector) -> Matrix:
        """The same for effects of given sizes. Returns (rows, sizes)."""


def testable(pilot: Pilot, design: Design, rows: Index) -> Mask:
    """Which of the `rows` have the cells to be tested at all."""
    return (
        np.minimum(design.n_cells[rows], design.n_controls) >= MIN_CELLS if pilot.noise.tests else rows >= 0
    )


@dataclass(frozen=True)
class Activity:
    """Will these perturbations have a detectable effect?

    A size is a distance along the components or, with a `gene`, a change in that gene alone.
    """

    pilot: Pilot
    rows: Index
    fdr: float
    gene: int | None = None

    @property
    def genes(self) -> Index:
        return np.flatnonzero(~np.isnan(self.pilot.noise.sd))

    def seen(self, design: Design) -> Vector:
        return self.pilot.chances(design, self.pilot.level(design, self.fdr), self.rows)

    def sized(self, design: Design, sizes: Vector) -> Matrix:
        noise, level = self.pilot.noise, self.pilot.level(design, self.fdr)
        errors = Errors(noise, design, self.rows)
        if self.gene is not None:
            return _changed(errors, self.gene, sizes, self.pilot.for_a_gene(level))
        test, gene = noise.tests[0], np.array([noise.reference])
        together = joint_test(errors, test, Belief.known(sizes[None]), level, np.ones((1, 1)))
        # What is confounded with batch or depth can be found by its genes alone.
        alone = gene_test(
            errors, gene, Belief.known(CLEAREST_GENE * sizes[None]), self.pilot.for_a_gene(level)
        )
        return np.where(np.isnan(test.distance[self.rows, None]), alone.chance, together.chance)


class Scattered(Activity):
    """The same for a distance that is spread over genes which vary apart, and so has no component."""

    def sized(self, design: Design, sizes: Vector) -> Matrix:
        level = self.pilot.for_a_gene(self.pilot.level(design, self.fdr))
        n = min(SCATTERED_GENES, len(self.genes))
        errors, gene = Errors(self.pilot.noise, design, self.rows), np.array([self.pilot.noise.reference])
        rises = gene_test(errors, gene, Belief.known(sizes[None] / np.sqrt(n)), level)
        return 1 - (1 - rises.chance) ** n


@dataclass(frozen=True)
class Family:
    """Tests that share a false-discovery rate: the `scores` of some `rows` in some `genes`, NaN for none.

    n_tests: in the whole family, of which these may be a sample. widening: what its scores are divided by.
    """

    rows: Index
    genes: Index
    scores: Matrix
    n_tests: int
    widening: float = 1.0


@dataclass(frozen=True)
class Change:
    """Will one perturbation be seen to change one gene? Both are in the `family`.

    gated: it counts only if the perturbation is active, as genes do and edges do not.
    """

    pilot: Pilot
    row: int
    gene: int
    family: Family
    fdr: float
    gated: bool

    @property
    def rows(self) -> Index:
        return np.array([self.row])

    @property
    def genes(self) -> Index:
        return np.array([self.gene])

    def seen(self, design: Design) -> Vector:
        family, errors = self.family, Errors(self.pilot.noise, design, self.rows)
        at = np.ix_(family.rows == self.row, family.genes == self.gene)
        own = Belief(*(each[at] for each in vars(self._belief).values()))
        each = [
            share * gene_test(errors, self.genes, own, level).chance for share, level in self._bars(design)
        ]
        return np.sum(each, axis=0)[:, 0]

    def sized(self, design: Design, sizes: Vector) -> Matrix:
        errors = Errors(self.pilot.noise, design, self.rows)
        return np.sum(
            [share * _changed(errors, self.gene, sizes, p) for share, p in self._bars(design)], axis=0
        )

    @cached_property
    def _belief(self) -> Belief:
        family = self.family
        in_a_row = np.sum(~np.isnan(family.scores), axis=1).max()
        return beliefs.of_genes(self.pilot.noise, family.rows, family.genes, family.scores, in_a_row)

    def _bars(self, design: Design) -> list[tuple[float, float]]:
        """The p-values that the change may need, each after its chance of being the one."""
        family, errors = self.family, Errors(self.pilot.noise, design, self.family.rows)
        scale = family.n_tests / max(np.sum(~np.isnan(family.scores)), 1)

        def widened(level: float) -> float:
            return float(2 * ndtr(ndtri(level / 2) * family.widening))

        def chances(level: float) -> Matrix:
            return gene_test(errors, family.genes, self._belief, widened(level)).chance * scale

        plain = bar(chances, self.fdr, family.n_tests)
        if not self.gated:
            # A source that moves many genes needs less evidence for one more, in proportion to their odds.
            found, is_pair = chances(plain) / scale, ~np.isnan(family.scores)
            share = (1 + found.sum()) / (2 + is_pair.sum())
            others = np.ix_(family.rows == self.row, family.genes != self.gene)
            own = min(
                (found[others].sum() + PRIOR_PAIRS * share) / (is_pair[others].sum() + PRIOR_PAIRS), 0.5
            )
            return [(1.0, widened(self.fdr * own / (1 - own)))]
        level = self.pilot.level(design, self.fdr)
        is_known = not np.isnan(family.scores).all()
        active = float(self.pilot.chances(design, level, self.rows)[0]) * is_known
        return [(active, plain), (1 - active, min(self.pilot.for_a_gene(level), plain))]


def _changed(errors: Errors, gene: int, changes: Vector, level: float) -> Matrix:
    genes = np.array([gene])
    return gene_test(errors, genes, Belief.known(shift_of(errors.noise, genes, changes[None])), level).chance
