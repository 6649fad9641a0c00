"""Figures that need the cells or the fitted model. The results keep them as they were described."""

import numpy as np
import pandas as pd

from crl_core.arrays import Matrix
from crlflow.tasks.figures.panels import Panel, data_address, drawn
from crlflow.tasks.figures.spec import COLOURS, DOWN, GREY, SYMBOLS, UP, Figure, Series, Symbol, rounded

MOST_GROUPS = 14
CONTROLS, OTHERS = "Controls", "Other cells"
SOURCES: dict[str, tuple[str, Symbol]] = {
    "control": (GREY, "circle"),
    "measured": (DOWN, "square"),
    "predicted": (UP, "x"),
}


def cell_map(
    points: Matrix, is_control: np.ndarray, program: np.ndarray, programs: list[str], is_given: bool
) -> Figure:
    """program: that of each cell's perturbation, as a place in `programs`, or -1."""
    groups: list[tuple[str, str, Symbol, np.ndarray]] = [
        (CONTROLS, GREY, "circle", is_control),
        (OTHERS, "#c4b99c", "circle", ~is_control & ((program < 0) | (program >= MOST_GROUPS))),
        *(
            (name, COLOURS[i % len(COLOURS)], SYMBOLS[i % len(SYMBOLS)], program == i)
            for i, name in enumerate(programs[:MOST_GROUPS])
        ),
    ]
    series = [
        Series(
            "points",
            rounded(points[own, 0]),
            rounded(points[own, 1]),
            colour,
            symbol,
            name,
            3 if i < 2 else 5,
        )
        for i, (name, colour, symbol, own) in enumerate(groups)
        if own.any()
    ]
    caption = (
        f"{'The UMAP of the input' if is_given else 'A UMAP'}, with {len(points):,} cells marked by the "
        "program of their "
        "perturbation. Cells that lie together are alike, but distances are only a rough guide."
    )
    return Figure("cells", "The cells", caption, 520, series=series)


def predicted_cells(name: str, points: pd.DataFrame) -> Figure:
    """points: with `source`, `x` and `y`."""
    series = [
        Series("points", rounded(own["x"]), rounded(own["y"]), colour, symbol, source.capitalize(), 5)
        for source, (colour, symbol) in SOURCES.items()
        for own in [points[points["source"] == source]]
    ]
    caption = "The prediction is good if its cells lie among the measured ones."
    return Figure(f"predicted-{name}", f"Cells of {name}", caption, 300, series=series)


def pictures(panel: Panel) -> Figure:
    image = drawn(panel)
    name = "pictures-" + panel.title.lower().replace(" ", "-")
    return Figure(name, panel.title, panel.caption, image.height, picture=data_address(np.asarray(image)))
