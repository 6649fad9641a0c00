"""Negative-binomial counts whose mean on the prediction scale, log1p(count / size), is what was predicted."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import gammaln, ndtri, softmax

from crl_core.arrays import Index, Matrix, Vector
from crl_core.factors.model import triangles, weighted_sums

# var = rate + dispersion rate^2, from nearly Poisson to bursting. Stored models index into this.
DISPERSIONS = np.geomspace(0.005, 8, 20)
# From a gene that is never seen to 60,000 counts a cell.
LOG_RATES = np.linspace(-14, 11, 101)
# Counts at which the distribution is summed: every one at first, then 5% apart.
COUNTS = np.unique(np.round(np.r_[0, np.geomspace(1, 5e6, 320)]))
# The loadings are fitted under one typical dispersion, which only weighs the cells.
WORKING_DISPERSION = 0.2
# A normal prior of standard deviation 0.5 on each loading keeps a rare gene's finite.
LOADING_PRECISION = 4.0
NEWTON_STEPS = 6
# A gene is done after a step that moved no cell's log rate by more. The next would be about a tenth of it.
SETTLED = 0.05
# Each round of `Link.intercepts` removes about nine tenths of the remaining error.
CALIBRATION_ROUNDS = 4


@dataclass(frozen=True)
class Link:
    """The first two moments of log1p(count / size), each (dispersions, log rates), averaged over sizes."""

    means: Matrix
    squares: Matrix

    @classmethod
    def tabulate(cls, sizes: Vector) -> Link:
        """sizes: a sample of the cells' size factors."""
        shape = 1 / DISPERSIONS[:, None, None]
        constant = gammaln(COUNTS + shape) - gammaln(COUNTS + 1) + np.log(np.gradient(COUNTS))
        moments, groups = [], np.array_split(np.sort(sizes), min(len(sizes), 8))
        for size in (np.exp(np.log(group).mean()) for group in groups):
            odds = size * np.exp(LOG_RATES)[:, None] / shape
            mass = softmax(
                np.maximum(constant - COUNTS * np.log1p(1 / odds), constant[..., :1] - 600), axis=2
            )
            moments.append([mass @ np.log1p(COUNTS / size) ** power for power in (1, 2)])
        return cls(*np.mean(moments, axis=0))

    def intercepts(self, means: Vector, deviations: Matrix, level: Index) -> Vector:
        """The log rates b (genes,) at which cells with log rates b + deviations have the given `means`.

        deviations: (cells, genes). level: (genes,), into DISPERSIONS.
        """
        wanted = self._inverse(means, level)
        intercepts = wanted.copy()
        for _ in range(CALIBRATION_ROUNDS):
            intercepts += wanted - self._inverse(_average(self.means, intercepts + deviations, level), level)
        return intercepts

    def dispersions(self, means: Vector, variances: Vector, spread: Vector) -> Index:
        """The level at which each gene has its variance, if its log rate has standard deviation `spread`."""
        nodes = ndtri((np.arange(16) + 0.5) / 16)
        deviations, misses = np.outer(nodes / nodes.std(), spread), []
        for level in (np.full(len(means), number) for number in range(len(DISPERSIONS))):
            log_rates = self.intercepts(means, deviations, level) + deviations
            variance = _average(self.squares, log_rates, level) - _average(self.means, log_rates, level) ** 2
            misses.append(np.abs(variance - variances))
        return np.argmin(misses, axis=0)

    def _inverse(self, means: Vector, level: Index) -> Vector:
        log_rates = np.empty(len(means))
        for number in np.unique(level):
            log_rates[level == number] = np.interp(means[level == number], self.means[number], LOG_RATES)
        return log_rates


def _average(table: Matrix, log_rates: Matrix, level: Index) -> Vector:
    """The mean over cells of `table`, interpolated at log_rates (cells, genes)."""
    place = np.clip((log_rates - LOG_RATES[0]) / (LOG_RATES[1] - LOG_RATES[0]), 0, len(LOG_RATES) - 1.001)
    below = place.astype(int)
    flat, values = below + level * len(LOG_RATES), table.ravel()
    return (values[flat] + (place - below) * (values[flat + 1] - values[flat])).mean(axis=0)


def fit_loadings(counts: Matrix, sizes: Vector, latents: Matrix) -> Matrix:
    """w (k, genes) in count ~ NB(size exp(b + latents w)), for all genes at once by Fisher scoring."""
    design = np.column_stack([np.ones(len(latents)), latents - latents.mean(axis=0)]).astype(np.float32)
    k, sizes = design.shape[1], sizes.astype(np.float32)
    products, prior = triangles(design), np.r_[1e-3, np.full(k - 1, LOADING_PRECISION)]
    weights, moving = np.zeros((counts.shape[1], k)), np.arange(counts.shape[1])
    weights[:, 0] = np.log((counts.sum(axis=0) + 0.1) / sizes.sum())
    by_gene = np.ascontiguousarray(counts.T)
    for _ in range(NEWTON_STEPS):
        rates = weights[moving].astype(np.float32) @ design.T
        np.exp(np.clip(rates, -20, 15, out=rates), out=rates)
        rates *= sizes
        inflation = WORKING_DISPERSION * rates
        inflation += 1
        residual = by_gene[moving] - rates
        residual /= inflation
        rates /= inflation
        information = weighted_sums(rates, products, k) + np.diag(prior)
        step = np.linalg.solve(information, (residual @ design - prior * weights[moving])[..., None])[..., 0]
        # A full step overshoots on a gene that a few cells switch on, so no log rate moves by more than 2.
        change = np.matmul(step.astype(np.float32), design.T, out=rates)
        reach = np.abs(change, out=change).max(axis=1)
        weights[moving] += step / np.maximum(reach / 2, 1)[:, None]
        moving = moving[reach > SETTLED]
    return weights[:, 1:].T


def draw_counts(log_rates: Matrix, level: Index, sizes: Vector, rng: np.random.Generator) -> Matrix:
    """log_rates: (cells, genes). level: (genes,). sizes: (cells,)."""
    dispersion = DISPERSIONS[level]
    rates = sizes[:, None] * np.exp(np.minimum(log_rates, LOG_RATES[-1]))
    return rng.poisson(rates * dispersion * rng.standard_gamma(1 / dispersion, rates.shape))
