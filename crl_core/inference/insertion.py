"""The search for a causal order, by moving one node at a time past its neighbours."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from crl_core.arrays import Index

State = TypeVar("State")


@dataclass(frozen=True)
class Insertion(Generic[State]):
    """A search that carries some state along, such as the encoder that suits the order.

    swap(pair, earlier, state): the state with the two neighbours exchanged, and the nats that gains.
    least: what a move must gain. hopeless: a node that has lost this much on its way goes no further.
    steps: -1 tries earlier places, and 1 later ones.
    """

    swap: Callable[[Index, Index, State], tuple[State, float]]
    least: float
    hopeless: float = np.inf
    steps: tuple[int, ...] = (-1, 1)

    def sweep(self, order: Index, state: State, nodes: int) -> tuple[Index, State]:
        """Move each node in turn to the place that gains most. Hidden ones, from `nodes` on, stay put."""
        for node in order[order < nodes]:
            start, best = (order, state), self.least
            for step in self.steps:
                (trial, moved), gain, place = start, 0.0, start[0].tolist().index(node)
                while 0 <= (place := place + step) < len(order):
                    if trial[place] >= nodes or gain < -self.hopeless:
                        break
                    earlier, pair, later = np.split(trial, min(place, place - step) + np.array([0, 2]))
                    moved, change = self.swap(pair, earlier, moved)
                    trial, gain = np.r_[earlier, pair[::-1], later], gain + change
                    if gain > best:
                        order, state, best = trial, moved, gain
        return order, state
