"""Which pairs an experiment would teach most about: those expected to lie furthest from the sum of singles."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from crl_core.arrays import Index, Matrix, Vector
from crl_core.combinations.forecasts import SURPRISE
from crl_core.combinations.predictor import Members, Predictor, plan

# Pairs are scored this many first members at a time, so that memory grows with the singles, not the pairs.
BLOCK = 256


@dataclass(frozen=True)
class Ranking:
    """pairs: (n, 2), best first. cosine: (n,), between the two changes.

    parts: (n, 3), the squared departure from the sum that is expected of two effects of this size, of
    their acting on the same genes, and from score addition; in units of the genes' noise.
    """

    pairs: Index
    cosine: Vector
    parts: Matrix

    @property
    def score(self) -> Vector:
        return np.sqrt(self.parts.sum(axis=1))


def rank_pairs(predictor: Predictor, skip: Collection[Members], limit: int) -> Ranking:
    """The best `limit` pairs apart from `skip`. Score addition's part only reorders those."""
    changes = predictor.singles.whitened()
    sizes, m = np.linalg.norm(changes, axis=1).astype(float), len(changes)
    skipped = [min(pair) * m + max(pair) for pair in skip if len(pair) == 2]
    codes, cosines, parts = np.empty(0, int), np.empty(0), np.empty((0, 2))
    for first in range(0, m, BLOCK):
        a, b = np.nonzero(np.arange(first, min(first + BLOCK, m))[:, None] < np.arange(m))
        inner = (changes[first : first + BLOCK] @ changes.T)[a, b]
        a += first
        cosine, wanted = inner / (sizes[a] * sizes[b] + 1e-30), ~np.isin(a * m + b, skipped)
        codes, cosines = np.r_[codes, (a * m + b)[wanted]], np.r_[cosines, cosine[wanted]]
        parts = np.r_[parts, _expected(sizes[a], sizes[b], cosine)[wanted]]
        if len(codes) > limit:
            best = np.sort(np.argpartition(-parts.sum(axis=1), limit)[:limit])
            codes, cosines, parts = codes[best], cosines[best], parts[best]
    pairs = np.column_stack(np.divmod(codes, m))
    parts = np.column_stack([parts, _from_score_addition(predictor, pairs)])
    order = np.argsort(-parts.sum(axis=1), kind="stable")
    return Ranking(pairs[order], cosines[order], parts[order])


def _expected(a: Vector, b: Vector, cosine: Vector) -> Matrix:
    """The unforeseen part of `forecasts`, and what saturation takes from the sum or, if opposed, may add."""
    cross = 2 * np.abs(cosine) * a * b
    length = a**2 + b**2 + cross
    lost = np.sqrt(length) - np.sqrt(np.maximum(length - cross * cosine**2, 0))
    return np.column_stack([SURPRISE**2 * a * b, lost**2])


def _from_score_addition(predictor: Predictor, pairs: Index) -> Vector:
    if predictor.responses is None:
        return np.zeros(len(pairs))
    slopes = predictor.responses.slopes / np.sqrt(predictor.singles.gene_noise)
    metric, plans = slopes @ slopes.T, (plan(predictor, tuple(pair)) for pair in pairs)
    return np.array([each.trust**2 * each.departure @ metric @ each.departure for each in plans])
