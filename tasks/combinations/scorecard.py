"""The record of an evaluation, and the part of it that needs only means."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from crl_core.arrays import Mask, Matrix, Vector
from crl_core.combinations import scoring
from crl_core.combinations.forecasts import LEVEL, Forecast, forecast
from crl_core.combinations.interactions import find_interactions
from crl_core.combinations.learning import cross_validate
from crl_core.combinations.means import Means
from crl_core.combinations.predictor import Predictor
from crl_core.combinations.scoring import ADDITIVE
from crlflow.data.results.model import Model
from crlflow.tasks.combinations.measured import FEWEST_CELLS, Scorable

OURS, CEILING = "crlflow", "noise ceiling"
# A bootstrap over fewer combinations than this gives intervals that are far too narrow.
FEWEST_FOR_A_VERDICT = 5
COLUMNS = {
    "table": ["combination", "method", "metric", "value"],
    "overview": ["method", "error_ratio", "low", "high", "correlation"],
    "interactions": ["combination", "n_cells", "departure", "noise", "scale", "kind"],
    "singles": ["perturbation", "n_cells", "mmd_generated", "mmd_floor", "mmd_control"],
    "points": ["combination", "source", "x", "y"],
    "sampler": ["combination", "acceptance", "r_hat", "ess", "repaired"],
}


def _empty(name: str) -> pd.DataFrame:
    return pd.DataFrame(columns=COLUMNS[name])


@dataclass(frozen=True)
class Evaluation:
    """The tables have at least their `COLUMNS`, and are empty where the screen cannot fill them."""

    verdict: str
    validated: bool  # whether any measured combination was scored
    beats_baseline: bool  # whether the whole interval lies below the best baseline's error
    headline: dict[str, Any]
    warnings: list[str]
    method: str
    table: pd.DataFrame = field(default_factory=partial(_empty, "table"))
    overview: pd.DataFrame = field(default_factory=partial(_empty, "overview"))
    interactions: pd.DataFrame = field(default_factory=partial(_empty, "interactions"))
    singles: pd.DataFrame = field(default_factory=partial(_empty, "singles"))
    points: pd.DataFrame = field(default_factory=partial(_empty, "points"))
    sampler: pd.DataFrame = field(default_factory=partial(_empty, "sampler"))


def unvalidated(measured: Scorable) -> Evaluation:
    verdict = (
        f"The predictions are unvalidated: this screen has no combination of at least {FEWEST_CELLS} cells "
        "whose singles were measured too."
    )
    return Evaluation(verdict, False, False, {"validated": False}, measured.left_out, "")


def fair_forecast(
    model: Model, measured: Scorable, means: Matrix, cells: int, rng: np.random.Generator, device: str
) -> Forecast:
    """Predictions that never saw the combination they are for. means: as measured, (combinations, genes)."""
    predictor = replace(model.predictor, correction=None)
    found = forecast(predictor, measured.members, rng, cells, model.sampler, device)
    if model.predictor.correction is None:
        return found
    changes = found.means - predictor.singles.control
    corrections = cross_validate(predictor.singles, measured.members, changes, means - found.means, rng)
    return replace(found, means=np.maximum(found.means + corrections, found.floor))


def score_means(
    predictor: Predictor,
    measured: Scorable,
    singles: Means,
    means: Means,
    found: Forecast,
    halves: tuple[Matrix, Matrix] | None,
    rng: np.random.Generator,
    by_units: Vector | None = None,
) -> Evaluation:
    """singles: the controls and singles. means: the combinations. halves: their changes in half the cells."""
    truth, untargeted = means.values - singles.values[0], np.ones(means.values.shape, bool)
    for row, members in zip(untargeted, measured.members, strict=True):
        genes = predictor.singles.own_gene[list(members)]
        row[genes[genes >= 0]] = False
    rivals = scoring.baselines(singles, measured.members)
    changes = {OURS: found.means - singles.values[0], **rivals}
    scores = {
        name: scoring.score_changes(x, truth, rivals[ADDITIVE], untargeted) for name, x in changes.items()
    }
    if (errors := means.errors()) is not None:
        scores[OURS]["coverage"] = _coverage(found, means, predictor.singles.gene_noise)
        scores[CEILING] = _ceiling(errors, truth, halves, untargeted)
    resamples = scoring.resample_targets(measured.members, rng)
    overview = pd.DataFrame([_overview(name, scores, resamples) for name in scores])
    best = min(rivals, key=lambda name: scores[name]["l2"].mean())
    against = scoring.error_ratio(scores[OURS]["l2"], np.array([scores[n]["l2"] for n in rivals]), resamples)
    headline = _headline(len(truth), overview.set_index("method"), best, against)
    headline["cross_validated"] = predictor.correction is not None
    if len(truth) < FEWEST_FOR_A_VERDICT:
        overview[["low", "high"]] = np.nan
    return Evaluation(
        verdict=_verdict(headline),
        validated=True,
        beats_baseline=headline["beats_baseline"],
        headline=headline,
        warnings=measured.left_out,
        method=(
            f"Predictions were scored on {len(truth)} measured combinations"
            f"{', by cross-validation,' if headline['cross_validated'] else ''} against {len(rivals)} simple "
            "baselines, by the L2 error of the mean. Intervals come from a bootstrap over the targeted genes."
        ),
        table=long_table(measured.labels, scores),
        overview=overview,
        interactions=_interactions(predictor, measured, singles, means, by_units),
    )


def long_table(labels: list[str], scores: dict[str, dict[str, Vector]]) -> pd.DataFrame:
    """Rows of evaluation.csv from method -> metric -> a value for each label. NaN is dropped."""
    rows = [
        (label, method, metric, float(values[number]))
        for number, label in enumerate(labels)
        for method, metrics in scores.items()
        for metric, values in metrics.items()
    ]
    return pd.DataFrame(rows, columns=COLUMNS["table"]).dropna(ignore_index=True)


def _coverage(found: Forecast, means: Means, pooled: Vector) -> Vector:
    """How often the intervals hold the measured means, once widened by those means' own noise."""
    assert means.variances is not None and means.cells is not None
    # A rare gene that happens to be zero in all of a combination's cells is as noisy as it is elsewhere.
    noise = np.where(means.variances > 0, means.variances, pooled) / means.cells[:, None]
    return scoring.coverage(found.means - means.values, found.errors**2 + noise, LEVEL)


