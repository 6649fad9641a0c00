"""Pictures put together from others, in which the factors that were read no longer depend on each other.

An intervention asks for values that are never seen together, such as a shadow on the wrong side. A decoder
that is trained on collages has seen them, and cannot draw one factor from another that usually goes with it.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from crl_core.arrays import Mask, Matrix
from crl_core.methods.climb.images.readers import BLANK, Reader, enlarged


def collages(
    values: Matrix, rows: int, reader: Reader, cells: Sequence[Mask], rng: np.random.Generator
) -> Tensor:
    """`rows` flat pictures, each with its simple parts' cells and its ink from different `values`."""

    def some() -> Tensor:
        return (
            torch.as_tensor(values[rng.integers(len(values), size=rows)]).float().unflatten(1, reader.image)
        )

    pictures = _inked(some(), some(), reader) if reader.looks else some()
    for cell in cells:
        pictures = some().where(enlarged(torch.from_numpy(cell[..., None]), reader.image), pictures)
    return pictures.flatten(1)


def _inked(pictures: Tensor, donors: Tensor, reader: Reader) -> Tensor:
    """The pictures in the contrast and colour of their donors' strongest pixels, as far as those are read."""
    assert reader.appearance
    ink = reader.ink(donors).flatten(1, 2)
    contrast, strongest = ink.abs().amax(dim=2).max(dim=1)
    colour = ink[torch.arange(len(ink)), strongest] / contrast[:, None].clamp(min=BLANK)
    layout = reader.layout(pictures)
    if "contrast" in reader.looks:
        layout = layout * contrast[:, None, None, None]
    if "colour" in reader.looks:
        layout = layout * colour[:, None, None]
    return (reader.appearance.background + layout).clamp(0, 1)
