"""Principal components of blurred pictures.

A pixel is a very nonlinear function of where an edge lies. Once the blur is wider than the movements, the
picture is nearly linear in them, so a linear method can start on it, as in coarse-to-fine registration.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.fft import dct
from torch import Tensor

from crl_core.errors import InputError
from crl_core.methods.gscale.images.samples import Album

# The standard deviations of the blurs, as shares of a side. The fit chooses among them.
BLURS = (1 / 2, 1 / 4, 1 / 8, 1 / 16)
# Cosines along each side. The finest blur leaves 6% of the first one that is dropped.
COSINES = 12
COMPONENTS = 64
# A variance below this share of the largest is rounding, in single precision.
ROUNDING = 1e-10


@dataclass(frozen=True)
class Components:
    """values: (pictures, k), which are (pictures - their mean) @ filters.T. variances: (k,), falling.

    The n-th component has variance 1, for n nodes.
    """

    values: Tensor
    filters: Tensor
    variances: Tensor


def smooth_components(album: Album, nodes: int) -> list[Components]:
    """The leading components at each of `BLURS` that leaves one for every node, on the CPU.

    A Gaussian blur of deviation s scales the cosine of frequency f by exp(-(pi f s)^2 / 2), so the pixels are
    read only once.
    """
    down, across = (_cosines(side) for side in album.shape[:2])

    def transform(x: Tensor) -> Tensor:
        pictures = (x - album.mean.to(x)).unflatten(1, album.shape)
        return torch.einsum("nhwc,ah,bw->nabc", pictures, down.to(x), across.to(x)).flatten(1)

    spectra = album.through(transform).cpu()
    covariance = sum(block.T @ block for block in map(Tensor.double, spectra.split(4096))) / len(spectra)
    squares = torch.arange(len(down))[:, None] ** 2 + torch.arange(len(across)) ** 2
    found = []
    for blur in BLURS:
        gains = torch.exp(-((np.pi * blur) ** 2) * squares.double() / 2).repeat_interleave(album.shape[2])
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
