"""Which pairs an experiment would teach most about.

A pair teaches more the further it may lie from the sum of its singles, and less when a better pair probes the
same two programs.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from math import isqrt

import numpy as np

from crl_core.arrays import Index, Matrix, Vector
from crl_core.combinations.forecasts import SURPRISE
from crl_core.combinations.predictor import Members, Predictor, plan, trust_in_scores

# Pairs are scored this many first members at a time, so that memory grows with the singles, not the pairs.
BLOCK = 256
# The most singles whose pairs are scored, so that the time does not grow with their square either.
MOST_SINGLES = 1500
# Score addition's part goes with the square of the trust, so below this it is not worth computing.
LEAST_TRUST = 0.1
# Below this cosine, two changes have under a tenth of their variance in common.
LEAST_COSINE = 0.3
# A change this small against its partner's is unlikely to alter it.
WEAK = 0.2


@dataclass(frozen=True)
class Ranking:
    """pairs: (n, 2), best first. cosine: (n,), between the two changes.

    parts: (n, 3), the squared departure from the sum that is expected of two effects of this size, of
    their acting on the same genes, and from score addition; in units of the genes' noise.
    rivals: (n,), about how many pairs of the same two programs are at least as strong, this one included.
    """

    pairs: Index
    cosine: Vector
    parts: Matrix
    rivals: Vector

    @property
    def departure(self) -> Vector:
        return np.sqrt(self.parts.sum(axis=1))

    @property
    def score(self) -> Vector:
        """The n-th experiment on one question moves the answer by about 1 / n of its departure."""
        return self.departure / self.rivals

    def best(self, limit: int) -> "Ranking":
        score = self.score
        kept = (
            np.sort(np.argpartition(-score, limit)[:limit]) if len(score) > limit else np.arange(len(score))
        )
        kept = kept[np.argsort(-score[kept], kind="stable")]
        return Ranking(self.pairs[kept], self.cosine[kept], self.parts[kept], self.rivals[kept])


def rank_pairs(predictor: Predictor, skip: Collection[Members], limit: int) -> Ranking:
    """The best `limit` pairs apart from `skip`. Score addition's part only reorders those."""
    sizes, every = predictor.singles.sizes(), len(predictor.program)
    place, skipped = _places(sizes, predictor.program), [min(p) * every + max(p) for p in skip if len(p) == 2]
    # A score is nearly a product of one factor for each single, so the best pairs are among these.
    chosen = np.sort(
        np.argsort(-np.sqrt(sizes) / place, kind="stable")[: max(MOST_SINGLES, isqrt(2 * limit) + 2)]
    )
    changes, sizes, place, m = predictor.singles.whitened(chosen), sizes[chosen], place[chosen], len(chosen)
    ranking = Ranking(np.empty((0, 2), int), np.empty(0), np.empty((0, 3)), np.empty(0))
    for first in range(0, m, BLOCK):
        a, b = np.nonzero(np.arange(first, min(first + BLOCK, m))[:, None] < np.arange(m))
        wanted = ~np.isin(chosen[a + first] * every + chosen[b], skipped)
        a, b = a[wanted] + first, b[wanted]
        inner = changes[first : first + BLOCK] @ changes[first:].T
        cosine = inner[a - first, b - first] / (sizes[a] * sizes[b] + 1e-30)
        ranking = Ranking(
            np.r_[ranking.pairs, chosen[np.column_stack([a, b])]],
            np.r_[ranking.cosine, cosine],
            np.r_[ranking.parts, _expected(sizes[a], sizes[b], cosine)],
            np.r_[ranking.rivals, place[a] * place[b]],
        ).best(limit)
    ranking.parts[:, 2] = _from_score_addition(predictor, ranking.pairs)
    return ranking.best(limit)


def reasons(
    ranking: Ranking, predictor: Predictor, singles: Sequence[str], programs: Sequence[str]
) -> Iterator[str]:
    """What an experiment on each ranked pair would test."""
    sizes = predictor.singles.sizes()
    for pair, cosine, parts in zip(ranking.pairs, ranking.cosine, ranking.parts, strict=True):
        first, second = predictor.program[pair]
        if first == second < 0:
            yield "Neither belongs to a program: tests only whether each hides the other's effect."
        elif first == second and cosine >= 0:
            yield f"Both push the program {programs[first]} the same way: tests whether it saturates."
        elif first == second:
            yield f"They push the program {programs[first]} in opposite ways: tests which one prevails."
        elif parts.argmax() == 2:
            yield "Score addition predicts that one alters the other's effect: tests that interaction."
        elif sizes[pair].min() <= WEAK * sizes[pair].max():
            weaker = singles[pair[sizes[pair].argmin()]]
            yield f"{weaker} does little beside its partner: tests whether it modifies the partner's effect."
        elif cosine >= LEAST_COSINE:
            yield "They move the same genes the same way: tests for redundancy or synergy."
        elif cosine <= -LEAST_COSINE:
            yield "They move the same genes in opposite ways: tests whether one suppresses the other."
        else:
            yield "They act in largely separate ways: tests whether they are independent."


def _places(sizes: Vector, program: Index) -> Vector:
    """1 for a program's strongest single, 2 for its next, and so on; 1 for a single without a program."""
    place = np.ones(len(sizes))
    for members in (np.flatnonzero(program == code) for code in np.unique(program[program >= 0])):
        place[members[np.argsort(-sizes[members], kind="stable")]] = 1 + np.arange(len(members))
    return place


def _expected(a: Vector, b: Vector, cosine: Vector) -> Matrix:
    """The unforeseen part of `forecasts`, and what saturation takes from the sum or, if opposed, may add."""
    cross = 2 * np.abs(cosine) * a * b
    length = a**2 + b**2 + cross
    lost = np.sqrt(length) - np.sqrt(np.maximum(length - cross * cosine**2, 0))
    return np.column_stack([SURPRISE**2 * a * b, lost**2, np.zeros(len(a))])


def _from_score_addition(predictor: Predictor, pairs: Index) -> Vector:
    if predictor.responses is None:
        return np.zeros(len(pairs))
    slopes = predictor.responses.slopes / np.sqrt(predictor.singles.gene_noise)
    metric, parts = slopes @ slopes.T, np.zeros(len(pairs))
    for number, pair in enumerate(pairs):
        if (trust := trust_in_scores(predictor, pair)) > LEAST_TRUST:
            departure = trust * plan(predictor, tuple(pair)).departure
            parts[number] = departure @ metric @ departure
    return parts
