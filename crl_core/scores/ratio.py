"""The log density ratio, learned as the logit of a classifier between an environment and the controls.

Its gradient is the score difference, estimated at once instead of as two scores whose errors add.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from crl_core.arrays import Stack
from crl_core.environments import Environments
from crl_core.neural.descent import Objective, Schedule, train
from crl_core.neural.memory import explaining_memory
from crl_core.neural.training import Training
from crl_core.scores.batched import Batches, Networks
from crl_core.scores.networks import NetworkDifference

# Half the usual step, since the structured form starts near its answer.
STRUCTURED_SCHEDULE = Schedule(learning_rate=0.005)


@explaining_memory()
def train_plain(data: Environments, training: Training) -> list[NetworkDifference]:
    """The logit is a network's output."""
    batches = Batches(data, training)
    networks = Networks(len(data.node), len(batches.whiten), 1, training.seed)
    return _classify(networks, batches, np.ones((1, 1, 1)), np.zeros((1, 1, 1)), Schedule(), training)


@explaining_memory()
def train_structured(data: Environments, training: Training) -> list[NetworkDifference]:
    """The logit is (old^2 - new^2) / 2 + constant, for two outputs of a network.

    An intervention replaces one mechanism, so the ratio is that mechanism's new density over its old one,
    and `old` and `new` are its standardised residuals. They start as the best single Gaussian direction.
    """
    batches = Batches(data, training)
    networks = Networks(len(data.node), len(batches.whiten), 2, training.seed)
    moments = data.moments().project(batches.whiten)
    for m, (mean, covariance) in enumerate(zip(moments.means[1:], moments.covariances[1:], strict=True)):
        shift = mean - moments.means[0]
        directions = np.c_[np.linalg.eigh(covariance)[1], shift / np.linalg.norm(shift).clip(min=1e-12)]
        variances = (directions * (covariance @ directions)).sum(axis=0).clip(min=1 / moments.counts[m + 1])
        best = np.argmax(variances + (shift @ directions) ** 2 - np.log(variances))
        deviation = np.sqrt(variances[best])
        networks.skip.data[m] = torch.as_tensor(np.outer(directions[:, best], [1, 1 / deviation]))
        networks.last.data[m, -1, 1] = -shift @ directions[:, best] / deviation
        networks.constant.data[m] = -np.log(deviation)
    signs = np.array([[[1.0, -1.0]]])
    return _classify(networks, batches, 0 * signs, signs, STRUCTURED_SCHEDULE, training)


def _classify(
    networks: Networks,
    batches: Batches,
    linear: Stack,
    squared: Stack,
    schedule: Schedule,
    training: Training,
) -> list[NetworkDifference]:
    """Minimise the cross-entropy on balanced batches, whose optimal logit is the log ratio."""
    networks.to(batches.device)
    first, second = (
        torch.as_tensor(c, dtype=torch.float32, device=batches.device) for c in (linear, squared)
    )

    def loss(samples: Tensor) -> Tensor:
        outputs = networks(torch.cat([samples[1:], samples[:1].expand_as(samples[1:])], dim=1))
        logits = networks.constant + (outputs * (first + second * outputs / 2)).sum(dim=2)
        perturbed, control = logits.chunk(2, dim=1)
        return (softplus(-perturbed) + softplus(control)).mean() / 2

    objective = Objective(lambda generator: loss(batches.draw(generator)), lambda: loss(batches.validation))
    train("density ratios", networks, objective, schedule, training)
    return [networks.export([m], batches, linear, squared) for m in range(len(networks.first))]
