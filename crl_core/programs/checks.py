"""Checks, one perturbation at a time, of what the model assumes.

Each asks for a departure that is both significant and large, since with thousands of cells every
assumption is significantly false.
"""

from dataclasses import dataclass

import numpy as np

from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.effects.checks import CHECK_Z
from crl_core.programs.signatures import Signatures

# A guide disagrees when it does clearly less than this share of what the strongest guide does.
GUIDE_SHARE = 0.5
# A shift hits two programs when each takes this much of its length, and together they explain this share.
PART, EXPLAINED = 0.45, 0.7
# Programs closer than this cosine are too alike to split a shift between them.
DISTINCT = 0.6
# A member whose cosine with the others is clearly below this was only put there for want of a better place.
POOR_FIT = 0.5
# The most that a cosine's standard error excuses, or the weakest members would never be flagged.
NOISE_ALLOWANCE = 0.2


@dataclass(frozen=True)
class GuideConflict:
    strongest: str
    weakest: str
    share: float  # the weakest's shift along the strongest's, as a share of it


@dataclass(frozen=True)
class Mixture:
    programs: tuple[int, int]
    parts: tuple[float, float]  # of the shift's length


def guide_conflict(named: dict[str, Matrix], shared: float) -> GuideConflict | None:
    """Find a guide that fails to repeat the strongest one, by being weak or by pointing elsewhere.

    named: each one's whitened cells, (cells, d). shared: the variance that the control fit adds to a mean.
    """
    names, guides = list(named), named.values()
    means = np.array([cells.mean(axis=0) for cells in guides])
    noise = np.array([cells.var(axis=0, ddof=1).sum() / len(cells) for cells in guides])
    d = means.shape[1]
    signatures = Signatures(
        means, noise, np.full((len(means), 1), np.sqrt(shared)), np.ones(len(means), bool)
    )
    assured = signatures.energy * (1 - 2 * CHECK_Z * signatures.error)
    best = int(assured.argmax())
    if assured[best] <= 0:
        return None
    along = means[best] / signatures.energy[best]
    shares = means @ along - d * shared / signatures.energy[best]
    errors = np.sqrt(
        [np.var(cells @ along, ddof=1) / len(cells) + shared * along @ along for cells in guides]
    )
    highest = shares + CHECK_Z * np.hypot(errors, GUIDE_SHARE * errors[best])
    worst = int(highest.argmin())
    conflict = GuideConflict(names[best], names[worst], float(shares[worst]))
    return conflict if highest[worst] < GUIDE_SHARE else None


def poor_fits(signatures: Signatures, labels: Index) -> dict[int, float]:
    """The members that are unlike the three clearest of their program, with their largest |cosine|."""
    cosine = np.ones(len(labels))
    order = np.argsort(np.where(signatures.measurable, signatures.error, np.inf), kind="stable")
    for program in np.unique(labels[labels >= 0]):
        members = order[labels[order] == program]
        if len(members) > 1:
            others = members[:, None] != members[:3]
            cosine[members] = np.max(np.abs(signatures.cosines(members, members[:3])) * others, axis=1)
            cosine[members[0]] = 1
    poor = cosine + np.minimum(signatures.error, NOISE_ALLOWANCE) < POOR_FIT
    return {int(row): float(cosine[row]) for row in np.flatnonzero(poor)}


def mixtures(signatures: Signatures, labels: Index, sign: Vector) -> dict[int, Mixture]:
    """The perturbations whose shift is a sum of two programs' directions, each learned without it.

    One mixture bends its program's direction, and its pure neighbours then look mixed. So the suspects are
    judged again, by directions that none of them shaped.
    """
    usable = signatures.measurable & (labels >= 0)
    suspects = np.array(list(_mixtures(signatures, labels, sign, usable, np.flatnonzero(usable))), int)
    usable[suspects] = False
    return _mixtures(signatures, labels, sign, usable, suspects)


def _mixtures(
    signatures: Signatures, labels: Index, sign: Vector, usable: Mask, rows: Index
) -> dict[int, Mixture]:
    oriented = signatures.shift * (sign * usable)[:, None]
    totals = np.zeros((labels.max(initial=0) + 1, oriented.shape[1]))
    np.add.at(totals, labels[usable], oriented[usable])
    found = {}
    for row in rows:
        directions = totals.copy()
        directions[labels[row]] -= oriented[row]
        lengths = np.linalg.norm(directions, axis=1)
        programs = np.flatnonzero(lengths > 0)
        length = np.sqrt(signatures.energy[row])
        least = max(PART, CHECK_Z * np.sqrt(signatures.variance[row]) / length)
        directions = directions[programs] / lengths[programs, None]
        if mixture := _best_pair(directions, signatures.shift[row] / length, programs, least):
            found[int(row)] = mixture
    return found


def _best_pair(directions: Matrix, shift: Vector, programs: Index, least: float) -> Mixture | None:
    """Regress a unit shift on every pair of distinct unit directions, and judge the best fit."""
    gram, along = directions @ directions.T, directions @ shift
    i, j = np.nonzero(np.triu(np.abs(gram) < DISTINCT, 1))
    if not len(i):
        return None
    overlap = gram[i, j]
    parts = np.array([along[i] - overlap * along[j], along[j] - overlap * along[i]]) / (1 - overlap**2)
    explained = parts[0] * along[i] + parts[1] * along[j]
    best = explained.argmax()
    first, second = np.abs(parts[:, best])
    if explained[best] < EXPLAINED or min(first, second) < least:
        return None
    return Mixture((int(programs[i[best]]), int(programs[j[best]])), (float(first), float(second)))
