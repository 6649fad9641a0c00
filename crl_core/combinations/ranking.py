"""Which pairs to measure next: those expected to interact most for their size, as a varied panel."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from math import isqrt

import numpy as np

from crl_core.arrays import Index, Matrix, Vector
from crl_core.combinations.forecasts import SURPRISE
from crl_core.combinations.predictor import Members, Predictor, limits, overlap, plan, trust_in_scores

# The most singles whose pairs are scored, so that neither time nor memory grows with their square.
MOST_SINGLES = 1500
# Pairs of weak singles depart further for their size: departures grow about as this power of it.
GROWTH = 0.5
# Score addition's part goes with the square of the trust, so below this it is not worth computing.
LEAST_TRUST = 0.1
# Below this cosine, two changes have under a tenth of their variance in common.
LEAST_COSINE = 0.3
# A change this small against its partner's is unlikely to alter it.
WEAK = 0.2
# What a change counts for that is no larger than its error.
UNCLEAR = 0.01
# The cosine between the changes' absolute values. Those of two unrelated dense changes reach 2 / pi.
SAME_GENES = 0.5


@dataclass(frozen=True)
class Ranking:
    """pairs: (n, 2), in the order in which a panel takes them. The vectors have an entry for each.

    cosine, common: between the two changes, and between their absolute values.
    parts: (n, 3), the squared departure from the sum, over the singles' squared lengths, that is expected of
        their moving the same genes, of a route from one through the other, and from score addition.
    score: the `interaction`, discounted for what the pairs before it have asked already.
    """

    pairs: Index
    cosine: Vector
    common: Vector
    parts: Matrix
    score: Vector

    @property
    def interaction(self) -> Vector:
        return np.sqrt(self.parts.sum(axis=1))


def rank_pairs(predictor: Predictor, skip: Collection[Members], limit: int, budget: int) -> Ranking:
    """The best `limit` pairs apart from `skip`. The first `budget` are chosen one after another."""
    singles = predictor.singles
    energy, errors = singles.sizes() ** 2, singles.doubts()
    promise = energy / (energy + errors + 1e-30) / np.sqrt(_places(energy, predictor.program))
    chosen = np.sort(np.argsort(-promise, kind="stable")[: max(MOST_SINGLES, isqrt(2 * limit) + 2)])
    changes, unclear = singles.whitened(chosen), singles.unclear(chosen)
    gram, sizes = changes @ changes.T, np.sqrt(energy[chosen])
    both, either = np.outer(sizes, sizes) + 1e-30, np.add.outer(*[(energy + errors)[chosen] + 1e-30] * 2)
    common = np.abs(changes, out=changes) @ changes.T / both
    typical = np.median(sizes if unclear.all() else sizes[~unclear])
    # A change that is mostly error is no ground for an experiment.
    clear = np.where(unclear, UNCLEAR, np.maximum(1 - errors / (energy + 1e-30), WEAK)[chosen])
    by_genes = SURPRISE**2 * common * both**GROWTH * typical ** (2 - 2 * GROWTH) * np.outer(clear, clear)
    through = np.clip(gram / (sizes**2 + 1e-30), 0, np.minimum(limits(predictor, chosen), 1)) * sizes
    by_route = np.minimum(np.maximum(through, through.T), np.minimum.outer(sizes, sizes)) ** 2

    a, b = _candidates((by_genes + by_route) / either, chosen, skip, limit)
    pairs = chosen[np.column_stack([a, b])]
    parts = np.column_stack([by_genes[a, b], by_route[a, b], _from_score_addition(predictor, pairs)])
    parts /= either[a, b, None]
    score = _in_panel(np.sqrt(parts.sum(axis=1)), a, b, overlap(gram), budget)
    order = np.argsort(-score, kind="stable")
    a, b = a[order], b[order]
    return Ranking(
        pairs[order],
        gram[a, b] / both[a, b],
        common[a, b],
        parts[order],
        score[order],
    )


def reasons(
    ranking: Ranking, predictor: Predictor, singles: Sequence[str], programs: Sequence[str]
) -> Iterator[str]:
    """Why each ranked pair is there, and what an experiment on it would test."""
    sizes, routes = predictor.singles.sizes(), predictor.routes
    unclear, used = np.zeros(len(sizes), bool), np.unique(ranking.pairs)
    unclear[used] = predictor.singles.unclear(used)
    for pair, cosine, common, parts in zip(
        ranking.pairs, ranking.cosine, ranking.common, ranking.parts, strict=True
    ):
        (first, second), leading = predictor.program[pair], parts.argmax()
        if routes and leading == 1 and max(push := routes.pushes[pair, pair[::-1]]) > 0:
            above, below = (singles[each] for each in (pair if push[0] >= push[1] else pair[::-1]))
            route = f"{above} act through {below}" if min(push) <= 0 else "each act through the other"
            yield f"The network has {route}: tests whether one masks the other."
        elif first == second >= 0 and cosine >= 0:
            yield f"Both push the program {programs[first]} the same way: tests for redundancy or synergy."
        elif first == second >= 0:
            yield f"They push the program {programs[first]} in opposite ways: tests which one prevails."
        elif unclear[pair].all():
            yield "Neither clearly moves other genes alone: tests only whether they do so together."
        elif leading == 2:
            yield "Their spread from cell to cell hints that one alters the other's effect: tests that."
        elif unclear[pair].any() or sizes[pair].min() <= WEAK * sizes[pair].max():
            weaker = singles[pair[(sizes[pair] * ~unclear[pair]).argmin()]]
            yield f"{weaker} does little beside its partner: tests whether it modifies the partner's effect."
        elif cosine >= LEAST_COSINE:
            yield "They move the same genes the same way: tests for redundancy or synergy."
        elif cosine <= -LEAST_COSINE:
            yield "They move the same genes in opposite ways: tests whether one suppresses the other."
        elif common >= SAME_GENES:
            yield "They move many of the same genes, in unrelated ways: tests whether they are independent."
        else:
            yield "They move largely separate genes: tests whether they are independent."


def _places(sizes: Vector, program: Index) -> Vector:
    """1 for a program's strongest single, 2 for its next, and so on; 1 for a single without a program."""
    place = np.ones(len(sizes))
    for members in (np.flatnonzero(program == code) for code in np.unique(program[program >= 0])):
        place[members[np.argsort(-sizes[members], kind="stable")]] = 1 + np.arange(len(members))
    return place


