"""Screens of six inert targets whose cells differ from the controls' for some other reason.

The counts are Poisson, of 200 genes. With `planted`, a seventh target doubles ten genes.
"""

from collections.abc import Callable

import anndata
import numpy as np
import pandas as pd

from crl_core.arrays import Matrix
from crl_core.layout import CONTROL

N_GENES, N_CELLS, N_CONTROLS = 200, 300, 1000
INERT = [f"T{number}" for number in range(6)]
# The targets on which a lopsided nuisance falls.
HIT = INERT[:2]
PLANTED = "planted"
PLANTED_GENES = [f"G{number}" for number in range(10)]

# Adds its columns to the cells, and returns what it adds to their log rates.
Nuisance = Callable[[pd.DataFrame, float, np.random.Generator], Matrix]


def nuisance_screen(name: str, size: float, seed: int, planted: bool = False) -> anndata.AnnData:
    """The screen with the nuisance `name` of NUISANCES at this size."""
    rng = np.random.default_rng(seed)
    sizes = {CONTROL: 60 if name == "thin batches" else N_CONTROLS}
    sizes |= dict.fromkeys(INERT + [PLANTED] * planted, N_CELLS)
    obs = pd.DataFrame({"perturbation": np.repeat(list(sizes), list(sizes.values()))}).rename(index=str)
    log_rate = rng.normal(0.5, 0.8, N_GENES) + rng.normal(0, 0.3, (len(obs), 1))
    log_rate += NUISANCES[name][0](obs, size, rng)
    log_rate[obs["perturbation"] == PLANTED, : len(PLANTED_GENES)] += np.log(2)
    values = rng.poisson(np.exp(log_rate)).astype(np.float32)
    if name == "shallow logs":
        values = np.log1p(1e4 * values / values.sum(axis=1, keepdims=True))
    screen = anndata.AnnData(values, obs=obs, var=pd.DataFrame(index=[f"G{n}" for n in range(N_GENES)]))
    if name == "copies":
        screen = anndata.concat([screen, screen[rng.random(len(obs)) < size]], index_unique="-")
    return screen


def _shifts(unit: pd.Series, sd: float, rng: np.random.Generator) -> Matrix:
    """Each unit multiplies each gene by its own factor."""
    return rng.normal(0, sd, (unit.nunique(), N_GENES))[pd.factorize(unit)[0]]


def _dealt(obs: pd.DataFrame, each: int, to_controls: int) -> pd.Series:
    """Every condition's cells, dealt to units of its own."""
    label = obs["perturbation"]
    number = label.groupby(label).cumcount() % np.where(label == CONTROL, to_controls, each)
    return label + "_" + number.astype(str)


def _lopsided(obs: pd.DataFrame, hit: float, rest: float, rng: np.random.Generator) -> np.ndarray:
    return rng.random(len(obs)) < np.where(obs["perturbation"].isin(HIT), hit, rest)


def _guides(obs: pd.DataFrame, sd: float, rng: np.random.Generator) -> Matrix:
    obs["guide"] = _dealt(obs, 3, 10)
    return _shifts(obs["guide"], sd, rng)


def _wells(obs: pd.DataFrame, sd: float, rng: np.random.Generator) -> Matrix:
    obs["sample"] = [f"well{number}" for number in pd.factorize(_dealt(obs, 3, 6))[0]]
    return _shifts(obs["sample"], sd, rng)


def _coherent_wells(obs: pd.DataFrame, sd: float, rng: np.random.Generator) -> Matrix:
    """Wells differ along three programs, as cultures do in density, stress and cell cycle."""
    _wells(obs, sd, rng)
    return _shifts(obs["sample"], sd, rng)[:, :3] @ rng.normal(0, 1 / np.sqrt(3), (3, N_GENES))


def _lone_lane(obs: pd.DataFrame, sd: float, rng: np.random.Generator) -> Matrix:
    lane = np.where(obs["perturbation"] == INERT[0], 3, rng.integers(3, size=len(obs)))
    obs["orig.ident"] = [f"lane{number}" for number in lane]
    return _shifts(obs["orig.ident"], sd, rng)


def _thin_batches(obs: pd.DataFrame, sd: float, rng: np.random.Generator) -> Matrix:
    batch = np.zeros(len(obs), int)
    for label, cells in obs.groupby("perturbation").indices.items():
        batch[cells] = np.resize(rng.permutation(30)[: 30 if label == CONTROL else 5], len(cells))
    obs["batch"] = [f"batch{number}" for number in batch]
    return _shifts(obs["batch"], sd, rng)


def _crossed_batches(obs: pd.DataFrame, sd: float, rng: np.random.Generator) -> Matrix:
    obs["lane"] = rng.choice(["a", "b", "c"], len(obs))
    obs["replicate"] = np.where(_lopsided(obs, 0.7, 0.35, rng), "first", "second")
    return _shifts(obs["replicate"], sd, rng)


def _shallow(obs: pd.DataFrame, ratio: float, rng: np.random.Generator) -> Matrix:
    return np.log(ratio) * obs["perturbation"].isin(HIT).to_numpy()[:, None]


def _cell_types(obs: pd.DataFrame, sd: float, rng: np.random.Generator) -> Matrix:
    obs["leiden"] = np.where(_lopsided(obs, 0.5, 0.2, rng), "1", "0")
    return _shifts(obs["leiden"], sd, rng)


def _treatments(obs: pd.DataFrame, sd: float, rng: np.random.Generator) -> Matrix:
    obs["treatment"] = np.where(_lopsided(obs, 0.8, 0.4, rng), "drug", "vehicle")
    return _shifts(obs["treatment"], sd, rng)


def _nothing(obs: pd.DataFrame, size: float, rng: np.random.Generator) -> Matrix:
    return np.zeros((len(obs), 1))


# Each with what its size means, and three sizes.
NUISANCES: dict[str, tuple[Nuisance, str, tuple[float, float, float]]] = {
    "guides": (_guides, "sd", (0.05, 0.1, 0.2)),
    "wells": (_wells, "sd", (0.05, 0.15, 0.3)),
    "coherent wells": (_coherent_wells, "sd", (0.05, 0.1, 0.15)),
    "lone lane": (_lone_lane, "sd", (0.05, 0.15, 0.3)),
    "thin batches": (_thin_batches, "sd", (0.1, 0.2, 0.3)),
    "crossed batches": (_crossed_batches, "sd", (0.1, 0.3, 0.6)),
    "shallow counts": (_shallow, "depth", (0.7, 0.5, 0.3)),
    "shallow logs": (_shallow, "depth", (0.7, 0.5, 0.3)),
    "copies": (_nothing, "share", (0.3, 0.6, 1.0)),
    "cell types": (_cell_types, "sd", (0.1, 0.3, 0.8)),
    "treatments": (_treatments, "sd", (0.1, 0.3, 0.6)),
}
