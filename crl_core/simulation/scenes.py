"""Pictures drawn from a known causal model, with their true counterfactuals."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.blocks import pieces
from crl_core.errors import InputError

SMALLEST, LARGEST = 16, 256
# 4 GB of float32, which holds the paper's largest set four times.
MOST_VALUES = 10**9
# Pixels drawn at a time, so that the temporaries stay in the cache.
BLOCK_PIXELS = 2**16


@dataclass(frozen=True)
class Node:
    """A factor, equal to mechanism(its noise, *its parents). Parents are earlier nodes."""

    name: str
    parents: tuple[int, ...]
    mechanism: Callable[..., Vector]


@dataclass(frozen=True)
class Scenes:
    """nodes: in causal order. noise: (samples, n). image: (height, width, channels).

    draw(factors, rows): the flat pictures in 0..1 of those factors, in the style of those samples.
    """

    nodes: tuple[Node, ...]
    noise: Matrix
    image: tuple[int, int, int]
    draw: Callable[[Matrix, Index], Matrix]

    @property
    def graph(self) -> Mask:
        """(n, n), indexed [source, target]."""
        return np.array([[i in node.parents for node in self.nodes] for i in range(len(self.nodes))])

    @cached_property
    def factors(self) -> Matrix:
        """(samples, n)."""
        return self._propagate(self.noise, {})

    @cached_property
    def values(self) -> Matrix:
        """The pictures, (samples, height * width * channels) in float32."""
        return self._pictures(self.factors, np.arange(len(self.noise)))

    def counterfactual(self, rows: Index, node: int, value: float | Vector) -> Matrix:
        """The pictures of `rows`, had `node` been set to `value` with all noise and style unchanged."""
        return self._pictures(self._propagate(self.noise[rows], {node: value}), rows)

    def _propagate(self, noise: Matrix, fixed: dict[int, float | Vector]) -> Matrix:
        factors = np.empty_like(noise)
        for i, node in enumerate(self.nodes):
            parents = factors[:, list(node.parents)].T
            factors[:, i] = fixed[i] if i in fixed else node.mechanism(noise[:, i], *parents)
        return factors

    def _pictures(self, factors: Matrix, rows: Index) -> Matrix:
        pictures = np.empty((len(rows), np.prod(self.image)), dtype=np.float32)
        for block in pieces(len(rows), BLOCK_PIXELS // (self.image[0] * self.image[1])):
            pictures[block] = self.draw(factors[block].astype(np.float32), rows[block])
        return pictures


def check_sizes(samples: int, image: tuple[int, int, int]) -> None:
    """Refuse pictures too small to show the factors, and sets too large to hold."""
    if not SMALLEST <= image[0] <= LARGEST:
        raise InputError(f"The size is {image[0]}. Give {SMALLEST} to {LARGEST} pixels a side.")
    most = MOST_VALUES // int(np.prod(image))
    if not 1 <= samples <= most:
        raise InputError(f"There are {samples:,} samples. Give 1 to {most:,} for pictures of this size.")
