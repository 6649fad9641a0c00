"""The score-based paper's pictures of balls, as AnnData with their ground truth.

X holds flat pictures as bytes, and uns["image"] their height, width and channels. obs["perturbation"] is
"control", or a variable's name with "a" for its narrow intervention and "b" for its wide one. obsm["Z"] holds
each ball's two coordinates in turn. uns["truth"] holds `names`, `graph` and `weights` ([source, target]),
`interventions` (node, gain, variance factor and shift of each) and the `design`.
"""

from collections.abc import Callable
from dataclasses import astuple

import anndata as ad
import numpy as np
import pandas as pd

from crl_core.layout import CONTROL
from crl_core.simulation.balls import simulate


def simulate_balls(seed: int, *, balls: int = 3, size: int = 64, samples: int = 1000) -> ad.AnnData:
    """size: the pixels of a side. samples: the pictures of each environment; the paper has 10,000."""
    drawn = simulate(seed, balls, size, samples)
    names = [f"Z{node + 1}" for node in range(2 * balls)]
    conditions = pd.Index([CONTROL, *(name + letter for name in names for letter in "ab")])
    labels = pd.Categorical.from_codes(drawn.environment, conditions)
    truth = {
        "names": names,
        "graph": drawn.model.graph,
        "weights": drawn.model.weights[:, :, 0].T,
        "interventions": np.array([astuple(change) for change in drawn.interventions]),
        "design": {"balls": balls, "size": size, "samples": samples, "seed": seed},
    }
    return ad.AnnData(
        X=drawn.pictures.reshape(len(labels), -1),
        obs=pd.DataFrame({"perturbation": labels}, index=[f"picture{row}" for row in range(len(labels))]),
        obsm={"Z": drawn.latents},
        uns={"truth": truth, "image": np.array(drawn.pictures.shape[1:])},
    )


KINDS: dict[str, Callable[..., ad.AnnData]] = {"balls": simulate_balls}
