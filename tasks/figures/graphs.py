"""A graph with its causes on top, and one node's neighbourhood."""

from collections import Counter
from dataclasses import replace
from itertools import pairwise
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd

from crl_core.wording import counted
from crlflow.tasks.figures.spec import DOWN, UP, Box, Figure, Series, Symbol, wrapped

# So many boxes fit a row on a phone, and so many edges can still be followed.
IN_ROW, MOST_NODES, MOST_EDGES, MOST_NEIGHBOURS = 4, 20, 30, 15
# They are chosen among this many.
FIRST_EDGES = 300
# A box's share of the width; then in pixels a line of its text, its padding, the gap between rows, a head.
WIDTH, LINE, PADDING, GAP, HEAD = 0.22, 14, 14, 52, 5
LANES = (0, 0.006, -0.006)
KEY = (
    "An arrowhead means that the source raises its target, and a bar that it lowers it. "
    "A solid line is direct, "
    "and a dashed one may pass through others."
)


def graph(edges: pd.DataFrame, kind: str, name: str, title: str, context: str = "") -> Figure:
    """edges: as in edges.csv, the most important first. kind: whether a node is a "gene" or a "program"."""
    order, drawn = nx.DiGraph(), list[dict[str, Any]]()
    for edge in edges.head(FIRST_EDGES).to_dict("records"):
        pair = edge["source"], edge["target"]
        if len(drawn) < MOST_EDGES and len({*order, *pair}) <= MOST_NODES:
            order.add_nodes_from(pair)
            # An edge that closes a loop runs upwards.
            order.add_edge(*pair[:: -1 if nx.has_path(order, *pair[::-1]) else 1])
            drawn.append(edge)
    rows = _rows(order, kind)
    place = {box.name: (number, box) for number, row in enumerate(rows) for box in row}

    def port(edge: dict[str, Any], end: str, other: str) -> float:
        """Edges spread along a box's side, so that their heads do not hide each other."""
        (row, box), is_below = place[edge[end]], place[edge[other]][0] > place[edge[end]][0]
        beside = [
            (place[far][1].x, place[far][0], each["source"], each is edge)
            for each in drawn
            for near, far in ((each["source"], each["target"]), (each["target"], each["source"]))
            if near == box.name and (place[far][0] > row) == is_below
        ]
        rank = [is_this for *_, is_this in sorted(beside)].index(True)
        return box.x + WIDTH * ((rank + 1) / (len(beside) + 1) - 0.5)

    series, lanes = [], Counter[tuple[int, float]]()
    for edge in drawn:
        (first, source), (last, target) = place[edge["source"]], place[edge["target"]]
        way, ends = np.sign(last - first), (port(edge, "source", "target"), port(edge, "target", "source"))
        points = [(ends[0], source.y + way * source.height / 2)]
        for row in range(first + way, last, way):
            x, box = ends[0] + (ends[1] - ends[0]) * (row - first) / (last - first), rows[row][0]
            nearest = min((each.x for each in rows[row]), key=lambda at: abs(at - x))
            if abs(x - nearest) < 0.5 / IN_ROW:
                # Each edge that passes between two boxes gets a lane of its own.
                gap = round(nearest + np.copysign(0.5 / IN_ROW, x - nearest), 3)
                x, lanes[row, gap] = (
                    np.clip(gap, 0.008, 0.992) + LANES[lanes[row, gap] % len(LANES)],
                    lanes[row, gap] + 1,
                )
            points += [(x, box.y - way * box.height / 2), (x, box.y + way * box.height / 2)]
        points.append((ends[1], target.y - way * (target.height / 2 + HEAD)))
        heads: tuple[Symbol, Symbol] = "triangle-down" if way > 0 else "triangle-up", "line-ew"
        series.append(_line(edge, kind, context, _smooth(points), heads))
    part = f" These are {len(drawn)} of {counted(len(edges), 'edge')}." * (len(drawn) < len(edges))
    height = rows[-1][0].y + rows[-1][0].height / 2 + HEAD
    return Figure(
        name, title, KEY + part, height, series=series, boxes=[box for _, box in place.values()], keyed=True
    )


def between_families(edges: pd.DataFrame, family: pd.Series) -> pd.DataFrame:
    """The surest edge from each family of programs to another, with its own programs as `ends`."""
    edges = edges.assign(ends=list(zip(edges["source"], edges["target"], strict=True)))
    edges = edges.assign(source=edges["source"].map(family), target=edges["target"].map(family))
    edges = edges[edges["source"] != edges["target"]].sort_values("q_value", kind="stable")
    return edges.drop_duplicates(["source", "target"])


