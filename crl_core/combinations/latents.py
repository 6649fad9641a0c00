"""Drawing the cells of many combinations in the latent space, all in one batch of Langevin chains."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from crl_core.arrays import Index, Matrix, Stack
from crl_core.combinations.predictor import Plan, Responses
from crl_core.errors import InputError
from crl_core.sampling.langevin import Array, Draws, Gaussians, Target, on_device, sample
from crl_core.scores.estimators import ScoreDifference
from crl_core.scores.networks import NetworkDifference

# Enough for a steady acceptance rate at every step and a steady R-hat from short chains.
CHAINS = 32
# The customary limit (Gelman et al., 2013).
LARGEST_R_HAT = 1.1
# How far neural scores may move a mean from the mixtures', as a share of the strongest member's change. A
# single's mean was measured. A combination may differ, but beyond that its networks are far from their cells.
SINGLE_LEEWAY, COMBINATION_LEEWAY = 0.25, 1.0


@dataclass(frozen=True)
class Sampler:
    """steps: of the warm-up; cells are a tenth of that apart. adjusted: with the Metropolis step or not."""

    steps: int = 100
    adjusted: bool = True

    def draw(self, target: Target, start: Array, cells: int, rng: np.random.Generator) -> Draws:
        """At least `cells` positions of each density, over its `CHAINS` chains."""
        return sample(target, start, rng, draws=-(-cells // CHAINS), steps=self.steps, adjusted=self.adjusted)


@dataclass(frozen=True)
class Latents:
    """One combination's cells (cells, k), with the worst diagnostics over its states.

    repaired: the sum of scores was no density or could not be believed, and was mended or replaced.
    neural: the cells follow neural scores, so that their mean has no closed form.
    """

    values: Matrix
    acceptance: float
    r_hat: float
    effective_size: float
    repaired: bool
    neural: bool = False


@dataclass(frozen=True)
class ScoreSums:
    """s(x) = -x + sum of weighted score differences: the paper's equation 100, with whitened controls.

    weights: (targets, scores), mostly zero. A network runs once for all the targets that use it.
    """

    scores: Sequence[ScoreDifference]
    weights: Matrix

    def __call__(self, x: Stack) -> tuple[Stack, Stack]:
        log_density, gradient = -(x**2).sum(axis=2) / 2, -x
        for score, column in zip(self.scores, self.weights.T, strict=True):
            rows = np.flatnonzero(column)
            points, weights = x[rows].reshape(-1, x.shape[2]), column[rows, None]
            log_density[rows] += weights * score.log_ratio(points).reshape(len(rows), -1)
            gradient[rows] += weights[..., None] * score.difference(points).reshape(x[rows].shape)
        return log_density, gradient


def draw_latents(
    responses: Responses,
    plans: Sequence[Plan],
    cells: int,
    sampler: Sampler,
    rng: np.random.Generator,
    device: str,
) -> list[Latents]:
    """Sample each plan. One whose neural scores fail gets its Gaussian states instead, marked repaired."""
    neural = [i for i, plan in enumerate(plans) if all(responses.networks[m] for m in plan.members)]
    drawn = _from_networks(responses, [plans[i] for i in neural], cells, sampler, rng) if neural else []
    found = {i: latents for i, latents in zip(neural, drawn, strict=True) if latents is not None}
    if rest := [i for i in range(len(plans)) if i not in found]:
        drawn = _from_states([plans[i] for i in rest], cells, sampler, rng, device)
        for i, latents in zip(rest, drawn, strict=True):
            found[i] = replace(latents, repaired=True) if i in neural else latents
    return [found[i] for i in range(len(plans))]


def _from_states(
    plans: Sequence[Plan], cells: int, sampler: Sampler, rng: np.random.Generator, device: str
) -> list[Latents]:
    """Responders and escapers can lie too far apart for a chain to cross, so each state has its own."""
    shares = [_apportion(plan, cells, rng) for plan in plans]
    states = [
        plan.states[s] for plan, share in zip(plans, shares, strict=True) for s in np.flatnonzero(share)
    ]
    means = np.array([state.mean for state in states])
    target = Gaussians(on_device(means, device), on_device(np.array([s.precision for s in states]), device))
    start = on_device(means[:, None] + rng.standard_normal((len(means), CHAINS, means.shape[1])), device)
    draws = sampler.draw(target, start, max(share.max() for share in shares), rng)
    if draws.diverged.any():
        raise InputError("The sampler did not settle. Raise `steps` in the section [sampler] and run again.")
    latents, first = [], 0
    for plan, share in zip(plans, shares, strict=True):
        targets = first + np.arange(np.count_nonzero(share))
        first += len(targets)
        latents.append(_gather(draws, targets, share[share > 0], any(s.repaired for s in plan.states), rng))
    return latents


def _from_networks(
    responses: Responses, plans: Sequence[Plan], cells: int, sampler: Sampler, rng: np.random.Generator
) -> Sequence[Latents | None]:
    used = np.unique(np.concatenate([plan.members for plan in plans]))
    networks = [NetworkDifference(**responses.networks[m]) for m in used]
    target = ScoreSums(networks, np.zeros((len(plans), len(used))))
    for weights, plan in zip(target.weights, plans, strict=True):
        weights[np.searchsorted(used, plan.members)] = plan.tempering
    # Chains start in the Gaussian states, in proportion, so that none of the modes is missed.
    start = np.array(
        [np.repeat([s.mean for s in plan.states], _apportion(plan, CHAINS, rng), axis=0) for plan in plans]
    )
    start += rng.standard_normal(start.shape)
    draws = sampler.draw(target, start, cells, rng)
    gathered = (_gather(draws, np.array([t]), np.array([cells]), False, rng) for t in range(len(plans)))
    return [
        replace(latents, neural=True) if not diverged and _credible(responses, plan, latents) else None
        for plan, latents, diverged in zip(plans, gathered, draws.diverged, strict=True)
    ]


def _credible(responses: Responses, plan: Plan, latents: Latents) -> bool:
    """Whether chains on neural scores agree, and have their mean within the leeway, give or take noise."""
    rows = list(plan.members)
    strongest = (responses.fraction[rows] * np.linalg.norm(responses.shift[rows], axis=1)).max()
    leeway = (SINGLE_LEEWAY if len(rows) == 1 else COMBINATION_LEEWAY) * max(strongest, 1)
    noise = 2 * np.sqrt(latents.values.var(axis=0).sum() / latents.effective_size)
    miss = latents.values.mean(axis=0) - plan.probabilities @ np.array([state.mean for state in plan.states])
    return bool(latents.r_hat <= LARGEST_R_HAT and np.linalg.norm(miss) <= leeway + noise)


def _apportion(plan: Plan, cells: int, rng: np.random.Generator) -> Index:
    """The number of cells in each state, within one of its expectation."""
    edges = np.floor(np.cumsum(plan.probabilities)[:-1] * cells + rng.random())
    return np.diff(np.r_[0, np.minimum(edges, cells), cells]).astype(int)


def _gather(draws: Draws, targets: Index, counts: Index, repaired: bool, rng: np.random.Generator) -> Latents:
    """The latest draws of every chain, shuffled."""
    k, made = draws.values.shape[3], draws.values.shape[1] * draws.values.shape[2]
    parts = [draws.values[t].swapaxes(0, 1).reshape(-1, k)[-n:] for t, n in zip(targets, counts, strict=True)]
    return Latents(
        values=rng.permutation(np.vstack(parts)).astype(float),
        acceptance=float(draws.acceptance[targets].min()),
        r_hat=float(draws.r_hat[targets].max()),
        effective_size=float(counts @ draws.effective_size[targets] / made),
        repaired=repaired,
    )
