"""Trials of the speed of ranking and sampling pairs, at the size of the Norman screen."""

from typing import Any

import numpy as np

from crl_core.arrays import Stack
from crl_core.benchmarks.measures import timed
from crl_core.combinations.addition import Gaussian
from crl_core.combinations.decoding import count_decoder
from crl_core.combinations.denoising import denoise, raw_singles
from crl_core.combinations.forecasts import forecast
from crl_core.combinations.latents import CHAINS, Sampler
from crl_core.combinations.means import Means
from crl_core.combinations.predictor import Predictor, Responses, plan
from crl_core.combinations.ranking import rank_pairs
from crl_core.sampling.langevin import Gaussians, effective_size, on_device, sample

SINGLES, PAIRS, GENES, DIMENSIONS, SAMPLED = 105, 130, 2000, 50, 500
# A responder's variance along its shift and along one other direction: a hard intervention's quarter, and
# the widening that Papalexi's strong knockouts show.
NARROWED, WIDENED = 0.25, 4.0
# The plain loop's pairs are alike and run one after another, so a few of them give its rate.
LOOPED_PAIRS, LOOP_STEPS = 10, {1: 20_000, CHAINS: 2000}


def timings(seed: int, device: str) -> dict[str, Any]:
    rng = np.random.default_rng(seed)
    predictor, pairs = _screen(rng)
    assert predictor.responses is not None
    slopes, noise = predictor.responses.slopes, predictor.responses.noise
    decoder = count_decoder(slopes, noise, predictor.singles.control, np.full(GENES, 0.4), np.ones(1))
    _, ranking = timed(rank_pairs, predictor, [], SINGLES**2, 20)
    found, sampling = timed(forecast, predictor, pairs, rng, SAMPLED, device=device)
    cells = zip(found.means, found.latents, strict=True)
    decoding = sum(timed(decoder.draw, mean, latents.values, SAMPLED, rng)[1] for mean, latents in cells)
    return {"rank": ranking, "sample": sampling, "decode": decoding}


def efficiency(seed: int, device: str) -> dict[str, Any]:
    """Effective samples a second on the pairs' states in which both perturbations take effect."""
    rng = np.random.default_rng(seed)
    predictor, pairs = _screen(rng)
    states, rates = [plan(predictor, pair).states[0] for pair in pairs], {}
    for chains, steps in LOOP_STEPS.items():
        looped = [timed(_plain_chains, state, chains, steps, rng) for state in states[:LOOPED_PAIRS]]
        draws, seconds = zip(*looped, strict=True)
        name = f"plain loop, {chains} chain{'s' * (chains > 1)} a pair"
        rates[name] = float(effective_size(np.array(draws)).min(axis=1).sum() / sum(seconds))
    means, precisions = np.array([s.mean for s in states]), np.array([s.precision for s in states])
    target = Gaussians(on_device(means, device), on_device(precisions, device))
    for name, adjusted in (("batched, adjusted", True), ("batched, unadjusted", False)):
        first = on_device(means[:, None] + rng.standard_normal((PAIRS, CHAINS, DIMENSIONS)), device)
        kept = 4 * SAMPLED // CHAINS
        found, took = timed(sample, target, first, rng, draws=kept, steps=Sampler().steps, adjusted=adjusted)
        rates[name] = float(found.effective_size.sum() / took)
    return rates


def _plain_chains(state: Gaussian, chains: int, steps: int, rng: np.random.Generator) -> Stack:
    """Unadjusted Langevin at a step that overstates the narrowest variance by a ninth. It is spared the
    warm-up and the diagnostics. Returns every tenth position, (chains, steps / 10, d)."""
    step, kept = 0.2 / np.linalg.eigvalsh(state.precision)[-1], []
    x = rng.multivariate_normal(state.mean, np.linalg.inv(state.precision), chains)
    for number in range(steps):
        x = x + step * (state.mean - x) @ state.precision + (2 * step) ** 0.5 * rng.standard_normal(x.shape)
        if number % 10 == 0:
            kept.append(x)
    return np.stack(kept, axis=1)


def _screen(rng: np.random.Generator) -> tuple[Predictor, list[tuple[int, ...]]]:
    """A predictor with random singles, each with escapers and a covariance of its own, and some pairs."""
    axes = np.linalg.qr(rng.standard_normal((SINGLES, DIMENSIONS, 2))).Q
    covariance = np.eye(DIMENSIONS) + (axes * [NARROWED - 1, WIDENED - 1]) @ axes.mT
    shift, slopes = 2 * axes[:, :, 0], rng.normal(0, 0.05, (DIMENSIONS, GENES))
    values = (
        1 + np.vstack([np.zeros(GENES), 0.7 * shift @ slopes]) + rng.normal(0, 0.03, (1 + SINGLES, GENES))
    )
    singles = denoise(raw_singles(Means(values), np.full(SINGLES, -1)))
    responses = Responses(
        fraction=np.full(SINGLES, 0.7),
        shift=shift,
        covariance=covariance,
        support=np.ones(SINGLES),
        noise=0.1 * np.eye(DIMENSIONS),
        slopes=slopes,
        estimator="mixture",
        networks=[{}] * SINGLES,
    )
    pairs = [tuple(rng.choice(SINGLES, 2, replace=False).tolist()) for _ in range(PAIRS)]
    return Predictor(singles, np.arange(SINGLES), False, True, responses=responses), pairs
