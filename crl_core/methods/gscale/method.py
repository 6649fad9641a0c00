"""GSCALE-I behind the interface that methods share: what it accepts, and which algorithm runs."""

from dataclasses import replace
from pkgutil import resolve_name

import numpy as np

from crl_core.arrays import Matrix
from crl_core.environments import Environments
from crl_core.errors import InputError
from crl_core.fits import Fit, FitOptions
from crl_core.inference.stability import Checks, check_edges
from crl_core.methods.gscale import published
from crl_core.methods.gscale.checks import complete, is_curved
from crl_core.methods.gscale.coders import WIDTH
from crl_core.methods.gscale.conclusions import Evidence, conclude, refit
from crl_core.methods.gscale.first_directions import responder_rows, score_rows, starting_rows
from crl_core.methods.gscale.grouping import has_rival, match, pairing_costs
from crl_core.methods.gscale.published import estimate_scores
from crl_core.methods.gscale.reduction import Reduction, find_reduction
from crl_core.methods.gscale.refined import MOST_HIDDEN, Learned, learn
from crl_core.neural.memory import explaining_memory
from crl_core.neural.training import Training
from crl_core.scores.estimators import Estimator, Scores, ScoreSummary, find_estimator
from crl_core.scores.exact import ExactEstimator
from crl_core.scores.training import FEWEST_SAMPLES

# Named, not imported, since the fit of images builds on this one.
IMAGE_METHOD = "crl_core.methods.gscale.images.method:fit"
# With fewer samples of a node for each coordinate, a trained direction tells them apart by chance alone.
SAMPLES_PER_COORDINATE = 10

PAIRED = "The environments were paired by how nearly they differ along one direction."
AMBIGUOUS = (
    "another pairing of the environments fits about as well. Say which environments act on the same "
    "variable, or use more samples"
)
SCARCE = (
    "some variable has too few samples for {0} coordinates, so its latent values may be mostly noise. "
    "Use more samples, or fewer columns"
)
NO_EDGE = (
    "No latent variable was seen to explain more of another than the encoder's own error could. This is not "
    "evidence that the programs are independent: weaker edges need more samples."
)


@explaining_memory()
def fit(data: Environments, options: FitOptions, training: Training, scores: Scores = None) -> Fit:
    """Latent variables and their graph, from vectors or images.

    The default needs no estimator of `scores`; one that is given sets its start. As published it is "ssm".
    """
    assert not isinstance(scores, ScoreSummary)
    _check(data, options)
    found: Fit = (resolve_name(IMAGE_METHOD) if data.image else _of_vectors)(data, options, training, scores)
    return replace(found, why_empty=NO_EDGE) if found.identified and options.variant == "refined" else found


def confirm(latents: Environments, found: Fit, options: FitOptions, scores: Scores = None) -> Checks:
    """Weigh the edges again on other samples of the latents. A nonlinear edge has no sign to keep."""
    checks = check_edges(
        latents, found, lambda again: np.copysign(refit(again, found), found.weights), options.seed
    )
    return replace(checks, method=f"{checks.method} The encoder was held fixed in these refits.")


def _of_vectors(
    data: Environments, options: FitOptions, training: Training, estimator: Estimator | None
) -> Fit:
    if not options.coupled:
        data = replace(data, node=np.arange(len(data.node)) // 2)
    chart = find_reduction(data, None if options.encoder is None else options.encoder == "tanh")
    located = chart.locate(data)
    scarce = np.bincount(data.node, data.counts[1:]).min() < SAMPLES_PER_COORDINATE * len(chart.axes)
    doubts = [SCARCE.format(len(chart.axes))] if scarce else []
    if not options.coupled:
        node = match(costs := pairing_costs(located.project(_telling_axes(located, chart))))
        data, located = replace(data, node=node), replace(located, node=node)
        doubts += [AMBIGUOUS] if has_rival(costs, node) else []
    run = _published if options.variant == "published" else _refined
    result = run(data, located, chart, options, training, estimator)
    if result.identified and doubts:
        result = result.withheld(doubts[0])
    elif doubts:
        result = replace(
            result, warnings=[*result.warnings, *(f"{doubt[0].upper()}{doubt[1:]}." for doubt in doubts)]
        )
    return result if options.coupled else replace(result, node=data.node, method=f"{PAIRED} {result.method}")


def _check(data: Environments, options: FitOptions) -> None:
    if not data.nodes:
        raise InputError("GSCALE-I needs interventions, best two on each variable, and there is none.")
    if options.encoder == "tanh" and data.noise is not None:
        raise InputError(
            "The tanh encoder is for continuous values from -1 to 1. Leave `encoder` out of [gscale]."
        )
    if (fewest := data.counts[data.present].min()) < FEWEST_SAMPLES:
        raise InputError(
            f"An environment has only {fewest} samples, and GSCALE-I needs {FEWEST_SAMPLES} in each. "
            "Leave it out, or join it to another."
        )
    if not data.counts[0] and (not options.coupled or np.bincount(data.node).min() < 2):
        raise InputError(
            "Without observational samples, GSCALE-I needs two interventions on each variable, and must be "
            "told which they are. Add observational samples as environment 0."
        )


def _refined(
    data: Environments,
    located: Environments,
    chart: Reduction,
    options: FitOptions,
    training: Training,
    estimator: Estimator | None,
) -> Fit:
    if estimator is not None:
        rows = score_rows(located, estimate_scores(data, located, chart, estimator, training).changes)
    elif located.noise is not None and data.counts[0]:
        rows = responder_rows(located, options)
    else:
        rows = starting_rows(located.project(leading := _telling_axes(located, chart))) @ leading
    noisy = data.noise is not None
    learned = learn(chart, located, rows, options.encoder, noisy, training)
    latents = learned.coder.finished(located)
    return conclude(
        latents, learned.coder.frozen(), options, Evidence(_method(learned), learned.complete, noisy)
    )


def _telling_axes(located: Environments, chart: Reduction) -> Matrix:
    """All coordinates or, on a curved surface, the leading n.

    The others hold its curvature. A latent's square is among them, and would be taken for the latent.
    """
    rank = len(chart.axes)
    return np.eye(located.nodes if is_curved(located, chart) else rank, rank)


def _method(learned: Learned) -> str:
    coder = learned.coder
    if coder.width or len(coder.finish.bends):
        encoder = "a neural encoder, the best of several starts on held-out samples"
    else:
        encoder = "one tanh layer" if coder.squashed else "a linear encoder"
    return (
        f"Latent variables were estimated after GSCALE-I (Varici et al.) with {encoder}, trained through "
        f"structured density ratios{' and finished by maximum likelihood' * learned.finished}."
    )


def _published(
    data: Environments,
    located: Environments,
    chart: Reduction,
    options: FitOptions,
    training: Training,
    estimator: Estimator | None,
) -> Fit:
    n, (rank, columns) = data.nodes, chart.axes.shape
    scores = estimate_scores(data, located, chart, estimator or find_estimator("ssm"), training)
    single = options.encoder == "tanh" or (chart.squashed and rank < columns)
    hidden = 0 if is_curved(located, chart) else rank - n if single else min(rank - n, MOST_HIDDEN)
    coder = published.estimate_encoder(chart, scores, hidden, 0 if single else WIDTH, training)
    exact, noisy = isinstance(estimator, ExactEstimator), data.noise is not None
    latents = coder.finished(located)
    return published.conclude(coder, scores, latents, options, complete(latents, located), exact, noisy)
