"""Mending a causal order by the nonlinear likelihood, where noisy scores got it wrong."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from crl_core.arrays import Index, Mask, Matrix
from crl_core.environments import Environments
from crl_core.graphs import closure, complete_dag, topological_order
from crl_core.inference.insertion import Insertion
from crl_core.mechanisms.likelihood import NonlinearLikelihood, node_mechanisms
from crl_core.mechanisms.newton import minimise

# In nats. Drawing the bases afresh moves the loss of a swap by up to about this much.
LEAST_GAIN = 20.0
# A node that has lost this much on its way forward has passed a parent, and goes no further.
HOPELESS = 200.0
# A reversal that gains or loses this much is not tried on more samples.
SETTLED = 2 * LEAST_GAIN
STEPS, TOLERANCE = 5, 2.0


@dataclass(frozen=True)
class Directions:
    """What trying each edge reversed found.

    order: (d,), and encoder: (d, d), after every reversal that gained. changed: whether one did.
    rivals: the order and encoder of each reversal that fitted about as well.
    """

    order: Index
    encoder: Matrix
    changed: bool
    rivals: list[tuple[Index, Matrix]]


def sift(
    data: Environments,
    order: Index,
    encoder: Matrix,
    hard: bool,
    refit: Callable[[Mask, Matrix], Matrix],
    sweeps: int,
    rng: np.random.Generator,
) -> tuple[Index, Matrix]:
    """Move nodes to earlier places while that gains, in `sweeps` of at most n (n - 1) / 2 swaps.

    refit(graph, encoder): the best encoder on all edges of a new order, from a start at it.
    """
    search = Insertion(partial(_swap, data, hard=hard, rng=rng), LEAST_GAIN, HOPELESS, steps=(-1,))
    for _ in range(sweeps):
        mended, rows = search.sweep(order, encoder, data.nodes)
        if np.array_equal(mended, order):
            break
        order, encoder = mended, refit(complete_dag(mended), rows)
    return order, encoder


def check_directions(
    samples: list[Environments], graph: Mask, encoder: Matrix, hard: bool, rng: np.random.Generator
) -> Directions:
    """Try each edge of `graph` (d, d) reversed, once, unless a longer path implies its direction.

    Sifting sees few samples and regresses on every earlier node, so a weak edge's direction is lost in its
    noise. Here the inputs are the pair's parents, and ever larger `samples` are used until one settles it.
    """
    untried = np.zeros(graph.shape, dtype=bool)
    untried[: samples[0].nodes, : samples[0].nodes] = True

    def reverse_next(graph: Mask, encoder: Matrix) -> tuple[Mask, Matrix, float] | None:
        if not len(edges := np.argwhere(untried & graph & ~(graph @ closure(graph)))):
            return None
        pair = edges[0]
        untried[pair, pair[::-1]] = False
        parents = np.setdiff1d(np.flatnonzero(graph[:, pair].any(axis=1)), pair)
        for sample in samples:
            rows, gain = _swap(sample, pair, parents, encoder, hard, rng)
            if abs(gain) > SETTLED or len(sample.values) == len(samples[-1].values):
                break
        return _reversed(graph, pair), rows, gain

    changed, rivals = False, []
    while turned := reverse_next(graph, encoder):
        if turned[2] > LEAST_GAIN:
            graph, encoder, changed = *turned[:2], True
        elif turned[2] >= -LEAST_GAIN:
            rivals.append(turned)
    # A path with a doubtful edge implies nothing, so each rival's own edges are tried too. The list grows.
    for rival, rows, gain in rivals:
        while turned := reverse_next(rival, rows):
            if gain + turned[2] >= -LEAST_GAIN:
                rivals.append((*turned[:2], gain + turned[2]))
    others = [(topological_order(rival), rows) for rival, rows, _ in rivals]
    return Directions(topological_order(graph), encoder, changed, others)


def _reversed(graph: Mask, pair: Index) -> Mask:
    """The pair's edge turned round. Their rows were remixed, so they share their parents and children."""
    graph = graph.copy()
    graph[:, pair] = graph[:, pair].any(axis=1, keepdims=True)
    graph[pair] = graph[pair].any(axis=0)
    graph[np.ix_(pair, pair)] = [[False, False], [True, False]]
    return graph


def _swap(
    data: Environments, pair: Index, inputs: Index, encoder: Matrix, hard: bool, rng: np.random.Generator
) -> tuple[Matrix, float]:
    """The encoder with pair[1] before pair[0], and the nats that gains. Both depend on `inputs`.

    Only their own rows and mechanisms change.
    """

    def likelihood(first: int, second: int) -> NonlinearLikelihood:
        mechanisms = node_mechanisms(data, first, inputs, encoder, hard, rng)
        mechanisms += node_mechanisms(data, second, np.r_[inputs, first], encoder, hard, rng)
        return NonlinearLikelihood(mechanisms, len(data.values))

    free = np.zeros(encoder.shape, dtype=bool)
    free[np.ix_(pair, np.r_[inputs, pair])] = hard
    free[pair[1], pair[0]] = True
    np.fill_diagonal(free, False)
    after = likelihood(pair[1], pair[0])
    rows = minimise(after, encoder, free, TOLERANCE, STEPS).encoder
    return rows, likelihood(pair[0], pair[1]).loss(encoder) - after.loss(rows)
