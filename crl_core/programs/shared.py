"""Responses that many unrelated perturbations have beside their own, as to stress or slow growth.

A large program also makes many signatures alike. But without it its members have nothing left, while
without a shared response they still fall into many distinct groups.
"""

import numpy as np

from crl_core.arrays import Matrix, Vector
from crl_core.preprocessing.reduction import leading_directions
from crl_core.programs.clustering import Clustering
from crl_core.programs.directions import Directions
from crl_core.programs.signatures import Signatures

MOST_SHARED = 3
# A group has a response beside its own from the first cosine on, and up to the second. Beyond that, what is
# left may be the scatter of one program, unless so many members repeat it.
FAINT, ALL, REPEATED = 0.25, 0.95, 4
# So many groups must, and this share of all. One of a single member counts half, since nothing repeats it.
FEWEST_GROUPS, LEAST_SHARE = 5, 0.4
# It must hold this many times as much of the groups as the first axis that cannot be a shared response does.
STANDS_OUT = 3.0


def shared_responses(clustering: Clustering, tested: int) -> tuple[Matrix, Clustering]:
    """Their orthonormal axes (d, responses), and the clustering of what is left without them."""
    whole = clustering.signatures
    axes = np.empty((whole.shift.shape[1], 0))
    while axes.shape[1] < MOST_SHARED and clustering.clear.sum() >= 2 * FEWEST_GROUPS:
        signatures = clustering.signatures
        groups, counts = signatures.take(np.flatnonzero(clustering.clear)), np.ones(clustering.clear.sum())
        # The second time each group counts once, so that no large program draws the axis to itself.
        for _ in range(2):
            axis = _leading(_units(groups, counts))
            left = whole.without(np.column_stack([axes, axis]))
            rest = Clustering.among(left, tested, clustering.threshold, clustering.common)
            if (labels := rest.labels()).max() + 1 < FEWEST_GROUPS:
                return axes, clustering
            found = Directions.of(signatures, labels, rest.clear)
            groups, counts = found.pooled, np.minimum(found.sizes, 2) / 2
        lean = np.abs(groups.shift @ axis) / np.sqrt(groups.energy)
        having = counts * (lean > FAINT) * ((lean < ALL) | (found.sizes >= REPEATED))
        spectrum = np.linalg.svd(_units(groups, counts), compute_uv=False) ** 2
        stands_out = spectrum[0] >= STANDS_OUT * spectrum[min(MOST_SHARED, len(spectrum) - 1)]
        if having.sum() < max(FEWEST_GROUPS, LEAST_SHARE * counts.sum()) or not stands_out:
            break
        axes, clustering = np.column_stack([axes, axis]), rest
    return axes, clustering


def _units(signatures: Signatures, counts: Vector) -> Matrix:
    """The shifts, each with a squared length of its count."""
    return signatures.shift * (np.sqrt(counts) / np.linalg.norm(signatures.shift, axis=1))[:, None]


def _leading(units: Matrix) -> Vector:
    """The axis that they have most in common, turned the way that most of them go."""
    axis = leading_directions(units, 1, 0)[:, 0]
    return axis if np.sum(units @ axis) >= 0 else -axis
