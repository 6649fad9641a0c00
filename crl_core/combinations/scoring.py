"""Measured combinations against their predictions, beside the simple baselines that are hard to beat."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import ndtri, stdtrit

from crl_core.arrays import Mask, Matrix, Vector
from crl_core.combinations.addition import add_gene_by_gene
from crl_core.combinations.forecasts import LEVEL, Forecast, forecast
from crl_core.combinations.learning import cross_validate
from crl_core.combinations.means import Means
from crl_core.combinations.measured import Measured
from crl_core.combinations.predictor import Members, Predictor

# Method -> metric -> a value for each combination.
Metrics = dict[str, dict[str, Vector]]

OURS, ADDITIVE, CEILING = "crlflow", "additive", "noise ceiling"
# The best single factor on the sum has been 0.57 to 0.70 on four real screens.
SHRUNKEN = 0.6
RESAMPLES = 2000
CONFIDENCE = 0.95
# A gene with less than this share of the largest variance is constant, and any interval would cover it.
NO_VARIANCE = 1e-9


@dataclass(frozen=True)
class Interval:
    """An estimate with its bootstrap interval at `CONFIDENCE`."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Resamples:
    """weights: (RESAMPLES, combinations). widening: the factor on the interval's logarithmic width."""

    weights: Matrix
    widening: float


def fair_forecast(
    predictor: Predictor, measured: Measured, rng: np.random.Generator, **sampling: Any
) -> Forecast:
    """A `forecast`, with its options for `sampling`, that never saw the combination it is for."""
    found = forecast(replace(predictor, correction=None), measured.members, rng, **sampling)
    if predictor.correction is None:
        return found
    return cross_validate(predictor.singles, measured.members, found, measured.means, rng)


def score_forecast(predictor: Predictor, measured: Measured, found: Forecast) -> Metrics:
    """The forecast, the baselines and, where the noise is known, the ceiling."""
    combinations, singles, means, halves = measured.members, measured.singles, measured.means, measured.halves
    truth, untargeted = means.values - singles.values[0], measured.untargeted()
    changes = {OURS: found.means - singles.values[0], **baselines(singles, combinations)}
    metrics = {name: score_changes(x, truth, changes[ADDITIVE], untargeted) for name, x in changes.items()}
    if (errors := means.errors()) is not None:
        metrics[OURS]["coverage"] = _coverage(found, means, predictor.singles.gene_noise)
        metrics[CEILING] = (
            ceiling_from_halves(*halves, untargeted)
            if halves
            else ceiling_from_errors(errors, truth, untargeted)
        )
    return metrics


def baselines(singles: Means, combinations: Sequence[Members]) -> dict[str, Matrix]:
    """Each baseline's change (combinations, genes). singles: the controls, then the singles as measured."""
    control, rows = singles.values[0], [1 + np.array(members) for members in combinations]
    additive = singles.added(combinations)
    found = {
        ADDITIVE: additive,
        "no change": np.zeros_like(additive),
        "mean of all singles": np.broadcast_to(singles.values[1:].mean(axis=0) - control, additive.shape),
        "mean of its singles": additive / np.array([len(each) for each in rows])[:, None],
        f"{SHRUNKEN} x additive": SHRUNKEN * additive,
    }
    if (variances := singles.variances) is not None:
        found["gene-wise score sum"] = np.array(
            [add_gene_by_gene(singles.values[each] - control, variances[each], variances[0]) for each in rows]
        )
    return found


def correlation(x: Matrix, y: Matrix, used: Mask | bool = True) -> Vector:
    """Pearson's r of each row over the `used` entries; NaN where either is constant."""
    weights = np.broadcast_to(used, x.shape)
    count = np.maximum(weights.sum(axis=1, keepdims=True), 1)
    x, y = ((each - (each * weights).sum(axis=1, keepdims=True) / count) * weights for each in (x, y))
    norms = np.linalg.norm(x, axis=1) * np.linalg.norm(y, axis=1)
    return np.divide((x * y).sum(axis=1), norms, out=np.full(len(x), np.nan), where=norms > 0)


