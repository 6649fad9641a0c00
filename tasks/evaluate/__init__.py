"""Stage `evaluate`: score the predictor on this screen's own singles and measured combinations."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from crl_core.combinations.scoring import Measured, fair_forecast
from crl_core.neural.training import Training
from crlflow.data.cache.store import Draft, Ref
from crlflow.data.results.model import load_model
from crlflow.data.vocabulary import Screen
from crlflow.tasks.effects import read_means
from crlflow.tasks.evaluate.scorecard import Evaluation, score_means, unvalidated
from crlflow.tasks.evaluate.single_cells import EXPORTS, CellEvaluation
from crlflow.tasks.extrapolate import Extrapolation
from crlflow.tasks.extrapolate.conditions import open_cells
from crlflow.tasks.preprocess import Prepared

NO_EXPORT = (
    "Nothing was exported for cell-eval, which needs single cells of measured combinations, as counts or log "
    "values."
)


def run(
    draft: Draft,
    *,
    inputs: tuple[Path, ...],
    ingest: Ref,
    preprocess: Ref | None,
    factors: Ref | None,
    extrapolate: Ref,
    cell_eval: bool,
    device: str,
    seed: int,
) -> Evaluation:
    """A condition summary has no `preprocess` and no `factors`, and only its means are scored."""
    fitted = extrapolate.load(Extrapolation)
    singles, scored = fitted.singles, fitted.combinations
    evaluation = unvalidated(scored)
    if singles and preprocess and factors:
        model, prepared = load_model(extrapolate.files), preprocess.load(Prepared)
        cells, training = open_cells(inputs, ingest, prepared, factors), Training(seed, device)
        with_cells = CellEvaluation(model, singles, cells, preprocess.matrix("values"), prepared, training)
        evaluation = with_cells.run(scored, draft.path, draft.files if cell_eval else None)
    elif singles and scored.labels:
        predictor, rng = load_model(extrapolate.files).predictor, np.random.default_rng(seed)
        means = read_means(inputs, ingest, ingest.load(Screen), scored.labels)
        measured = Measured(scored.members, singles, means)
        evaluation = score_means(predictor, scored, measured, fair_forecast(predictor, measured, rng), rng)
    if cell_eval and not (draft.files / EXPORTS[0]).exists():
        return replace(evaluation, warnings=[*evaluation.warnings, NO_EXPORT])
    return evaluation
