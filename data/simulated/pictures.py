"""The CLIMB paper's pictures, as AnnData with their ground truth.

X holds flat pictures in 0..1, and uns["image"] their height, width and channels. There are no labels.
obsm["Z"] holds the true factors and obsm["U"] their noise. uns["truth"] holds `names`, `graph`
([source, target]) and the `design`.
"""

from collections.abc import Callable
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd

from crl_core.simulation.digits import morphomnist
from crl_core.simulation.pendulum import pendulum
from crl_core.simulation.scenes import Scenes
from crlflow.data.readers.mnist import read_digits


def simulate_pendulum(seed: int, *, samples: int = 5000, size: int = 32) -> ad.AnnData:
    """size: the pixels of a side. The paper has 20,000 pictures of 64."""
    return _annotated(pendulum(seed, samples, size), seed)


def simulate_grey(seed: int, *, samples: int = 5000, size: int = 32, mnist: Path | None = None) -> ad.AnnData:
    """mnist: a file of digits, IDX or CSV; by default scikit-learn's. The paper has 60,000 pictures."""
    return _annotated(morphomnist(seed, read_digits(mnist), samples, size, colour=False), seed)


def simulate_colour(
    seed: int, *, samples: int = 5000, size: int = 32, mnist: Path | None = None
) -> ad.AnnData:
    """As `simulate_grey`, with hue as a third factor."""
    return _annotated(morphomnist(seed, read_digits(mnist), samples, size, colour=True), seed)


def _annotated(scenes: Scenes, seed: int) -> ad.AnnData:
    samples = len(scenes.noise)
    truth = {
        "names": [node.name for node in scenes.nodes],
        "graph": scenes.graph,
        "design": {"samples": samples, "size": scenes.image[0], "seed": seed},
    }
    return ad.AnnData(
        X=scenes.values,
        obs=pd.DataFrame(index=[f"picture{row}" for row in range(samples)]),
        obsm={"Z": scenes.factors, "U": scenes.noise},
        uns={"truth": truth, "image": np.array(scenes.image)},
    )


KINDS: dict[str, Callable[..., ad.AnnData]] = {
    "pendulum": simulate_pendulum,
    "morphomnist": simulate_grey,
    "colour-morphomnist": simulate_colour,
}
