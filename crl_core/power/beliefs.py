"""What the true effects may be, given those that were measured.

The clearest of many scores is partly luck, and a plan that took it at its word would buy too few cells. Each
effect is therefore either absent or drawn from a heavy-tailed prior, in shares that are learned.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit, logsumexp, ndtri

from crl_core.arrays import Index, Matrix, Vector
from crl_core.effects.noise import JointTest, Noise
from crl_core.power.designs import Design, Errors

ROUNDS = 30
# The posterior of a shift's length is summed over these offsets from its estimate, in standard errors.
OFFSETS = np.linspace(-5, 5, 41)


@dataclass(frozen=True)
class Belief:
    """With the chance `real`, a shift is normal with this mean and variance, and otherwise it is zero."""

    real: Matrix
    shift: Matrix
    variance: Matrix

    @classmethod
    def known(cls, shift: Matrix) -> "Belief":
        return cls(np.ones(shift.shape), shift, np.zeros(shift.shape))

    def of(self, rows: Index) -> "Belief":
        return Belief(self.real[rows], self.shift[rows], self.variance[rows])


def of_genes(noise: Noise, rows: Index, genes: Index, scores: Matrix, n_tests: int) -> Belief:
    """From the normal `scores` of some `genes`, both (rows, genes), which lead among `n_tests` in each row.

    The prior is Johnstone and Silverman's quasi-Cauchy, whose Bayes factor and mean have closed forms.
    """
    errors, half = Errors(noise, Design.of(noise), rows), np.maximum(np.nan_to_num(scores) ** 2 / 2, 1e-6)
    evidence = np.where(np.isnan(scores), -np.inf, half + np.log(-np.expm1(-half) / (2 * half)))
    shift = np.nan_to_num(errors.shift_at(genes, scores * (-1 / np.expm1(-half) - 1 / half)))
    variance = errors.sampling(genes, shift) + errors.of_scale(genes, shift)
    return Belief(chances_real(evidence, n_tests), shift, np.nan_to_num(variance))


def of_joint(noise: Noise, test: JointTest) -> Belief:
    """Of each single's distance, (singles, 1). In standard errors, its prior is half-Cauchy."""
    errors, k = Errors(noise, Design.of(noise), np.arange(len(test.distance))), test.n_features
    variance, along = errors.joint(test, test.spread[:, None])
    seen = np.maximum(np.nan_to_num(test.distance[:, None]) / variance + k, 0)

    def log_likelihood(length: Matrix) -> Matrix:
        """The root of a noncentral chi-square is close to normal."""
        width = (length**2 * along / variance + k / 2) / (length**2 + k)
        return -((np.sqrt(seen) - np.sqrt(length**2 + k - width)) ** 2 / width + np.log(width)) / 2

    error = np.sqrt(np.maximum(along / variance, 1))
    length = np.maximum(np.sqrt(np.maximum(seen - k, 0)), -OFFSETS[0] * error) + OFFSETS * error
    prior = 2 / np.pi * np.sqrt(k) / (k + length**2) * (OFFSETS[1] - OFFSETS[0]) * error
    weights = log_likelihood(length) + np.log(prior)
    total = logsumexp(weights, axis=1, keepdims=True)
    evidence = np.where(
        np.isnan(test.distance), -np.inf, (total - log_likelihood(np.zeros(seen.shape)))[:, 0]
    )
    weights = np.exp(weights - total)
    mean = np.sum(weights * length, axis=1, keepdims=True)
    doubt = np.sum(weights * (length - mean) ** 2, axis=1, keepdims=True)
    return Belief(chances_real(evidence, len(evidence))[:, None], mean * np.sqrt(variance), doubt * variance)


def chances_real(evidence: Matrix, n_tests: int) -> Matrix:
    """From log Bayes factors, with the share of real effects learned along the last axis.

    No effect speaks for itself: its prior comes from the others, and from half an imagined one.
    """
    real, n_tests = np.zeros(evidence.shape), max(n_tests, 1)
    for _ in range(ROUNDS):
        others = np.minimum(real.sum(axis=-1, keepdims=True) - real, n_tests - 1)
        real = expit(evidence + logit((others + 0.5) / n_tests))
    return real


def scores_of(q_value: Vector, wald: Vector) -> Vector:
    """The normal scores behind one row's Benjamini-Hochberg q-values, with the signs of Wald's scores.

    Those also break ties, and stand in where a q-value was too small to store.
    """
    rank = np.empty(len(wald))
    rank[np.lexsort((-np.abs(wald), q_value))] = np.arange(1, len(wald) + 1)
    p_value = q_value.astype(float) * rank / np.sum(~np.isnan(q_value)).clip(1)
    size = -ndtri(np.maximum(p_value, np.finfo(np.float32).smallest_subnormal) / 2)
    return np.copysign(np.where(q_value == 0, np.fmax(size, np.abs(wald)), size), wald)
