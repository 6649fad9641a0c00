"""Pendulum (Kori et al., Appendix C): its angle and the light cause a shadow's position and length.

The paper gives the graph alone. The geometry is that of Yang et al. (CausalVAE, 2021), in their units, with
the origin under the pivot. Unlike theirs, this shadow has noise of its own and stays inside the frame.
"""

from functools import partial

import numpy as np

from crl_core.arrays import Index, Matrix, Stack, Vector
from crl_core.simulation.scenes import Node, Scenes, check_sizes

PIVOT_HEIGHT, LIGHT_HEIGHT, GROUND = 10.5, 20.5, -0.5
ROD, BOB_RADIUS, LIGHT_RADIUS, LINE_RADIUS = 8.0, 1.5, 3.0, 0.4
# The rod and the rays both lean by up to this much.
WIDEST_ANGLE = np.radians(40)
# About half a pixel at 32 x 32, so that the noise can be seen.
SHADOW_NOISE = 0.5
# The square that holds everything.
FRAME, FRAME_TOP = 28.0, 25.0
ORANGE, BRICK, BLACK = (1.0, 0.65, 0.0), (0.7, 0.13, 0.13), (0.0, 0.0, 0.0)


def _shadow_ends(angle: Vector, light: Vector) -> tuple[Vector, Vector]:
    """Where the parallel rays through the pivot and through the tip meet the ground."""
    lean, reach = light / (LIGHT_HEIGHT - PIVOT_HEIGHT), ROD + BOB_RADIUS
    drop = PIVOT_HEIGHT - GROUND
    return -lean * drop, reach * np.sin(angle) - lean * (drop - reach * np.cos(angle))


def _shadow_position(noise: Vector, angle: Vector, light: Vector) -> Vector:
    pivot, tip = _shadow_ends(angle, light)
    return (pivot + tip) / 2 + SHADOW_NOISE * noise


def _shadow_length(noise: Vector, angle: Vector, light: Vector) -> Vector:
    pivot, tip = _shadow_ends(angle, light)
    return np.maximum(np.abs(tip - pivot), 2 * BOB_RADIUS) + SHADOW_NOISE * noise


NODES = (
    Node("angle", (), lambda noise: WIDEST_ANGLE * noise),
    Node("light", (), lambda noise: (LIGHT_HEIGHT - PIVOT_HEIGHT) * np.tan(WIDEST_ANGLE) * noise),
    Node("shadow position", (0, 1), _shadow_position),
    Node("shadow length", (0, 1), _shadow_length),
)


def pendulum(seed: int, samples: int, size: int) -> Scenes:
    """In colour, without style. The roots' noise is uniform on -1..1, and the shadow's standard normal."""
    check_sizes(samples, (size, size, 3))
    rng = np.random.default_rng(seed)
    noise = np.c_[rng.uniform(-1, 1, (samples, 2)), rng.standard_normal((samples, 2))]
    return Scenes(NODES, noise, (size, size, 3), partial(_draw, size))


def _draw(size: int, factors: Matrix, rows: Index) -> Matrix:
    """Paint each shape over white, by the share of each pixel that it covers."""
    pixel = FRAME / size
    centres = (np.arange(size, dtype=np.float32) + 0.5) * pixel
    x, y = centres - FRAME / 2, FRAME_TOP - centres[:, None]
    angle, light, position, length = factors.T[:, :, None, None]
    along = x * np.sin(angle) + (PIVOT_HEIGHT - y) * np.cos(angle)
    across = x * np.cos(angle) - (PIVOT_HEIGHT - y) * np.sin(angle)

    def band(offset: Stack, radius: float | Stack) -> Stack:
        return np.clip(0.5 + (radius - np.abs(offset)) / pixel, 0, 1)

    shapes = (
        (ORANGE, band(np.hypot(x - light, y - LIGHT_HEIGHT), LIGHT_RADIUS)),
        (BLACK, band(x - position, length / 2) * band(y - GROUND, LINE_RADIUS)),
        (BLACK, band(along - ROD / 2, ROD / 2) * band(across, LINE_RADIUS)),
        (BRICK, band(np.hypot(along - ROD, across), BOB_RADIUS)),
    )
    planes = np.ones((3, len(rows), size, size), dtype=np.float32)
    for colour, cover in shapes:
        for plane, level in zip(planes, colour, strict=True):
            plane += cover * (level - plane)
    return np.moveaxis(planes, 0, -1).reshape(len(rows), -1)
