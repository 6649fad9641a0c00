"""Pictures of coloured balls whose coordinates follow a linear causal model (Varici et al., Section 7.5)."""

from colorsys import hsv_to_rgb
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from crl_core.arrays import Index, Matrix
from crl_core.blocks import pieces
from crl_core.causal_models import CausalModel, Intervention
from crl_core.environments import Environments
from crl_core.errors import InputError
from crl_core.graphs import random_dag
from crl_core.simulation.experiments import draw_environments, seeded

# These follow the authors' scripts. The paper's text gives two identical interventions, and more edges than
# four nodes can hold.
WEIGHT_SIZES = (0.25, 1.0)
NOISE_VARIANCES = (0.01, 0.02)
VARIANCE_FACTORS = (0.25, 4.0)
NEIGHBOURS = 4
SATURATION = BRIGHTNESS = 0.9
# The paper's 8 pixels of 64.
RADIUS = 1 / 8
# A ball has a radius of one pixel in the smallest picture.
SIZES = range(8, 257)
MOST_BALLS = 6
# Above the paper's 1.6e9, and 8 GB in single precision.
MOST_VALUES = 2e9
BLOCK_PIXELS = 2**17


@dataclass(frozen=True)
class Balls:
    """Environments 2 i + 1 and 2 i + 2 act on node i. pictures: (rows, size, size, 3). latents: (rows, n)."""

    pictures: NDArray[np.uint8]
    environment: Index
    latents: Matrix
    model: CausalModel
    interventions: list[Intervention]

    def environments(self) -> Environments:
        """The pictures as the input of a fit."""
        values = self.pictures.reshape(len(self.pictures), -1) / np.float32(255)
        node, size = np.array([change.node for change in self.interventions]), self.pictures.shape[1]
        return Environments(values, self.environment, node, image=(size, size, 3))


def simulate(seed: int, balls: int, size: int, samples: int) -> Balls:
    """`samples` pictures of the controls, and of each of two hard interventions on every coordinate."""
    _check(balls, size, samples)
    rng, n = seeded(seed), 2 * balls
    graph = random_dag(n, min(1, NEIGHBOURS / (n - 1)), rng)
    weights = graph.T * rng.choice([-1, 1], (n, n)) * rng.uniform(*WEIGHT_SIZES, (n, n))
    variances = rng.uniform(*NOISE_VARIANCES, n)
    model = CausalModel("linear", graph, weights[:, :, None], np.zeros((n, 1)), np.ones((n, 1)), variances)
    interventions = [Intervention(node, variance=factor) for node in range(n) for factor in VARIANCE_FACTORS]
    latents, environment = draw_environments(
        lambda under: sample_in_box(model, under, samples, rng), interventions
    )
    return Balls(render(latents, size), environment, latents, model, interventions)


def render(latents: Matrix, size: int) -> NDArray[np.uint8]:
    """Balls on white with smoothed edges, each in front of those before it. Returns (rows, size, size, 3).

    Columns 2 i and 2 i + 1 place ball i to the right and up. At -1 and 1 it touches the border.
    """
    balls, radius = latents.shape[1] // 2, RADIUS * size
    colours = np.array([hsv_to_rgb(i / balls, SATURATION, BRIGHTNESS) for i in range(balls)], np.float32)
    pixels = np.arange(size, dtype=np.float32) + (1 - size) / 2
    centres = (latents * (size / 2 - radius)).astype(np.float32).reshape(-1, balls, 2, 1)
    pictures, step = np.empty((len(latents), size, size, 3), np.uint8), BLOCK_PIXELS // size**2
    for rows in pieces(len(latents), step):
        block = centres[rows]
        canvas = np.ones((3, len(block), size, size), np.float32)
        for colour, (x, y) in zip(colours, block.transpose(1, 2, 0, 3), strict=True):
            distance = np.sqrt((pixels + y)[:, :, None] ** 2 + (pixels - x)[:, None, :] ** 2)
            canvas += (radius + 0.5 - distance).clip(0, 1) * (colour[:, None, None, None] - canvas)
        pictures[rows] = np.rint(255 * canvas).transpose(1, 2, 3, 0)
    return pictures


def sample_in_box(
    model: CausalModel, under: list[Intervention], samples: int, rng: np.random.Generator
) -> Matrix:
    """Draws with a coordinate beyond -1 or 1 are discarded."""
    kept = np.empty((0, len(model.graph)))
    while len(kept) < samples:
        z = model.sample(samples, rng, under)
        kept = np.r_[kept, z[np.abs(z).max(axis=1) <= 1]]
    return kept[:samples]


def _check(balls: int, size: int, samples: int) -> None:
    if not 1 <= balls <= MOST_BALLS:
        raise InputError(f"There can be 1 to {MOST_BALLS} balls, not {balls}.")
    if size not in SIZES:
        raise InputError(f"The size must be from {SIZES[0]} to {SIZES[-1]} pixels, not {size}.")
    most = int(MOST_VALUES / ((4 * balls + 1) * size**2 * 3))
    if not 2 <= samples <= most:
        raise InputError(
            f"With {balls} balls and a size of {size}, an environment can have 2 to {most:,} samples, "
            f"not {samples:,}."
        )
