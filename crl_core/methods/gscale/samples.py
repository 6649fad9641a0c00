"""The samples of a fit, as every phase of its training draws on them."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from crl_core.environments import Environments
from crl_core.neural.descent import Schedule, find_device
from crl_core.neural.split import Split
from crl_core.neural.training import Training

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
        self._split = Split(data.environment, training.seed, HELD_OUT, VALIDATION // len(data.present) + 1)
        self._values = torch.as_tensor(data.values, dtype=torch.float32, device=find_device(training.device))
        self.validation = self._values[self._split.held]
        self.held_out = min(len(rows.unique()) for rows in self._split.held)

    def fit(
        self,
        name: str,
        modules: list[nn.Module],
        loss: Callable[[Tensor], Tensor],
        schedule: Schedule,
        fewest: int = FEWEST_ROWS,
    ) -> float:
        """Minimise `loss` of (environments, cells, k) on the device; the modules end on the CPU.

        fewest: rows of each environment in a minibatch. Returns the best held-out loss.
        """
        values, size = self._values, max(BATCH // len(self.validation), fewest)
        model = nn.ModuleList(modules).to(values.device)
        best = self._split.train(
            name, modules, lambda rows, _: loss(values[rows]), size, schedule, self.training
        )
        model.cpu()
        return best
