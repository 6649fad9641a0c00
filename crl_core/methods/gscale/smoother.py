"""Nonlinear regression on a few latents."""

import numpy as np

from crl_core.arrays import Matrix, Vector
from crl_core.mechanisms.basis import adapted_basis


class Smoother:
    """Least squares on a basis of functions of x (cells, p) that was drawn to suit `target` (cells,)."""

    def __init__(self, x: Matrix, target: Vector, rng: np.random.Generator) -> None:
        self._basis = adapted_basis(x, target, rng)
        self._features = self._basis.features(x)
        self._inverse = np.linalg.pinv(
            self._features.T @ self._features + self._basis.penalty, hermitian=True
        )

    def residual(self, y: Matrix) -> Matrix:
        """What the fit leaves of y, (cells,) or (cells, columns)."""
        return y - self._features @ self._coefficients(y)

    def slopes(self, y: Vector) -> Matrix:
        """The gradient of the fit of y at each sample, (cells, p)."""
        return self._basis.slopes(self._basis.bends(self._features)[0], self._coefficients(y))

    def _coefficients(self, y: Matrix) -> Matrix:
        return self._inverse @ (self._features.T @ y)
