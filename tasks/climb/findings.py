"""What the report says of a CLIMB fit: whose factors they are, and how far other fits agree."""

from dataclasses import replace

import numpy as np
import pandas as pd

from crl_core.arrays import Matrix, Vector
from crl_core.environments import Environments
from crl_core.fits import Fit
from crl_core.layout import CONTROL
from crl_core.methods.climb.agreement import Agreement
from crl_core.methods.climb.images.first_factors import FEWEST
from crl_core.wording import listed
from crlflow.tasks.climb.figure import draw_counterfactuals
from crlflow.tasks.climb.model import ClimbModel
from crlflow.tasks.effects import CHECK_COLUMNS
from crlflow.tasks.figures import Exhibit
from crlflow.tasks.programs import MEMBER_TYPES, Programs

# Two fits of a factor that correlate less than this share under two thirds of its variance.
AGREED = 0.8
# A perturbation belongs to a factor if it moves that factor's noise by this many standard deviations.
LEAST_SHIFT = 0.25
# The report draws interventions of this many standard deviations, on this many factors at most.
DRAWN_VALUE, DRAWN_FACTORS = 1.5, 8
# A bootstrap resample holds 1 - 1/e of the rows, and by chance a little less.
RESAMPLED_SHARE = 0.6
NOT_IDENTIFIED = (
    "The graph is not identified, so an intervention on one factor is not passed on to the others. The "
    "result shows what the model draws, and is no causal claim."
)


def shifts(noise: Matrix, condition: np.ndarray, active: list[str]) -> pd.DataFrame:
    """Each active perturbation's mean noise, in standard deviations of the controls. (active, factors)."""
    controls = noise[condition == CONTROL]
    standard = (noise - controls.mean(axis=0)) / np.maximum(controls.std(axis=0), np.finfo(np.float32).tiny)
    return pd.DataFrame(standard).groupby(condition).mean().loc[active]


def grouping(names: list[str], shifted: pd.DataFrame, agreed: list[Agreement]) -> Programs:
    """The factors as programs. A perturbation is a member of the one whose noise it moves most."""
    node = np.abs(shifted.to_numpy()).argmax(axis=1)
    shift, stability = shifted.to_numpy()[np.arange(len(node)), node], _least(agreed, "factors")
    table = {
        "perturbation": shifted.index,
        "program": np.array(names)[node],
        "sign": np.sign(shift),
        "strength": np.abs(shift),
        "stability": stability[node],
    }
    members = pd.DataFrame(table).iloc[np.lexsort((-np.abs(shift), node))].astype(MEMBER_TYPES)
    faint = members["strength"] < LEAST_SHIFT
    detail = "It has an effect, which the causal factors do not describe. More of them (--programs) might."
    checks = [(name, "moves no factor", detail) for name in members["perturbation"][faint]]
    shaky = [name for name, value in zip(names, stability, strict=True) if value < AGREED]
    return Programs(
        names=names,
        members=members[~faint].reset_index(drop=True),
        stability=dict(zip(names, stability.tolist(), strict=True)),
        checks=pd.DataFrame(checks, columns=CHECK_COLUMNS, dtype=str),
        warnings=[f"Fits from other starts do not find these factors again: {listed(shaky)}."] * bool(shaky),
        method=(
            "The programs are CLIMB's factors. Their stability is the least absolute correlation with "
            f"{len(agreed)} further fits, each from another start on a resample."
        ),
    )


def support(agreed: list[Agreement]) -> Matrix:
    """The share of refits that find both factors of each edge again, and call it. (n, n)."""
    found = [again.factors >= AGREED for again in agreed]
    return np.mean([a.edges & np.outer(both, both) for a, both in zip(agreed, found, strict=True)], axis=0)


def confirmed(fit: Fit, found: Programs) -> Fit:
    """The fit, without its claim to the factors that the refits do not find again."""
    shaky = [name for name in found.names if found.stability[name] < AGREED]
    if not shaky or fit.recovery == "none":
        return fit
    cause = f"fits from other starts do not find {listed(shaky)} again"
    if fit.recovery == "noise" or not (fit.edges & (fit.support == 1)).any():
        return fit.withheld(cause)
    guarantee = f"Some factors are not identified: {cause}. What follows is about the others. {fit.guarantee}"
    return replace(fit, recovery="none", guarantee=guarantee)


