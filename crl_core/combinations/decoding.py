"""From latent cells to genes: the predicted mean, the programs' spread, and each gene's own noise.

Counts are negative binomial, with the predicted mean on the prediction scale, log1p(count / size).
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
from scipy.special import gammaln, ndtri, softmax

from crl_core.arrays import Block, Index, Matrix, Vector
from crl_core.factors.model import triangles, weighted_sums
from crl_core.linalg import map_spectrum, matrix_power
from crl_core.preprocessing.normalisation import dense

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
# It is also done after a step with no more than this multiple of the squared length that its noise has.
NOISE_STEP = 2.0
# While a gene's log rate has moved by less than this in every cell, its information is that of any flat gene.
FLAT = 1.5
# Each round of `Link.intercepts` removes about nine tenths of the remaining error.
CALIBRATION_ROUNDS = 4
# A gene's level is set on this many cells. Centred, they leave an error of the second order only.
CALIBRATION_CELLS = 128
# Quantiles of the controls' size factors that are kept.
SIZE_QUANTILES = 64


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
        deviations = np.outer(nodes / nodes.std(), spread)
        # The variance rises with the level, so each gene's interval is halved until it ends in neighbours.
        ends = np.repeat([[-1], [len(DISPERSIONS)]], len(means), axis=1)
        misses = np.full(ends.shape, np.inf)
        while (wide := np.flatnonzero(ends[1] - ends[0] > 1)).size:
            level, some = ends[:, wide].sum(axis=0) // 2, deviations[:, wide]
            log_rates = self.intercepts(means[wide], some, level) + some
            variance = _average(self.squares, log_rates, level) - _average(self.means, log_rates, level) ** 2
            side = (variance >= variances[wide]).astype(int)
            ends[side, wide], misses[side, wide] = level, np.abs(variance - variances[wide])
        return ends[misses.argmin(axis=0), np.arange(len(means))]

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


def fit_loadings(counts: Block, sizes: Vector, latents: Matrix) -> Matrix:
    """w (k, genes) in count ~ NB(size exp(b + latents w)), for all genes at once by Fisher scoring."""
    design = np.column_stack([np.ones(len(latents)), latents - latents.mean(axis=0)]).astype(np.float32)
    k, counts, sizes = design.shape[1], dense(counts), sizes.astype(np.float32)
    products, prior = triangles(design), np.r_[1e-3, np.full(k - 1, LOADING_PRECISION)]
    weights, moving = np.zeros((counts.shape[1], k)), np.arange(counts.shape[1])
    weights[:, 0] = np.log((counts.sum(axis=0) + 0.1) / sizes.sum())
    by_gene, moved = np.ascontiguousarray(counts.T), np.zeros(len(weights))
    flat = weighted_sums(sizes[None] / sizes.sum(), products, k)
    for _ in range(NEWTON_STEPS):
        rates = weights[moving].astype(np.float32) @ design.T
        np.exp(np.clip(rates, -20, 15, out=rates), out=rates)
        rates *= sizes
        inflation = WORKING_DISPERSION * rates
        inflation += 1
        residual = by_gene[moving] - rates
        residual /= inflation
        rates /= inflation
        information, steep = rates.sum(axis=1)[:, None, None] * flat, moved[moving] > FLAT
        information[steep] = weighted_sums(rates[steep], products, k)
        information += np.diag(prior)
        gradient = residual @ design - prior * weights[moving]
        step = np.linalg.solve(information, gradient[..., None])[..., 0]
        # A full step overshoots on a gene that a few cells switch on, so no log rate moves by more than 2.
        change = np.matmul(step.astype(np.float32), design.T, out=rates)
        reach = np.abs(change, out=change).max(axis=1)
        weights[moving] += step / np.maximum(reach / 2, 1)[:, None]
        moved[moving] += reach
        moving = moving[(reach > SETTLED) & (np.sum(step * gradient, axis=1) > NOISE_STEP * k)]
    return weights[:, 1:].T


@dataclass(frozen=True)
class Decoder:
    """loadings: (k, genes), on the log rate for counts and on the value otherwise. noise: (k, k).

    | kind | A value is | `spread` (genes,) | `detection` (genes,) |
    |---|---|---|---|
    | counts | negative binomial | its place in `DISPERSIONS` | unused |
    | hurdle | zero, or gamma | the gamma's variance | c in P(not zero) = 1 - exp(-c expm1(mean)) |
    | normal | normal | its variance | unused |

    sizes: quantiles of the controls' size factors.
    """

    kind: Literal["counts", "hurdle", "normal"]
    loadings: Matrix
    noise: Matrix
    spread: Vector
    detection: Vector
    sizes: Vector

    @cached_property
    def link(self) -> Link:
        return Link.tabulate(self.sizes)

    def take(self, genes: Index) -> Decoder:
        """The decoder of some genes only."""
        return replace(
            self, loadings=self.loadings[:, genes], spread=self.spread[genes], detection=self.detection[genes]
        )

    def draw(
        self, mean: Vector, latents: Matrix, cells: int, rng: np.random.Generator
    ) -> tuple[Matrix, Vector]:
        """Cells (cells, genes) on the input's scale, and their size factors.

        mean: (genes,), their expected mean on the prediction scale. latents: at least `cells` rows.
        """
        signal = _signal(latents, self.noise)
        deviations, sizes = signal @ self.loadings, rng.choice(self.sizes, cells)
        if self.kind == "counts":
            return self._counts(mean, deviations, sizes, rng), sizes
        if self.kind == "normal":
            return mean + deviations[:cells] + rng.normal(0, np.sqrt(self.spread), (cells, len(mean))), sizes
        expected = np.maximum(mean + deviations, 1e-9)
        expected = np.maximum(expected[:cells] * mean / expected.mean(axis=0), 1e-12)
        seen = -np.expm1(-self.detection * np.expm1(np.minimum(expected, 30)))
        positive = expected / seen
        values = rng.gamma(positive**2 / self.spread, self.spread / positive)
        return values * (rng.random(values.shape) < seen), sizes

    def scaled(self, values: Matrix, sizes: Vector) -> Matrix:
        """What `draw` returned, on the prediction scale."""
        return np.log1p(values / sizes[:, None]) if self.kind == "counts" else values

    def draw_scaled(self, mean: Vector, latents: Matrix, cells: int, rng: np.random.Generator) -> Matrix:
        return self.scaled(*self.draw(mean, latents, cells, rng))

    def _counts(self, mean: Vector, deviations: Matrix, sizes: Vector, rng: np.random.Generator) -> Matrix:
        level, some = self.spread.astype(int), deviations[:CALIBRATION_CELLS]
        log_rates = self.link.intercepts(mean, some - some.mean(axis=0), level) + deviations[: len(sizes)]
        rates, dispersion = sizes[:, None] * np.exp(np.minimum(log_rates, LOG_RATES[-1])), DISPERSIONS[level]
        return rng.poisson(rates * dispersion * rng.standard_gamma(1 / dispersion, rates.shape)) * (mean > 0)


def count_decoder(loadings: Matrix, noise: Matrix, mean: Vector, variance: Vector, sizes: Vector) -> Decoder:
    """Dispersions that give the controls their `mean` and `variance` (genes,) on the prediction scale."""
    sizes = np.quantile(sizes, (np.arange(SIZE_QUANTILES) + 0.5) / SIZE_QUANTILES)
    level = Link.tabulate(sizes).dispersions(mean, variance, np.sqrt(_explained(loadings, noise)))
    return Decoder("counts", loadings.astype(np.float32), noise, level, np.zeros(len(mean)), sizes)


def normal_decoder(slopes: Matrix, noise: Matrix, variance: Vector) -> Decoder:
    """Normal noise that makes up the controls' `variance` (genes,)."""
    rest = np.maximum(variance - _explained(slopes, noise), 0)
    return Decoder("normal", slopes, noise, rest, np.zeros(len(rest)), np.ones(1))


