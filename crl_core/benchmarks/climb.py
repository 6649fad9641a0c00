"""One trial of the CLIMB benchmarks: fit simulated vectors or images, and compare with their truth."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.cluster.vq import kmeans2

from crl_core.arrays import Index, Mask, Matrix
from crl_core.benchmarks.climb_baselines import BASELINES, fit_baseline
from crl_core.benchmarks.measures import timed
from crl_core.environments import Environments
from crl_core.fits import Fit, FitOptions
from crl_core.inference.restarts import agreement, resampled
from crl_core.methods.climb import method
from crl_core.methods.climb.counterfactuals import (
    TrueCounterfactual,
    counterfactual,
    effectiveness,
    soundness,
)
from crl_core.metrics import match_latents, mcc, shd
from crl_core.neural.training import Training
from crl_core.simulation.mixtures import MixtureDesign, simulate_mixture
from crl_core.simulation.scenes import Scenes

VARIANTS = {
    "default": FitOptions(),
    "published, affine": FitOptions(variant="published"),
    "published, spline": FitOptions(variant="published", flow="spline"),
}
MODELS = (*VARIANTS, *BASELINES)
# The pictures in each row of a drawing.
DRAWN = 10


@dataclass(frozen=True)
class Truth:
    """A simulation. data: all that a fit sees. factors, noise: (rows, n). graph: (n, n), [source, target].

    auxiliary: (rows,), classes numbered from 0, which iVAE alone is given, since it cannot work without.
    """

    data: Environments
    factors: Matrix
    noise: Matrix
    graph: Mask
    counterfactual: TrueCounterfactual
    auxiliary: Index


def vector_trial(design: dict[str, Any], model: str, seed: int, device: str, again: bool) -> dict[str, Any]:
    """One model on one simulation. iVAE is told each row's true mixture component."""
    sim = simulate_mixture(MixtureDesign(**design), seed)
    truth = Truth(sim.data, sim.factors, sim.noise, sim.model.graph, sim.counterfactual, sim.component)
    return score_trial(truth, model, seed, device, again)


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
            second = method.restart(sample, FitOptions(factors=n, seed=training.seed), training)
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


def score_trial(
    truth: Truth,
    name: str,
    seed: int,
    device: str = "cpu",
    again: bool = True,
    extra: Callable[[Fit], dict[str, Any]] | None = None,
) -> dict[str, Any]:
    """The figures of one of MODELS, with its processor time.

    again: also fit a resample from another start, for the agreement between runs.
    extra: gives further figures of the fit.
    """
    data, training = truth.data, Training(seed, device)
    if name == "iVAE":
        data = replace(data, environment=truth.auxiliary, node=np.arange(truth.auxiliary.max()))
    fit, seconds = timed(_fit, name, data, len(truth.graph), training)
    figures = score_fit(truth, fit, seed) | {"seconds": seconds} | (extra(fit) if extra else {})
    if again:
        sample, training = resampled(data, training, 0)
        other = _fit(name, sample, len(truth.graph), training)
        assert fit.network and other.network
        figures["agreement"] = float(agreement(fit, other, data.values).factors.mean())
        figures["agreement_with_style"] = mcc(
            *(each.call("embed", data.values) for each in (fit.network, other.network))
        )
    return figures


def score_fit(truth: Truth, fit: Fit, seed: int) -> dict[str, Any]:
    """MCC of noise and factors, SHD and the three measures, on the latents that match the true factors.

    SHD is that of the network's own graph, which the published model has without calling it.
    """
    assert fit.network
    values = truth.data.values
    latents = fit.encode(values)
    nodes = match_latents(truth.factors, latents)[1]
    return {
        "noise": mcc(truth.noise, fit.network.call("noise", values)),
        "factors": mcc(truth.factors, latents),
        "identified": fit.identified,
        "shd": shd(truth.graph, fit.network.weights["graph"][np.ix_(nodes, nodes)] > 0),
        **soundness(fit, values, seed, nodes)._asdict(),
        "effectiveness": effectiveness(fit, values, truth.factors, truth.counterfactual, seed),
    }


def _fit(name: str, data: Environments, factors: int, training: Training) -> Fit:
    options = replace(VARIANTS.get(name, FitOptions()), factors=factors, seed=training.seed)
    if name in VARIANTS:
        return method.fit(data, options, training)
    return fit_baseline(name, data, options, training)
