"""Each program's direction, pooled from its members, and how far any perturbation lies along it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.programs.signatures import Signatures
from crl_core.tables import row_blocks

# The share of a member's squared shift that is taken to be its own, however many cells it has. So a noisy
# member weighs by its precision, and no strong one outweighs all others.
OWN_SHARE = 0.1


@dataclass(frozen=True)
class Directions:
    """labels: (perturbations,), the program that each one shapes, or -1. Their numbers have no gaps."""

    signatures: Signatures
    labels: Index

    @classmethod
    def of(cls, signatures: Signatures, labels: Index, preferred: Mask) -> "Directions":
        """Shaped by the `preferred` members, or by all where a program has none."""
        has_some = np.bincount(labels + 1, preferred)[labels + 1] > 0
        return cls(signatures, np.where(preferred | ~has_some, labels, -1))

    @cached_property
    def sizes(self) -> Index:
        return np.bincount(self.labels + 1)[1:]

    @cached_property
    def weight(self) -> Vector:
        """Each member's in its program, signed so that all push the way of the clearest."""
        each, members = self.signatures, self.signatures.clearest(self.labels >= 0)
        clearest = members[np.unique(self.labels[members], return_index=True)[1]][self.labels[members]]
        agrees = np.einsum("id,id->i", each.shift[members], each.shift[clearest]) >= 0
        weight, energy = np.zeros(len(self.labels)), each.energy[members]
        weight[members] = (
            np.where(agrees, 1, -1) * np.sqrt(energy) / (each.noise[members] + OWN_SHARE * energy)
        )
        return weight

    @cached_property
    def pooled(self) -> Signatures:
        """A row for each program."""
        members = np.flatnonzero(self.labels >= 0)
        entries = self.weight[members], (self.labels[members], members)
        return self.signatures.pooled(sparse.csr_array(entries, (len(self.sizes), len(self.labels))))

    @cached_property
    def axes(self) -> Matrix:
        """Of unit length, (programs, d)."""
        lengths = np.linalg.norm(self.pooled.shift, axis=1, keepdims=True)
        return self.pooled.shift / np.maximum(lengths, np.finfo(np.float32).tiny)

    def cosines(self, rows: Index) -> Iterator[tuple[Index, Matrix]]:
        """Some of the `rows` at a time, and their cosines (rows, programs), which noise can take beyond 1.

        No perturbation speaks for itself: it is compared with its program's other members, if there are any.
        """
        each, pooled, d = self.signatures, self.pooled, self.signatures.shift.shape[1]
        for part in (rows[piece] for piece in row_blocks((len(rows), len(self.sizes)))):
            inner = each.take(part).inner(pooled)
            cosines = inner / np.sqrt(each.energy[part, None]) / np.sqrt(pooled.energy)
            at = np.flatnonzero(self.labels[part] >= 0)
            member, own, weight = part[at], self.labels[part[at]], self.weight[part[at]]
            others = inner[at, own] - weight * (each.surplus + each.noise)[member]
            energy = pooled.surplus[own] - 2 * weight * others - weight**2 * each.surplus[member]
            least = np.sqrt(2 * d) * pooled.variance[own] + 1e-9 * pooled.energy[own]
            apart = others / np.sqrt(each.energy[member] * np.maximum(energy, least))
            cosines[at, own] = np.where(self.sizes[own] > 1, apart, np.sign(weight))
            yield part, cosines

    def nearest(self, rows: Index) -> tuple[Index, Vector]:
        """The program that each of the `rows` is most like, and the size of its cosine with it."""
        program, cosine = [np.empty(0, int)], [np.empty(0)]
        for _, cosines in self.cosines(rows):
            sizes = np.abs(cosines)
            program.append(sizes.argmax(axis=1))
            cosine.append(sizes.max(axis=1))
        return np.concatenate(program), np.concatenate(cosine)


def renumbered(labels: Index) -> Index:
    """Without gaps, and in the same order. -1 stays."""
    return np.where(labels >= 0, np.searchsorted(np.unique(labels[labels >= 0]), labels), -1)
