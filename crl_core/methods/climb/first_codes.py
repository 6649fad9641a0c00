"""The default's start on vectors: a shallow decoder of the data, each row's code, and their mixture."""

from dataclasses import replace

import numpy as np
import torch
from scipy.linalg import eigh
from torch import Tensor

from crl_core.arrays import Index, Matrix
from crl_core.linalg import whitener
from crl_core.methods.climb.gauss_newton import DAMPINGS, Problem, ShallowDecoder, step
from crl_core.methods.climb.mixtures import fit_mixture, weighted_mixture
from crl_core.progress import report

# The model's decoder has room for twice as many, and a step costs their square.
KINKS = 32
# Each start's `noise` in `unrolled`, in units of the smallest component's variance.
STARTS = (3.0, 1e4)
# The penalty on the kinks, in units of s^2, and the steps that each start gets under a flat prior.
TRIAL = (0.8, 8)
# The best goes on under the mixture, which is fitted afresh for each penalty. A high one first keeps the
# decoder from folding. It stops when a stage has bent no code by SETTLED standard deviations.
PENALTIES, STEPS, SETTLED = (0.5, 0.3, 0.15, *[0.08] * 11), 10, 0.05
# The least s^2, where the leading components have variance 1. Data without noise would switch off the prior.
LEAST_NOISE = 1e-3
# Levenberg-Marquardt's first damping, from random kinks and from a fitted decoder.
COLD, WARM = 1e-2, 3e-4
# For `unrolled`: random kinks for each coordinate so far, and the ridge on them. They catch a smooth trend.
TREND_KINKS, TREND_RIDGE = 20, 1e-4


def fit_shallow_decoder(
    y: Matrix, width: int, components: int, labels: Index | None, rng: np.random.Generator
) -> tuple[ShallowDecoder, bool]:
    """The decoder of y (rows, k) from white codes of `width` < k dimensions, and whether it settled."""
    values, least = torch.tensor(y, dtype=torch.float32), max(y.var(axis=0).min(), LEAST_NOISE)
    starts = (_started(values, unrolled(y, width, level * least, rng), rng) for level in STARTS)
    trials = [_descend(values, start, *TRIAL, None, None)[0] for start in starts]
    decoder, shares = min(trials, key=lambda each: _noise(values, each)), None
    for done, penalty in enumerate(PENALTIES):
        report("climb-start", done, len(PENALTIES))
        before = decoder.codes
        codes = before.double().numpy()
        shares = fit_mixture(codes, components, labels, rng, shares).memberships(codes, labels)
        decoder, shares = _descend(values, decoder, penalty, STEPS, shares, labels)
        bend = decoder.codes - before @ (before.T @ decoder.codes) / (len(y) - 1)
        if settled := done > 0 and bend.std(dim=0).max().item() < SETTLED:
            break
    report("climb-start", len(PENALTIES), len(PENALTIES))
    return decoder, settled


def unrolled(y: Matrix, width: int, noise: float, rng: np.random.Generator) -> Matrix:
    """White linear coordinates (rows, width) of y (rows, k), each the one least predicted by those before.

    PCA would spend a coordinate on the bend of a long direction before it reached a short one. Here whatever
    is a nonlinear function of the earlier coordinates is first taken away. A direction is judged by the
    variance left in it, over its whole variance plus `noise`: with a vast `noise`, by the first alone.
    """
    y = y - y.mean(axis=0)
    metric = y.T @ y / len(y) + noise * np.eye(y.shape[1])
    left, directions = y, np.zeros((y.shape[1], 0))
    for found in range(1, width + 1):
        directions = np.c_[directions, eigh(left.T @ left, metric)[1][:, -1]]
        codes = y @ directions
        codes = codes @ whitener(codes.T @ codes / len(y)).T
        normals = rng.standard_normal((codes.shape[1], TREND_KINKS * found)) / np.sqrt(found)
        basis = np.c_[
            np.ones(len(y)), codes, np.abs(codes @ normals + rng.standard_normal(TREND_KINKS * found))
        ]
        gram = basis.T @ basis + TREND_RIDGE * len(y) * np.eye(basis.shape[1])
        left = y - basis @ np.linalg.solve(gram, basis.T @ y)
        left -= codes @ (codes.T @ left) / len(y)
    return codes


def _started(y: Tensor, codes: Matrix, rng: np.random.Generator) -> ShallowDecoder:
    """Random kinks, and the readout by ridge regression."""
    n = codes.shape[1]
    kinks = torch.tensor(rng.standard_normal((KINKS, n + 1)) / np.sqrt(n)).to(y)
    bare = ShallowDecoder(torch.tensor(codes).to(y), kinks, torch.zeros(0))
    gram = bare.features.T @ bare.features + COLD * len(y) * torch.eye(n + 1 + KINKS)
    return replace(bare, readout=torch.linalg.solve(gram, bare.features.T @ y))


def _noise(y: Tensor, decoder: ShallowDecoder) -> float:
    return float(decoder.misfit(y).square().sum()) / len(y) / (y.shape[1] - decoder.codes.shape[1])


def _descend(
    y: Tensor,
    decoder: ShallowDecoder,
    penalty: float,
    steps: int,
    shares: Matrix | None,
    labels: Index | None,
) -> tuple[ShallowDecoder, Matrix | None]:
    """Levenberg-Marquardt steps, each after an EM sweep from the rows' `shares` in a mixture, if any."""
    damping, (rows, n) = COLD if shares is None else WARM, decoder.codes.shape
    for _ in range(steps):
        noise = max(_noise(y, decoder), LEAST_NOISE)
        problem = Problem(y, noise, penalty * noise, torch.zeros(rows, n, n), torch.zeros(rows, n))
        if shares is not None:
            problem, shares = _with_prior(problem, decoder, shares, labels)
        moved, damping = step(problem, decoder, damping)
        if moved is decoder and damping == DAMPINGS[1]:
            break
        decoder = moved.whitened()
    return decoder, shares


def _with_prior(
    problem: Problem, decoder: ShallowDecoder, shares: Matrix, labels: Index | None
) -> tuple[Problem, Matrix]:
    """Each row's prior is the components' average by its shares, which bounds the mixture as in EM."""
    codes = decoder.codes.double().numpy()
    shares = weighted_mixture(codes, shares).memberships(codes, labels)
    mixture = weighted_mixture(codes, shares)
    metric = problem.curvatures(decoder) + problem.noise * torch.eye(codes.shape[1])
    precisions = np.linalg.inv(mixture.covariances + problem.noise * metric.inverse().mean(dim=0).numpy())
    pulls = (precisions @ mixture.means[..., None])[..., 0]
    by_row = (
        torch.tensor(problem.noise * np.tensordot(shares.T, part, 1)).float() for part in (precisions, pulls)
    )
    return Problem(problem.y, problem.noise, problem.penalty, *by_row), shares
