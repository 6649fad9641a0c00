"""Stage `extrapolate`: fit the predictor of combinations, and rank the pairs that were not measured."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from crl_core.arrays import Index, Mask
from crl_core.combinations.denoising import Singles, denoise
from crl_core.combinations.fitting import Recipe, fit_predictor
from crl_core.combinations.forecasts import forecast
from crl_core.combinations.latents import Sampler
from crl_core.combinations.learning import FEWEST_COMBINATIONS, learn
from crl_core.combinations.means import Means
from crl_core.combinations.predictor import CLOSED_FORM, Members, Predictor, spell
from crl_core.combinations.ranking import rank_pairs, reasons
from crl_core.combinations.sharing import Routes
from crl_core.graphs import closure
from crl_core.layout import CONTROL, arm
from crl_core.network.lifting import MEANS
from crl_core.neural.training import Training
from crl_core.wording import listed
from crlflow.data.cache.store import Draft, Ref
from crlflow.data.results.model import Model, save_model
from crlflow.data.vocabulary import Screen
from crlflow.tasks.contexts import in_context, said_of_each, stacked
from crlflow.tasks.effects import Effects
from crlflow.tasks.extrapolate.conditions import (
    Scorable,
    SingleCells,
    condition_sums,
    scorable,
    shuffled_rows,
    sources,
)
from crlflow.tasks.graph import Graph
from crlflow.tasks.network import GeneNetwork
from crlflow.tasks.parallel import fan_out
from crlflow.tasks.programs import Programs

MOST_PAIRS = 10_000
PAIR_TYPES = {
    "combination": str,
    "score": float,
    "cosine": float,
    "reason": str,
    "interaction": float,
    "in_panel": bool,
}


@dataclass(frozen=True)
class Extrapolation:
    """The model itself is the stage's file, for `crlflow.data.results.model.load_model`. It needs singles."""

    pairs: pd.DataFrame  # best first, with a score of 1
    singles: dict[str, Means]  # in each context the controls, then the singles, on the prediction scale
    combinations: dict[str, Scorable]
    warnings: list[str]
    method: str


def run(
    draft: Draft,
    *,
    inputs: tuple[Path, ...],
    ingest: Ref,
    preprocess: Ref | None,
    effects: Ref,
    programs: Ref,
    factors: Ref | None,
    network: Ref,
    graph: Ref,
    variant: str,
    chosen_scores: str | None,
    learn_from_pairs: bool,
    pair_budget: int,
    sampler_steps: int,
    sampler_adjusted: bool,
    device: str,
    seed: int,
) -> Extrapolation:
    """Each context gets a predictor. Without cells of one perturbation each, it predicts means alone."""
    screen, grouped, rng = ingest.load(Screen), programs.load(Programs), np.random.default_rng(seed)
    if not screen.singles:
        return Extrapolation(pd.DataFrame(columns=list(PAIR_TYPES)), {}, {}, [], "")
    published = variant == "published"
    # Exact scores are the simulation's truth, which the stored model must do without.
    chosen = None if chosen_scores == "exact" else chosen_scores
    estimator = chosen or ("gaussian" if published else "mixture")
    models, measured, scored, pairs, warnings = [], {}, {}, {}, []
    for context, source in sources(inputs, ingest, screen, preprocess, factors).items():
        names, cautions = source.singles, list[str]()
        program = grouped.grouping.labels([arm(name, context) for name in names])
        recipe = Recipe(program, published, estimator, Training(seed, device))
        scored[context] = combinations = scorable(screen, names, source.cell_counts)
        if isinstance(source, SingleCells):
            groups = shuffled_rows(source.prepared, [CONTROL, *names], rng)
            singles = condition_sums(source.cells, groups).means()
            predictor, decoder, refused = fit_predictor(source.cells, groups, singles, recipe, rng, fan_out)
        else:
            singles = source.measured
            predictor, decoder, refused = _of_summary(screen, singles, source.raw, recipe), None, []
        predictor = replace(predictor, routes=_routes(network, graph, grouped, context, names, program))
        if learn_from_pairs and len(combinations.members) < FEWEST_COMBINATIONS:
            cautions.append(
                f"--learn-from-pairs needs {FEWEST_COMBINATIONS} measured combinations with their singles, "
                f"and this screen has {len(combinations.members)}. The predictions use the singles alone."
            )
        elif learn_from_pairs:
            if isinstance(source, SingleCells):
                rows = shuffled_rows(source.prepared, combinations.labels, rng)
                means = condition_sums(source.cells, rows).means(singles.offsets)
            else:
                means = source.means(combinations.labels)
            predicted = forecast(predictor, combinations.members, rng)
            correction = learn(predictor.singles, combinations.members, predicted, means)
            predictor = replace(predictor, correction=correction)
        if refused:
            cautions.append(
                f"The {estimator} scores of {listed(names[single] for single in refused)} do not reproduce "
                "those singles, so the predictions use mixtures for them. Neural scores may need more cells."
            )
        sampler = Sampler(sampler_steps, sampler_adjusted)
        models.append(Model(screen.genes, names, screen.scale, predictor, decoder, sampler, context))
        measured[context] = singles
        active = effects.load(Effects).tests.among([arm(name, context) for name in names]).active
        pairs[context] = _pairs(predictor, names, grouped.names, combinations.members, pair_budget, active)
        warnings += in_context(context, cautions)
    save_model(draft.files, replace(models[0], others=models[1:]))
    method = said_of_each(
        {model.context: _describe(model.predictor, len(pairs[model.context]) > 0) for model in models}
    )
    return Extrapolation(stacked(pairs), measured, scored, warnings, method)


