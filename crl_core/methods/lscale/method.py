"""LSCALE-I behind the shared interface: which algorithm runs, in which coordinates, with what guarantee."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.edges import EdgeKind, Edges
from crl_core.environments import Environments, Moments
from crl_core.errors import InputError
from crl_core.fits import CONTRADICTED, UNFINISHED, Fit, FitOptions, Recovery, state_guarantee
from crl_core.graphs import closure, topological_order, touching
from crl_core.inference.placebo import with_placebo
from crl_core.inference.stability import Checks, check_edges
from crl_core.inference.units import evened, moment_inflation
from crl_core.linalg import residual_row, spanned_axes, unit_variance, whitener
from crl_core.methods.lscale import published
from crl_core.methods.lscale.linear import Estimate, fit_linear, only_shifts, refit_linear
from crl_core.methods.lscale.misfit import contradicted
from crl_core.methods.lscale.nonlinear import fit_nonlinear, stays_linear
from crl_core.neural.training import Training
from crl_core.responders.shifts import as_shifts, explained_by_shifts
from crl_core.scores.estimators import (
    ESTIMATORS,
    LEVEL,
    Scores,
    ScoreSummary,
    find_estimator,
    gaussian_p_value,
    suitable_estimator,
    summarise,
)
from crl_core.scores.gaussian import ESTIMATOR as GAUSSIAN
from crl_core.wording import listed

# Choosing one of these estimators is choosing linear mechanisms.
LINEAR_ESTIMATORS = ("gaussian", "mixture")
# Samples that a node's edges need for each node, and for each direction of the data. At a stated 1% of
# false edges, simulations give 4% with 12 a node, and 12% with 3 a direction.
SAMPLES_PER_NODE, SAMPLES_PER_RANK = 20, 5
# With fewer samples a coordinate, a covariance's least eigenvalue is under a tenth of the true one.
SAMPLES_PER_COORDINATE = 2
# Newton's matrix has d^4 entries, so beyond the nodes only this many directions are kept.
LINEAR_HIDDEN, NONLINEAR_HIDDEN = 25, 3
# Below this many samples a direction, Wald tests on an environment's covariance lose their level.
SAMPLES_PER_DIRECTION = 10
# In whitened units. It lets an intervention hold a variable constant, and is far below sampling error.
VARIANCE_FLOOR = 1e-6

SINGLE_NODE = "the measurements are linear in the latent variables, each intervention changes one of them"
ONLY_SHIFTS = (
    "No change of covariance was detected. Shifts of means identify each latent variable's own noise, but "
    "no edge, so finding none is no evidence that there are none."
)
CONFOUNDED = (
    "A variable that no intervention reaches seems to drive some of the latent variables, which may be mixed "
    "with it. Edges are tested with that variable held fixed, and are only ancestral."
)
MISFIT = (
    "The data depart from the fitted model by more than sampling explains. Feedback, a perturbation that "
    "acts on several programs, two programs for one variable, or a mechanism of another form can do that."
)
UNCONVERGED = "The likelihood had not converged when its steps ran out."
# Why an edge is withheld.
SCARCE = (
    f"a program at one end has under {SAMPLES_PER_NODE} samples for each program, or under "
    f"{SAMPLES_PER_RANK} for each independent column"
)
DOUBTFUL = "another causal order fits about as well and gives other edges, which more samples would settle"


def fit(data: Environments, options: FitOptions, training: Training, scores: Scores = None) -> Fit:
    """Latent variables and their graph. Without a summary of the score differences it estimates them."""
    if not data.nodes or not data.counts[0] or not np.ptp(data.samples(0), axis=0).any():
        raise InputError("Give at least one intervention, and observational samples that are not all alike.")
    if not isinstance(scores, ScoreSummary):
        estimator = scores or find_estimator(suitable_estimator(data))
        name = next(name for name in ESTIMATORS if find_estimator(name) is estimator)
        scores = summarise(name, estimator.estimate(data, training), data)
    found = from_scores(data, scores, options)
    if options.variant == "refined" and found.warnings:
        white = data.project(_changing_rows(data.moments(), data.nodes, LINEAR_HIDDEN))
        found = as_shifts(data, found) if explained_by_shifts(white, options) else found
    return replace(found, warnings=[*_scarcity(data), *found.warnings])


def confirm(data: Environments, found: Fit, options: FitOptions, scores: Scores) -> Checks:
    """Refit on other samples, and without the half of the further directions that changes least."""
    assert isinstance(scores, ScoreSummary)

    def again(data: Environments, scores: ScoreSummary = scores, start: Fit = found) -> Matrix:
        if not start.nonlinear:
            return refit(data, start, options)
        # A nonlinear edge has a size but no sign to keep.
        return np.copysign(from_scores(data, scores, options).proposed, start.weights)

    others = []
    if further := data.values.shape[1] - data.nodes:
        moments = data.moments()
        rows = _changing_rows(moments, data.nodes, min(further, LINEAR_HIDDEN) // 2)
        back = rows @ moments.covariances[0]
        narrow = replace(found, encoder=found.encoder @ back.T, offset=rows @ found.offset)
        others = [
            again(
                data.project(rows), replace(scores, correlations=back @ scores.correlations @ back.T), narrow
            )
        ]
    checks = check_edges(data, found, again, options.seed, others, costly=found.nonlinear)
    if options.variant == "published" or found.nonlinear:
        return checks
    return with_placebo(checks, data, _gaussian, options)


def _gaussian(data: Environments, options: FitOptions) -> Fit:
    return from_scores(data, summarise("gaussian", GAUSSIAN.estimate(data, Training()), data), options)


def _scarcity(data: Environments) -> Iterator[str]:
    """LSCALE-I compares covariances, which few samples in many coordinates do not determine."""
    k, samples = data.values.shape[1], np.r_[data.counts[0], np.bincount(data.node, data.counts[1:])]
    if len(groups := np.array(["control", *data.names()[0]])[samples < SAMPLES_PER_COORDINATE * k]):
        yield (
            f"There are too few samples of {listed(groups)} for a covariance in {k} dimensions, so "
            "the latent variables may be mostly noise. Use more samples, or fewer columns."
        )


def from_scores(data: Environments, scores: ScoreSummary, options: FitOptions) -> Fit:
    """The algorithm itself. With more directions in the data than nodes, the nodes' alone."""
    if not data.nodes or scores.correlations.shape != (len(data.node), *data.values.shape[1:] * 2):
        raise InputError("LSCALE-I needs at least one intervention, and scores estimated from the same data.")
    moments = data.moments()
    correlations = np.array([scores.correlations[data.node == i].mean(axis=0) for i in range(data.nodes)])
    run = _published if options.variant == "published" else _refined
    return run(data, moments, ScoreSummary(scores.estimator, correlations), options)


