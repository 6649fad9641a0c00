"""Pixels as a screen's features: their shape, their names, and their scaling to 0..1."""

from pathlib import Path

import numpy as np
import pandas as pd

from crl_core.errors import InputError
from crl_core.preprocessing.normalisation import dense
from crl_core.wording import listed
from crlflow.data.readers.rows import Rows, transformed
from crlflow.data.readers.source import LIMITS, MAIN, Source
from crlflow.data.vocabulary import ImageShape, PixelRange

# A convolution needs a few pixels a side. At 256, ten thousand colour images already take 8 GB.
SIDES = (4, 256)
# Cell Painting has five stains, and a few bright-field planes besides.
MOST_CHANNELS = 8
UNIT, BYTE = (0.0, 1.0), (0.0, 255.0)


def describe(image: ImageShape) -> str:
    """
    >>> describe((32, 48, 3))
    '32 x 48 pixels in 3 channels'
    """
    height, width, channels = image
    return f"{height} x {width} pixels" + f" in {channels} channels" * (channels > 1)


def checked_shape(what: Path, height: int, width: int, channels: int) -> ImageShape:
    """The shape, unless it is past a limit."""
    image, (least, most) = (height, width, channels), SIDES
    if not 1 <= channels <= MOST_CHANNELS:
        raise InputError(
            f"{what} has images with {channels} channels; the limit is {MOST_CHANNELS}. An array must be "
            "images x height x width, with any channels second or last."
        )
    if min(height, width) < least:
        raise InputError(
            f"{what} has images of {describe(image)}, and the least is {least} a side. An array must be "
            "images x height x width, with any channels second or last."
        )
    if max(height, width) > most or height * width * channels > LIMITS["genes"]:
        raise InputError(
            f"{what} has images of {describe(image)}; the limit is {most} a side and {LIMITS['genes']:,} "
            "values an image. Shrink or crop them: 64 x 64 is usual."
        )
    return image


def pixel_table(image: ImageShape) -> pd.DataFrame:
    """A row for each value of an image, named by its place: y3_x7, or y3_x7_r, or y3_x7_c1."""
    height, width, channels = image
    ends = {1: [""], 3: ["_r", "_g", "_b"]}.get(channels, [f"_c{at + 1}" for at in range(channels)])
    return pd.DataFrame(
        index=[f"y{y}_x{x}{end}" for y in range(height) for x in range(width) for end in ends]
    )


def check_alike(sources: list[Source]) -> None:
    """Refuse lanes whose images differ in shape, or of which only some are images."""
    if len({source.image for source in sources}) > 1:
        shapes = (describe(source.image) if source.image else "no images" for source in sources)
        found = ", ".join(f"lane {at} has {shape}" for at, shape in enumerate(shapes, 1))
        raise InputError(f"The lanes differ in shape: {found}. Make them alike, or analyse them apart.")


def scaled(pixels: Rows, low: float, high: float) -> Rows:
    """The pixels with the range from `low` to `high` brought to 0..1."""
    start, length = np.float32(low), np.float32(high - low)
    return transformed(pixels, pixels.shape[1], lambda block: (dense(block) - start) / length)


def main_matrix(source: Source) -> str:
    """The name of the matrix that holds the images."""
    if MAIN not in source.matrices and len(source.matrices) > 1:
        raise InputError(
            f"The layers {listed(source.matrices)} could each be the images. Name one with --layer."
        )
    return MAIN if MAIN in source.matrices else next(iter(source.matrices))


def own_range(source: Source, name: str) -> PixelRange:
    """0..1 if it holds all the values; for whole numbers the fewest bits from 8 up; else their extremes."""
    rows = source.matrices[name].rows
    # Masks are saved as bytes too, and hold only 0 and 1.
    if source.eight_bit and rows.sample(np.ones(rows.shape[0], bool)).max() > 1:
        return BYTE
    low, high, whole, start = np.inf, -np.inf, True, 0
    for block in map(dense, rows.blocks()):
        if not (finite := np.isfinite(block).all(axis=1)).all():
            raise InputError(
                f"The image {source.obs.index[start + finite.argmin()]!r} has NaN or infinite pixels. Fill "
                "them in, or remove such images."
            )
        low, high = min(low, float(block.min())), max(high, float(block.max()))
        whole, start = whole and bool((block == np.rint(block)).all()), start + len(block)
    if low >= 0 and high <= 1:
        return UNIT
    if low >= 0 and whole:
        return 0.0, 2.0 ** max(8, int(high).bit_length()) - 1
    return (low, high) if low < high else (low, low + 1)
