"""Checks, one perturbation at a time, of what the model assumes.

Each asks for a departure that is both significant and large, since with thousands of cells every
assumption is significantly false.
"""

import numpy as np

from crl_core.arrays import Index, Matrix
from crl_core.effects.checks import CHECK_Z
from crl_core.layout import MIN_CELLS
from crl_core.programs.signatures import Signatures

# A guide disagrees when it does clearly less than this share of what the strongest guide does.
GUIDE_SHARE = 0.5
# A member whose cosine with the others is clearly below this was only put there for want of a better place.
POOR_FIT = 0.5
# The most that a cosine's standard error excuses, or the weakest members would never be flagged.
NOISE_ALLOWANCE = 0.2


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
