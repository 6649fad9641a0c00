"""Stage `evaluate`: score the predictor on this screen's own singles and measured combinations."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from crl_core.arrays import Index, Matrix, Vector
from crl_core.combinations.forecasts import Forecast
from crl_core.combinations.means import Means
from crl_core.combinations.scoring import ADDITIVE, baselines
from crl_core.layout import CONTROL
from crl_core.neural.training import Training
from crlflow.data.cache.store import Draft, Ref
from crlflow.data.results.model import load_model
from crlflow.data.screen.record import Screen
from crlflow.tasks.combinations import distributions
from crlflow.tasks.combinations.cells import Cells, shuffled_rows
from crlflow.tasks.combinations.fitting import Recipe
from crlflow.tasks.combinations.generation import export, sampler_table, sampler_warnings
from crlflow.tasks.combinations.measured import Scorable, scorable
from crlflow.tasks.combinations.scorecard import (
    Evaluation,
    fair_forecast,
    long_table,
    score_means,
    unvalidated,
)
from crlflow.tasks.extrapolate import Extrapolation, open_cells
from crlflow.tasks.preprocess import Prepared

NO_EXPORT = "Nothing was exported for cell-eval, which needs measured combinations as counts or log values."


def run(
    draft: Draft,
    *,
    inputs: tuple[Path, ...],
    ingest: Ref,
    preprocess: Ref,
    factors: Ref,
    extrapolate: Ref,
    cell_eval: bool,
    device: str,
    seed: int,
) -> Evaluation:
    screen, prepared = ingest.load(Screen), preprocess.load(Prepared)
    if not prepared.singles:
        return unvalidated(Scorable([], [], []))
    fitted, model = extrapolate.load(Extrapolation), load_model(extrapolate.files)
    predictor, genes, rng = model.predictor, prepared.genes, np.random.default_rng([seed, 1])
    assert predictor.responses is not None and model.decoder is not None
    cells = open_cells(inputs, ingest, screen, prepared, factors)
    groups = shuffled_rows(prepared, [CONTROL, *model.singles], rng)
    selected = cells.selected(preprocess.matrix("values"), prepared)
    space = distributions.make_space(selected, fitted.offsets[:, genes], groups, rng)
    recipe = Recipe(
        predictor.program, predictor.published, predictor.responses.estimator, Training(seed, device)
    )
    with TemporaryDirectory(dir=draft.path) as scratch:
        singles, generated = distributions.check_singles(
            space, model.singles, groups, recipe, model.sampler, rng, Path(scratch)
        )
    labels, latents = list(singles["perturbation"]), generated.latents if generated else []

    measured = scorable(screen, model.singles, pd.Series(prepared.condition).value_counts().to_dict())
    evaluation, exported = unvalidated(measured), False
    if measured.labels:
        rows = dict(zip(measured.labels, shuffled_rows(prepared, measured.labels, rng), strict=True))
        means, halves = _measure(cells, list(rows.values()), fitted.measured.values[0], fitted.offsets)
        found = fair_forecast(model, measured, means.values, distributions.PAIR_CELLS, rng, device)
        by_units = _by_units(prepared, groups, measured, rows)
        evaluation = score_means(predictor, measured, fitted.measured, means, found, halves, rng, by_units)
        additive = baselines(fitted.measured, measured.members)[ADDITIVE][:, genes]
        drawn = list(evaluation.interactions["combination"][: distributions.MOST_DRAWN])
        scores, points = distributions.compare_combinations(
            space, model.decoder.take(genes), _of_genes(found, genes), additive, rows, groups[0], drawn, rng
        )
        evaluation = _with_distances(evaluation, long_table(measured.labels, scores), points)
        labels, latents = measured.labels + labels, found.latents + latents
        if exported := cell_eval and predictor.nonnegative:
            export(draft.files, model, cells, found, rows, groups[0], rng)
    sampler = sampler_table(labels, latents)
    warnings = evaluation.warnings + distributions.singles_warnings(singles) + sampler_warnings(sampler)
    return replace(
        evaluation,
        singles=singles,
        sampler=sampler,
        warnings=warnings + [NO_EXPORT] * (cell_eval and not exported),
        method=(
            f"{evaluation.method} Generated cells were compared with held-out ones by the unbiased squared "
            f"MMD on {space.axes.shape[1]} principal components, beside that between two real samples."
        ).lstrip(),
    )


def _measure(
    cells: Cells, groups: list[Index], control: Vector, offsets: Matrix
) -> tuple[Means, tuple[Matrix, Matrix]]:
    """The combinations' means, and their changes in each half of the cells, in one pass.

    Both halves are taken from the same `control` mean, whose noise cancels in a prediction's error too.
    """
    sums = cells.sums([half for rows in groups for half in np.array_split(rows, 2)])
    halves = sums.means(offsets).values - control
    return sums.joined().means(offsets), (halves[0::2], halves[1::2])


def _by_units(prepared: Prepared, groups: list[Index], measured: Scorable, rows: dict[str, Index]) -> Vector:
    """What guides and wells add to each combination less its singles, in variances of a cell.

    groups: the cells of the controls, then of each single. rows: those of each combination.
    """
    added = np.zeros(len(rows))
    for number, (cells, members) in enumerate(zip(rows.values(), measured.members, strict=True)):
        terms = [(cells, 1), (groups[0], len(members) - 1), *((groups[1 + single], -1) for single in members)]
        weights = np.concatenate([np.full(len(part), sign / len(part)) for part, sign in terms])
        units = prepared.units[np.concatenate([part for part, _ in terms])]
        for unit, rho in zip(units.T, prepared.variation.rho.values(), strict=True):
            added[number] += rho * np.sum(np.bincount(unit + 1, weights)[1:] ** 2)
    return added


def _of_genes(found: Forecast, genes: Index) -> Forecast:
    return replace(found, means=found.means[:, genes], errors=found.errors[:, genes])


def _with_distances(evaluation: Evaluation, distances: pd.DataFrame, points: pd.DataFrame) -> Evaluation:
    averages = distances.pivot_table("value", "method", "metric")[["mmd", "energy"]]
    table = pd.concat([evaluation.table, distances]).sort_values(
        "combination", kind="stable", ignore_index=True
    )
    return replace(
        evaluation, table=table, overview=evaluation.overview.join(averages, on="method"), points=points
    )