def refit(data: Environments, start: Fit, options: FitOptions) -> Matrix:
    """The weights (n, n) of a linear fit's edges on other samples, with the encoder estimated again."""
    moments, edges = data.moments(), start.proposed != 0
    if options.variant == "published":
        encoder = _gaussian(data, options).encoder
    else:
        rows = _changing_rows(moments, data.nodes, LINEAR_HIDDEN)
        guess = start.encoder @ moments.covariances[0] @ rows.T
        local, hard = _floored(moments.project(rows)), options.intervention == "hard"
        encoder = refit_linear(local, data.node, guess, edges, hard, start.confounded) @ rows
    signs = np.where(np.diag(encoder @ moments.covariances[0] @ start.encoder.T) < 0, -1, 1)
    encoder = unit_variance(encoder * signs[:, None], moments.covariances[0])
    return _linear_weights(moments, data.node, encoder, edges, start.kind)


def _refined(data: Environments, moments: Moments, scores: ScoreSummary, options: FitOptions) -> Fit:
    hard, rank = options.intervention == "hard", len(_spanning_axes(moments, data.nodes)[0])
    rows = _changing_rows(moments, data.nodes, LINEAR_HIDDEN)
    of_means, of_covariances = moment_inflation(data.project(_changing_rows(moments, data.nodes, 0)))
    # Shorter shifts fit the same model, and give the means no more weight than the units leave them.
    even = evened(data.project(rows), np.sqrt(min((of_covariances / of_means).min(), 1)))
    local = replace(_floored(even.moments()), counts=moments.counts / of_covariances)
    estimate = fit_linear(even, local, hard, options.fdr, rank)
    estimate = replace(estimate, encoder=estimate.encoder @ rows)
    if scores.estimator not in LINEAR_ESTIMATORS:
        estimate = _bent(data, moments, scores, estimate, options, max(*of_means, *of_covariances))
    form = "nonlinear with additive Gaussian noise" if estimate.nonlinear else "linear with Gaussian noise"
    method = (
        f"Latent variables were estimated by LSCALE-I (Varici et al.) for {options.intervention} "
        f"interventions, refined by maximum likelihood with mechanisms {form}. Edges were called by "
        f"{'score' if estimate.nonlinear else 'Wald'} tests at a false-discovery rate of {options.fdr:g}."
    )
    condition = f"{SINGLE_NODE}, and the mechanisms are {form}"
    if hard and rank > data.nodes and not estimate.confounded:
        condition += " (a direct effect may pass through variables that no intervention reaches)"
    result = _assemble(data, moments, estimate, hard, method, condition)
    result = result.without(_doubts(data, estimate, result.weights, rank))
    if not result.proposed.any() and only_shifts(local, rank):
        return replace(result, recovery="noise", guarantee=ONLY_SHIFTS)
    return result


