"""`crlflow bench climb-images [MNIST]`: the default, the published model and the baselines on pictures."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from crl_core.benchmarks.climb import score_scenes
from crl_core.simulation.digits import morphomnist
from crl_core.simulation.pendulum import pendulum
from crlflow.bench.climb import model_row, wanted_models
from crlflow.bench.runner import Bench, Figures, seeds
from crlflow.data.readers.mnist import read_digits
from crlflow.tasks.figures.panels import drawn, picture_grid


@dataclass(frozen=True)
class Setting:
    """paper, target: the MCC with the truth and between runs. full: the paper's samples and size."""

    kind: str
    paper: str
    target: str
    full: tuple[int, int]


SETTINGS = (
    Setting("pendulum", "0.78, 0.55", "0.85, 0.70", (20_000, 64)),
    Setting("morphomnist", "0.94, 0.84", "0.95, 0.85", (60_000, 32)),
    Setting("colour-morphomnist", "0.92, 0.86", "0.95, 0.87", (60_000, 32)),
)
SIZES = {"quick": (1500, 20), "default": (3000, 32)}


def run(bench: Bench) -> None:
    read_digits(bench.path)  # A wrong file is refused before any fit.
    for setting in SETTINGS[:1] if bench.size == "quick" else SETTINGS:
        rows = [_row(bench, setting, *wanted) for wanted in wanted_models(bench, setting.kind).items()]
        digits = "" if bench.path or setting.kind == "pendulum" else " of scikit-learn's digits"
        figures = f"MCC of the factors, and between runs: target {setting.target}; paper {setting.paper}"
        bench.table(f"{setting.kind}{digits} ({figures})", rows)


def _row(bench: Bench, setting: Setting, model: str, count: int) -> Figures:
    samples, size = SIZES.get(bench.size, setting.full)
    mnist = None if setting.kind == "pendulum" else bench.path
    case = {"kind": setting.kind, "samples": samples, "size": size, "mnist": mnist, "model": model}
    twice = seeds(count if bench.size == "full" else int(count > 1))
    trials = bench.trials(
        image_trial, [case | {"seed": seed, "again": seed in twice} for seed in seeds(count)]
    )
    if model == "default":
        pictures = np.asarray(trials[0]["pictures"])
        grid = picture_grid("", "", pictures, (size, size, pictures.shape[2] // size**2), trials[0]["rows"])
        with bench.figure(f"climb-{setting.kind}-{bench.size}.png") as draft:
            drawn(grid).save(draft)
    return model_row(model, pd.DataFrame(trials))


def image_trial(
    kind: str, samples: int, size: int, mnist: Path | None, model: str, seed: int, device: str, again: bool
) -> Figures:
    """One model on one simulation."""
    if kind == "pendulum":
        scenes = pendulum(seed, samples, size)
    else:
        scenes = morphomnist(seed, read_digits(mnist), samples, size, colour=kind == "colour-morphomnist")
    return score_scenes(scenes, model, seed, device, again)
