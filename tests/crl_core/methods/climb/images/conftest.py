import numpy as np
import pytest


@pytest.fixture(scope="session")
def strokes():
    """Stand-ins for digits: two bars, each of any place, slant and length, in a 28 x 28 frame."""
    rng = np.random.default_rng(0)
    y, x = np.mgrid[:28, :28]
    down, across = rng.uniform(10, 18, (2, 2, 600, 1, 1))
    angle, length = rng.uniform(0, np.pi, (2, 600, 1, 1)), rng.uniform(4, 8, (2, 600, 1, 1))
    along = (x - across) * np.cos(angle) + (y - down) * np.sin(angle)
    aside = (x - across) * np.sin(angle) - (y - down) * np.cos(angle)
    return np.clip(1.7 - np.hypot((np.abs(along) - length).clip(min=0), aside), 0, 1).max(axis=0)
