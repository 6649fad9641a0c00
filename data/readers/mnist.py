"""Handwritten digits: those of an MNIST file, or else scikit-learn's."""

import struct
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from crl_core.arrays import Stack, Vector
from crl_core.errors import InputError
from crl_core.simulation.digits import MNIST_SIDE
from crlflow.data.readers.input_files import TEXT, extension, unpacked
from crlflow.data.readers.tables import find_delimiter, text_rows

PIXELS, WHITE = MNIST_SIDE**2, 255
# An IDX file of bytes in three dimensions starts with this number and its three sizes.
IDX_HEADER, IDX_PICTURES = struct.Struct(">4I"), 0x803
# scikit-learn's 8 x 8 digits fill their frame. MNIST's fill 20 pixels of 28.
MARGIN = 2


def read_digits(path: Path | None) -> Stack:
    """(count, side, side), light on dark. A file that is not named as a table of text is IDX."""
    if path is None:
        from sklearn.datasets import load_digits

        return np.pad(load_digits().images, [(0, 0), (MARGIN, MARGIN), (MARGIN, MARGIN)])
    path = path.expanduser()
    digits = (_table if extension(path) in TEXT else _idx)(path).reshape(-1, MNIST_SIDE, MNIST_SIDE)
    if not len(digits):
        raise InputError(f"{path} holds no digits. Name a file of MNIST's pictures.")
    peaks = digits.max(axis=(1, 2))
    if len(odd := np.flatnonzero(digits[:, 0].mean(axis=1) >= peaks / 2)):
        raise InputError(
            f"Digit {odd[0] + 1} of {path} is blank or has no dark background. Remove or invert it."
        )
    return digits


def _idx(path: Path) -> Stack:
    with unpacked(path, "MNIST digits") as file:
        kind, count, *shape = IDX_HEADER.unpack(file.read(IDX_HEADER.size).ljust(IDX_HEADER.size))
        if (kind, *shape) != (IDX_PICTURES, MNIST_SIDE, MNIST_SIDE):
            raise InputError(
                f"{path} is not an IDX file of {MNIST_SIDE} x {MNIST_SIDE} pictures. Name one such as "
                "train-images-idx3-ubyte.gz, not the labels, or a table whose name ends in .csv or .csv.gz."
            )
        return np.frombuffer(file.read(), np.uint8).reshape(count, PIXELS)


def _table(path: Path) -> Stack:
    """A digit to a line. A label may stand first or last: at the other end is a dark corner."""
    lines = list(_lines(path))
    width = Counter(len(values) for _, values in lines).most_common(1)[0][0] if lines else PIXELS
    for number, values in lines:
        if len(values) != width or width not in (PIXELS, PIXELS + 1):
            raise InputError(
                f"{path}, line {number}, has {len(values)} numbers. A digit needs {PIXELS} pixels, "
                "with a label before or after them on every line or on none."
            )
    table = np.array([values for _, values in lines]).reshape(-1, width)
    table = table[:, -PIXELS:] if table[:, 0].sum() > table[:, -1].sum() else table[:, :PIXELS]
    if 2 * table[:, [0, -1]].any(axis=1).sum() > len(table):
        raise InputError(
            f"In {path} most digits have a lit corner, which looks like a label in place of a pixel. "
            f"Give all {PIXELS} pixels, light on dark."
        )
    return table


def _lines(path: Path) -> Iterator[tuple[int, Vector]]:
    """The lines of numbers. A title or a header has words for most fields, or counts the columns."""
    for number, fields in text_rows(path, find_delimiter(path)):
        while fields and not fields[-1]:
            fields.pop()
        try:
            values = np.array(fields, dtype=np.float32)
        except ValueError:
            words = sum(any(map(str.isalpha, field)) for field in fields)
            if 2 * words > len(fields) or len(fields) < MNIST_SIDE:
                continue
            values = np.array([np.nan])
        if (values[1:-1] == values[2:] - 1).all() and len(values) >= PIXELS:
            continue
        if not ((values >= 0) & (values <= WHITE)).all():
            raise InputError(
                f"{path}, line {number}, has a field that is not a number from 0 to {WHITE}. Mend it."
            )
        yield number, values
