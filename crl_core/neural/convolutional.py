"""A convolutional encoder and decoder for pictures of any size, small enough to train on a CPU.

Both work on flat rows of (height, width, channels). The pixels meet only one layer, which reads or writes
whole patches, so the cost is about 500 multiplications a pixel.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

from torch import Tensor, nn

Activation = Callable[[], nn.Module]

PATCH = 4
# The grid of patches is halved until neither side is longer than this.
COARSEST = 4


def resized(x: Tensor, old: Sequence[int], new: Sequence[int]) -> Tensor:
    """Flat pictures of one shape as pictures of another, each pixel the mean of those that it covers."""
    if tuple(old) == tuple(new):
        return x
    pictures = x.unflatten(1, tuple(old)).permute(0, 3, 1, 2)
    return nn.functional.adaptive_avg_pool2d(pictures, (new[0], new[1])).permute(0, 2, 3, 1).flatten(1)


def _halvings(image: Sequence[int]) -> tuple[int, int, int]:
    """How often the grid of patches is halved, and the rows and columns that are left."""
    count, rows, columns = 0, -(-image[0] // PATCH), -(-image[1] // PATCH)
    while max(rows, columns) > COARSEST:
        count, rows, columns = count + 1, -(-rows // 2), -(-columns // 2)
    return count, rows, columns


class Encoder(nn.Module):
    """(rows, height * width * channels) to (rows, outputs).

    width: the channels of the first layer; the later ones have twice as many. hidden: the dense units.
    It learns faster from pixels less their mean picture.
    """

    def __init__(
        self,
        image: Sequence[int],
        outputs: int,
        width: int = 24,
        hidden: int = 128,
        activation: Activation = nn.SiLU,
    ) -> None:
        super().__init__()
        self.image = tuple(image)
        count, rows, columns = _halvings(image)
        widths = [width] + [2 * width] * count
        layers = [nn.Conv2d(image[2], width, PATCH, stride=PATCH), activation()]
        for before, after in pairwise(widths):
            layers += [nn.Conv2d(before, after, 3, stride=2, padding=1), activation()]
        self.convolutions = nn.Sequential(*layers)
        self.dense = nn.Sequential(
            nn.Linear(rows * columns * widths[-1], hidden), activation(), nn.Linear(hidden, outputs)
        )

    def forward(self, x: Tensor) -> Tensor:
        pictures = x.unflatten(1, self.image).permute(0, 3, 1, 2)
        below, right = -self.image[0] % PATCH, -self.image[1] % PATCH
        if below or right:
            pictures = nn.functional.pad(pictures, (0, right, 0, below))
        features: Tensor = self.dense(self.convolutions(pictures).permute(0, 2, 3, 1).flatten(1))
        return features


class Decoder(nn.Module):
    """(rows, inputs) to (rows, height * width * channels), the mirror of `Encoder`. Values are unbounded."""

    def __init__(
        self,
        image: Sequence[int],
        inputs: int,
        width: int = 24,
        hidden: int = 128,
        activation: Activation = nn.SiLU,
    ) -> None:
        super().__init__()
        self.image = tuple(image)
        count, rows, columns = _halvings(image)
        widths = [2 * width] * count + [width]
        self.dense = nn.Sequential(
            nn.Linear(inputs, hidden),
            activation(),
            nn.Linear(hidden, rows * columns * widths[0]),
            activation(),
            nn.Unflatten(1, (rows, columns, widths[0])),
        )
        layers: list[nn.Module] = []
        for before, after in pairwise(widths):
            layers += [
                nn.ConvTranspose2d(before, after, 3, stride=2, padding=1, output_padding=1),
                activation(),
            ]
        self.convolutions = nn.Sequential(*layers)
        self.patches = nn.Linear(width, PATCH * PATCH * image[2])

    def forward(self, z: Tensor) -> Tensor:
        grid = self.convolutions(self.dense(z).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        patches: Tensor = self.patches(grid).unflatten(3, (PATCH, -1))  # (rows, y, x, line, pixels of a line)
        lines = patches.transpose(2, 3).flatten(3).flatten(1, 2)
        return lines[:, : self.image[0], : self.image[1] * self.image[2]].flatten(1)