def _of_summary(screen: Screen, means: Means, raw: Singles, recipe: Recipe) -> Predictor:
    return Predictor(
        singles=raw if recipe.published else denoise(raw),
        program=recipe.program,
        published=recipe.published,
        # Controls of zero mean that the rows are effects, which may be negative in a combination.
        nonnegative=bool(screen.scale != "continuous" and means.values.min() >= 0 and means.values[0].any()),
        cell_variances=means.variances if recipe.published else None,
    )


def _routes(
    network: Ref, graph: Ref, grouped: Programs, context: str, singles: list[str], program: Index
) -> Routes:
    names, pushes = network.load(GeneNetwork).pushes[context]
    rows, edges = pd.Index(names).get_indexer(singles), graph.load(Graph).edges
    edges = edges[(edges["evidence"] != MEANS) & (edges.get("context", "") == context)]
    # A method that finds its own latents has edges between those, and not between the programs.
    ends = np.array([pd.Index(grouped.names).get_indexer(edges[end]) for end in ("source", "target")])
    ends, upstream = ends[:, (ends >= 0).all(axis=0)], np.zeros((len(grouped.names),) * 2, bool)
    upstream[*ends] = True
    joined = np.ix_(*[np.unique(ends)] * 2)
    upstream[joined] = closure(upstream[joined])
    return Routes.of(pushes[rows][:, rows], program, upstream)


def _pairs(
    predictor: Predictor,
    singles: Sequence[str],
    programs: Sequence[str],
    measured: Sequence[Members],
    budget: int,
    active: Mask,
) -> pd.DataFrame:
    ranking = rank_pairs(predictor, measured, MOST_PAIRS, budget)
    columns = {
        "combination": [spell(pair, singles) for pair in ranking.pairs],
        "score": ranking.score / (ranking.score.max(initial=0) or 1.0),
        "cosine": ranking.cosine,
        "reason": list(reasons(ranking, predictor, singles, programs)),
        "interaction": ranking.interaction,
        "in_panel": (np.arange(len(ranking.pairs)) < budget) & active[ranking.pairs].any(axis=1),
    }
    return pd.DataFrame(columns).astype(PAIR_TYPES)


def _describe(predictor: Predictor, ranked: bool) -> str:
    """How combinations were predicted, for a paper's methods."""
    responses, is_routed = predictor.responses, bool(predictor.routes and predictor.routes.pushes.nnz)
    if predictor.published and responses is None:
        rule = (
            "Gaussian scores gene by gene" if predictor.cell_variances is not None else "the singles' changes"
        )
        text = f"Combinations were predicted by adding {rule} (Varici et al.). "
    elif predictor.published:
        text = "Combinations were predicted by adding the singles' score differences (Varici et al.). "
    else:
        text = (
            "The singles' mean changes were denoised by empirical Bayes. For a combination they were added, "
            f"{'less what one does through the other in the network, ' * is_routed}and saturated where they "
            "move the same genes, by at most half of the squared error that denoising had removed. "
        )
        if responses is not None:
            text += (
                "Score addition (Varici et al.) replaced that rule in proportion to how far the "
                "singles move different programs along the controls' own variation. "
            )
    if responses is not None:
        source, neural = f"the {responses.estimator} estimator", sum(map(bool, responses.networks))
        if responses.estimator not in CLOSED_FORM and neural < len(responses.networks):
            source += f" for {neural} of the {len(responses.networks)} singles, and otherwise from mixtures,"
        text += f"Scores came from {source} in {responses.shift.shape[1]} dimensions. "
    text += (
        "Unmeasured pairs were ranked by their expected departure from the sum of their singles. " * ranked
    )
    if predictor.correction is None:
        return text + "The predictions were made from the singles alone."
    learned = len(predictor.correction.members)
    return text + (
        f"A gain, a saturation, a kernel ridge regression and the intervals' width were fitted to {learned} "
        "measured combinations."
    )
