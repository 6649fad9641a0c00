"""A perturbation's shift as a sparse sum of programs' directions.

An intervention on several nodes changes the score by the sum of their changes, so its whitened shift lies in
the span of their directions. Programs enter one at a time, for as long as each is clearly there.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.programs.directions import Directions
from crl_core.programs.signatures import Signatures

MOST_PARTS = 3
# The chance that noise gives a perturbation a further program.
LEVEL = 0.01
# A smaller part of a shift's length can be the bend of a response, or the error of a direction.
LEAST_PART = 0.3
# Programs closer than this cosine are too alike to split a shift between them.
DISTINCT = 0.6
# Genes move together, so what no program explains is taken to spread over no more dimensions than this.
MOST_DIMENSIONS = 50


@dataclass(frozen=True)
class Parts:
    """The matrices are (perturbations, MOST_PARTS), and an unused place has program -1.

    part: the signed length along that program, as a share of the whole shift's. error: its standard error.
    """

    program: Index
    part: Matrix
    error: Matrix
    explained: Vector  # (perturbations,): the share of the squared shift

    @property
    def mixed(self) -> Mask:
        return self.program[:, 1] >= 0

    @property
    def strongest(self) -> Index:
        return self.program[np.arange(len(self.part)), np.abs(self.part).argmax(axis=1)]


def find_parts(directions: Directions, first: Index) -> Parts:
    """Of every perturbation. first: the program that each begins with, or -1 for one that gets none."""
    shape = len(first), MOST_PARTS
    found = Parts(np.full(shape, -1), np.zeros(shape), np.zeros(shape), np.zeros(len(first)))
    for rows, cosines in directions.cosines(np.flatnonzero(first >= 0)):
        some = split(directions.signatures.take(rows), directions.pooled, cosines, first[rows])
        for name, values in vars(some).items():
            getattr(found, name)[rows] = values
    return found


def split(
    shifts: Signatures, programs: Signatures, cosines: Matrix, first: Index, allowed: Mask | bool = True
) -> Parts:
    """Forward selection. cosines, allowed: (shifts, programs). first: (shifts,)."""
    (n, k), every = cosines.shape, np.arange(cosines.shape[1])
    sampling, least_z = shifts.variance / shifts.energy, -ndtri(LEVEL / 2 / k)
    program, part, error = np.full((n, MOST_PARTS), -1), *np.zeros((2, n, MOST_PARTS))
    explained, rows, chosen = np.zeros(n), np.arange(n), first[:, None]
    for size in range(1, min(MOST_PARTS, k) + 1):
        used, place = np.unique(chosen, return_inverse=True)
        overlap = programs.cosines(used, every)[place.reshape(chosen.shape)]  # (rows, size, programs)
        inverse = np.linalg.inv(np.take_along_axis(overlap, chosen[:, None], axis=2) + 1e-6 * np.eye(size))
        along = np.take_along_axis(cosines[rows], chosen, axis=1)
        parts = np.einsum("rij,rj->ri", inverse, along)
        share = np.sum(parts * along, axis=1)
        variance = np.maximum(sampling[rows], (1 - share) / min(shifts.shift.shape[1], MOST_DIMENSIONS))
        # A direction's own error adds to every part along it.
        variance = variance[:, None] + (programs.variance / programs.energy)[chosen]
        errors = np.sqrt(variance * np.abs(np.einsum("rii->ri", inverse)))
        holds = (np.abs(parts) >= np.maximum(LEAST_PART, least_z * errors)).all(axis=1) | (size == 1)
        kept = rows[holds]
        program[kept, :size], part[kept, :size], error[kept, :size] = (
            chosen[holds],
            parts[holds],
            errors[holds],
        )
        explained[kept] = share[holds]

        left = cosines[rows] - np.einsum("ri,rik->rk", parts, overlap)
        # Programs are nearly orthogonal, so a part shows in the plain cosine. Else A would be (A + B) - B.
        left = np.abs(left) * (np.sign(left) * cosines[rows] > LEAST_PART / 2)
        left *= (np.abs(overlap) < DISTINCT).all(axis=1) & np.broadcast_to(allowed, (n, k))[rows]
        goes_on = holds & left.any(axis=1)
        rows, chosen = rows[goes_on], np.column_stack([chosen, left.argmax(axis=1)])[goes_on]
    return Parts(program, part, error, explained)
