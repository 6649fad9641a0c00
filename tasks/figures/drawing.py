"""A figure on Matplotlib's axes."""

import base64
import io
import textwrap

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.patches import Rectangle
from PIL import Image

from crlflow.tasks.figures.spec import DOWN, GREY, UP, Figure, Heat, Series

MARKERS = {
    "circle": "o", "square": "s", "diamond": "D", "cross": "P", "x": "X", "star": "*",
    "triangle-up": "^", "triangle-down": "v", "triangle-right": ">", "line-ew": "_", "line-ns": "|",
}  # fmt: skip
# Users' names are neither mathematics nor TeX, and stay text in a file.
AS_TEXT = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none", "pdf.fonttype": 42}
PIXELS_AN_INCH, POINTS_A_PIXEL = 90, 0.75
SMALL, LINE_LENGTH = 8, 60


def inches(figure: Figure) -> tuple[float, float]:
    """A size at which the labels fit."""
    width = 3 + 0.16 * max(len(figure.heat.columns), 12) if figure.heat else 6.4
    return width, 0.4 + figure.height / PIXELS_AN_INCH


def draw(figure: Figure, ax: Axes) -> None:
    with mpl.rc_context(AS_TEXT):
        keyed = [
            (artist, series.name)
            for series in figure.series
            if (artist := _series(series, ax)) and series.name
        ]
        if keyed:
            ax.legend(
                *zip(*keyed, strict=True),
                loc="upper left",
                bbox_to_anchor=(1, 1),
                frameon=False,
                fontsize=SMALL,
            )
        # These texts are as old as the axes, and so take no notice of the settings.
        for label, text in (
            (ax.set_title, figure.title),
            (ax.set_xlabel, figure.x),
            (ax.set_ylabel, figure.y),
        ):
            label("\n".join(textwrap.wrap(text, LINE_LENGTH)), parse_math=False, usetex=False)
        if figure.keyed:
            key, below = (
                textwrap.fill(figure.caption, 4 * LINE_LENGTH // 3),
                ax.xaxis.label if figure.x or figure.heat else ax,
            )
            ax.annotate(
                key, (0.5, 0), (0, -6), below, "offset points", ha="center", va="top", fontsize=SMALL - 1
            )
        if figure.heat:
            _heat(figure.heat, ax)
        elif bars := [str(name) for series in figure.series if series.kind == "bars" for name in series.y]:
            ax.set_yticks(range(len(bars)), bars, fontsize=SMALL, parse_math=False)
            ax.set_ylim(len(bars) - 0.4, -0.6)
        elif not figure.x:
            ax.set_axis_off()
        ax.spines[["top", "right"]].set_visible(False)
        for box in figure.boxes:
            corner = box.x - box.width / 2, box.y - box.height / 2
            ax.add_patch(Rectangle(corner, box.width, box.height, facecolor="#f2f5f8", edgecolor=GREY))
            ax.text(
                box.x,
                box.y,
                "\n".join(box.lines),
                ha="center",
                va="center",
                fontsize=SMALL + 1,
                color="black",
            )
            ax.set(xlim=(0, 1), ylim=(figure.height, 0))
        if figure.picture:
            ax.imshow(
                Image.open(io.BytesIO(base64.b64decode(figure.picture.partition(",")[2]))),
                interpolation="none",
            )


def _series(series: Series, ax: Axes) -> object:
    """Returns what stands for it in a key."""
    marker, size = MARKERS.get(series.symbol or ""), series.size * POINTS_A_PIXEL
    if series.kind == "bars":
        first = sum(map(len, ax.containers))
        return ax.barh(first + np.arange(len(series.x)), series.x, color=series.colour)
    if series.kind == "line":
        ax.plot(
            series.x[-1:],
            series.y[-1:],
            marker=marker,
            markersize=size,
            color=series.colour,
            markeredgewidth=1.5,
        )
        return ax.plot(
            series.x, series.y, "--" if series.dashed else "-", color=series.colour, linewidth=1.3
        )[0]
    for point in series.named:
        place = series.x[point], float(series.y[point])
        ax.annotate(
            series.labels[point], place, (0, 4), textcoords="offset points", ha="center", fontsize=SMALL
        )
    face = "none" if series.hollow else series.colour
    return ax.scatter(
        series.x,
        series.y,
        size**2,
        marker=marker,
        facecolors=face,
        edgecolors=series.colour,
        linewidths=0.7 * series.hollow,
    )


def _heat(heat: Heat, ax: Axes) -> None:
    values = np.array(heat.values, float)
    is_signed = bool((values < 0).any())
    colours = LinearSegmentedColormap.from_list("", [DOWN] * is_signed + ["#f2f2f2", UP])
    mesh = ax.pcolormesh(values, cmap=colours, vmin=-heat.limit * is_signed, vmax=heat.limit)
    for (row, column), mark in np.ndenumerate(heat.marks):
        if mark:
            ax.text(
                column + 0.5,
                row + 0.5,
                mark,
                ha="center",
                va="center",
                fontsize=SMALL - 1,
                color="black",
                in_layout=False,
            )
    ax.set_yticks(np.arange(len(values)) + 0.5, heat.ticks[0], fontsize=SMALL, parse_math=False)
    ax.set_xticks(
        np.arange(values.shape[1]) + 0.5, heat.ticks[1], fontsize=SMALL, rotation=90, parse_math=False
    )
    ax.set_ylim(len(values), 0)
    ax.figure.colorbar(mesh, ax=ax, label=heat.unit, shrink=0.6)
