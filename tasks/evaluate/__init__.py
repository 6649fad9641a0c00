"""Stage `evaluate`: score the predictor on this screen's own singles and measured combinations."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from crl_core.combinations.measured import Measured
from crl_core.combinations.scoring import fair_forecast
from crl_core.layout import arm
from crl_core.neural.training import Training
from crlflow.data.cache.store import Draft, Ref
from crlflow.data.results.model import load_model
from crlflow.data.vocabulary import Screen
from crlflow.tasks.contexts import in_context, said_of_each, stacked
from crlflow.tasks.evaluate.scorecard import Evaluation, score_means, unvalidated
from crlflow.tasks.evaluate.single_cells import EXPORTS, CellEvaluation
from crlflow.tasks.extrapolate import Extrapolation
from crlflow.tasks.extrapolate.conditions import SingleCells, sources
from crlflow.tasks.summaries import Summary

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
    fdr: float,
    device: str,
    seed: int,
) -> Evaluation:
    """Without cells of one perturbation each, only means are scored."""
    fitted, screen = extrapolate.load(Extrapolation), ingest.load(Screen)
    found = {context: unvalidated(fitted.combinations.get(context), screen) for context in screen.contexts}
    if fitted.singles and not screen.crowded:
        models = load_model(extrapolate.files).by_context
        for context, source in sources(inputs, ingest, screen, preprocess, factors).items():
            model, singles, scored = models[context], fitted.singles[context], fitted.combinations[context]
            if isinstance(source, SingleCells):
                with_cells = CellEvaluation(model, singles, screen, source, Training(seed, device), fdr)
                found[context] = with_cells.run(scored, found[context], draft.files if cell_eval else None)
            elif isinstance(source, Summary) and scored.labels:
                means, adrift = source.means(scored.labels), source.adrift(scored.labels, scored.members)
                measured, rng = (
                    Measured(scored.members, singles, means, adrift=adrift),
                    np.random.default_rng(seed),
                )
                predicted = fair_forecast(model.predictor, measured, rng)
                found[context] = score_means(model, screen, scored, measured, predicted, fdr, rng)
    evaluation = found.get("") or _joined(found)
    if cell_eval and not (draft.files / EXPORTS[0]).exists():
        return replace(evaluation, warnings=[*evaluation.warnings, NO_EXPORT])
    return evaluation


def _joined(found: dict[str, Evaluation]) -> Evaluation:
    names = ("table", "interactions", "interaction_genes", "overview", "singles", "points", "sampler")
    tables = {
        name: stacked({context: getattr(each, name) for context, each in found.items()}) for name in names
    }
    if len(points := tables["points"]):
        points["combination"] = list(map(arm, points["combination"], points["context"]))
    headlines = {context: each.headline for context, each in found.items()}
    return Evaluation(
        verdict=said_of_each({context: each.verdict for context, each in found.items()}),
        headline={"validated": any(each["validated"] for each in headlines.values()), "contexts": headlines},
        warnings=[line for context, each in found.items() for line in in_context(context, each.warnings)],
        method=said_of_each({context: each.method for context, each in found.items()}),
        **tables,
    )
