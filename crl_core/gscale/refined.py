"""The default encoder: a start in closed form, structured ratios, and the likelihood where it applies."""

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from crl_core.arrays import Matrix
from crl_core.descent import Schedule, seeded
from crl_core.environments import Environments
from crl_core.graphs import complete_dag
from crl_core.gscale.chart import Chart
from crl_core.gscale.checks import complete
from crl_core.gscale.coders import WIDTH, Coder
from crl_core.gscale.likelihood import straighten
from crl_core.gscale.order import causal_order
from crl_core.gscale.ratios import Ratios
from crl_core.gscale.samples import Samples
from crl_core.gscale.start import with_hidden
from crl_core.training import Training

# Latents beyond the nodes, for causes that no intervention reaches.
MOST_HIDDEN = 4
RESTARTS = 2
LINEAR = Schedule(learning_rate=0.005, steps=60, anneal=5, clip=1.0)
TRIAL = replace(LINEAR, steps=80)
FINAL = replace(TRIAL, steps=200, anneal=8)
# A network replaces the linear map if it lowers the held-out cross-entropy by this many standard errors.
CONVINCING = 3.0
# Of the share of variance that reconstruction misses, against the cross-entropy. It only has to stop folds.
RECONSTRUCTION = 1.0
# With fewer samples an environment, a likelihood with nonlinear mechanisms cannot be trusted.
LIKELIHOOD_SAMPLES = 200


@dataclass(frozen=True)
class Learned:
    """complete: the nodes' latents account for the data. finished: the likelihood was maximised."""

    coder: Coder
    complete: bool
    finished: bool


@dataclass(frozen=True)
class _Trial:
    """losses: the held-out cross-entropy of each draw of one sample from every environment."""

    coder: Coder
    ratios: Ratios
    losses: Tensor


def learn(
    chart: Chart,
    located: Environments,
    rows: Matrix,
    encoder: Literal["tanh", "mlp"] | None,
    noisy: bool,
    training: Training,
) -> Learned:
    """Train an encoder from its starting `rows` (n, k). `noisy`: cells of a screen, of which some escape."""
    n, spare = located.nodes, len(chart.axes) - located.nodes
    samples, rows = Samples(located, training), with_hidden(rows, 0 if noisy else min(spare, MOST_HIDDEN))
    best = _classify("ratios", *_starting(chart, rows, noisy, samples), samples, LINEAR)
    if encoder != "tanh" and (spare or noisy):
        best = _deepened(best, samples, encoder == "mlp")
    latents = best.coder.latents(located).project(np.eye(n, len(rows)))
    covered = not noisy and complete(latents, located)
    if finished := bool(covered and n > 1 and located.counts[located.present].min() >= LIKELIHOOD_SAMPLES):
        best.coder.finish = straighten(latents, encoder != "tanh", training)
    return Learned(best.coder, covered, finished)


def _deepened(linear: _Trial, samples: Samples, asked: bool) -> _Trial:
    """The best of some networks that start from the linear fit, if it is `asked` for or does better.

    The linear fit is trained as much longer, or a network would win by its mechanisms' extra steps.
    """
    trials = []
    for restart in range(RESTARTS):
        with seeded(samples.training.seed + restart):
            coder = linear.coder.widened(WIDTH)
        trials.append(_classify(f"network {restart + 1}", coder, deepcopy(linear.ratios), samples, TRIAL))
    best = min(trials, key=lambda trial: trial.losses.mean().item())
    linear = _classify("ratios, continued", linear.coder, linear.ratios, samples, TRIAL)
    gains = linear.losses - best.losses
    if gains.mean() > CONVINCING * gains.std() / samples.held_out**0.5:
        return _classify("network", best.coder, best.ratios, samples, FINAL)
    return best if asked else linear


def _starting(chart: Chart, rows: Matrix, noisy: bool, samples: Samples) -> tuple[Coder, Ratios]:
    """The mechanisms start as regressions on the latents before them, and may then come to read any."""
    n, seed = samples.few.nodes, samples.training.seed
    with seeded(seed):
        coder = Coder.starting(chart, rows, n, 0)
    latents = coder.latents(samples.few)
    parents = np.pad(complete_dag(causal_order(latents)), ((0, len(rows) - n), (0, 0)))
    ratios = Ratios.starting(latents, parents, seed, escapes=noisy)
    ratios.release()
    return coder, ratios


def _classify(name: str, coder: Coder, ratios: Ratios, samples: Samples, schedule: Schedule) -> _Trial:
    """Train the encoder to tell the environments apart through the ratios; a network also to reconstruct."""
    shares = coder.axes.square().sum(dim=1).float()
    shares = shares.to(samples.validation) / shares.sum()

    def loss(y: Tensor) -> Tensor:
        z = coder.encoder(y)
        missed = ((coder.decoder(z) - y).square() @ shares).mean() if coder.width else 0
        total: Tensor = ratios(z) + RECONSTRUCTION * missed
        return total

    samples.fit(name, [coder, ratios], loss, schedule)
    if not coder.width:
        _fit_decoder(coder, samples.few)
    with torch.no_grad():
        return _Trial(coder, ratios, ratios.entropies(coder.encoder(samples.validation.cpu())))


def _fit_decoder(coder: Coder, few: Environments) -> None:
    """The regression of the coordinates on the latents."""
    z = coder.latents(few).values
    solution = np.linalg.lstsq(np.c_[z, np.ones(len(z))], few.values)[0]
    coder.decoder.set_linear(solution[:-1].T, solution[-1])
