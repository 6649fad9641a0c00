"""One trial of the benchmark on pictures, with a drawing of its counterfactuals."""

from typing import Any

import numpy as np
from scipy.cluster.vq import kmeans2

from crl_core.arrays import Matrix
from crl_core.benchmarks.climb import Truth, score_trial
from crl_core.environments import Environments
from crl_core.fits import Fit, FitOptions
from crl_core.inference.restarts import resampled
from crl_core.methods.climb.counterfactuals import counterfactual
from crl_core.methods.climb.method import restart
from crl_core.metrics import match_latents, mcc
from crl_core.neural.training import Training
from crl_core.simulation.scenes import Scenes

DRAWN = 10


def score_scenes(scenes: Scenes, model: str, seed: int, device: str, again: bool) -> dict[str, Any]:
    """`score_trial`, and the `drawing`. The pictures have no labels, so iVAE is given their clusters.

    The default's factors are fixed before its decoder is trained, so without `again` one round of a refit
    gives their agreement between runs.
    """
    labels, n = np.zeros(len(scenes.noise), dtype=int), len(scenes.nodes)
    data = Environments(scenes.values, labels, labels[:0], image=scenes.image)
    if model == "iVAE":
        _, clusters = kmeans2(scenes.values, n + 1, minit="points", seed=seed)
        labels = np.unique(clusters, return_inverse=True)[1]

    def further(fit: Fit) -> dict[str, Any]:
        latents = fit.encode(scenes.values)
        figures = drawing(scenes, fit, latents)
        if not again:
            sample, training = resampled(data, Training(seed, device, rounds=1), 0)
            second = restart(sample, FitOptions(factors=n, seed=training.seed), training)
            figures["agreement"] = mcc(latents, second.encode(scenes.values))
        return figures

    truth = Truth(data, scenes.factors, scenes.noise, scenes.graph, scenes.counterfactual, labels)
    return score_trial(truth, model, seed, device, again, further if model == "default" else None)


def drawing(scenes: Scenes, fit: Fit, latents: Matrix) -> dict[str, Any]:
    """The paper's Figure 3, with the truth beside it: `pictures` (rows, DRAWN, pixels) and their `rows`.

    Each of the first pictures takes the factor's value in one of the next, as when effectiveness is measured.
    """
    rows = np.arange(DRAWN)
    x, donors = scenes.values[rows], rows + DRAWN
    lines = {"observed": x, "no intervention": fit.decode(latents[rows], x)}
    for factor, node in zip(*match_latents(scenes.factors, latents)[:2], strict=True):
        name, changed = scenes.nodes[factor].name, counterfactual(fit, x, node, latents[donors, node])
        lines[f"do({name}), truth"] = scenes.counterfactual(rows, factor, scenes.factors[donors, factor])
        lines[f"do({name}), model"] = changed
        lines[f"do({name}) and back"] = counterfactual(fit, changed, node, latents[rows, node])
    return {"rows": list(lines), "pictures": np.array(list(lines.values()))}
