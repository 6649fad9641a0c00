"""Fitting what the singles do to single cells, in whitened latent coordinates."""

from dataclasses import dataclass

import numpy as np

from crl_core.arrays import Matrix, Vector
from crl_core.combinations.denoising import Singles
from crl_core.environments import whitener
from crl_core.scores.gaussian import shrunk_covariance
from crl_core.scores.mixture import Response, denoised_gaussian, fit_response


@dataclass(frozen=True)
class Frame:
    """Makes the controls N(0, I). centre: (d,). rows: (k, d). controls: how many there were."""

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


def control_frame(controls: Matrix) -> Frame:
    """controls: (cells, d)."""
    covariance = np.atleast_2d(np.cov(controls, rowvar=False))
    return Frame(controls.mean(axis=0, dtype=float), whitener(covariance), len(controls))


def response(white: Matrix, controls: int, mixture: bool, published: bool) -> Response:
    """One single's density: responders and escapers, or one Gaussian."""
    if mixture:
        return fit_response(white, controls)
    if published:
        return Response(1.0, white.mean(axis=0), shrunk_covariance(white, controls))
    return denoised_gaussian(white, controls)


def support(raw: Singles, denoised: Singles, shifts: Matrix, slopes: Matrix, noise: Matrix) -> Vector:
    """The share of each single's change that is a move along the controls' own variation, from 0 to 1.

    The theory lets a perturbation change only a variable that already varies between control cells. A change
    outside the latent space does not count, nor does one along which the controls vary by noise alone.

    shifts: (singles, k), the mean latents. slopes: (k, genes). noise: (k, k).
    """
    probe = denoised.changes / denoised.gene_noise.astype(np.float32)
    along = ((probe @ slopes.T) * (shifts - shifts @ noise)).sum(axis=1)
    whole = np.einsum("ig,ig->i", probe, raw.changes, dtype=float)
    return np.clip(np.divide(along, whole, out=np.zeros(len(whole)), where=whole > 0), 0, 1)
