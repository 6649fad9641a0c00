"""The geometry of the page's drawings. The template turns it into SVG, and escapes the names."""

from dataclasses import dataclass
from itertools import pairwise

import networkx as nx
import numpy as np
import pandas as pd

from crl_core.arrays import Matrix

# In pixels. A label of LABEL_LENGTH characters fits a node.
NODE_WIDTH, NODE_HEIGHT, COLUMN, ROW, LABEL_LENGTH = 150, 34, 215, 54, 19
# The side of a scatter plot, in the units of its view box.
SIDE = 1000


@dataclass(frozen=True)
class Box:
    name: str
    label: str
    x: float
    y: float


@dataclass(frozen=True)
class Diagram:
    width: float
    height: float
    boxes: list[Box]
    edges: list[dict]  # each a row of edges.csv, with its SVG `path`


def diagram(edges: pd.DataFrame) -> Diagram:
    """Programs in columns, causes to the left. An edge gets a slot in each column that it crosses.

    One that closes a loop is laid out the other way round, and drawn from right to left.
    """
    graph = nx.DiGraph()
    for pair in zip(edges["source"], edges["target"], strict=True):
        graph.add_nodes_from(pair)
        graph.add_edge(*pair[:: -1 if nx.has_path(graph, *pair[::-1]) else 1])
    columns: list[list] = [sorted(generation) for generation in nx.topological_generations(graph)]
    depth = {name: i for i, column in enumerate(columns) for name in column}
    routes = {}
    for source, target in graph.edges:
        slots = [(source, target, i) for i in range(depth[source] + 1, depth[target])]
        for slot in slots:
            columns[slot[2]].append(slot)
        routes[source, target] = [source, *slots, target]
    links = nx.DiGraph(link for route in routes.values() for link in pairwise(route))
    centre, height = _stack(columns, links)
    x = {item: COLUMN * i + 2 for i, column in enumerate(columns) for item in column}
    boxes = [Box(name, _shorten(name), x[name], centre[name] - NODE_HEIGHT / 2) for name in graph]

    def port(name: object, other: object, others: list) -> float:
        """Edges spread along a node's side, so that their heads do not hide each other."""
        ranked = sorted(others, key=centre.__getitem__)
        return centre[name] + NODE_HEIGHT * ((ranked.index(other) + 1) / (len(ranked) + 1) - 0.5)

    drawn = []
    for edge in edges.to_dict("records"):
        is_back = (pair := (edge["source"], edge["target"])) not in routes
        source, *slots, target = route = routes[pair[::-1] if is_back else pair]
        first = port(source, route[1], list(links.successors(source)))
        last = port(target, route[-2], list(links.predecessors(target)))
        heights = [first, *(centre[slot] for slot in slots), last]
        path = _back_path(x[source], heights) if is_back else _path(x[source], heights)
        drawn.append(edge | {"path": path})
    return Diagram(COLUMN * (len(columns) - 1) + NODE_WIDTH + 4, height, boxes, drawn)


def scatter(points: Matrix, groups: np.ndarray) -> dict[str, str]:
    """For each group, an SVG path of dots, on a scale that they share."""
    low, high = points.min(0), points.max(0)
    placed = np.rint(SIDE * (0.5 + 0.96 * (points - (low + high) / 2) / max((high - low).max(), 1e-12)))
    return {
        group: "".join(f"M{x:.0f} {SIDE - y:.0f}h0" for x, y in placed[groups == group])
        for group in dict.fromkeys(groups)
    }


def _stack(columns: list[list], links: nx.DiGraph) -> tuple[dict, float]:
    """Each item's height, near the mean of those that lead to it, which keeps crossings few."""
    sizes = [[ROW if isinstance(item, str) else ROW / 3 for item in column] for column in columns]
    height = max(map(sum, sizes))
    centre: dict = {}
    for column, size in zip(columns, sizes, strict=True):
        pull = [np.mean([centre[before] for before in links.predecessors(item)] or [0]) for item in column]
        top = (height - sum(size)) / 2
        for i in np.argsort(pull, kind="stable"):
            centre[column[i]] = top + size[i] / 2
            top += size[i]
    return centre, height


def _path(left: float, heights: list[float]) -> str:
    """Curves between the columns, and straight runs through those that the edge only crosses."""
    parts = [f"M{left + NODE_WIDTH:.0f} {heights[0]:.0f}"]
    for i, (before, after) in enumerate(pairwise(heights)):
        start, end = left + COLUMN * i + NODE_WIDTH, left + COLUMN * (i + 1) - 10
        middle = (start + end) / 2
        parts.append(f"H{start:.0f}C{middle:.0f} {before:.0f} {middle:.0f} {after:.0f} {end:.0f} {after:.0f}")
    return "".join(parts)


def _back_path(left: float, heights: list[float]) -> str:
    """The same from right to left, a little lower, so that an edge the other way stays visible."""
    heights = [height + NODE_HEIGHT / 3 for height in heights]
    parts = [f"M{left + COLUMN * (len(heights) - 1):.0f} {heights[-1]:.0f}"]
    for i, (before, after) in reversed(list(enumerate(pairwise(heights)))):
        start, end = left + COLUMN * (i + 1), left + COLUMN * i + NODE_WIDTH + 10
        middle = (start + end) / 2
        parts.append(
            f"H{start:.0f}C{middle:.0f} {after:.0f} {middle:.0f} {before:.0f} {end:.0f} {before:.0f}"
        )
    return "".join(parts)


def _shorten(name: str) -> str:
    return name if len(name) <= LABEL_LENGTH else name[: LABEL_LENGTH - 1] + "\N{HORIZONTAL ELLIPSIS}"
