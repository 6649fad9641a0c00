"""The record of an evaluation, and its tables and verdict on the predicted means."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from crl_core.combinations import scoring
from crl_core.combinations.forecasts import Forecast
from crl_core.combinations.measured import Measured
from crl_core.combinations.scoring import ADDITIVE, CEILING, OURS, Metrics
from crl_core.preprocessing.assay import own_genes
from crl_core.wording import counted
from crlflow.data.results.model import Model
from crlflow.data.vocabulary import Screen
from crlflow.tasks.evaluate import interactions
from crlflow.tasks.extrapolate.conditions import FEWEST_CELLS, Scorable

# A bootstrap over fewer combinations than this gives intervals that are far too narrow.
FEWEST_FOR_A_VERDICT = 5
EVALUATION_COLUMNS = ["combination", "method", "metric", "value"]


@dataclass(frozen=True)
class Evaluation:
    """A table is empty where the screen cannot fill it. The three that become CSV files keep their columns.

    headline: `validated`, whether any measured combination was scored, and if so the verdict's figures.
    """

    verdict: str
    headline: dict[str, Any]
    warnings: list[str]
    method: str
    table: pd.DataFrame  # evaluation.csv
    interactions: pd.DataFrame  # interactions.csv
    interaction_genes: pd.DataFrame  # interaction_genes.csv
    overview: pd.DataFrame = field(default_factory=pd.DataFrame)  # each method's averages
    singles: pd.DataFrame = field(default_factory=pd.DataFrame)  # generated cells against held-out ones
    points: pd.DataFrame = field(default_factory=pd.DataFrame)  # combination, source, x, y: cells to draw
    sampler: pd.DataFrame = field(default_factory=pd.DataFrame)  # the chains' diagnostics


def unvalidated(scored: Scorable | None, screen: Screen) -> Evaluation:
    size = f" of at least {FEWEST_CELLS} cells" * (not screen.bulk)
    cause = f"this screen has no combination{size} whose singles were measured too"
    if screen.crowded:
        cause = "with many guides a cell, every combination went into the estimates of the singles"
    headers = EVALUATION_COLUMNS, interactions.columns(screen), interactions.GENE_COLUMNS
    tables = (pd.DataFrame(columns=columns) for columns in headers)
    left_out = scored.left_out if scored else []
    return Evaluation(
        f"The predictions are unvalidated: {cause}.", {"validated": False}, left_out, "", *tables
    )


def score_means(
    model: Model,
    screen: Screen,
    scored: Scorable,
    measured: Measured,
    found: Forecast,
    fdr: float,
    rng: np.random.Generator,
) -> Evaluation:
    predictor, measured = model.predictor, replace(measured, targets=own_genes(model.genes, model.singles))
    metrics = scoring.score_forecast(predictor, measured, found)
    rivals = {name: own["l2"] for name, own in metrics.items() if name not in (OURS, CEILING)}
    resamples, count = scoring.resample_targets(measured.members, rng), len(scored.labels)
    overview = pd.DataFrame([_overview(name, metrics, resamples) for name in metrics])
    best = min(rivals, key=lambda name: rivals[name].mean())
    against = scoring.error_ratio(metrics[OURS]["l2"], np.array(list(rivals.values())), resamples)
    headline = _headline(count, overview.set_index("method"), best, against)
    headline["cross_validated"] = predictor.correction is not None
    if best == ADDITIVE:
        # The verdict then gives the same ratio, and its interval also allows for the choice of the baseline.
        overview.loc[overview["method"] == OURS, ["low", "high"]] = against.low, against.high
    if count < FEWEST_FOR_A_VERDICT:
        overview[["low", "high"]] = np.nan
    tested, genes = interactions.tables(model, scored.labels, measured, interactions.columns(screen), fdr)
    return Evaluation(
        verdict=_verdict(headline),
        headline=headline,
        warnings=scored.left_out + [interactions.GUESSED] * (not measured.has_errors),
        method=(
            f"Predictions were scored on {counted(count, 'measured combination')}"
            f"{', by cross-validation,' if headline['cross_validated'] else ''} against {len(rivals)} simple "
            "baselines, by the L2 error of the mean. "
            + "Intervals come from a bootstrap over the targeted genes. " * (count >= FEWEST_FOR_A_VERDICT)
            + interactions.METHOD
        ),
        table=long_table(scored.labels, metrics),
        interactions=tested,
        interaction_genes=genes,
        overview=overview,
    )


def long_table(labels: list[str], metrics: Metrics) -> pd.DataFrame:
    """Rows of evaluation.csv. NaN is dropped."""
    rows = [
        (label, method, metric, float(values[number]))
        for number, label in enumerate(labels)
        for method, own in metrics.items()
        for metric, values in own.items()
    ]
    return pd.DataFrame(rows, columns=EVALUATION_COLUMNS).dropna(ignore_index=True)


def _overview(method: str, metrics: Metrics, resamples: scoring.Resamples) -> dict[str, Any]:
    own, additive = metrics[method], metrics[ADDITIVE]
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
    basis = counted(count, "measured combination") + ", cross-validated" * headline["cross_validated"]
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
