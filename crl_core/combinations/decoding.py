"""From latent cells to genes: the predicted mean, the programs' spread, and each gene's own noise."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from crl_core.arrays import Index, Matrix, Vector
from crl_core.combinations.counts import Link, draw_counts
from crl_core.sampling.langevin import matrix_power

# A gene's level is set on this many cells. Centred, they leave an error of the second order only.
CALIBRATION_CELLS = 128
# Quantiles of the controls' size factors that are kept.
SIZE_QUANTILES = 64


@dataclass(frozen=True)
class Decoder:
    """loadings: (k, genes), on the log rate for counts and on the value otherwise. noise: (k, k).

    | kind | A value is | `spread` (genes,) | `detection` (genes,) |
    |---|---|---|---|
    | counts | negative binomial | its place in `counts.DISPERSIONS` | unused |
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
            some = deviations[:CALIBRATION_CELLS] - deviations[:CALIBRATION_CELLS].mean(axis=0)
            level = self.spread.astype(int)
            log_rates = self.link.intercepts(mean, some, level) + deviations[:cells]
            return draw_counts(log_rates, level, sizes, rng) * (mean > 0), sizes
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
    spectrum, axes = np.linalg.eigh(whiten @ noise @ whiten)
    shrink = (axes * np.sqrt(np.clip(1 - spectrum, 0, 1))) @ axes.T
    return centred @ whiten @ shrink @ matrix_power(covariance, 0.5)
