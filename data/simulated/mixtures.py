"""Unlabelled vectors that follow CLIMB's model, as AnnData with their ground truth.

obsm["Z"] holds the true factors and obsm["U"] their noise. uns["truth"] holds `names`, `graph`
([source, target]), each row's mixture `component`, and the `design`.
"""

from collections.abc import Callable
from dataclasses import asdict

import anndata as ad
import numpy as np
import pandas as pd

from crl_core.causal_models import Mechanisms
from crl_core.simulation.mixtures import MixtureDesign, simulate_mixture


def dense(
    seed: int,
    *,
    nodes: int = MixtureDesign.nodes,
    dimension: int = MixtureDesign.dimension,
    samples: int = MixtureDesign.samples,
    density: float = MixtureDesign.density,
    mechanisms: Mechanisms = MixtureDesign.mechanisms,
    error: float = MixtureDesign.error,
    layers: int = MixtureDesign.layers,
) -> ad.AnnData:
    """Every feature reads every factor, so only the noise can be identified."""
    design = MixtureDesign("dense", nodes, dimension, samples, density, mechanisms, error, layers)
    return _annotated(design, seed)


def sparse(
    seed: int,
    *,
    nodes: int = MixtureDesign.nodes,
    dimension: int = MixtureDesign.dimension,
    samples: int = MixtureDesign.samples,
    density: float = MixtureDesign.density,
    mechanisms: Mechanisms = MixtureDesign.mechanisms,
    error: float = MixtureDesign.error,
) -> ad.AnnData:
    """Each feature reads one or two factors, which identifies them and their graph."""
    return _annotated(MixtureDesign("sparse", nodes, dimension, samples, density, mechanisms, error), seed)


def _annotated(design: MixtureDesign, seed: int) -> ad.AnnData:
    simulation = simulate_mixture(design, seed)
    truth = {
        "names": [f"Z{node + 1}" for node in range(design.nodes)],
        "graph": simulation.model.graph,
        "component": simulation.component,
        "design": asdict(design) | {"seed": seed},
    }
    return ad.AnnData(
        X=simulation.values.astype(np.float32),
        obs=pd.DataFrame(index=[f"sample{row}" for row in range(design.samples)]),
        var=pd.DataFrame(index=[f"X{column + 1}" for column in range(design.dimension)]),
        obsm={"Z": simulation.factors, "U": simulation.noise},
        uns={"truth": truth},
    )


KINDS: dict[str, Callable[..., ad.AnnData]] = {"mixture-dense": dense, "mixture-sparse": sparse}
