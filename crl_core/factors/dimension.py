"""How many factors the data hold, and in which directions."""

import numpy as np

from crl_core.arrays import Index, Matrix
from crl_core.preprocessing.reduction import above_noise, principal_axes

# Real screens have a long tail of faint factors. Past twenty they cost time and sharpen no program.
MAX_COMPONENTS = 20
MIN_SPARE = 3
# Chance takes about one gene in 15,000 this many standard errors from zero.
GENE_Z = 4.0
# The least share of a program's squared shift that a remainder must hold. Spread over all genes it may
# well be the bend of the logarithm; in a few significant genes it is not.
DENSE_SHARE, SPARSE_SHARE = 0.5, 0.1


def starting_axes(standardised: Matrix, programs: int, limit: int) -> tuple[Matrix, int]:
    """Principal axes (genes, chosen + spare), at most `limit`, and how many of them are chosen.

    Chosen are those above the noise edge, and at least one for each program. The spare ones, a
    quarter as many, serve to see whether an edge survives more factors.
    """
    most = max(MAX_COMPONENTS, programs)
    axes = principal_axes(standardised, min(limit, most + max(MIN_SPARE, most // 4)))
    above = min(above_noise(standardised, axes), MAX_COMPONENTS)
    chosen = min(max(above, programs, 1), axes.shape[1])
    return axes[:, : chosen + max(MIN_SPARE, chosen // 4)], chosen


def own_directions(axes: Matrix, shifts: Matrix, room: int) -> Matrix:
    """What the axes miss of the programs' shifts, such as a gene that alone responds.

    Sampling noise must not become a factor, for it would tell labels apart and nothing else. So a
    whole remainder is kept only if it is mostly signal, and otherwise only its significant genes.
    axes: (genes, k), orthonormal. shifts: (programs, genes), in standard errors.
    Returns (genes, at most `room`), orthonormal also to the axes.
    """
    genes, k = axes.shape
    for shift in shifts[np.argsort(-np.linalg.norm(shifts, axis=1))]:
        missed, share = shift - axes @ (axes.T @ shift), DENSE_SHARE
        if missed @ missed < 2 * genes + GENE_Z**2:
            missed, share = missed * (np.abs(missed) > GENE_Z), SPARSE_SHARE
            missed = missed - axes @ (axes.T @ missed)
        if missed @ missed > share * max(shift @ shift - genes, 0) and axes.shape[1] < k + room:
            axes = np.column_stack([axes, missed / np.linalg.norm(missed)])
    return axes[:, k:]


def programs_first(coordinates: Matrix, shifts: Matrix) -> Matrix:
    """A rotation (k, k) whose leading axes span the shifts (programs, k), the others following by variance.

    Dropping trailing coordinates then drops the faintest nuisance and never a program.
    """
    turn, shifted = np.linalg.svd(shifts)[2], len(shifts)
    rest = (coordinates - coordinates.mean(axis=0)) @ turn[shifted:].T
    by_variance = np.linalg.eigh(rest.T @ rest)[1][:, ::-1]
    return np.column_stack([turn[:shifted].T, turn[shifted:].T @ by_variance])


def balanced_sample(rng: np.random.Generator, group: Index, total: int) -> Index:
    """Sorted rows, at most about `total`: small groups whole, large ones cut to one common size.

    group: (cells,), negative for a cell that must not be drawn.
    """
    rows = rng.permutation(np.flatnonzero(group >= 0))
    rows = rows[np.argsort(group[rows], kind="stable")]
    rank = np.arange(len(rows)) - np.searchsorted(group[rows], group[rows])
    return np.sort(rows[rank < np.sort(rank)[total]] if len(rows) > total else rows)
