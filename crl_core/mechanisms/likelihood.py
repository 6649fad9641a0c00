"""The joint likelihood of all environments under additive Gaussian noise, z_node = f(z_parents) + e.

Each f is a least-squares fit on a basis, so with z = H x only the encoder is left to search:

    loss(H) = -N log |det H| + sum over mechanisms k of N_k / 2 log (mean squared residual of k).
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from crl_core.arrays import Index, Mask, Matrix, Stack, Vector
from crl_core.environments import Environments
from crl_core.mechanisms.basis import Basis, adapted_basis
from crl_core.mechanisms.newton import determinant_terms

# Rows at a time: their features stay in the processor's cache.
CHUNK = 1024


@dataclass(frozen=True)
class Regression:
    """coefficients: (size,). gram: (size, size), penalty included. squares: the penalised residual sum."""

    coefficients: Vector
    gram: Matrix
    squares: float


@dataclass(frozen=True)
class Mechanism:
    """One node's regression on its parents, over the samples (cells, d) of every environment that has it.

    anchor: (d, p), the parents' columns of the decoder for which `basis` was drawn.
    """

    node: int
    parents: Index
    samples: Matrix
    basis: Basis
    anchor: Matrix

    def basis_at(self, encoder: Matrix) -> Basis:
        """The basis, turned so that mixing the parents among themselves changes no feature.

        Otherwise the fit would bend the encoder towards whichever mixture these ridges happen to suit.
        """
        mixing = encoder[self.parents] @ self.anchor
        return Basis(np.linalg.solve(mixing.T, self.basis.directions), self.basis.offsets)

    def chunks(self, encoder: Matrix) -> Iterator[tuple[Matrix, Matrix]]:
        """Latents (rows, d) and the parents' features (rows, size), some rows at a time."""
        basis, rows = self.basis_at(encoder), CHUNK if len(self.parents) else len(self.samples)
        for start in range(0, len(self.samples), rows):
            z = (encoder @ self.samples[start : start + rows].T).T
            yield z, basis.features(z[:, self.parents])

    def regress(self, encoder: Matrix) -> Regression:
        gram, cross, total = self.basis.penalty, np.zeros(self.basis.size), 0.0
        for z, features in self.chunks(encoder):
            gram += features.T @ features
            cross += z[:, self.node] @ features
            total += z[:, self.node] @ z[:, self.node]
        coefficients = np.linalg.solve(gram, cross)
        return Regression(coefficients, gram, float(total - cross @ coefficients))

    def slopes(self, encoder: Matrix, coefficients: Vector) -> Matrix:
        """w(z), (cells, d): the gradient of the residual at each sample."""
        basis, slopes = self.basis_at(encoder), np.zeros((len(self.samples), len(encoder)))
        blocks = [
            basis.slopes(basis.bends(features)[0], coefficients) for _, features in self.chunks(encoder)
        ]
        slopes[:, self.parents], slopes[:, self.node] = -np.vstack(blocks), 1
        return slopes

    def derivatives(self, encoder: Matrix, fit: Regression) -> tuple[Matrix, Matrix]:
        """The gradient (d, d) and curvature (d * d, d * d) of N / 2 log squares in E, the fit following.

        As the basis turns, the parents' rows P act through (I + E_PP)^-1 E_Ps = E_Ps - E_PP E_Ps + ...
        That is exact where the basis was drawn, and near enough over the short way that a fit moves.
        """
        size, involved = len(encoder), np.r_[self.parents, self.node]
        gradient, curvature = np.zeros((size, size)), np.zeros((size,) * 4)
        gradient[involved], block = self._half_squares(encoder, fit)
        curvature[np.ix_(involved, range(size), involved, range(size))] = block
        p, q = np.ix_(self.parents, self.parents)
        gradient[p, q], curvature[p, q], curvature[:, :, p, q] = 0, 0, 0
        curvature[p, q, q] -= gradient[p]
        curvature.transpose(2, 3, 0, 1)[p, q, q] -= gradient[p]
        flat = curvature.reshape(size * size, -1) - 2 * np.outer(gradient, gradient) / fit.squares
        return gradient * len(self.samples) / fit.squares, flat * len(self.samples) / fit.squares

    def _half_squares(self, encoder: Matrix, fit: Regression) -> tuple[Matrix, Stack]:
        """Derivatives of half the squares in the rows of E for the parents and the node, basis held still.

        With r the residual and F the features, the gradient is sum r w_p z_q, and the curvature
        sum (w_p w_r - r f''_pr) z_q z_s less B' gram^-1 B, where B = d(F' r) / dE.
        """
        size, p, basis = len(encoder), len(self.parents), self.basis_at(encoder)
        bending = row_products(basis.directions.T, basis.directions.T) * fit.coefficients[1 + p :, None]
        gradient, paired = np.zeros((p + 1, size)), np.zeros(((p + 1) ** 2, size * size))
        mixed, turned = np.zeros((basis.size, p + 1, size)), np.zeros((len(basis.offsets), size))
        for z, features in self.chunks(encoder):
            first, second = basis.bends(features)
            residual = z[:, self.node] - features @ fit.coefficients
            w = np.vstack([-basis.slopes(first, fit.coefficients).T, np.ones(len(z))]).T
            inner = row_products(w, w).T.reshape(p + 1, p + 1, len(z))
            inner[:p, :p] -= (bending.T @ second.T * residual).reshape(p, p, len(z))
            weighted = residual[:, None] * z
            gradient += w.T @ weighted
            paired += inner.reshape(-1, len(z)) @ row_products(z, z)
            mixed += (features.T @ row_products(w, z)).reshape(mixed.shape)
            turned += first.T @ weighted
        mixed[1 + np.arange(p), np.arange(p)] += gradient[p]
        mixed[1 + p :, :p] += basis.directions.T[:, :, None] * turned[:, None, :]
        flat = mixed.reshape(len(mixed), -1)
        absorbed = (flat.T @ np.linalg.solve(fit.gram, flat)).reshape(p + 1, size, p + 1, size)
        return gradient, paired.reshape(p + 1, p + 1, size, size).transpose(0, 2, 1, 3) - absorbed


