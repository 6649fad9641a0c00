"""Stage `extrapolate` for a condition summary: a predictor of means."""

from pathlib import Path

import numpy as np

from crl_core.combinations.denoising import denoise
from crl_core.combinations.latents import Sampler
from crl_core.combinations.predictor import Predictor
from crlflow.data.cache.store import Draft, Ref
from crlflow.data.results.model import Model, save_model
from crlflow.data.screen.record import Screen
from crlflow.tasks.combinations.measured import program_codes, scorable, with_learning
from crlflow.tasks.combinations.suggestions import describe, suggest_pairs
from crlflow.tasks.effects import cell_counts, read_means, read_singles
from crlflow.tasks.extrapolate import Extrapolation
from crlflow.tasks.programs import Programs


def run(
    draft: Draft,
    *,
    inputs: tuple[Path, ...],
    ingest: Ref,
    programs: Ref,
    variant: str,
    learn_from_pairs: bool,
    seed: int,
) -> Extrapolation:
    screen, grouped, published = ingest.load(Screen), programs.load(Programs), variant == "published"
    means, raw = read_singles(inputs, ingest, screen)
    predictor = Predictor(
        singles=raw if published else denoise(raw),
        program=program_codes(grouped, screen.singles),
        published=published,
        # Controls of zero mean that the rows are effects, which may be negative in a combination.
        nonnegative=bool(screen.scale != "continuous" and means.values.min() >= 0 and means.values[0].any()),
        cell_variances=means.variances if published else None,
    )
    measured, warnings = scorable(screen, screen.singles, cell_counts(screen)), list[str]()
    if learn_from_pairs:
        values = read_means(inputs, ingest, screen, measured.labels).values
        predictor, warnings = with_learning(predictor, measured.members, values, np.random.default_rng(seed))
    save_model(draft.files, Model(screen.genes, screen.singles, screen.scale, predictor, None, Sampler()))
    pairs = suggest_pairs(predictor, screen.singles, grouped.names, measured.members)
    return Extrapolation(pairs, means, np.zeros((1, len(screen.genes))), warnings, describe(predictor))
