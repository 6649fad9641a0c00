"""Score addition in closed form: s(A+B) = s(A) + s(B) - s(control) (Varici et al., equation 100)."""

from dataclasses import dataclass

import numpy as np

from crl_core.arrays import Matrix, Stack, Vector

# A summed precision below this share of what adding the variances gives is taken for no density: at zero
# the chain diverges, and close to zero the mean is sampling noise divided by almost nothing.
SMALLEST_PRECISION = 0.25
# Among thousands of genes, many raw variances come that close by chance, so their limit is stricter.
SMALLEST_GENE_PRECISION = 0.8


@dataclass(frozen=True)
class Gaussian:
    """mean: (k,). precision: (k, k). repaired: the scores' own sum was no density."""

    mean: Vector
    precision: Matrix
    repaired: bool


def add_gaussians(shifts: Matrix, covariances: Stack, weights: Vector) -> Gaussian:
    """The density whose score is the controls' plus the weighted score differences. Controls are N(0, I).

    precision = I + sum w (P - I) and mean = precision^-1 sum w P shift. Along an axis where that precision
    vanishes, the changes in mean and in variance are added instead.

    shifts: (r, k). covariances: (r, k, k). weights: (r,).
    """
    identity, precisions = np.eye(shifts.shape[1]), np.linalg.inv(covariances)
    if not len(shifts):
        return Gaussian(np.zeros(len(identity)), identity, False)
    if len(shifts) == 1 and weights[0] == 1:
        return Gaussian(shifts[0], precisions[0], False)
    spectrum, axes = np.linalg.eigh(identity + np.tensordot(weights, precisions - identity, 1))
    pull = np.einsum("r,rij,rj->i", weights, precisions, shifts) @ axes
    added = identity + np.tensordot(weights, covariances - identity, 1)
    variances = np.maximum(((added @ axes) * axes).sum(axis=0), 1)
    broken = spectrum * variances < SMALLEST_PRECISION
    spectrum = np.where(broken, 1 / variances, spectrum)
    mean = axes @ np.where(broken, weights @ shifts @ axes, pull / spectrum)
    return Gaussian(mean, (axes * spectrum) @ axes.T, bool(broken.any()))


def add_gene_by_gene(changes: Matrix, variances: Matrix, control: Vector) -> Vector:
    """The change in mean when each gene is a Gaussian of its own, repaired as in `add_gaussians`.

    changes, variances: (r, genes), of the singles. control: (genes,), the controls' variances.
    """
    varying = (variances > 0).all(axis=0) & (control > 0)
    relative = np.divide(variances, control, out=np.ones(variances.shape), where=varying)
    precision = 1 + (1 / relative - 1).sum(axis=0)
    sound = precision * np.maximum(1 + (relative - 1).sum(axis=0), 1) >= SMALLEST_GENE_PRECISION
    return np.divide((changes / relative).sum(axis=0), precision, out=changes.sum(axis=0), where=sound)
