"""CLIMB as Kori et al. state it: everything trained at once on equation 9, with a relaxed graph."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from crl_core.edges import typical_slope
from crl_core.environments import Environments
from crl_core.fits import Fit, FitOptions
from crl_core.graphs import select_acyclic
from crl_core.methods.climb.coders import LEAK
from crl_core.methods.climb.conclusions import as_fit, edge_slopes
from crl_core.methods.climb.model import Climb
from crl_core.methods.climb.phases import assemble, minimise, train_mechanisms
from crl_core.neural.descent import seeded
from crl_core.neural.together import Draws
from crl_core.neural.training import Training

# The paper gives none of these; docs/climb.md has the reasons.
TEMPERATURES = (1.0, 0.2)
PRIOR_EDGE = 0.3
ACYCLICITY = 5.0
THRESHOLD = 0.1
HIDDEN = 32
# The share of the steps in which the decoder does not see the style, which would otherwise take everything.
UNSTYLED = 1 / 3

GUARANTEE = (
    "The graph is not identified, and no edge is called: the published model's factors and edges are one of "
    "many sets that fit alike, since the decoder can absorb a mechanism. The default variant tests a further "
    "assumption that can tell them apart."
)


class RelaxedGraph(nn.Module):
    """q(A | c), p(A) and p(c | A), as a prior of the latents.

    One graph serves all `rows`, so each bears that share of its divergence. Over `steps` minibatches the
    temperature falls linearly, and the weight of the acyclicity penalty rises.
    """

    done: Tensor
    allowed: Tensor

    def __init__(self, model: Climb, rows: int, steps: int) -> None:
        super().__init__()
        n = model.factors
        self.log_prior, self.factors, self.rows, self.steps = model.log_prior, n, rows, steps
        self.network = nn.Sequential(nn.Linear(n, HIDDEN), nn.LeakyReLU(LEAK), nn.Linear(HIDDEN, n * n))
        self.register_buffer("done", torch.zeros(()))
        self.register_buffer("allowed", 1 - torch.eye(n))

    def logits(self, factors: Tensor) -> Tensor:
        """The edges' log odds (n, n), averaged over the rows."""
        return self.network(factors).mean(dim=0).view_as(self.allowed)

    def forward(self, latents: Tensor, labels: Tensor | None, draws: Draws) -> Tensor:
        """log p(c, z | A) - KL(q(A | c) || p(A)) / rows - weight h(A), for one draw of A.

        Validation takes the last step's temperature and weight, so that its rounds compare.
        """
        if self.training:
            self.done += 1 / self.steps
        done = self.done.clamp(max=1) if self.training else 1.0
        logits = self.logits(latents[:, : self.factors])
        logistic = draws.uniform(logits.shape).logit(eps=1e-6)
        temperature = TEMPERATURES[0] + done * (TEMPERATURES[1] - TEMPERATURES[0])
        graph = ((logits + logistic) / temperature).sigmoid() * self.allowed
        divergence = (relaxed_log_ratio(logits, logistic) * self.allowed).sum()
        penalty = divergence / self.rows + done * ACYCLICITY * cyclicity(graph)
        return self.log_prior(latents, labels, graph) - penalty


def relaxed_log_ratio(logits: Tensor, logistic: Tensor) -> Tensor:
    """log q(A) - log p(A) for each edge of the draw A = sigmoid((logits + logistic) / temperature).

    Both are the same monotone function of a shifted logistic variable, so the temperature cancels.
    """
    under_prior = logits + logistic - math.log(PRIOR_EDGE / (1 - PRIOR_EDGE))
    return _log_logistic(logistic) - _log_logistic(under_prior)


def _log_logistic(x: Tensor) -> Tensor:
    return -x - 2 * nn.functional.softplus(-x)


def cyclicity(graph: Tensor) -> Tensor:
    """h(A) = tr exp(A * A) - n (equation 5), which is 0 only without a cycle."""
    return torch.linalg.matrix_exp(graph * graph).trace() - len(graph)


def fit(data: Environments, options: FitOptions, training: Training) -> Fit:
    """Train end to end, read the graph from the Jacobian, and refit the flows on that graph.

    Nothing in the data singles that graph out, so it stays in the network, and none of it is called.
    """
    learner = assemble(data, options, training, posterior="mixture")
    model, schedule = learner.model, learner.model.coder.schedule
    steps = schedule.steps * min(schedule.anneal, training.rounds)
    with seeded(training.seed):
        relaxed = RelaxedGraph(model, len(data.values), steps)

    def loss(styled: bool, _: Climb, y: Tensor, labels: Tensor | None, draws: Draws) -> Tensor:
        draw = model.draw(y, draws, styled)
        return -(draw.log_likelihood + relaxed(draw.latents, labels, draws) + draw.entropy)

    member = replace(learner.member(), trained=[model, relaxed.to(model.frame)])
    first = round(UNSTYLED * schedule.anneal) if model.style_prior else 0
    for name, styled, rounds in (("climb-factors", False, first), ("climb", True, schedule.anneal - first)):
        if rounds:
            minimise(
                name, [member], partial(loss, styled), model.coder.batch, replace(schedule, anneal=rounds)
            )
    factors = learner.centres()[:, : model.factors]
    with torch.no_grad():
        expected = relaxed.logits(model.on_device(factors)).sigmoid() * relaxed.allowed
    spread = factors.std(axis=0) + np.finfo(np.float32).tiny
    strengths = np.abs(typical_slope(edge_slopes(model, factors, expected))) * spread[:, None] / spread
    graph = select_acyclic(strengths > (options.threshold or THRESHOLD), strengths)
    model.graph.copy_(model.on_device(graph))
    train_mechanisms([learner])
    method = (
        f"CLIMB (Kori et al.) was fitted as published, with {options.flow} flows and their Jacobian's graph."
    )
    return as_fit(model, data, tests=None, recovery="none", guarantee=GUARANTEE, method=method)
