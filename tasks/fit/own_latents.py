"""For a method that finds its own latents: refits from other starts, and whose factors they are."""

from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import chain

import numpy as np
import pandas as pd

from crl_core.arrays import Matrix, Vector
from crl_core.environments import Environments
from crl_core.fits import Fit, FitOptions
from crl_core.inference.restarts import AGREED, Agreement, agreement, numbered_samples
from crl_core.layout import CONTROL
from crl_core.neural.training import Training
from crl_core.programs.grouping import Grouping
from crl_core.wording import counted, listed
from crlflow.tasks.parallel import fan_out
from crlflow.tasks.programs import Programs

# Further fits, each from another start on a resample. One could agree by chance.
REFITS = 2
# A perturbation belongs to a factor if it moves that factor's noise by this many standard deviations.
LEAST_SHIFT = 0.25


def fit_and_restart(
    method: str, data: Environments, options: FitOptions, training: Training, neural: bool
) -> tuple[Fit, list[Agreement]]:
    """A GPU takes all the fits as one batch. Processors are quicker with one each."""
    from crl_core.neural.descent import find_device

    numbers = list(range(1 + REFITS))
    batches = (
        [numbers]
        if neural and find_device(training.device).type != "cpu"
        else [[number] for number in numbers]
    )
    fit, *others = chain(*fan_out(partial(_fit, method, data, options, training), batches, neural=neural))
    return fit, [agreement(fit, other, data.values) for other in others]


def _fit(
    method: str, data: Environments, options: FitOptions, training: Training, numbers: list[int]
) -> list[Fit]:
    module = import_module(method)
    if hasattr(module, "fit_with_restarts"):
        return module.fit_with_restarts(data, options, training, numbers)
    samples = numbered_samples(data, training, numbers)
    return [module.fit(sample, replace(options, seed=own.seed), own) for sample, own in samples]


def shifts(noise: Matrix, condition: np.ndarray, active: list[str]) -> pd.DataFrame:
    """Each active perturbation's mean noise, in standard deviations of the controls. (active, factors)."""
    controls = noise[condition == CONTROL]
    standard = (noise - controls.mean(axis=0)) / np.maximum(controls.std(axis=0), np.finfo(np.float32).tiny)
    return pd.DataFrame(standard).groupby(condition).mean().loc[active]


def pointers(shifted: pd.DataFrame, loadings: Matrix) -> Vector:
    """Each factor is to rise with its strongest perturbation, or, if it has none, with its leading gene."""
    found = loadings[np.abs(loadings).argmax(axis=0), np.arange(loadings.shape[1])]
    for row in sorted(shifted.to_numpy(), key=lambda row: np.abs(row).max()):
        found[np.abs(row).argmax()] = row[np.abs(row).argmax()]
    return found


def programs(fit: Fit, names: list[str], shifted: pd.DataFrame, agreed: list[Agreement]) -> Programs:
    """The factors as programs. A perturbation is a member of the one whose noise it moves most."""
    node = np.abs(shifted.to_numpy()).argmax(axis=1)
    shift = shifted.to_numpy()[np.arange(len(node)), node]
    stability = np.min([again.on_claim(fit) for again in agreed], axis=0)
    weak, members = np.abs(shift) < LEAST_SHIFT, list(shifted.index)
    measures = np.sign(shift).astype(int), np.abs(shift), stability[node]
    detail = "It has an effect, which the causal factors do not describe. More of them (--programs) might."
    shaky = [name for name, value in zip(names, stability, strict=True) if value < AGREED]
    return Programs(
        grouping=Grouping.of(members, np.where(weak, -1, node), *measures, np.argsort(-np.abs(shift)), names),
        stability=dict(zip(names, stability.tolist(), strict=True)),
        checks=[(name, "moves no factor", detail) for name in shifted.index[weak]],
        warnings=[f"Fits from other starts do not find these factors again: {listed(shaky)}."] * bool(shaky),
        method=(
            "The programs are the method's own factors. Their stability is the least absolute correlation "
            f"with {counted(len(agreed), 'further fit')}, each from another start on a resample."
        ),
    )
