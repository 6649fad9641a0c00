"""The paper's Figure 7: how the published algorithm suffers from noise in its scores."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure


def draw_sensitivity(
    levels: Sequence[Sequence[Mapping[str, float]]], marks: Mapping[str, float], path: Path
) -> None:
    """levels: each noise level's trials. marks: the signal-to-noise ratio that each estimator reaches."""
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    snr = [np.mean([trial["snr"] for trial in level]) for level in levels]
    panels = {"norm": "Normalised latent error", "shd": "SHD"}
    for axes, (key, label) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        values = np.array([[trial[key] for trial in level] for level in levels])
        errors = values.std(axis=1, ddof=1) / np.sqrt(values.shape[1])
        axes.errorbar(snr, values.mean(axis=1), errors, color="black", marker="o", label="exact, with noise")
        for colour, (name, reached) in enumerate(marks.items()):
            axes.axvline(reached, color=f"C{colour}", linestyle="--", label=name)
        axes.set(xlabel="SNR of the score differences (dB)", ylabel=label, ylim=0)
    figure.axes[0].legend(frameon=False)
    figure.savefig(path, dpi=130)
