"""The samples of a fit, as every phase of its training draws on them."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from crl_core.environments import Environments
from crl_core.neural.descent import Objective, Schedule, train
from crl_core.neural.training import Training
from crl_core.scores.batched import Split

# Rows of a minibatch and of a validation, over all environments; a minibatch has this many of each at least.
BATCH, VALIDATION, FEWEST_ROWS = 512, 12_000, 8
# A screen has few cells, and a choice between fits needs more of them than a tenth.
HELD_OUT = 0.2
# Samples of each environment for a start in closed form.
FEW = 2000


class Samples:
    """few: a subsample. validation: (environments, cells, k), on the device.

    held_out: the number of distinct ones in the smallest environment, whose samples repeat.
    """

    def __init__(self, data: Environments, training: Training) -> None:
        self.training, self.few = training, data.capped(FEW, np.random.default_rng(training.seed))
        self._split = Split(data, training, HELD_OUT)
        self.validation = self._split.validation[:, : VALIDATION // len(data.present) + 1]
        self.held_out = min(int(HELD_OUT * data.counts[data.present].min()), self.validation.shape[1])

    def fit(
        self,
        name: str,
        modules: list[nn.Module],
        loss: Callable[[Tensor], Tensor],
        schedule: Schedule,
        fewest: int = FEWEST_ROWS,
    ) -> list[float]:
        """Minimise `loss` of (environments, cells, k) on the device; the modules end on the CPU.

        fewest: rows of each environment in a minibatch. Returns the held-out losses, as `train` does.
        """
        model, rows = (
            nn.ModuleList(modules).to(self._split.device),
            max(BATCH // len(self.validation), fewest),
        )

        def validation() -> Tensor:
            with torch.no_grad():
                return loss(self.validation)

        objective = Objective(lambda generator: loss(self._split.draw(generator, rows)), validation)
        losses = train(name, model, objective, schedule, self.training)
        model.cpu()
        return losses
