"""A first guess at each latent of the pictures, in closed form, from principal components of their blurs.

A pixel is a very nonlinear function of where an edge lies. Once the blur is wider than the movements, the
picture is nearly linear in them, so a linear method can start on it, as in coarse-to-fine registration.
"""

from dataclasses import dataclass
from itertools import permutations

import numpy as np
import torch
from scipy.fft import dct
from scipy.linalg import eigh
from scipy.stats import differential_entropy
from torch import Tensor

from crl_core.arrays import Matrix, Vector
from crl_core.environments import Environments
from crl_core.errors import InputError
from crl_core.methods.gscale.images.coder import PictureSamples

# The standard deviations of the blurs, as shares of a side. The fit chooses among them.
BLURS = (1 / 2, 1 / 4, 1 / 8, 1 / 16)
# Cosines along each side. The finest blur leaves 6% of the first one that is dropped.
COSINES = 12
COMPONENTS = 64
# A variance below this share of the largest is rounding, in single precision.
ROUNDING = 1e-10
# In units of the n-th component's variance. With too small a ridge the guess is a small component that is
# nearly the square of a latent, since a square changes its variance even more than the latent does.
RIDGES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
# Samples of each environment, enough for a covariance of 64 components.
GUESS_SAMPLES = 3000
# As a share of a guess's spread. It keeps an entropy finite where pictures repeat.
JITTER = 1e-3


@dataclass(frozen=True)
class Components:
    """values: (pictures, k), which are (pictures - their mean) @ filters.T. variances: (k,), falling.

    The n-th component has variance 1, for n nodes.
    """

    values: Tensor
    filters: Tensor
    variances: Tensor


def smooth_components(samples: PictureSamples, nodes: int) -> list[Components]:
    """The leading components at each of `BLURS` that leaves one for every node, on the CPU.

    A Gaussian blur of deviation s scales the cosine of frequency f by exp(-(pi f s)^2 / 2), so the pixels are
    read only once.
    """
    down, across = (_cosines(side) for side in samples.shape[:2])

    def transform(x: Tensor) -> Tensor:
        pictures = (x - samples.mean.to(x)).unflatten(1, samples.shape)
        return torch.einsum("nhwc,ah,bw->nabc", pictures, down.to(x), across.to(x)).flatten(1)

    spectra = samples.through(transform).cpu()
    covariance = sum(block.T @ block for block in map(Tensor.double, spectra.split(4096))) / len(spectra)
    squares = torch.arange(len(down))[:, None] ** 2 + torch.arange(len(across)) ** 2
    found = []
    for blur in BLURS:
        gains = torch.exp(-((np.pi * blur) ** 2) * squares.double() / 2).repeat_interleave(samples.shape[2])
        gains *= gains**2 > ROUNDING
        variances, axes = torch.linalg.eigh(gains[:, None] * covariance * gains)
        kept = variances.argsort(descending=True)[: max(COMPONENTS, nodes)]
        kept = kept[variances[kept] > ROUNDING * variances.max()]
        if len(kept) < nodes:
            continue
        unit = variances[kept[nodes - 1]]
        rows = (axes[:, kept].T * gains / unit.sqrt()).float()
        filters = torch.einsum("kabc,ah,bw->khwc", rows.unflatten(1, (*squares.shape, -1)), down, across)
        found.append(Components(spectra @ rows.T, filters.flatten(1), (variances[kept] / unit).float()))
    if not found:
        raise InputError(
            f"The pictures vary in fewer than {nodes} ways, too few for as many latent variables. "
            "Group the perturbations into fewer programs."
        )
    return found


def _cosines(side: int) -> Tensor:
    """The slowest orthonormal cosines, (at most COSINES, side)."""
    return torch.tensor(dct(np.eye(side), axis=0, norm="ortho")[:COSINES], dtype=torch.float32)


def guess_latents(blurred: list[Environments]) -> Matrix:
    """For each node, the most convincing direction over all blurs and ridges, as (pictures, n) of variance 1.

    blurred: the same pictures as the principal components of each blur.
    """
    guesses = np.empty((len(blurred[0].values), blurred[0].nodes))
    for node in range(len(guesses.T)):
        candidates = [
            (conviction([group @ row for group in groups]), data, row)
            for data in blurred
            for groups in [_compared(data, node)]
            for row in ridged_rows(groups)
        ]
        _, data, row = max(candidates, key=lambda candidate: candidate[0])
        guesses[:, node] = data.values @ row
    return guesses / guesses.std(axis=0)


def ridged_rows(groups: list[Matrix]) -> list[Vector]:
    """For each of `RIDGES`, the direction w in which one group (samples, k) reaches farthest beyond another.

    It maximises w'(A + d d' + ridge) w / w'(B + ridge) w, for covariances A and B whose means differ by d.
    """
    moments, rows = [(x.mean(axis=0), np.atleast_2d(np.cov(x.T))) for x in groups], []
    for ridge in np.multiply.outer(RIDGES, np.eye(groups[0].shape[1])):
        pairs = permutations(moments, 2)
        solved = [eigh(a + np.outer(p - q, p - q) + ridge, b + ridge) for (p, a), (q, b) in pairs]
        rows.append(max(solved, key=lambda solution: solution[0][-1])[1][:, -1])
    return rows


def conviction(groups: list[Vector]) -> float:
    """The nats a sample by which a Gaussian for each group beats the best single density for all.

    That is what a feature tells of the group, less its distance from a Gaussian within one. A mixture with
    other latents tells less, and the absolute value of a latent tells as much but is far from Gaussian.
    """
    rng, size = np.random.default_rng(0), min(map(len, groups))
    values = np.array([group[:size] for group in groups])
    values += JITTER * (values.std() or 1) * rng.standard_normal(values.shape)
    gaussian = np.log(2 * np.pi * np.e * values.var(axis=1)).mean() / 2
    return float(differential_entropy(values.ravel()) - gaussian)


def _compared(data: Environments, node: int) -> list[Matrix]:
    """The node's environments, or its only one and the controls."""
    own = (np.flatnonzero(data.node == node) + 1).tolist()
    return [data.samples(m)[:GUESS_SAMPLES] for m in (own if len(own) > 1 else [*own, 0])]
