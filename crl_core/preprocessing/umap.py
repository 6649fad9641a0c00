"""UMAP (McInnes, Healy and Melville 2018) for the few thousand cells of a picture.

All edges that are due in an epoch move their points at once, so the loop is a handful of array operations and
nothing has to be compiled. That is why it is written here: the established libraries make a cold run slower.
For 4,000 cells x 40 components and 200 epochs, in CPU seconds of a fresh process with its imports, this takes
1.3. scanpy takes 73 on its first run and 4.7 once Numba has a cache, umap-learn 14 even then, and scranpy and
fastumap 2.5. manifolds-rs 0.4 takes 0.9, which is too small a gain for a young 45 MB dependency.
"""

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from crl_core.arrays import Index, Matrix
from crl_core.preprocessing.reduction import principal_axes

# umap-learn's defaults. The neighbours include the point itself.
NEIGHBOURS, EPOCHS, NEGATIVE_SAMPLES = 15, 200, 5
# Two points of the map are alike by 1 / (1 + A distance^2B), the curve for a least distance of 0.1.
A, B = 1.577, 0.895
# The longest move that one edge may cause, and the half width of the first layout.
LONGEST_MOVE, START_WIDTH = 4.0, 5.0
# Keeps the repulsion of coinciding points finite.
SOFTENING = 1e-3
BISECTIONS = 40
# In one map a neighbour from another lane is about as like a cell as one from its own, and in maps that were
# laid over each other not at all. The bar lies half way, and must be missed by this many standard errors.
LEAST_LIKENESS, STANDARD_ERRORS = 0.5, 2.0


def umap(values: Matrix, rng: np.random.Generator) -> Matrix:
    """A map (cells, 2) of values (cells, d), started from their first two principal components."""
    graph = sparse.coo_array(fuzzy_graph(values))
    head, tail, rate = graph.row.astype(np.intp), graph.col.astype(np.intp), graph.data / graph.data.max()
    points = _start(values, rng)
    for epoch in range(EPOCHS):
        due = np.flatnonzero(np.floor((epoch + 1) * rate) > np.floor(epoch * rate))
        step, pushed = 1 - epoch / EPOCHS, head[due]
        gap = points[pushed] - points[tail[due]]
        squares = np.maximum(gap.real**2 + gap.imag**2, np.float32(1e-12))
        power = A * np.exp(B * np.log(squares))
        pull = gap * (-2 * B * power / (squares * (1 + power)))
        points += step * _summed(np.r_[pushed, tail[due]], np.r_[pull, -pull], len(points))
        pushed = np.tile(pushed, NEGATIVE_SAMPLES)
        gap = points[pushed] - points[rng.integers(len(points), size=len(pushed))]
        squares = np.maximum(gap.real**2 + gap.imag**2, np.float32(1e-12))
        push = gap * (2 * B / ((SOFTENING + squares) * (1 + A * np.exp(B * np.log(squares)))))
        points += step * _summed(pushed, push, len(points))
    return np.column_stack([points.real, points.imag])


def fuzzy_graph(values: Matrix) -> sparse.csr_array:
    """The fuzzy union `W + W' - W W'` of the memberships `exp(-(distance - nearest) / width)`.

    Each cell's width makes its memberships add up to log2 of the number of neighbours.
    """
    cells, k = len(values), min(NEIGHBOURS, len(values)) - 1
    distances, neighbours = KDTree(values).query(values, range(2, k + 2))  # the nearest is the cell itself
    beyond = distances - distances.min(axis=1, keepdims=True)
    beyond /= np.maximum(beyond.max(axis=1, keepdims=True), np.finfo(float).tiny)
    log_width, half = np.zeros((cells, 1)), 8.0
    for _ in range(BISECTIONS):
        excess = np.exp(-beyond / np.exp(log_width)).sum(axis=1, keepdims=True) - np.log2(k + 1)
        log_width, half = log_width - half * np.sign(excess), half / 2
    weights = np.exp(-beyond / np.exp(log_width)).ravel()
    graph = sparse.csr_array((weights, neighbours.ravel(), k * np.arange(cells + 1)), (cells, cells))
    return graph + graph.T - graph.multiply(graph.T)


def is_one_map(points: Matrix, values: Matrix, lane: Index) -> bool:
    """Whether the lanes' points (cells, 2) can be from one embedding of their values (cells, d).

    The evidence is the cells whose nearest point is from another lane, and their cosines with that neighbour
    and with the nearest of their own lane. Lanes that do not meet on the map give none, and so pass.
    """
    centred, shortfall = values - values.mean(axis=0), np.zeros(len(values))
    unit = centred / np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), np.finfo(np.float32).tiny)
    for inside in (lane == name for name in np.unique(lane)):
        if 1 < inside.sum() < len(inside):
            own_distance, own = KDTree(points[inside]).query(points[inside], 2)
            other_distance, other = KDTree(points[~inside]).query(points[inside])
            gap = LEAST_LIKENESS * unit[inside][own[:, 1]] - unit[~inside][other]
            shortfall[inside] = np.sum(unit[inside] * gap, axis=1) * (other_distance < own_distance[:, 1])
    return bool(shortfall.sum() <= STANDARD_ERRORS * np.linalg.norm(shortfall))


def _start(values: Matrix, rng: np.random.Generator) -> np.ndarray:
    """Points of the plane as complex numbers, jittered so that none coincide."""
    centred = values - values.mean(axis=0)
    plane = centred @ principal_axes(centred, 2)
    plane = np.pad(plane, [(0, 0), (0, 2 - plane.shape[1])])  # a line still needs a y
    plane *= START_WIDTH / max(np.abs(plane).max(), np.finfo(np.float32).eps)
    return ((plane + rng.normal(0, 1e-3, plane.shape)) @ np.array([1, 1j])).astype(np.complex64)


def _summed(cells: Index, moves: np.ndarray, n_cells: int) -> np.ndarray:
    x, y = (part.clip(-LONGEST_MOVE, LONGEST_MOVE) for part in (moves.real, moves.imag))
    return np.bincount(cells, x, n_cells) + 1j * np.bincount(cells, y, n_cells)
