"""Stage `evaluate` for a condition summary: predicted means against the measured ones."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from crlflow.data.cache.store import Draft, Ref
from crlflow.data.results.model import load_model
from crlflow.data.screen.record import Screen
from crlflow.tasks.combinations.measured import scorable
from crlflow.tasks.combinations.scorecard import Evaluation, fair_forecast, score_means, unvalidated
from crlflow.tasks.effects import cell_counts, read_means
from crlflow.tasks.extrapolate import Extrapolation

NO_EXPORT = "Nothing was exported for cell-eval, which needs single cells."


def run(
    draft: Draft, *, inputs: tuple[Path, ...], ingest: Ref, extrapolate: Ref, cell_eval: bool, seed: int
) -> Evaluation:
    screen, model, rng = ingest.load(Screen), load_model(extrapolate.files), np.random.default_rng(seed)
    measured = scorable(screen, model.singles, cell_counts(screen))
    evaluation = unvalidated(measured)
    if measured.labels:
        singles = extrapolate.load(Extrapolation).measured
        means = read_means(inputs, ingest, screen, measured.labels)
        found = fair_forecast(model, measured, means.values, 0, rng, "cpu")
        evaluation = score_means(model.predictor, measured, singles, means, found, None, rng)
    return replace(evaluation, warnings=evaluation.warnings + [NO_EXPORT] * cell_eval)
