"""The level above the programs: families of those whose effects resemble each other."""

import numpy as np

from crl_core.arrays import Index, Matrix
from crl_core.blocks import pieces
from crl_core.programs.clustering import MOST_COMPARED, cut_tree

# Effects with a smaller mean cosine have under a tenth of their variance in common.
RELATED = 0.3


def find_families(effects: Matrix) -> Index:
    """Each program's family, numbered by its first. effects: (programs, d), the weightiest first.

    The first programs make a tree. Each later one joins the family that it is most like on average, or
    goes into a tree with the others that are like none.
    """
    units = effects / np.maximum(np.linalg.norm(effects, axis=1, keepdims=True), np.finfo(np.float32).tiny)
    family = np.full(len(units), -1)
    for part in pieces(len(units), MOST_COMPARED):
        if part.start:
            earlier = family[: part.start]
            sums = np.array(
                [np.bincount(earlier, row) for row in np.abs(units[part] @ units[: part.start].T)]
            )
            likeness = sums / np.bincount(earlier)
            family[part] = np.where(likeness.max(axis=1) >= RELATED, likeness.argmax(axis=1), -1)
        free = np.r_[part][family[part] < 0]
        family[free] = family.max() + 1 + cut_tree(units[free] @ units[free].T, RELATED)
    first = np.unique(family, return_index=True)[1]
    return np.argsort(np.argsort(first))[family]
