"""Batches of densities for the sampler, and the way onto a device."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from array_api_compat import array_namespace

from crl_core.arrays import Stack
from crl_core.neural.memory import explaining_memory
from crl_core.sampling.langevin import Array
from crl_core.scores.estimators import ScoreDifference


@dataclass(frozen=True)
class Gaussians:
    """means: (targets, d). precisions: (targets, d, d)."""

    means: Array
    precisions: Array

    def __call__(self, x: Array) -> tuple[Array, Array]:
        offset = self.means[:, None, :] - x
        gradient = offset @ self.precisions
        return -array_namespace(x).vecdot(offset, gradient) / 2, gradient


@dataclass(frozen=True)
class ScoreSums:
    """s(x) = -x + sum of weighted score differences: the paper's equation 100, with whitened controls.

    terms: for each target, its (weight, score difference) pairs.
    """

    terms: Sequence[Sequence[tuple[float, ScoreDifference]]]

    def __call__(self, x: Stack) -> tuple[Stack, Stack]:
        log_density, gradient = -(x**2).sum(axis=2) / 2, -x
        for score, rows, weights in self._uses():
            points = x[rows].reshape(-1, x.shape[2])
            log_density[rows] += weights[:, None] * score.log_ratio(points).reshape(len(rows), -1)
            gradient[rows] += weights[:, None, None] * score.difference(points).reshape(x[rows].shape)
        return log_density, gradient

    def _uses(self) -> list[tuple[ScoreDifference, Stack, Stack]]:
        """Each score with the targets that use it, so that a network runs once for all of them."""
        uses: dict[int, tuple[ScoreDifference, list[int], list[float]]] = {}
        for row, terms in enumerate(self.terms):
            for weight, score in terms:
                _, rows, weights = uses.setdefault(id(score), (score, [], []))
                rows.append(row)
                weights.append(weight)
        return [(score, np.array(rows), np.array(weights)) for score, rows, weights in uses.values()]


@explaining_memory()
def on_device(values: Stack, device: str) -> Array:
    """Single-precision values: a NumPy array for "auto" and "cpu", else a tensor on that PyTorch device."""
    if device in ("auto", "cpu"):
        return values.astype(np.float32)
    import torch

    from crl_core.neural.descent import find_device

    return torch.as_tensor(values, dtype=torch.float32, device=find_device(device))
