"""A perturbation's signature: its mean shift, whitened against the controls, with its sampling noise.

An ancestor's shift contains its descendants', so raw shifts resemble each other along every edge.
Whitening undoes the controls' own propagation: shifts at different nodes become orthogonal, and shifts
at one node stay parallel.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from crl_core.arrays import Index, Mask, Matrix, Vector


@dataclass(frozen=True)
class Signatures:
    """Noisy shifts with `E[shift shift'] = signal + diag(noise) + d shared shared'`."""

    shift: Matrix  # (perturbations, d)
    noise: Vector  # (perturbations,): expected squared length of the error from its own cells
    shared: Matrix  # (perturbations, regressors): loadings on the error of the control fit
    measurable: Mask  # (perturbations,): false where `shift` is only a hint of a direction

    @cached_property
    def variance(self) -> Vector:
        """The sampling variance of one coordinate of each shift."""
        return self.noise / self.shift.shape[1] + np.sum(self.shared**2, axis=1)

    @cached_property
    def energy(self) -> Vector:
        """Squared length without the noise, and no less than its own standard error."""
        d = self.shift.shape[1]
        least = np.sqrt(2 * d) * self.variance + np.finfo(np.float32).tiny
        return np.maximum(np.sum(self.shift**2, axis=1) - d * self.variance, least)

    @cached_property
    def error(self) -> Vector:
        """The standard error that each shift brings to a cosine, through its direction and its length."""
        ratio = self.variance / self.energy
        return np.sqrt(ratio + self.shift.shape[1] / 2 * ratio**2)

    def clearest(self, among: Mask) -> Index:
        """These rows by their error, and those that are not measurable last."""
        rows = np.flatnonzero(among)
        return rows[np.argsort(np.where(self.measurable, self.error, np.inf)[rows], kind="stable")]

    def cosines(self, rows: Index, columns: Index) -> Matrix:
        """Cosines with the sampling noise taken out of the inner products. Returns (rows, columns)."""
        inner = self.shift[rows] @ self.shift[columns].T
        inner -= self.shift.shape[1] * self.shared[rows] @ self.shared[columns].T
        cosines = np.clip(inner / np.sqrt(np.outer(self.energy[rows], self.energy[columns])), -1, 1)
        return np.where(rows[:, None] == columns, 1.0, cosines)
