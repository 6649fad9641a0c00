"""The joint likelihood of all environments under linear Gaussian mechanisms.

With z = H x, each mechanism is a regression of one latent on others, shared by every environment that
leaves it alone. With the regressions at their optimum, means and covariances are sufficient:

    loss(H) = -N log |det H| + sum over mechanisms k of N_k / 2 log Var_k(z_node | z_parents).
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import block_diag

from crl_core.arrays import Index, Mask, Matrix, Stack, Vector
from crl_core.environments import Moments
from crl_core.mechanisms.newton import determinant_terms


@dataclass(frozen=True)
class Regressions:
    """Each of K mechanisms at one encoder, in latent coordinates.

    covariances: (K, d, d), S. precisions: (K, d, d), the inverse of the parents' block of S, else zero.
    residuals: (K, d), w with w . z the residual, so minus the coefficients. variances: (K,), w' S w.
    """

    covariances: Stack
    precisions: Stack
    residuals: Matrix
    variances: Vector


@dataclass(frozen=True)
class LinearLikelihood:
    """The K mechanisms of a `graph` (d, d), whose nodes from n on are hidden variables.

    Each has its node (K,), parents (K, d), and the count (K,) and covariance (K, d, d) of x.
    """

    graph: Mask
    nodes: Index
    parents: Mask
    counts: Vector
    covariances: Stack

    @property
    def total(self) -> float:
        """N: every sample has one mechanism for node 0."""
        return float(self.counts[self.nodes == 0].sum())

    def regressions(self, encoder: Matrix) -> Regressions:
        covariances = encoder @ self.covariances @ encoder.T
        block, own = self.parents[:, :, None] & self.parents[:, None, :], np.eye(len(encoder))
        precisions = np.linalg.inv(np.where(block, covariances, own)) * block
        residuals = own[self.nodes] - _apply(precisions, _apply(covariances, own[self.nodes]))
        variances = (residuals * _apply(covariances, residuals)).sum(axis=1)
        return Regressions(covariances, precisions, residuals, variances)

    def loss(self, encoder: Matrix) -> float:
        variances = self.regressions(encoder).variances
        if variances.min() <= 0:
            return np.inf
        return float(self.counts @ np.log(variances) / 2 - self.total * np.linalg.slogdet(encoder)[1])

    def derivatives(self, encoder: Matrix) -> tuple[Matrix, Matrix]:
        """Exact, from log Var = log det S[parents and node] - log det S[parents].

        With K the parents' precision, u = w / sigma, c = S u, T = K S and R = S - S T - c c', a mechanism
        adds u_p c_q to the gradient in E_pq, and to the curvature in E_pq and E_rs
        u_p u_r R_qs - K_pr c_q c_s - T_ps u_r c_q - T_rq u_p c_s - u_p c_s u_r c_q.
        """
        fit, size = self.regressions(encoder), len(encoder)
        u = fit.residuals / np.sqrt(fit.variances)[:, None]
        c = _apply(fit.covariances, u)
        carried = fit.precisions @ fit.covariances
        left = fit.covariances - fit.covariances @ carried - _outer(c, c)
        paired = self._sum(_outer(u, u), left) - self._sum(fit.precisions, _outer(c, c))
        crossed = self._sum(carried + _outer(u, c) / 2, _outer(u, c))
        crossed = crossed + crossed.transpose(2, 3, 0, 1)
        gradient, curvature = determinant_terms(self.total, size)
        curvature += (paired.transpose(0, 2, 1, 3) - crossed.transpose(0, 3, 2, 1)).reshape(curvature.shape)
        return gradient + (u.T * self.counts) @ c, curvature

    def coefficients(self, encoder: Matrix, free: Mask, uncertainty: Matrix) -> tuple[Vector, Matrix]:
        """The regression coefficients, in the order of `np.argwhere(parents)`, and their covariance.

        That is each regression's own, plus what the encoder's `uncertainty` (of the `free` entries of E)
        carries in through d coefficient_a / d E_pq = K_ap (S w)_q + w_p T_aq.
        """
        fit = self.regressions(encoder)
        k, a = np.nonzero(self.parents)
        moved = _outer(fit.precisions[k, a], _apply(fit.covariances, fit.residuals)[k])
        moved += _outer(fit.residuals[k], (fit.precisions @ fit.covariances)[k, a])
        jacobian = moved[:, free]
        own = fit.precisions * (fit.variances / self.counts)[:, None, None]
        blocks = block_diag(
            *(matrix[np.ix_(row, row)] for matrix, row in zip(own, self.parents, strict=True))
        )
        return -fit.residuals[k, a], blocks + jacobian @ uncertainty @ jacobian.T

    def _sum(self, first: Stack, second: Stack) -> Stack:
        """sum over k of N_k first[k, a, b] second[k, c, d]."""
        return np.tensordot(first * self.counts[:, None, None], second, (0, 0))


def linear_likelihood(moments: Moments, node: Index, graph: Mask, hard: bool) -> LinearLikelihood:
    """The d observational mechanisms, then one for each environment. graph: (d, d), [source, target].

    hard: z are the causal variables, so only observational mechanisms have parents. Otherwise z are their
    noises, and only an intervened mechanism depends on others: on the noises of its ancestors.
    """
    size = len(graph)
    pools = [moments.pool(np.r_[True, node != i]) for i in range(size)]
    hidden = np.arange(size) > node.max()
    observational = graph.T & (hard | hidden[:, None])
    return LinearLikelihood(
        graph=graph,
        nodes=np.r_[np.arange(size), node],
        parents=np.vstack([observational, graph.T[node] & (not hard)]),
        counts=np.r_[[pool[0] for pool in pools], moments.counts[1:]],
        covariances=np.concatenate([[pool[2] for pool in pools], moments.covariances[1:]]),
    )


def _apply(matrices: Stack, vectors: Matrix) -> Matrix:
    return (matrices @ vectors[:, :, None])[:, :, 0]


def _outer(first: Matrix, second: Matrix) -> Stack:
    return first[:, :, None] * second[:, None, :]
