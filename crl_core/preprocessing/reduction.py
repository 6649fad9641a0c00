"""Principal components, followed by the directions in which only a perturbation varies."""

import numpy as np
from scipy.linalg import eigh

from crl_core.arrays import Index, Matrix, Vector
from crl_core.blocks import in_pair
from crl_core.preprocessing.genes import beyond_chance

# Eigenvalues below this share of the largest are the rounding of single-precision input.
RANK_TOLERANCE = 1e-10
# The same where the products, too, are taken in single precision.
SINGLE_TOLERANCE = 1e-5
# The largest eigenvalue of pure noise strays a few per cent above its limit at these sample sizes.
EDGE_SLACK = 1.1
# A direction that is fitted to some perturbations is partly their own noise, which then sets them apart. At
# this multiple of the largest singular value of noise, that part is under half.
CLEARLY_COMMON = 1.5


class Covariance:
    """A covariance of genes: its eigenvectors in a subspace, and the variance in every other direction."""

    def __init__(self, residuals: Matrix, axes: Matrix) -> None:
        """That of (cells, genes) residuals, resolved only in the span of orthonormal `axes`."""
        (n_cells, n_genes), k = residuals.shape, axes.shape[1]
        scores = residuals @ axes
        variances, rotation = np.linalg.eigh(scores.T @ scores / n_cells)
        total = float(np.einsum("cg,cg->c", residuals, residuals).mean())
        floor = (total - variances.sum()) / (n_genes - k) if n_genes > k else total / k
        self.floor = float(max(floor, SINGLE_TOLERANCE * total / k, np.finfo(np.float32).tiny))
        self.axes = axes @ rotation
        # As many imagined cells as axes keep every variance positive when the cells are few.
        self.variances = (n_cells * variances + k * self.floor) / (n_cells + k)

    def surprise(self, values: Vector, scores: Matrix, gene: Index) -> Vector:
        """What the other genes do not predict of one gene in each cell: `(P x)_g / P_gg`.

        P is the precision of probabilistic PCA, proportional to `I - V diag(1 - floor / variance) V'`.
        Subtracting this from the gene treats it as unmeasured. values: each cell's `x_g`. scores: `x V`.
        """
        axes = self.axes[gene]
        explained = axes * (1 - self.floor / self.variances)
        remainder = np.maximum(1 - np.sum(axes * explained, axis=1), np.finfo(np.float32).eps)
        return (values - np.sum(scores * explained, axis=1)) / remainder


def principal_axes(residuals: Matrix, limit: int, least: float = 0) -> Matrix:
    """At most `limit` principal axes (genes, axes) of residuals, within their rank.

    residuals: (cells, genes). least: the smallest singular value that counts.
    """
    n_genes = residuals.shape[1]
    first, second = in_pair(lambda half: half.T @ half, np.array_split(residuals, 2))
    variances, axes = eigh(first + second, subset_by_index=(max(n_genes - limit, 0), n_genes - 1))
    tolerance = RANK_TOLERANCE if residuals.dtype == np.float64 else SINGLE_TOLERANCE
    return axes[:, np.flatnonzero(variances >= max(tolerance * variances[-1], least**2))[::-1]]


def above_noise(standardised: Matrix, axes: Matrix) -> int:
    """How many axes have more variance than chance gives them (Marchenko and Pastur 1967)."""
    edge = EDGE_SLACK * (1 + (standardised.shape[1] / len(standardised)) ** 0.5) ** 2
    return int(np.sum(np.mean((standardised @ axes) ** 2, axis=0) > edge))


def common_directions(principal: Matrix, z: Matrix, limit: int) -> Matrix:
    """Orthonormal directions outside the components, along which perturbations move many genes together.

    principal: (genes, components). z: (perturbations, genes). Returns (genes, at most `limit`).
    """
    left, edge = z - z @ principal @ principal.T, np.sqrt(z.shape).sum()
    return leading_directions(left, limit, CLEARLY_COMMON * edge).astype(principal.dtype)


def perturbed_directions(principal: Matrix, z: Matrix, own_gene: Index, limit: int) -> Matrix:
    """Orthonormal directions outside the components, along which perturbations clearly move genes.

    One perturbation in a thousand adds too little variance to make a principal component. Effects on
    other genes have the first claim on the `limit` places, and effects on own genes take what is left.
    principal: (genes, components). z: (perturbations, genes). Returns (genes, added).
    """
    targeted = np.flatnonzero(own_gene >= 0)
    axes, chance = principal, beyond_chance(z.size)
    for with_own in (False, True):
        # Only what the axes leave unexplained is thresholded. The noise on the hundreds of genes that they do
        # explain would otherwise give each strong perturbation a direction of its own.
        left = z - z @ axes @ axes.T
        clear = np.where((np.abs(left) > chance) & (np.abs(z) > chance), left, 0).astype(np.float64)
        clear[targeted, own_gene[targeted]] *= with_own
        clear = clear[clear.any(axis=1)]
        room = min(limit + principal.shape[1], len(axes)) - axes.shape[1]
        if len(clear) and room:
            added = leading_directions(clear - clear @ axes @ axes.T, room, chance / 2)
            axes = np.hstack([axes, added.astype(axes.dtype)])
    return axes[:, principal.shape[1] :]


def leading_directions(shifts: Matrix, limit: int, least: float) -> Matrix:
    """The `principal_axes` of what may be few rows, through the smaller Gram matrix."""
    if len(shifts) >= shifts.shape[1]:
        return principal_axes(shifts, limit, least)
    axes = shifts.T @ principal_axes(shifts.T, limit, least)
    return axes / np.linalg.norm(axes, axis=0)