def along_called_edges(fit: Fit) -> Fit:
    """The fit with a network that passes an intervention along no edge but those that every refit calls."""
    assert fit.network is not None
    graph = (fit.edges & (fit.support == 1)).astype(np.float32)
    return replace(fit, network=replace(fit.network, weights=fit.network.weights | {"graph": graph}))


def cautions(fit: Fit, found: Programs) -> list[str]:
    """What a user of counterfactuals must know."""
    names = found.names
    lost = [f"{names[i]} -> {names[j]}" for i, j in np.argwhere(fit.edges & (fit.support < 1))]
    passed = (
        f"Interventions are not passed along the edges that other fits did not call again: {listed(lost)}."
    )
    return [*[NOT_IDENTIFIED] * (not fit.identified), *[passed] * bool(lost), *found.warnings, *fit.warnings]


def resampling_warnings(data: Environments) -> list[str]:
    """Pictures may be enough for reading factors off them, while a resample of them is not."""
    enough = round(FEWEST / RESAMPLED_SHARE, -2)
    warning = (
        f"With under {enough:.0f} pictures a resample has too few for the default fit, so the refits may "
        "disagree with a sound result, and its edges be lost. Give more pictures."
    )
    return [warning] * bool(data.image and FEWEST <= len(data.values) < enough)


def exhibits(
    model: ClimbModel, fit: Fit, data: Environments, noise: Matrix, labels: list[str], agreed: list[Agreement]
) -> list[Exhibit]:
    """`fit` has the whole graph, with which its mixture was fitted."""
    shown = [
        _agreement(model.names, agreed),
        _components(model.names, fit, data, noise, labels),
        _soundness(model),
    ]
    if model.image:
        interventions = [{name: DRAWN_VALUE} for name in model.names[:DRAWN_FACTORS]]
        shown.append(draw_counterfactuals(model, data.values, interventions))
    return shown


def _least(agreed: list[Agreement], part: str) -> Vector:
    return np.min([getattr(again, part) for again in agreed], axis=0)


def _agreement(names: list[str], agreed: list[Agreement]) -> Exhibit:
    table = pd.DataFrame({"factor": names})
    for number, again in enumerate(agreed, start=1):
        table[f"factor, refit {number}"], table[f"noise, refit {number}"] = again.factors, again.noise
    caption = (
        "The model was fitted again from other starts, each time on a resample. These are the absolute "
        f"correlations with the best-matching factor, and noise, of each refit. Below {AGREED}, do not "
        "build on a factor. Agreement shows that a fit is reproducible, not that it is true."
    )
    return Exhibit("Agreement between fits", caption, table)


def _soundness(model: ClimbModel) -> Exhibit:
    errors = {"composition": model.composition, "reversibility": model.reversibility}
    caption = (
        "The distance from the observed sample after holding a factor at its own value (composition), and "
        "after a change and its undoing (reversibility), as a share of the samples' spread. 0 is best, and "
        "measurement noise counts as error. Neither shows that an intervention has its true effect."
    )
    return Exhibit("Errors of counterfactuals", caption, pd.DataFrame([errors]))


def _components(names: list[str], fit: Fit, data: Environments, noise: Matrix, labels: list[str]) -> Exhibit:
    assert fit.network is not None
    chances = fit.network.call("responsibilities", data.values)
    caption = "The prior of the noise is a mixture. Beside each component is its mean noise for each factor."
    if len(labels) > 1:
        weights = (data.environment[:, None] == np.arange(len(labels))).astype(float)
        recognised = (chances.argmax(axis=1) == data.environment) @ weights / data.counts
        table = pd.DataFrame({"component": labels, "samples": data.counts, "recognised": recognised})
        caption += " Each label names one. Recognised is the share of its fitted samples that fall in it."
    else:
        weights = chances
        table = pd.DataFrame({"component": np.arange(chances.shape[1]) + 1, "share": chances.mean(axis=0)})
    table[names] = weights.T @ noise / np.maximum(weights.sum(axis=0), np.finfo(float).eps)[:, None]
    return Exhibit("Mixture components", caption, table)