def _doubts(data: Environments, estimate: Estimate, weights: Matrix, rank: int) -> dict[str, Mask]:
    """The pairs (n, n) for which something that the test of an edge takes for granted is not so."""
    samples = np.minimum(np.bincount(data.node, data.counts[1:]), data.counts[0])
    scarce = samples < max(SAMPLES_PER_NODE * data.nodes, SAMPLES_PER_RANK * rank)
    return {
        CONTRADICTED: contradicted(np.broadcast_to(estimate.departures, data.nodes), weights),
        SCARCE: touching(scarce),
        UNFINISHED: np.full(weights.shape, not estimate.converged),
        DOUBTFUL: np.broadcast_to(estimate.doubtful, weights.shape),
    }


def _bent(
    data: Environments,
    moments: Moments,
    scores: ScoreSummary,
    linear: Estimate,
    options: FitOptions,
    inflation: float,
) -> Estimate:
    """The nonlinear fit from the scores, or `linear` if the mechanisms do not bend, or bending is no help."""
    rng, hard = np.random.default_rng(options.seed), options.intervention == "hard"
    straight = stays_linear(data, linear, inflation, rng)
    if straight and not (linear.misfit or linear.confounded):
        return linear
    rows = _changing_rows(moments, data.nodes, NONLINEAR_HIDDEN)
    back = rows @ moments.covariances[0]
    estimate = fit_nonlinear(
        data.project(rows), back @ scores.correlations @ back.T, hard, options.fdr, inflation, rng
    )
    if estimate is None or (straight and estimate.misfit):
        return linear
    return replace(estimate, encoder=estimate.encoder @ rows)


def _published(data: Environments, moments: Moments, scores: ScoreSummary, options: FitOptions) -> Fit:
    hard, axes = options.intervention == "hard", _spanning_axes(moments, data.nodes)[0]
    nonlinear = scores.estimator not in LINEAR_ESTIMATORS and gaussian_p_value(data.project(axes)) < LEVEL
    threshold = options.threshold or published.THRESHOLDS[scores.estimator == "exact", hard, nonlinear]
    correlations, local = axes @ scores.correlations @ axes.T, moments.project(axes)
    covariances = np.array([local.pool(np.r_[False, data.node == i])[2] for i in range(data.nodes)])
    encoder, edges = published.algorithm_1(correlations, covariances, hard, threshold)
    if full_rank := nonlinear and not hard:
        encoder, edges = published.algorithm_2(correlations, topological_order(edges), threshold)
    method = (
        f"Latent variables and edges were estimated by Algorithm {2 if full_rank else 1} of LSCALE-I "
        f"(Varici et al.) for {options.intervention} interventions, with a threshold of {threshold:g} "
        "and no test."
    )
    closed = ", every parent of an intervened variable is intervened on too" if len(axes) > data.nodes else ""
    condition = f"{SINGLE_NODE}{closed}, the scores are accurate and the threshold suits the data's units"
    estimate = Estimate(encoder @ axes, Edges.of(edges), nonlinear)
    return _assemble(data, moments, estimate, hard, method, condition)