@dataclass(frozen=True)
class NonlinearLikelihood:
    """total: N, the number of samples in the determinant's term."""

    mechanisms: list[Mechanism]
    total: int
    _fits: dict[bytes, list[Regression]] = field(default_factory=dict)

    def regressions(self, encoder: Matrix) -> list[Regression]:
        """Each mechanism's fit. Remembered, since the loss and its derivatives both need it."""
        if (key := encoder.tobytes()) not in self._fits:
            self._fits[key] = [mechanism.regress(encoder) for mechanism in self.mechanisms]
        return self._fits[key]

    def loss(self, encoder: Matrix) -> float:
        counts = np.array([len(mechanism.samples) for mechanism in self.mechanisms])
        squares = np.array([fit.squares for fit in self.regressions(encoder)])
        return float(counts @ np.log(squares / counts) / 2 - self.total * np.linalg.slogdet(encoder)[1])

    def derivatives(self, encoder: Matrix) -> tuple[Matrix, Matrix]:
        gradient, curvature = determinant_terms(self.total, len(encoder))
        for mechanism, fit in zip(self.mechanisms, self.regressions(encoder), strict=True):
            own = mechanism.derivatives(encoder, fit)
            gradient, curvature = gradient + own[0], curvature + own[1]
        return gradient, curvature


def graph_likelihood(
    data: Environments, graph: Mask, encoder: Matrix, hard: bool, rng: np.random.Generator
) -> NonlinearLikelihood:
    """That of every node's mechanisms on `graph` (d, d), with bases drawn at `encoder`."""
    mechanisms = [
        mechanism
        for node, parents in enumerate(graph.T)
        for mechanism in node_mechanisms(data, node, np.flatnonzero(parents), encoder, hard, rng)
    ]
    return NonlinearLikelihood(mechanisms, len(data.values))


def node_mechanisms(
    data: Environments, node: int, parents: Index, encoder: Matrix, hard: bool, rng: np.random.Generator
) -> list[Mechanism]:
    """A node's observational mechanism, then one for each environment that acts on it."""
    acts = np.r_[False, data.node == node]
    regimes = [(data.values[~acts[data.environment]], parents)]
    regimes += [(data.samples(int(m)), parents[:0] if hard else parents) for m in np.flatnonzero(acts)]
    decoder = np.linalg.inv(encoder)
    return [
        Mechanism(
            node, inputs, x, adapted_basis(x @ encoder[inputs].T, x @ encoder[node], rng), decoder[:, inputs]
        )
        for x, inputs in regimes
    ]


def row_products(first: Matrix, second: Matrix) -> Matrix:
    """Every product of a column of `first` (rows, a) with one of `second` (rows, b), as (rows, a * b)."""
    return (first.T[:, None] * second.T).reshape(first.shape[1] * second.shape[1], len(first)).T
