"""Tables and pictures that a method adds to the report."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image

from crl_core.arrays import Matrix, Stack

Shape = tuple[int, int, int]

# In pixels: the gap between the pictures of a grid, and the side that a small picture is enlarged towards.
GAP, SIDE = 4, 96


@dataclass(frozen=True)
class Panel:
    """A table, or a grid of pictures (rows, columns, height, width, channels) with a label for each line."""

    title: str
    caption: str
    table: pd.DataFrame | None = None
    pictures: NDArray[np.uint8] | None = None
    rows: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)


def picture_grid(
    title: str, caption: str, values: Stack, image: Shape, rows: Sequence[str], columns: Sequence[str] = ()
) -> Panel:
    """values: (rows, columns, pixels), flat pictures in 0..1 of the shape `image`."""
    pictures = np.rint(255 * np.clip(values, 0, 1)).astype(np.uint8).reshape(*values.shape[:2], *image)
    return Panel(title, caption, pictures=pictures, rows=list(rows), columns=list(columns))


def as_picture(pixels: Matrix) -> Image.Image:
    """(height, width, channels) bytes in colour: one channel as grey, else the first three as RGB."""
    if pixels.shape[2] == 1:
        return Image.fromarray(pixels.repeat(3, 2))
    return Image.fromarray(np.pad(pixels, [(0, 0), (0, 0), (0, 1)])[..., :3])


def data_address(pixels: Matrix) -> str:
    """The picture as a PNG that a page can hold."""
    buffer = io.BytesIO()
    as_picture(pixels).save(buffer, "PNG")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def drawn(panel: Panel) -> Image.Image:
    """The grid with its labels as one picture, for a file of its own."""
    from PIL import ImageDraw, ImageFont

    assert panel.pictures is not None
    rows, columns, height, width, _ = panel.pictures.shape
    zoom, font = max(1, SIDE // max(height, width)), ImageFont.load_default(14)
    across, down = zoom * width + GAP, zoom * height + GAP
    left = int(max(font.getlength(label) for label in panel.rows)) + 3 * GAP
    top = 6 * GAP if panel.columns else GAP
    canvas = Image.new("RGB", (left + columns * across, top + rows * down), "white")
    pen = ImageDraw.Draw(canvas)
    for row, label in enumerate(panel.rows):
        pen.text((left - GAP, top + (row + 0.5) * down), label, "black", font, anchor="rm")
    for column, label in enumerate(panel.columns):
        pen.text((left + (column + 0.5) * across, top / 2), label, "black", font, anchor="mm")
    for row, column in np.ndindex(rows, columns):
        picture = as_picture(panel.pictures[row, column])
        picture = picture.resize((zoom * width, zoom * height), Image.Resampling.NEAREST)
        canvas.paste(picture, (left + column * across, top + row * down))
    return canvas