def score_changes(
    predicted: Matrix, measured: Matrix, additive: Matrix, untargeted: Mask
) -> dict[str, Vector]:
    """The metrics of each combination. All inputs are (combinations, genes), as changes from the controls."""
    return {
        "l2": np.linalg.norm(predicted - measured, axis=1),
        "l2_without_targets": np.linalg.norm((predicted - measured) * untargeted, axis=1),
        "correlation": correlation(predicted, measured),
        "correlation_without_targets": correlation(predicted, measured, untargeted),
        "residual_correlation": correlation(predicted - additive, measured - additive),
    }


def _coverage(found: Forecast, means: Means, pooled: Vector) -> Vector:
    """The share of varying genes whose measured mean is in its interval, widened by that mean's own noise."""
    variances = found.errors**2 + means.errors(pooled)
    varying = variances > NO_VARIANCE * variances.max(axis=1, keepdims=True)
    inside = (found.means - means.values) ** 2 <= ndtri((1 + LEVEL) / 2) ** 2 * variances
    return (inside & varying).sum(axis=1) / np.maximum(varying.sum(axis=1), 1)


def ceiling_from_halves(first: Matrix, second: Matrix, untargeted: Mask) -> dict[str, Vector]:
    """What the true means would score against the measured ones, from the changes in two halves of the cells.

    The halves differ by twice the noise of their mean, and their correlation r allows sqrt(2 r / (1 + r)).
    """
    ceiling = {}
    for suffix, used in (("", True), ("_without_targets", untargeted)):
        r = np.maximum(correlation(first, second, used), 0)
        ceiling["l2" + suffix] = np.linalg.norm((first - second) * used, axis=1) / 2
        ceiling["correlation" + suffix] = np.sqrt(2 * r / (1 + r))
    return ceiling


def ceiling_from_errors(errors: Matrix, measured: Matrix, untargeted: Mask) -> dict[str, Vector]:
    """The same for a summary, which has no cells to split, from the sampling variances of its means."""
    ceiling = {}
    for suffix, used in (("", np.ones_like(untargeted)), ("_without_targets", untargeted)):
        noise = (errors * used).sum(axis=1)
        total = measured.var(axis=1, where=used) * used.sum(axis=1)
        ceiling["l2" + suffix] = np.sqrt(noise)
        ceiling["correlation" + suffix] = np.sqrt(np.maximum(1 - noise / (total + 1e-30), 0))
    return ceiling


def resample_targets(combinations: Sequence[Members], rng: np.random.Generator) -> Resamples:
    """Combinations that share a target are not independent, so each target gets an exponential weight, and a
    combination the product of its members'.

    With m targets such weights give (m - 1) / (m + 1) of the variance, and take it as known. The widening
    undoes the first and puts Student's t in place of the normal.
    """
    targets = {member: rng.standard_exponential(RESAMPLES) for member in sorted(set().union(*combinations))}
    weights = np.column_stack([np.prod([targets[m] for m in members], axis=0) for members in combinations])
    m, level = len(targets), (1 + CONFIDENCE) / 2
    return Resamples(weights, float(stdtrit(m - 1, level) / ndtri(level) * np.sqrt((m + 1) / (m - 1))))


def error_ratio(errors: Vector, rivals: Matrix, resamples: Resamples) -> Interval:
    """Mean error over that of the best of `rivals` (rivals, combinations), chosen anew in each resample."""
    value = (errors.mean() + 1e-30) / (rivals.mean(axis=1).min() + 1e-30)
    weights = resamples.weights
    resampled = (weights @ errors + 1e-30) / ((weights @ rivals.T).min(axis=1) + 1e-30)
    ends = np.quantile(resampled, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    low, high = value * (ends / value) ** resamples.widening
    return Interval(float(value), float(low), float(high))
