"""The pictures of a fit at their working size, and one split of them that every step of the fit shares."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from crl_core.arrays import Index
from crl_core.environments import Environments
from crl_core.errors import InputError
from crl_core.neural.convolutional import resized
from crl_core.neural.split import Split
from crl_core.neural.training import Training

# Larger pictures are averaged down to the paper's size, which bounds the time of a fit.
LONGEST_SIDE = 64
# The share of each environment that is held out, and how many of those validate.
HELD_OUT, VALIDATION_PICTURES = 0.15, 300
# Pictures that pass through a network at a time.
BLOCK = 256


def working_shape(image: Sequence[int]) -> tuple[int, int, int]:
    """Height, width and channels after shrinking."""
    factor = -(-max(image[:2]) // LONGEST_SIDE)
    return -(-image[0] // factor), -(-image[1] // factor), image[2]


class PictureSamples(Split):
    """The pictures stay in main memory, and only a minibatch goes to the device.

    labels: the environments, without the pictures.
    mean, spread: the mean picture, and the pixels' typical deviation from it.
    """

    fewest = 4

    def __init__(self, data: Environments, training: Training) -> None:
        assert data.image
        super().__init__(data.environment, training, HELD_OUT, VALIDATION_PICTURES)
        self.image, self.shape = data.image, working_shape(data.image)
        values = torch.from_numpy(np.require(data.values, np.float32, ["C", "W"]))
        self.values = resized(values, self.image, self.shape)
        if self.values.min() < 0 or self.values.max() > 1:
            raise InputError("The pixels must lie from 0 to 1. Divide them by their largest possible value.")
        variances, self.mean = torch.var_mean(self.values, dim=0)
        self.spread = variances.mean().sqrt()
        if not self.spread:
            raise InputError("The pictures are all alike. Check that the right array or folder was given.")
        self.labels = Environments(np.zeros((len(values), 1)), data.environment, data.node)

    def blocks(self, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Some of the `rows` at a time, with their pictures on the device."""
        return ((part, self.values[part].to(self.device)) for part in rows.flatten().split(BLOCK))

    def through(self, function: Callable[[Tensor], Tensor], rows: Tensor | None = None) -> Tensor:
        """`function` of the pictures in `rows`, by default all. Returns the shape of `rows`, then its own."""
        rows = torch.arange(len(self.values)) if rows is None else rows
        return torch.cat([function(pictures) for _, pictures in self.blocks(rows)]).unflatten(0, rows.shape)

    def labelled(self, values: Tensor, node: Index | None = None) -> Environments:
        """A row of `values` for each picture, in its environment. `node` replaces the environments' nodes."""
        node = self.labels.node if node is None else node
        return replace(self.labels, values=values.detach().cpu().double().numpy(), node=node)
