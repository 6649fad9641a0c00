"""Whether the principal axes of a part that moves in several ways are its factors.

The pictures give such a part's coordinates only up to a rotation. Principal axes are uncorrelated whatever
the factors do, so that is no evidence, and if one property of the part drives another they are mixtures.
Evidence must come from outside the part. Where other factors drive each movement, they leave a second
covariance, of the movements' own noise, and only the right axes make both diagonal.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
from scipy.stats import rankdata, zscore

from crl_core.arrays import Index, Matrix, Vector
from crl_core.methods.climb.images.graph import dependence, unexplained, with_shifts

# Two variances can be told apart if they differ by this factor.
DISTINCT = 1.5

ALIKE = "one part moves in two ways of like extent, and any mixture of the two would fit as well"
UNDRIVEN = (
    "one part changes in several ways, and nothing outside it drives each of them, so they cannot be told "
    "from mixtures of properties that cause one another"
)
ENTANGLED = (
    "the movements of one part depend on each other beyond what the other factors explain, so they may be "
    "mixtures of properties that cause one another"
)


def why_mixed(factors: Matrix, labels: Index | None, extents: Sequence[Vector]) -> str:
    """Why some part's movements may be mixtures of its factors, or "" if every part passes.

    factors: (rows, n), standardised, the parts' movements first. extents: as in `Start`.
    """
    return next(_faults(*with_shifts(factors, labels), extents), "")


def _faults(factors: Matrix, shifts: Matrix, extents: Sequence[Vector]) -> Iterator[str]:
    for end, extent in zip(np.cumsum([len(each) for each in extents]), extents, strict=True):
        if len(extent) == 1:
            continue
        part = np.arange(end - len(extent), end)
        noise = unexplained(factors[:, part], np.delete(factors, part, axis=1), shifts)
        left = noise.var(axis=0) / factors[:, part].var(axis=0)
        if left.max() > 1 / DISTINCT:
            yield UNDRIVEN
        # Ranks, since a few poses are misread. Above 1, a dependence exceeds the readings' own error.
        pairs = combinations(zscore(rankdata(noise, axis=0)).T, 2)
        if any(dependence(one, other, noise[:, :0], shifts) > 1 for one, other in pairs):
            yield ENTANGLED
        # That test could not have failed if the noise were round, or shaped like the movements themselves.
        if not all(map(_distinct, (extent, extent * left, left))):
            yield ALIKE


def _distinct(variances: Vector) -> bool:
    rising = np.sort(variances)
    return bool((rising[1:] >= DISTINCT * rising[:-1]).all())