def hurdle_decoder(slopes: Matrix, noise: Matrix, mean: Vector, variance: Vector, seen: Vector) -> Decoder:
    """For log values with dropouts. seen: (genes,), the share of the controls in which a gene is not zero."""
    known = (seen > 0) & (mean > 0)
    detection = np.ones(len(mean))
    detection[known] = -np.log1p(-np.minimum(seen[known], 1 - 1e-9)) / np.expm1(np.minimum(mean[known], 30))
    detection[~known] = np.median(detection[known]) if known.any() else 1.0
    seen = np.where(known, seen, 1.0)
    rest = (variance - _explained(slopes, noise) - mean**2 * (1 / seen - 1)) / seen
    return Decoder("hurdle", slopes, noise, np.maximum(rest, 0.05 * variance + 1e-6), detection, np.ones(1))


def _explained(loadings: Matrix, noise: Matrix) -> Vector:
    """Each gene's variance through the latents, among the controls."""
    return np.maximum((loadings * (loadings - noise @ loadings)).sum(axis=0), 0)


def _signal(latents: Matrix, noise: Matrix) -> Matrix:
    """Centred latents, their covariance S shrunk to S - noise: the genes will add that noise again."""
    centred = latents - latents.mean(axis=0)
    covariance = centred.T @ centred / len(centred)
    whiten = matrix_power(covariance, -0.5)
    shrink = map_spectrum(whiten @ noise @ whiten, lambda share: np.sqrt(np.clip(1 - share, 0, 1)))
    return centred @ whiten @ shrink @ matrix_power(covariance, 0.5)