def _ceiling(
    errors: Matrix, truth: Matrix, halves: tuple[Matrix, Matrix] | None, untargeted: Mask
) -> dict[str, Vector]:
    if halves is None:
        return scoring.ceiling_from_errors(errors, truth, untargeted)
    return scoring.ceiling_from_halves(*halves, untargeted)


def _overview(
    method: str, scores: dict[str, dict[str, Vector]], resamples: scoring.Resamples
) -> dict[str, Any]:
    own, additive = scores[method], scores[ADDITIVE]
    ratio = scoring.error_ratio(own["l2"], additive["l2"][None], resamples)
    return {
        "method": method,
        "error_ratio": ratio.value,
        "low": ratio.low,
        "high": ratio.high,
        "without_targets": own["l2_without_targets"].mean() / (additive["l2_without_targets"].mean() + 1e-30),
        **{
            name: pd.Series(own.get(name), dtype=float).mean()
            for name in ("correlation", "residual_correlation")
        },
    }


def _headline(count: int, overview: pd.DataFrame, best: str, against: scoring.Interval) -> dict[str, Any]:
    ratios, enough = overview["error_ratio"], count >= FEWEST_FOR_A_VERDICT
    return {
        "validated": True,
        "combinations": count,
        "error_ratio": float(ratios[OURS]),
        "best_baseline": best,
        "against_best": against.value,
        "interval": [against.low, against.high] if enough else None,
        "noise_ceiling": float(ratios[CEILING] / (ratios[best] + 1e-30)) if CEILING in ratios else None,
        "beats_baseline": enough and against.high < 1,
    }


def _verdict(headline: dict[str, Any]) -> str:
    count, interval, ceiling = headline["combinations"], headline["interval"], headline["noise_ceiling"]
    basis = (
        f"{count} measured combination{'s' * (count > 1)}" + ", cross-validated" * headline["cross_validated"]
    )
    if interval is None:
        outcome, bounds = "are not shown to beat", "too few for an interval"
    else:
        low, high = interval
        outcome = "beat" if high < 1 else "do worse than" if low > 1 else "do not clearly beat"
        bounds = f"{scoring.CONFIDENCE:.0%} interval {low:.2f} to {high:.2f}"
    limit = (
        "The noise ceiling is unknown, since the summary lacks variances or cell counts."
        if ceiling is None
        else f"A perfect prediction would score {ceiling:.2f}, the noise ceiling."
    )
    return (
        f"On this screen ({basis}) the predictions {outcome} the best simple baseline, "
        f'"{headline["best_baseline"]}": their error is {headline["against_best"]:.2f} times its error '
        f"({bounds}). {limit}"
    )


def _interactions(
    predictor: Predictor, measured: Scorable, singles: Means, means: Means, by_units: Vector | None
) -> pd.DataFrame:
    found = find_interactions(predictor, measured.members, singles, means, by_units)
    cells = np.nan if means.cells is None else means.cells
    table = pd.DataFrame({"combination": measured.labels, "n_cells": cells, **vars(found)})
    return table.sort_values("departure", ascending=False, kind="stable", ignore_index=True)