def _candidates(
    expected: Matrix, chosen: Index, skip: Collection[Members], limit: int
) -> tuple[Index, Index]:
    """`limit` pairs: every single's best partner, then its next, so that no family crowds the others out."""
    place = {single: number for number, single in enumerate(chosen.tolist())}
    np.fill_diagonal(expected, -1)
    for first, second in (pair for pair in skip if len(pair) == 2 and place.keys() >= {*pair}):
        expected[place[first], place[second]] = expected[place[second], place[first]] = -1
    partners = np.argsort(-expected, axis=1, kind="stable")[:, : 2 * limit // len(chosen) + 2].T.ravel()
    ends = np.sort([np.arange(len(partners)) % len(chosen), partners], axis=0)
    once = np.sort(np.unique(ends[0] * len(chosen) + ends[1], return_index=True)[1])
    a, b = ends[:, once[expected[*ends[:, once]] >= 0][:limit]]
    return a, b


def _in_panel(expected: Vector, a: Index, b: Index, alike: Matrix, budget: int) -> Vector:
    """Each pair's worth when it is taken, or else beside the full panel.

    The n-th experiment on a single, or on one like it, is worth 1 / sqrt(n) of the first.
    """
    uses, score, left = np.ones(len(alike)), np.zeros(len(a)), expected.copy()
    for _ in range(min(budget, len(a))):
        worth = left / np.sqrt(uses[a] * uses[b])
        best = worth.argmax()
        score[best], left[best] = worth[best], -1
        uses += alike[a[best]] + alike[b[best]]
    return np.where(left < 0, score, left / np.sqrt(uses[a] * uses[b]))


def _from_score_addition(predictor: Predictor, pairs: Index) -> Vector:
    if predictor.responses is None:
        return np.zeros(len(pairs))
    slopes = predictor.responses.slopes / np.sqrt(predictor.singles.gene_noise)
    metric, parts = slopes @ slopes.T, np.zeros(len(pairs))
    for number, pair in enumerate(pairs):
        if trust_in_scores(predictor, pair) > LEAST_TRUST:
            found = plan(predictor, tuple(pair))
            parts[number] = found.trust**2 * found.departure @ metric @ found.departure
    return parts
