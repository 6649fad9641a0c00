"""Which genes, contexts and perturbations of two runs are the same."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from itertools import product

import numpy as np
import pandas as pd

from crl_core.arrays import Index
from crl_core.targets import aimed


def paired(first: Sequence[str], second: Sequence[str], *looser: Callable[[int, int], Hashable]) -> Index:
    """The places of the names that are equal, or else equal but for letter case, (2, pairs).

    looser: further keys, from a side and a place, for what is still left. No key counts if two names have it.

    >>> paired(["a", "Gata1", "b", "B"], ["GATA1", "b"]).tolist()
    [[1, 2], [0, 1]]
    """
    names, pairs = (first, second), list[tuple[int, int]]()
    for key in (lambda side, at: names[side][at], lambda side, at: names[side][at].casefold(), *looser):
        left = []
        for side in (0, 1):
            free = set(range(len(names[side]))) - {pair[side] for pair in pairs}
            keys = {at: key(side, at) for at in free}
            counts = Counter(keys.values())
            left.append({each: at for at, each in keys.items() if counts[each] == 1})
        pairs += [(left[0][each], left[1][each]) for each in left[0].keys() & left[1].keys()]
    return np.array(sorted(pairs), int).reshape(-1, 2).T


def with_the_rest(pairs: Index, *lengths: int) -> list[tuple[int, int]]:
    """The pairs, then each place that is in none, with -1 for its partner."""
    first, second = (np.setdiff1d(range(n), own).astype(int) for n, own in zip(lengths, pairs, strict=True))
    return [*zip(*pairs, strict=True), *((at, -1) for at in first), *((-1, at) for at in second)]


def paired_contexts(first: list[str], second: list[str]) -> dict[str, tuple[str | None, str | None]]:
    """Under the name of each comparison, the context in either run. Without common names, each meets each."""
    if (pairs := paired(first, second)).size:
        every = with_the_rest(pairs, len(first), len(second))
        named = [([*first, None][a], [*second, None][b]) for a, b in every]
        return {a or b or "": (a, b) for a, b in named}
    return {" against ".join(filter(None, pair)): pair for pair in product(first, second)}


def paired_arms(first: pd.DataFrame, second: pd.DataFrame) -> Index:
    """The rows of each perturbation of one context, (2, perturbations), with -1 where a run lacks it.

    GATA1 is GATA1_KD if it was lowered, or nothing shows its direction. GATA1_OE never is.
    """
    labels = [list(arms["perturbation"]) for arms in (first, second)]
    ways = [list(arms["direction"]) for arms in (first, second)]

    def gene(side: int, at: int) -> str:
        return aimed(labels[side][at])[0].casefold()

    pairs = paired(labels[0], labels[1], lambda side, at: (gene(side, at), ways[side][at]), gene)
    agree = [ways[0][a] * ways[1][b] >= 0 or _bare(labels[0][a], labels[1][b]) for a, b in pairs.T]
    places = (
        np.array(with_the_rest(pairs[:, np.array(agree, bool)], len(first), len(second)), int)
        .reshape(-1, 2)
        .T
    )
    return np.array(
        [np.append(arms.index, -1)[at] for arms, at in zip((first, second), places, strict=True)], int
    )


def _bare(*labels: str) -> bool:
    return not any(aimed(label)[1] for label in labels)
