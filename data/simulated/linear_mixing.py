"""The score-based paper's experiments with linear mixing, as AnnData with their ground truth.

obs["perturbation"] is "control" or the intervened variable's name, and obsm["Z"] holds the true latents.
uns["truth"] holds `names`, `graph` ([source, target]), `mixing` (columns, latents), `model`, `interventions`
(node, gain, variance factor and shift of each) and the `design`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, astuple, replace
from pathlib import Path
from typing import Any

import anndata as ad
import h5py
import numpy as np
import pandas as pd

from crl_core.arrays import Matrix
from crl_core.causal_models import CausalModel, Intervention
from crl_core.errors import InputError
from crl_core.layout import CONTROL
from crl_core.scores.exact import Truth
from crl_core.simulation.linear_mixing import Design, Simulation, simulate
from crl_core.simulation.nonlinear_mixing import LayeredSimulation

# The sample sizes are those of the first row of the paper's table for each.
PRESETS = {
    "linear-hard": Design("linear", "hard"),
    "linear-soft": Design("linear", "soft"),
    "linear-shift": Design("linear", "shift"),
    "quadratic-hard": Design("quadratic", "hard", samples=50_000),
    "quadratic-soft": Design("quadratic", "soft", samples=50_000),
    "quadratic-shift": Design("quadratic", "shift", samples=50_000),
    "mlp-hard": Design("mlp", "hard", samples=50_000),
    "mlp-soft": Design("mlp", "soft", samples=50_000),
    "mlp-shift": Design("mlp", "shift", samples=50_000),
}
RELABELLED = (
    "Exact scores need a simulation's ground truth, and its labels or cell names were changed. "
    "Use the file as `crlflow simulate` wrote it, or choose another estimator."
)


def simulate_preset(
    kind: str,
    *,
    seed: int = 0,
    nodes: int | None = None,
    dimension: int | None = None,
    samples: int | None = None,
    density: float | None = None,
) -> ad.AnnData:
    """One of `PRESETS`, with any of its sizes changed. `samples` are those of each environment."""
    if kind not in PRESETS:
        raise InputError(f"There is no simulation {kind!r}. Choose from: {', '.join(PRESETS)}.")
    sizes: dict[str, Any] = {"nodes": nodes, "dimension": dimension, "samples": samples, "density": density}
    design = replace(PRESETS[kind], **{name: size for name, size in sizes.items() if size is not None})
    simulation = simulate(design, seed)
    adata = annotated(simulation, [f"Z{node + 1}" for node in range(design.nodes)], design, seed)
    adata.uns["truth"]["mixing"] = simulation.mixing
    return adata


def annotated(
    simulation: Simulation | LayeredSimulation, perturbations: list[str], design: Design, seed: int
) -> ad.AnnData:
    """The samples, labelled with the name of each environment, and all of the truth but the mixing."""
    labels = pd.Categorical.from_codes(simulation.data.environment, pd.Index([CONTROL, *perturbations]))
    truth = {
        "names": [f"Z{node + 1}" for node in range(design.nodes)],
        "graph": simulation.model.graph,
        "model": asdict(simulation.model),
        "interventions": np.array([astuple(change) for change in simulation.interventions]),
        "design": asdict(design) | {"seed": seed},
    }
    return ad.AnnData(
        X=simulation.data.values.astype(np.float32),
        obs=pd.DataFrame({"perturbation": labels}, index=[f"sample{row}" for row in range(len(labels))]),
        var=pd.DataFrame(index=[f"X{column + 1}" for column in range(design.dimension)]),
        obsm={"Z": simulation.latents},
        uns={"truth": truth},
    )


def read_truth(
    path: Path, perturbations: Sequence[str], cells: Sequence[str], coordinates: Matrix, noise: float
) -> Truth:
    """The oracle for some perturbations of a simulated file, in coordinates known for the named cells."""
    truth = stored_truth(path, "mixing", PRESETS)
    with h5py.File(path) as file:
        latents, obs = (ad.io.read_elem(file[key]) for key in ("obsm/Z", "obs"))
    if ((rows := obs.index.get_indexer(cells)) < 0).any():
        raise InputError(RELABELLED)
    affine = np.linalg.lstsq(np.c_[coordinates, np.ones(len(rows))], latents[rows])[0]
    interventions = stored_interventions(truth, truth["names"], perturbations)
    return Truth(
        CausalModel(**truth["model"]), interventions, truth["mixing"], affine[:-1].T, affine[-1], noise
    )


def stored_truth(path: Path, mixing: str, kinds: Iterable[str]) -> dict[str, Any]:
    """uns["truth"] of a file of one of these `kinds`, which keep their mixing under the key `mixing`."""
    if h5py.is_hdf5(path):
        with h5py.File(path) as file:
            if "uns/truth/model" in file and f"uns/truth/{mixing}" in file:
                return dict(ad.io.read_elem(file["uns/truth"]))
    raise InputError(
        f"Exact scores need the ground truth that `crlflow simulate` writes for {', '.join(kinds)}, "
        f"and {path} has none. Choose another estimator."
    )


def stored_interventions(
    truth: dict[str, Any], names: Sequence[str], perturbations: Sequence[str]
) -> list[Intervention]:
    """Those of `perturbations`, among the truth's interventions, which have these `names`."""
    changes = dict(zip(names, truth["interventions"], strict=True))
    if not set(perturbations) <= set(changes):
        raise InputError(RELABELLED)
    return [Intervention(int(changes[name][0]), *changes[name][1:]) for name in perturbations]
