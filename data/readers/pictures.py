"""A folder of pictures, read with Pillow."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageOps

from crl_core.arrays import Mask
from crl_core.errors import InputError
from crlflow.data.readers.limits import check_size
from crlflow.data.readers.pixels import checked_shape, describe, pixel_table
from crlflow.data.readers.rows import Block, block_rows
from crlflow.data.readers.source import Source, Values
from crlflow.data.readers.tables import readable
from crlflow.data.screen.record import ImageShape

PICTURES = "the pictures"
# Enough pictures to tell bytes from masks.
SAMPLE_PICTURES = 16
# Pillow's modes of more than 8 bits all start with one of these, and have one channel.
DEEP_MODES = ("I", "F")
GREY_MODES = ("1", "L", "LA", "La")


@dataclass(frozen=True)
class _Header:
    height: int
    width: int
    coloured: bool
    deep: bool


@dataclass(frozen=True)
class _PictureRows:
    files: list[Path]
    image: ImageShape

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.files), int(np.prod(self.image))

    @property
    def n_values(self) -> int:
        return self.shape[0] * self.shape[1]

    def blocks(self) -> Iterator[Block]:
        step = block_rows(self.shape[1])
        return (self._read(self.files[start : start + step]) for start in range(0, len(self.files), step))

    def sample(self, keep: Mask) -> Block:
        return self._read([self.files[at] for at in np.flatnonzero(keep)[:SAMPLE_PICTURES]])

    def _read(self, files: list[Path]) -> np.ndarray:
        return np.array([_pixels(file, self.image[2]).ravel() for file in files], np.float32)


def read_pictures(folder: Path, obs: pd.DataFrame) -> Source:
    """The pictures whose paths within `folder` index `obs`. Only their headers are read."""
    check_size(str(folder), cells=len(obs))
    files = [folder / name for name in obs.index]
    headers = [_header(file) for file in files]
    sizes = Counter((header.height, header.width) for header in headers)
    (height, width), count = sizes.most_common(1)[0]
    if len(sizes) > 1:
        file, odd = next(
            pair
            for pair in zip(files, headers, strict=True)
            if (pair[1].height, pair[1].width) != (height, width)
        )
        raise InputError(
            f"The pictures differ in size: {count:,} have {describe((height, width, 1))}, but {file} has "
            f"{describe((odd.height, odd.width, 1))}. Crop or resize them to one size, or leave the others "
            "out of the table."
        )
    deep = [header.deep for header in headers]
    if any(deep) and not all(deep):
        raise InputError(
            f"The pictures differ in depth: {files[deep.index(False)]} has 8 bits a channel, and "
            f"{files[deep.index(True)]} more. Save them all alike, so that their brightness compares."
        )
    image = checked_shape(folder, height, width, 3 if any(header.coloured for header in headers) else 1)
    values = Values(_PictureRows(files, image), pixel_table(image))
    return Source("folder of pictures", obs, {PICTURES: values}, image=image, eight_bit=not any(deep))


@contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    with readable(file, "a picture"), warnings.catch_warnings(action="ignore"):
        try:
            with Image.open(file) as picture:
                yield picture
        except (Image.DecompressionBombError, SyntaxError) as error:  # Pillow's word for a damaged PNG.
            raise ValueError(str(error)) from error


def _header(file: Path) -> _Header:
    with _opened(file) as picture:
        checked_shape(file, picture.height, picture.width, 1)
        if getattr(picture, "is_animated", False):
            raise InputError(
                f"{file} has several frames or pages. Save one picture a file, or stack the channels into an "
                "array of images x height x width x channels."
            )
        # Only a picture that is not square can change its size by being turned upright.
        upright = picture if picture.height == picture.width else ImageOps.exif_transpose(picture)
        deep = picture.mode.startswith(DEEP_MODES)
        return _Header(upright.height, upright.width, not deep and _is_coloured(picture), deep)


def _is_coloured(picture: Image.Image) -> bool:
    if picture.mode in ("P", "PA"):
        return bool(np.ptp(np.asarray(picture.convert("RGB")), axis=2).any())
    return picture.mode not in GREY_MODES


def _pixels(file: Path, channels: int) -> np.ndarray:
    """The picture as a viewer shows it: upright, and on white where it is transparent."""
    with _opened(file) as stored:
        picture = ImageOps.exif_transpose(stored)
        if picture.mode.startswith(DEEP_MODES):
            return np.asarray(picture)
        if picture.has_transparency_data:
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        return np.asarray(picture.convert("RGB" if channels == 3 else "L"))
