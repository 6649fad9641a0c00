"""Checks, one perturbation at a time, of what the model assumes.

Each asks for a departure that is both significant and large, since with thousands of cells every
assumption is significantly false.
"""

import numpy as np

from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.effects.checks import CHECK_Z
from crl_core.layout import MIN_CELLS
from crl_core.preprocessing.normalisation import group_sums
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

Mixture = dict[int, float]  # two programs -> their parts of a shift's length


def guide_conflict(cells: Matrix, guide: np.ndarray, shared: float) -> str:
    """A sentence on a guide that fails to repeat the strongest one, by being weak or by pointing elsewhere.

    cells: (cells, d), whitened. guide: their names. shared: the variance that the control fit adds to a mean.
    """
    counted = zip(*np.unique(guide, return_counts=True), strict=True)
    names = [name for name, count in counted if name and count >= MIN_CELLS]
    if len(names) < 2:
        return ""
    guides = [cells[guide == name] for name in names]
    means, d = np.array([own.mean(axis=0) for own in guides]), cells.shape[1]
    noise = np.array([own.var(axis=0, ddof=1).sum() / len(own) for own in guides])
    of_fit = np.full((len(names), 1), np.sqrt(shared))
    signatures = Signatures(means, noise, of_fit, np.ones(len(names), bool))
    assured = signatures.energy * (1 - 2 * CHECK_Z * signatures.error)
    best = assured.argmax()
    along = means[best] / signatures.energy[best]
    # Each one's shift along the strongest's, as a share of it.
    shares = means @ along - d * shared / signatures.energy[best]
    errors = np.sqrt([np.var(own @ along, ddof=1) / len(own) + shared * along @ along for own in guides])
    highest = shares + CHECK_Z * np.hypot(errors, GUIDE_SHARE * errors[best])
    worst = highest.argmin()
    if assured[best] <= 0 or highest[worst] >= GUIDE_SHARE:
        return ""
    return (
        f"Guide {names[worst]} repeats {max(shares[worst], 0):.0%} of the effect of guide {names[best]}. "
        "One may have failed, or the other may hit something else."
    )


def poor_fits(signatures: Signatures, labels: Index) -> dict[int, float]:
    """The members that are unlike the three clearest of their program, with their largest |cosine|."""
    cosine = np.ones(len(labels))
    for program in np.unique(labels[labels >= 0]):
        members = signatures.clearest(labels == program)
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
    totals = group_sums(oriented, labels, labels.max(initial=0) + 1)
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
    return {int(programs[i[best]]): float(first), int(programs[j[best]]): float(second)}
