"""The one hold-out split, and training on it."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from crl_core.arrays import Index
from crl_core.neural.descent import Schedule, find_device, train
from crl_core.neural.training import Training

# Of each environment. Held-out rows only choose among rounds and restarts, for which these are enough.
MOST_HELD = 4000

# Of rows (environments, size), with a generator for its own draws. Every validation gets the same draws.
Loss = Callable[[Tensor, torch.Generator], Tensor]


class Split:
    """Row numbers, with a `share` of each environment held out and at most `validated` of those used.

    order: (rows,), shuffled within each environment, whose held-out rows come first.
    held: (environments, rows), for validation; the rows of small environments repeat.
    fewest: the rows that a minibatch has of each environment, however many environments share it.
    """

    fewest = 1

    def __init__(
        self, environment: Index, training: Training, share: float, validated: int = MOST_HELD
    ) -> None:
        self.training, self.device = training, find_device(training.device)
        rng = np.random.default_rng(training.seed)
        present, counts = np.unique(environment, return_counts=True)
        self.order = np.concatenate([rng.permutation(np.flatnonzero(environment == m)) for m in present])
        held = np.minimum(share * counts, MOST_HELD).astype(int)[:, None]
        starts = (np.cumsum(counts) - counts)[:, None]
        self.held = torch.as_tensor(self.order[starts + np.arange(min(held.max(), validated)) % held])
        self._starts, self._sizes = starts + held, counts[:, None] - held

    def fit(
        self, name: str, modules: Sequence[nn.Module], loss: Loss, batch: int, schedule: Schedule
    ) -> float:
        """Minimise `loss` on minibatches with as many rows of each environment; the best held-out loss.

        The modules train on the device, and then go back to where the first of them was.
        """
        size = max(batch // len(self.held), self.fewest)

        def minibatch(generator: torch.Generator, halvings: int) -> Tensor:
            rows = max(size >> halvings, min(size, 2))
            draws = torch.randint(2**62, (len(self.held), rows), generator=generator).numpy()
            return loss(torch.as_tensor(self.order[self._starts + draws % self._sizes]), generator)

        @torch.no_grad()
        def validation() -> Tensor:
            return loss(self.held, torch.Generator().manual_seed(self.training.seed))

        home, model = next(modules[0].parameters()).device, nn.ModuleList(modules).to(self.device)
        losses = train(name, model, minibatch, validation, schedule, self.training)
        model.to(home)
        return min(losses)
