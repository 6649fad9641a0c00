"""The one hold-out split, and training on it."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from crl_core.arrays import Index
from crl_core.neural.descent import Objective, Schedule, train
from crl_core.neural.memory import batch_size
from crl_core.neural.training import Training

# Of each environment. Held-out rows only choose among rounds and restarts, for which these are enough.
MOST_HELD = 4000


class Split:
    """Row numbers, with a `share` of each environment held out and at most `validated` of those used.

    order: (rows,), shuffled within each environment, whose held-out rows come first.
    held: (environments, rows), for validation; the rows of small environments repeat.
    """

    def __init__(self, environment: Index, seed: int, share: float, validated: int = MOST_HELD) -> None:
        rng, (present, counts) = np.random.default_rng(seed), np.unique(environment, return_counts=True)
        self.order = np.concatenate([rng.permutation(np.flatnonzero(environment == m)) for m in present])
        held = np.minimum(share * counts, MOST_HELD).astype(int)[:, None]
        starts = (np.cumsum(counts) - counts)[:, None]
        self.held = torch.as_tensor(self.order[starts + np.arange(min(held.max(), validated)) % held])
        self._starts, self._sizes = starts + held, counts[:, None] - held

    def train(
        self,
        name: str,
        modules: list[nn.Module],
        loss: Callable[[Tensor, torch.Generator], Tensor],
        size: int,
        schedule: Schedule,
        training: Training,
    ) -> float:
        """Minimise `loss(rows, generator)` on rows (environments, size), and return the best held-out loss.

        The generator serves the loss's own draws. Each validation gets the same, so that rounds compare.
        """

        def minibatch(generator: torch.Generator) -> Tensor:
            draws = torch.randint(2**62, (len(self._sizes), batch_size(size)), generator=generator).numpy()
            return loss(torch.as_tensor(self.order[self._starts + draws % self._sizes]), generator)

        @torch.no_grad()
        def validation() -> Tensor:
            return loss(self.held, torch.Generator().manual_seed(training.seed))

        return min(train(name, nn.ModuleList(modules), Objective(minibatch, validation), schedule, training))
