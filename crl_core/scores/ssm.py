"""Sliced score matching with variance reduction (Song et al., 2020), the paper's nonparametric estimator.

Each environment's score is learned alone, as the gradient s of log p(y) = g(y) - |y|^2 / 2.
"""

from dataclasses import replace

import numpy as np
import torch
from scipy.special import logsumexp
from torch import Tensor

from crl_core.environments import Environments
from crl_core.neural.descent import Objective, Schedule, train
from crl_core.neural.memory import explaining_memory
from crl_core.neural.training import Training
from crl_core.scores.batched import Batches, Networks
from crl_core.scores.estimators import SUMMARY_SAMPLES
from crl_core.scores.networks import NetworkDifference


def sliced_loss(networks: Networks, y: Tensor, generator: torch.Generator) -> Tensor:
    """E[v' (ds / dy) v + |s|^2 / 2] for random signs v. The exact |s|^2 is the variance reduction."""
    y = y.detach().requires_grad_()
    slices = (2.0 * torch.randint(2, y.shape, generator=generator) - 1).to(y)
    score = torch.autograd.grad(networks(y).sum(), y, create_graph=True)[0] - y
    curvature = torch.autograd.grad((score * slices).sum(), y, create_graph=True)[0]
    return (curvature * slices + score**2 / 2).sum(dim=2).mean()


@explaining_memory()
def train_scores(data: Environments, training: Training) -> list[NetworkDifference]:
    """Each environment's score minus the observational one."""
    batches = Batches(data, training)
    networks = Networks(len(data.node) + 1, len(batches.whiten), 1, training.seed).to(batches.device)
    objective = Objective(
        lambda generator: sliced_loss(networks, batches.draw(generator), generator),
        lambda: sliced_loss(networks, batches.validation, torch.Generator().manual_seed(training.seed)),
    )
    train("scores", networks, objective, Schedule(), training)
    signs, controls = np.array([1.0, -1.0]).reshape(2, 1, 1), data.samples(0)[:SUMMARY_SAMPLES]
    differences = [networks.export([m + 1, 0], batches, signs, 0 * signs) for m in range(len(data.node))]
    # A score leaves the constant open; a density ratio averages 1 over the controls.
    return [
        replace(score, constant=score.constant - logsumexp(score.log_ratio(controls), b=1 / len(controls)))
        for score in differences
    ]
