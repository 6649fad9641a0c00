"""What a figure shows, in the few terms that both of its renderers know."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

# Rising, falling and unchanged. They hold on white and on black, and each goes with a shape.
UP, DOWN, GREY = "#d55e00", "#2a84c6", "#98a2ad"
# After Okabe and Ito, whose colours colour-blind readers can tell apart.
COLOURS = (DOWN, UP, "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#9467bd", "#a0803c")
Symbol = Literal[
    "circle", "square", "diamond", "cross", "x", "star",
    "triangle-up", "triangle-down", "triangle-right", "line-ew", "line-ns",
]  # fmt: skip
SYMBOLS: tuple[Symbol, ...] = ("square", "triangle-up", "diamond", "cross", "triangle-down", "x", "star")
# The characters of a label on an axis, and of a line in a box.
TICK_LENGTH, LINE_LENGTH = 28, 12
# The report's view that a mark leads to: its kind, then its names.
Link = list[str]


@dataclass(frozen=True)
class Series:
    """Points, a line that ends in its `symbol`, or horizontal bars from zero with a name each as `y`.

    name: in the key, if there is one. labels: one for each point. named: the points that show theirs.
    """

    kind: Literal["points", "line", "bars"]
    x: list[float]
    y: list[float] | list[str]
    colour: str = GREY
    symbol: Symbol | None = "circle"
    name: str = ""
    size: float = 7
    dashed: bool = False
    hollow: bool = False
    labels: list[str] = field(default_factory=list)
    named: list[int] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)


@dataclass(frozen=True)
class Heat:
    """A signed table, coloured as far as `limit`. marks: a sign or nothing for each entry.

    ticks: the labels of the rows and of the columns as they are drawn. links: one for each row.
    """

    values: list[list[float | None]]
    marks: list[list[str]]
    rows: list[str]
    columns: list[str]
    ticks: tuple[list[str], list[str]]
    links: list[Link]
    unit: str
    limit: float


@dataclass(frozen=True)
class Box:
    """A node. Its centre and width are shares of the figure's width, and pixels from the top."""

    name: str
    lines: list[str]
    x: float
    y: float
    width: float
    height: float
    link: Link


@dataclass(frozen=True)
class Figure:
    """name: for its file. height: in pixels. x, y: the axes' titles. An axis without one has no ticks.

    picture: a PNG as a data address, in place of everything else.
    keyed: whether the caption is needed to read it, and so is drawn in a saved figure too.
    """

    name: str
    title: str
    caption: str
    height: float = 420
    x: str = ""
    y: str = ""
    series: list[Series] = field(default_factory=list)
    heat: Heat | None = None
    boxes: list[Box] = field(default_factory=list)
    picture: str = ""
    keyed: bool = False


def rounded(values: Any) -> Any:
    """As lists of numbers with four digits, and None for NaN."""
    values = np.asarray(values, float)
    if values.ndim > 1:
        return [rounded(row) for row in values]
    return [float(f"{value:.4g}") if np.isfinite(value) else None for value in values]


def shortened(names: Sequence[str]) -> list[str]:
    """Long names without their middles. Those that would then look the same keep the place where they differ.

    >>> shortened(["b" * 40, *("a" * 20 + n + "z" * 20 for n in "12")])[1:]
    ['aaaaaaa…aaaaaaa1zzzzzz…zzzzzzz', 'aaaaaaa…aaaaaaa2zzzzzz…zzzzzzz']
    """
    half, part = TICK_LENGTH // 2, TICK_LENGTH // 4
    cut = [name if len(name) <= TICK_LENGTH else f"{name[:half]}…{name[-half:]}" for name in names]
    found = []
    for name, short in zip(names, cut, strict=True):
        twins = [other for other, same in zip(names, cut, strict=True) if same == short]
        at = next((i for i, letters in enumerate(zip(*twins, strict=False)) if len(set(letters)) > 1), half)
        found.append(
            short if len(twins) == 1 else f"{name[:part]}…{name[at - part : at + part]}…{name[-part:]}"
        )
    return [short if found.count(short) == 1 else name for name, short in zip(names, found, strict=True)]


def wrapped(name: str) -> list[str]:
    """The whole name in short lines, which end at a slash or a space where they can.

    >>> wrapped("STAT1/JAK2/IFNGR2 (+2)")
    ['STAT1/JAK2/', 'IFNGR2 (+2)']
    """
    lines = [""]
    for word in re.findall(r"[^/_ ]*[/_ ]|[^/_ ]+", name):
        for part in textwrap.wrap(word, LINE_LENGTH, drop_whitespace=False):
            if len((lines[-1] + part).rstrip()) > LINE_LENGTH:
                lines.append("")
            lines[-1] += part
    return [line.rstrip() for line in lines]


def apart(x: Sequence[float], y: Sequence[float], order: Sequence[int], most: int = 10) -> list[int]:
    """The first points of `order` whose labels would not lie on each other."""
    near, chosen = (0.13 * np.ptp(x), 0.05 * np.ptp(y)) if len(x) else (0, 0), list[int]()
    for point in order[: 5 * most]:
        if not any(
            abs(x[point] - x[each]) <= near[0] and abs(y[point] - y[each]) <= near[1] for each in chosen
        ):
            chosen.append(int(point))
    return chosen[:most]
