"""Changes that a guide makes itself, in a gene beside its target or one like it, and so are no edges."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from crl_core.arrays import Index, Mask, Matrix, Vector

# In bases. CRISPRi and CRISPRa act most within a thousand, and are seldom seen beyond this.
REACH = 10_000
# A member of a family ends in a small number, a letter after one, or a letter after a hyphen.
MEMBER = re.compile(r"(\w{2,}[a-z])(?:\d{1,2}[a-z]?|-[a-z]+\d*)")
# Where more of the genes share a stem, it is a way of numbering them.
LARGEST_FAMILY = 0.5
# Through one promoter each of two genes falls by at least this share of what the guides do to their own.
SHARED = 0.75

NEIGHBOUR = "the genes lie within 10 kb, so the guides may act on both"
PARALOGUE = "each of two like-named genes moves the other its own way, as guides that match both would"
ONE_SWITCH = "each gene's guides move the other about as much as their own, as through a shared promoter"


@dataclass(frozen=True)
class Loci:
    """Each gene's chromosome, or "", and its ends (genes, positions), or NaN."""

    chromosome: np.ndarray
    ends: Matrix

    def are_near(self, first: Index, second: Index) -> Mask:
        gap = np.fmin.reduce(np.abs(self.ends[first, :, None] - self.ends[second, None, :]), axis=(1, 2))
        return (
            (self.chromosome[first] == self.chromosome[second])
            & (self.chromosome[first] != "")
            & (gap <= REACH)
        )


def are_kin(names: Sequence[str], source: Index, target: Index) -> Mask:
    """Whether two genes are named as members of one family.

    >>> are_kin(["HLA-B", "HLA-C", "B2M", "JAK1"], np.array([0, 0]), np.array([1, 2])).tolist()
    [True, False]
    """
    stems = [found[1] if (found := MEMBER.fullmatch(name.casefold())) else "" for name in names]
    sizes = Counter(stems)
    family = np.array([stem if sizes[stem] <= max(LARGEST_FAMILY * len(names), 2) else "" for stem in stems])
    return (family[source] == family[target]) & (family[source] != "")


def by_the_guides(source: Index, target: Index, likeness: Vector, kin: Mask, near: Mask) -> dict[str, Mask]:
    """For each reason, the edges that it explains. likeness: the target's change over the source's own."""
    of_pair = dict(zip(zip(source, target, strict=True), likeness, strict=True))
    both = np.minimum(likeness, [of_pair.get(pair, 0) for pair in zip(target, source, strict=True)])
    return {NEIGHBOUR: near & (likeness > 0), PARALOGUE: kin & (both > 0), ONE_SWITCH: both >= SHARED}
