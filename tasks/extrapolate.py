"""Stage `extrapolate`: fit the predictor of combinations, and rank the pairs that were not measured."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from crl_core.arrays import Matrix
from crl_core.combinations.latents import Sampler
from crl_core.combinations.means import Means
from crl_core.layout import CONTROL
from crl_core.neural.training import Training
from crl_core.wording import listed
from crlflow.data.cache.store import Draft, Ref
from crlflow.data.results.model import Model, save_model
from crlflow.data.screen.record import Screen
from crlflow.tasks.combinations.cells import Cells, shuffled_rows
from crlflow.tasks.combinations.fitting import Recipe, train
from crlflow.tasks.combinations.measured import program_codes, scorable, with_learning
from crlflow.tasks.combinations.suggestions import describe, pairs_table, suggest_pairs
from crlflow.tasks.factors import Factors
from crlflow.tasks.ingest import open_matrix
from crlflow.tasks.preprocess import Prepared
from crlflow.tasks.programs import Programs


@dataclass(frozen=True)
class Extrapolation:
    """The model itself is the stage's file, for `crlflow.data.results.model.load_model`. It needs singles."""

    pairs: pd.DataFrame  # combination, score, cosine, reason; best first
    measured: Means  # of the controls, then the singles, on the prediction scale
    offsets: Matrix  # (batches, genes): the batch effects that were taken out of them
    warnings: list[str]
    method: str


def run(
    draft: Draft,
    *,
    inputs: tuple[Path, ...],
    ingest: Ref,
    preprocess: Ref,
    programs: Ref,
    factors: Ref,
    variant: str,
    chosen_scores: str | None,
    learn_from_pairs: bool,
    sampler_steps: int,
    sampler_adjusted: bool,
    device: str,
    seed: int,
) -> Extrapolation:
    screen, prepared, grouped = ingest.load(Screen), preprocess.load(Prepared), programs.load(Programs)
    if not prepared.singles:
        none = np.empty((0, len(screen.genes)))
        return Extrapolation(pairs_table([]), Means(none), none, [], "")
    cells, rng = open_cells(inputs, ingest, screen, prepared, factors), np.random.default_rng(seed)
    published = variant == "published"
    # Exact scores are the simulation's truth, which the stored model must do without.
    chosen = None if chosen_scores == "exact" else chosen_scores
    estimator = chosen or ("gaussian" if published else "mixture")
    recipe = Recipe(program_codes(grouped, prepared.singles), published, estimator, Training(seed, device))
    trained = train(cells, shuffled_rows(prepared, [CONTROL, *prepared.singles], rng), recipe, rng)

    predictor, warnings = trained.predictor, list[str]()
    measured = scorable(screen, prepared.singles, pd.Series(prepared.condition).value_counts().to_dict())
    if learn_from_pairs:
        means = cells.sums(shuffled_rows(prepared, measured.labels, rng)).means(trained.offsets)
        predictor, warnings = with_learning(predictor, measured.members, means.values, rng)
    if trained.refused:
        refused = listed(prepared.singles[single] for single in trained.refused)
        warnings.append(
            f"The {estimator} scores of {refused} do not reproduce those singles, so the predictions use "
            "mixtures for them. Neural scores may need more cells."
        )
    sampler = Sampler(sampler_steps, sampler_adjusted)
    save_model(
        draft.files, Model(screen.genes, prepared.singles, screen.scale, predictor, trained.decoder, sampler)
    )
    pairs = suggest_pairs(predictor, prepared.singles, grouped.names, measured.members)
    return Extrapolation(pairs, trained.measured, trained.offsets, warnings, describe(predictor))


def open_cells(
    inputs: tuple[Path, ...], ingest: Ref, screen: Screen, prepared: Prepared, factors: Ref
) -> Cells:
    """The cells with all their genes."""
    return Cells(
        matrix=open_matrix(ingest, inputs),
        scale=screen.scale,
        size=prepared.size,
        batch=prepared.design.batch,
        own_gene=prepared.own_gene,
        coordinates=factors.matrix("coordinates"),
        noise=factors.load(Factors).noise,
    )