def neighbourhood(edges: pd.DataFrame, kind: str, node: str, context: str = "") -> Figure:
    """What acts on the node at its left, and what it acts on at its right."""
    sides = [
        edges[edges[end] == node].head(MOST_NEIGHBOURS).to_dict("records") for end in ("target", "source")
    ]
    names = [[edge["source"] for edge in sides[0]], [node], [edge["target"] for edge in sides[1]]]
    tall = max(len(wrapped(name)) for column in names for name in column) * LINE + PADDING
    height, series = (tall + 2 * HEAD) * max(map(len, names)), []
    columns = [
        [
            Box(
                name,
                wrapped(name),
                x,
                height / 2 + (tall + 2 * HEAD) * (i - (len(column) - 1) / 2),
                WIDTH,
                tall,
                [kind, name],
            )
            for i, name in enumerate(column)
        ]
        for x, column in zip((0.12, 0.5, 0.88), names, strict=True)
    ]
    # The node is tall enough for the heads that meet it.
    tall = max(tall, 12 * (1 + len(sides[0])))
    columns[1] = [replace(columns[1][0], height=tall)]
    for side, boxes, way in zip(sides, columns[::2], (1, -1), strict=True):
        for i, (edge, box) in enumerate(zip(side, boxes, strict=True)):
            centre = 0.5 - way * WIDTH / 2, height / 2 + tall * ((i + 1) / (len(side) + 1) - 0.5)
            start, end = [(box.x + way * WIDTH / 2, box.y), centre][::way]
            points = _smooth([start[::-1], (end[1], end[0] - 0.01)])[:, ::-1]
            series.append(_line(edge, kind, context, points, ("triangle-right", "line-ns")))
    boxes = [box for column in columns for box in column]
    part = f" These are {len(series)} of its {counted(len(edges), 'edge')}." * (len(series) < len(edges))
    title = f"Around {node}" + f", in {context}" * bool(context)
    return Figure(f"around-{node}", title, KEY + part, height, series=series, boxes=boxes, keyed=True)


def _rows(order: nx.DiGraph, kind: str) -> list[list[Box]]:
    """Each node in the first row below its parents that has room, near the mean of their places."""
    names, depth = list[list[str]](), dict[str, int]()
    for node in nx.lexicographical_topological_sort(order, list(order).index):
        row = max((depth[parent] + 1 for parent in order.predecessors(node)), default=0)
        depth[node] = next((n for n in range(row, len(names)) if len(names[n]) < IN_ROW), len(names))
        names += [[]] * (depth[node] == len(names))
        names[depth[node]].append(node)
    rows, x, top = [], dict[str, float](), float(HEAD)
    for own in names:
        own.sort(key=lambda node: np.mean([x[parent] for parent in order.predecessors(node)] or [0.5]))
        x |= {node: (i + 0.5) / len(own) for i, node in enumerate(own)}
        tall = max(len(wrapped(node)) for node in own) * LINE + PADDING
        rows.append(
            [Box(node, wrapped(node), x[node], top + tall / 2, WIDTH, tall, [kind, node]) for node in own]
        )
        top += tall + GAP
    return rows


def _smooth(points: list[tuple[float, float]]) -> np.ndarray:
    """A curve through the points that is upright at each."""
    t = np.linspace(0, 1, 13)[:, None]
    eased = np.hstack([np.clip(1.3 * t - 0.1, 0, 1) ** 2 * (3 - 2 * np.clip(1.3 * t - 0.1, 0, 1)), t])
    return np.vstack([start + eased * np.subtract(end, start) for start, end in pairwise(points)])


def _line(
    edge: dict[str, Any], kind: str, context: str, points: np.ndarray, heads: tuple[Symbol, Symbol]
) -> Series:
    is_raising, (x, y) = edge["weight"] > 0, points.round(3).T.tolist()
    label = f"{edge['source']} {'raises' if is_raising else 'lowers'} {edge['target']}"
    link = [f"{kind}-edge", *edge.get("ends", (edge["source"], edge["target"])), *[context] * bool(context)]
    colour, head = (UP, heads[0]) if is_raising else (DOWN, heads[1])
    return Series(
        "line", x, y, colour, head, size=11, dashed=edge["kind"] != "direct", labels=[label], links=[link]
    )
