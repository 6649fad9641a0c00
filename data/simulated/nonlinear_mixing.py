"""The score-based paper's experiments with layers of tanh, as AnnData with their ground truth.

obs["perturbation"] is "control", or the intervened variable's name and a letter: Z1a and Z1b act on Z1.
obsm["Z"] holds the true latents. uns["truth"] holds `names`, `graph` ([source, target]), `groups` (each
perturbation's variable), `layers` (in the order applied), `model`, the `design`, and the `interventions`
of the `perturbations`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import anndata as ad
import h5py

from crl_core.causal_models import CausalModel
from crl_core.errors import InputError
from crl_core.scores.exact import Truth
from crl_core.simulation.nonlinear_mixing import THREE_LAYERS, LayeredDesign, layered_truth, simulate_layers
from crlflow.data.simulated.linear_mixing import annotated, stored_interventions, stored_truth

PRESETS = {
    "tanh": LayeredDesign(),
    "tanh-deep": THREE_LAYERS,
    "tanh-deep-mlp": replace(THREE_LAYERS, mechanisms="mlp"),
}


def _kind(preset: LayeredDesign) -> Callable[..., ad.AnnData]:
    def simulate(
        seed: int,
        *,
        nodes: int = preset.nodes,
        dimension: int | None = None,
        samples: int = preset.samples,
        density: float = preset.density,
    ) -> ad.AnnData:
        """`samples` are those of each environment. The dimension is the preset's, or the nodes if more."""
        columns = max(preset.dimension, nodes) if dimension is None else dimension
        return _simulated(
            replace(preset, nodes=nodes, dimension=columns, samples=samples, density=density), seed
        )

    return simulate


KINDS = {name: _kind(preset) for name, preset in PRESETS.items()}


def _simulated(design: LayeredDesign, seed: int) -> ad.AnnData:
    simulation = simulate_layers(design, seed)
    groups = {f"Z{node + 1}{letter}": f"Z{node + 1}" for letter in "ab" for node in range(design.nodes)}
    adata = annotated(simulation, list(groups), design, seed)
    layers = {str(depth): layer for depth, layer in enumerate(simulation.layers)}
    adata.uns["truth"] |= {"groups": groups, "perturbations": list(groups), "layers": layers}
    return adata


def read_layered_truth(path: Path, perturbations: Sequence[str], columns: Sequence[str]) -> Truth:
    """The oracle for some perturbations of a simulated file, on some of its columns."""
    truth = stored_truth(path, "layers", PRESETS)
    layers = [truth["layers"][str(depth)] for depth in range(len(truth["layers"]))]
    with h5py.File(path) as file:
        names = ad.io.read_elem(file["var"]).index
    rows = names.get_indexer(columns)
    if len(names) != len(layers[-1]) or (rows < 0).any() or len(rows) < len(truth["names"]):
        raise InputError(
            "Exact scores need the columns as they were simulated, and one selected for each variable at "
            "least. Analyse the file as it was written, or choose another estimator."
        )
    layers[-1] = layers[-1][rows]
    interventions = stored_interventions(truth, truth["perturbations"], perturbations)
    return layered_truth(CausalModel(**truth["model"]), interventions, layers)
