"""A perturbation's signature: its mean shift, whitened against the controls, with its sampling noise.

An ancestor's shift contains its descendants', so raw shifts resemble each other along every edge.
Whitening undoes the controls' own propagation: shifts at different nodes become orthogonal, and shifts
at one node stay parallel.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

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
    def surplus(self) -> Vector:
        """Squared length without the noise, which chance can take below zero."""
        return np.einsum("id,id->i", self.shift, self.shift) - self.shift.shape[1] * self.variance

    @cached_property
    def energy(self) -> Vector:
        """The same, and no less than its own standard error."""
        least = np.sqrt(2 * self.shift.shape[1]) * self.variance + np.finfo(np.float32).tiny
        return np.maximum(self.surplus, least)

    @cached_property
    def error(self) -> Vector:
        """The most that each shift brings to a cosine's standard error, by its direction and its length."""
        return np.hypot(self.error_at(0), self.error_at(1))

    def error_at(self, cosine: float) -> Vector:
        """What it brings to a cosine of this size."""
        ratio = self.variance / self.energy
        return np.sqrt((1 - cosine**2) * ratio + cosine**2 * self.shift.shape[1] / 2 * ratio**2)

    def clearest(self, among: Mask) -> Index:
        """These rows by their error, and those that are not measurable last."""
        rows = np.flatnonzero(among)
        return rows[np.argsort(np.where(self.measurable, self.error, np.inf)[rows], kind="stable")]

    def take(self, rows: Index | slice) -> "Signatures":
        return Signatures(self.shift[rows], self.noise[rows], self.shared[rows], self.measurable[rows])

    def pooled(self, weights: sparse.csr_array) -> "Signatures":
        """Weighted sums of the shifts. weights: (sums, perturbations)."""
        every = np.ones(weights.shape[0], bool)
        return Signatures(weights @ self.shift, weights**2 @ self.noise, weights @ self.shared, every)

    def without(self, axes: Matrix) -> "Signatures":
        """What lies across some orthonormal axes (d, k). It keeps its d coordinates, and less noise."""
        left = 1 - axes.shape[1] / len(axes)
        shift = self.shift - self.shift @ axes @ axes.T
        return replace(self, shift=shift, noise=left * self.noise, shared=np.sqrt(left) * self.shared)

    def inner(self, other: "Signatures") -> Matrix:
        """Inner products with the shifts of other cells, without the error of the control fit."""
        return self.shift @ other.shift.T - self.shift.shape[1] * self.shared @ other.shared.T

    def cosines(self, rows: Index, columns: Index) -> Matrix:
        """Cosines with the sampling noise taken out of the inner products. Returns (rows, columns)."""
        inner = self.take(rows).inner(self.take(columns))
        cosines = np.clip(inner / np.sqrt(np.outer(self.energy[rows], self.energy[columns])), -1, 1)
        return np.where(rows[:, None] == columns, 1.0, cosines)
