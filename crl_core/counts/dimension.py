"""How many factors the data hold, and in which directions."""

import numpy as np
from scipy import linalg

from crl_core.arrays import Index, Matrix, Vector

# Real screens have a long tail of faint factors. Past twenty they cost time and sharpen no program.
MAX_COMPONENTS = 20
# Components and the programs' own directions together; the responder model's size is quadratic in this.
MAX_FACTORS = 40
# The largest eigenvalue of pure noise strays a few per cent above its limit at these sample sizes.
EDGE_SLACK = 1.1
# A gene's shift of five standard errors stays significant after 20,000 genes and tens of programs.
GENE_Z = 5.0


def noise_edge(cells: int, genes: int) -> float:
    """The largest eigenvalue that a correlation matrix owes to chance (Marchenko and Pastur 1967)."""
    return EDGE_SLACK * (1 + (genes / cells) ** 0.5) ** 2


def principal_axes(values: Matrix, count: int) -> tuple[Vector, Matrix]:
    """The leading variances (count,) and axes (columns, count) of centred values, largest first."""
    columns = values.shape[1]
    variances, axes = linalg.eigh(
        values.T @ values / len(values), subset_by_index=(columns - count, columns - 1)
    )
    return variances[::-1], axes[:, ::-1]


def shift_scores(values: Matrix, push: Matrix) -> Matrix:
    """Each program's mean shift, in standard errors of a column of unit variance.

    values: (cells, columns). push: (cells, programs), how hard a cell's perturbation pushes each
    program, with its sign; all zero in a control. Returns (programs, columns).
    """
    reference = values[~push.any(axis=1)]
    error = np.sqrt((push**2).sum(axis=0) + push.sum(axis=0) ** 2 / len(reference))
    return push.T @ (values - reference.mean(axis=0)) / np.maximum(error, np.finfo(float).tiny)[:, None]


def with_own_directions(axes: Matrix, shifts: Matrix, limit: int) -> Matrix:
    """Add to the axes what they miss of each program's shift, such as a gene that alone responds.

    Sampling noise must not become a factor, for it would tell labels apart and nothing else. So the
    whole remainder is kept only if it is mostly signal, and otherwise only its significant genes.
    axes: (genes, k), orthonormal. shifts: (programs, genes) in standard errors. Returns (genes, >= k).
    """
    for shift in shifts[np.argsort(-np.linalg.norm(shifts, axis=1))]:
        missed = shift - axes @ (axes.T @ shift)
        if missed @ missed < 2 * len(missed) + GENE_Z**2:
            missed = missed * (np.abs(missed) > GENE_Z)
            missed = missed - axes @ (axes.T @ missed)
        if missed.any() and axes.shape[1] < limit:
            axes = np.column_stack([axes, missed / np.linalg.norm(missed)])
    return axes


def spare_count(dimension: int) -> int:
    """Factors fitted beyond the chosen number, to see whether an edge survives them."""
    return max(3, dimension // 4)


def starting_axes(standardised: Matrix, push: Matrix, limit: int) -> tuple[Matrix, int]:
    """Orthonormal axes (genes, chosen + spare) from which to fit factors, and how many are chosen.

    The chosen ones are the components above the noise edge, at least one a program, and the
    programs' own directions. No more than `limit` are returned.
    """
    cells, genes = standardised.shape
    variances, axes = principal_axes(standardised, min(limit, MAX_FACTORS + spare_count(MAX_FACTORS)))
    above = min(int((variances > noise_edge(cells, genes)).sum()), MAX_COMPONENTS)
    count = min(max(above, push.shape[1], 1), limit, MAX_FACTORS)
    chosen = with_own_directions(axes[:, :count], shift_scores(standardised, push), min(limit, MAX_FACTORS))
    dimension = chosen.shape[1]
    spare = axes[:, count : count + min(spare_count(dimension), limit - dimension)]
    return np.linalg.qr(np.column_stack([chosen, spare]))[0], dimension


def programs_first(coordinates: Matrix, push: Matrix) -> Matrix:
    """A rotation (k, k) whose leading axes span the programs' shifts, the others following by variance.

    Dropping trailing coordinates then drops the faintest nuisance and never a program.
    """
    _, sizes, turn = np.linalg.svd(shift_scores(coordinates, push))
    shifted = int((sizes > GENE_Z).sum())
    rest = (coordinates - coordinates.mean(axis=0)) @ turn[shifted:].T
    by_variance = np.linalg.eigh(rest.T @ rest)[1][:, ::-1]
    return np.column_stack([turn[:shifted].T, turn[shifted:].T @ by_variance])


def noise_basis(factors: Matrix, noise: Matrix, push: Matrix) -> Matrix:
    """A basis (k, k) in which `factors @ basis` has unit noise and the programs come first.

    With uncorrelated noise, to drop coordinates is to fit fewer factors by weighted least squares.
    """
    whitening = np.linalg.inv(np.linalg.cholesky(noise)).T
    return whitening @ programs_first(factors @ whitening, push)


def balanced_sample(rng: np.random.Generator, group: Index, total: int) -> Index:
    """Sorted rows, at most about `total`: small groups whole, large ones cut to one common size.

    group: (cells,), negative for a cell that must not be drawn.
    """
    rows = rng.permutation(np.flatnonzero(group >= 0))
    rows = rows[np.argsort(group[rows], kind="stable")]
    rank = np.arange(len(rows)) - np.searchsorted(group[rows], group[rows])
    return np.sort(rows[rank < np.sort(rank)[total]] if len(rows) > total else rows)