def _assemble(
    data: Environments, moments: Moments, estimate: Estimate, hard: bool, method: str, condition: str
) -> Fit:
    """Attach the guarantee: Theorem 3 if hard, 4 if soft and nonlinear, 2 if soft, 1 if confounded."""
    recovery: Recovery = "parents"
    kind: EdgeKind = "ancestral"
    if not estimate.confounded and hard:
        recovery, kind = "exact", "direct"
        condition = f"the interventions are hard, {condition}"
    elif not estimate.confounded and estimate.nonlinear:
        recovery, kind = "surrounding parents", "direct"
        condition = f"every parent acts nonlinearly, {condition}"
    encoder, tests = unit_variance(estimate.encoder, moments.covariances[0]), estimate.tests
    if np.isnan(tests.weight).all():
        tests = tests.having(weight=_linear_weights(moments, data.node, encoder, tests.graph, kind))
    flags = {
        CONFOUNDED: estimate.confounded,
        MISFIT: estimate.misfit,
        UNCONVERGED: not (estimate.converged and estimate.refitted),
    }
    return Fit(
        encoder=encoder,
        offset=moments.means[0],
        **replace(tests, kind=kind).matrices(),
        recovery=recovery,
        guarantee=state_guarantee(recovery, kind, condition),
        method=method,
        nonlinear=estimate.nonlinear,
        confounded=estimate.confounded,
        warnings=[warning for warning, raised in flags.items() if raised],
    )


def _linear_weights(moments: Moments, node: Index, encoder: Matrix, edges: Mask, kind: EdgeKind) -> Matrix:
    """Each latent's regression on its parents where it is left alone; for ancestors, the total effects."""
    local, weights = moments.project(encoder), np.eye(len(edges))
    for target, parents in enumerate((edges if kind == "direct" else closure(edges)).T):
        weights[:, target] -= residual_row(local.pool(np.r_[True, node != target])[2], target, parents)
    return edges * (weights if kind == "direct" else np.linalg.inv(np.eye(len(edges)) - weights))


def _spanning_axes(moments: Moments, nodes: int) -> tuple[Matrix, Vector]:
    """The principal axes of all samples, after checking that they can hold `nodes` variables."""
    axes, deviations = spanned_axes(moments.pool(np.arange(len(moments.counts)))[2])
    if (rank := min(len(axes), len(whitener(moments.covariances[0])))) < nodes:
        raise InputError(
            f"The controls vary in only {rank} directions, too few for {nodes} latent variables. "
            "Group the perturbations into fewer programs, or measure more columns or controls."
        )
    if moments.counts.min() < nodes + 3:
        raise InputError(
            f"An environment has only {moments.counts.min():.0f} samples, too few for {nodes} latent "
            "variables. Leave it out, or group the perturbations into fewer programs."
        )
    return axes, deviations


def _changing_rows(moments: Moments, nodes: int, hidden: int) -> Matrix:
    """Rows (k, d) that whiten the controls and span the directions that the interventions change most.

    The likelihood is maximised in these coordinates.
    """
    axes, deviations = _spanning_axes(moments, nodes)
    rows = axes / deviations[:, None]
    local = moments.project(rows)
    changes, shifts = local.covariances[1:] - local.covariances[0], local.means[1:] - local.means[0]
    evidence = np.tensordot(local.counts[1:], changes @ changes, 1) + (shifts.T * local.counts[1:]) @ shifts
    size = np.clip(int(moments.counts.min()) // SAMPLES_PER_DIRECTION, nodes, nodes + hidden)
    rows = np.linalg.eigh(evidence)[1][:, -size:].T @ rows
    return whitener(rows @ moments.covariances[0] @ rows.T) @ rows


def _floored(moments: Moments) -> Moments:
    """Whitened moments whose covariances can all be inverted."""
    floor = VARIANCE_FLOOR * np.eye(moments.means.shape[1])
    return Moments(moments.counts, moments.means, moments.covariances + floor)
