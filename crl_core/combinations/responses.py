"""Fitting what the singles do to single cells, in whitened latent coordinates."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtri

from crl_core.arrays import Matrix, Vector
from crl_core.combinations.denoising import Singles
from crl_core.linalg import whitener
from crl_core.scores.gaussian import shrunk_covariance
from crl_core.scores.mixture import Response, denoised_gaussian, fit_response

# Counting noise keeps the share at 0.92 to 0.98 in simulations that follow the theory exactly.
FULL_SUPPORT = 0.9
# The frame and the responders are fitted in turn; the frame has settled by then.
POOLING_ROUNDS = 4
# Escapers stand in for controls unless that moves a mean further than chance would at this level.
POOLING_LEVEL = 0.01
# Of the controls' variance. A single may have none, as where it leaves some pixels blank, and the inverse of
# such a covariance is no precision that the sampler can use.
LEAST_VARIANCE = 1e-3


@dataclass(frozen=True)
class Frame:
    """Makes the controls N(0, I). centre: (d,). rows: (k, d). controls: how many cells it rests on."""

    centre: Vector
    rows: Matrix
    controls: int

    def __call__(self, coordinates: Matrix) -> Matrix:
        return (coordinates - self.centre) @ self.rows.T

    def noise(self, covariance: Matrix | None) -> Matrix:
        """The measurement error in this frame. It cannot exceed the controls' whole variance."""
        if covariance is None:
            return np.zeros((len(self.rows), len(self.rows)))
        spectrum, axes = np.linalg.eigh(self.rows @ covariance @ self.rows.T)
        return (axes * np.clip(spectrum, 0, 1)) @ axes.T


def control_frame(cells: Matrix, weights: Vector | None = None) -> Frame:
    """cells: (cells, d). weights: the probability that each is unperturbed; 1 by default."""
    weights = np.ones(len(cells)) if weights is None else weights
    covariance = np.atleast_2d(np.cov(cells, rowvar=False, aweights=weights))
    return Frame(weights @ cells / weights.sum(), whitener(covariance), int(weights.sum()))


def pool_escapers(controls: Matrix, singles: Sequence[Matrix]) -> tuple[Frame, Matrix] | None:
    """Count the cells that escaped their perturbation as controls, which sharpens every mean.

    controls, and each of singles: (cells, d). Returns the frame, and what to add to the mean (1 + singles, k)
    of each group in it. None if nothing escapes, or if the escapers are not like the controls.
    """
    frame, groups = control_frame(controls), [controls, *singles]
    for number in range(POOLING_ROUNDS + 1):
        fits = [fit_response(frame(cells), frame.controls) for cells in singles]
        if all(fit.fraction == 1 for fit in fits):
            return None
        if number < POOLING_ROUNDS:
            escaped = [1 - fit.responsibility(frame(cells)) for fit, cells in zip(fits, singles, strict=True)]
            frame = control_frame(np.vstack(groups), np.concatenate([np.ones(len(controls)), *escaped]))
    modelled = np.array([np.zeros(len(frame.rows)), *(fit.fraction * fit.shift for fit in fits)])
    corrections = modelled - [frame(cells).mean(axis=0) for cells in groups]
    surprise = (corrections**2).sum(axis=1) @ [len(cells) for cells in groups]
    return (frame, corrections) if surprise < chdtri(corrections.size, POOLING_LEVEL) else None


def response(white: Matrix, controls: int, mixture: bool, published: bool) -> Response:
    """One single's density: responders and escapers, or one Gaussian."""
    if mixture:
        return fit_response(white, controls)
    if published:
        covariance = shrunk_covariance(white, controls)
        spectrum, axes = np.linalg.eigh(covariance)
        lift = (axes * (LEAST_VARIANCE - spectrum).clip(min=0)) @ axes.T
        return Response(1.0, white.mean(axis=0), covariance + lift)
    return denoised_gaussian(white, controls)


def support(raw: Singles, denoised: Singles, shifts: Matrix, slopes: Matrix, noise: Matrix) -> Vector:
    """How much of each single's change is a move along the controls' own variation, from 0 to 1.

    The theory lets a perturbation change only a variable that already varies between control cells. A change
    outside the latent space does not count, nor does one along which the controls vary by noise alone.

    shifts: (singles, k), the mean latents. slopes: (k, genes). noise: (k, k).
    """
    along = denoised.changes @ (slopes / denoised.gene_noise).T.astype(np.float32)
    along = (along * (shifts - shifts @ noise)).sum(axis=1)
    whole = FULL_SUPPORT * np.einsum("ig,ig,g->i", denoised.changes, raw.changes, 1 / denoised.gene_noise)
    return np.clip(np.divide(along, whole, out=np.zeros(len(whole)), where=whole > 0), 0, 1)
