"""LSCALE-I refined for screens: noisy coordinates, cells that escape, several perturbations a program."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import null_space
from scipy.special import chdtri, expit

from crl_core.arrays import Mask, Matrix, Vector
from crl_core.edges import EdgeKind, Edges
from crl_core.environments import Environments, Noise
from crl_core.fits import CONTRADICTED, UNFINISHED, Fit, FitOptions, Recovery, state_guarantee
from crl_core.graphs import closure, touching
from crl_core.linalg import Frame, map_spectrum
from crl_core.programs.loadings import shrunk
from crl_core.responders.closed_form import starting_mechanisms
from crl_core.responders.edges import (
    MISFIT_LEVEL,
    among,
    call_ancestors,
    call_direct,
    constraint_step,
    fit_direct,
    read_ancestry,
    signal_precision,
    square,
    total_effects,
    weigh_evidence,
)
from crl_core.responders.misfit import (
    Misfit,
    find_misfit,
    fit_firm,
    mean_shifts,
    oriented,
    restricted,
    with_shifts,
)
from crl_core.responders.model import Likelihood, Mechanisms, maximise

# A program with less of its direction outside the others' span cannot be told from their blend.
MIN_OWN_SHARE = 0.1
# Nothing can be seen to depend on a program that hardly varies between cells: with less signal than
# this share of its variance, a change of covariance with it comes from the counting noise.
MIN_SIGNAL = 0.2
# With blended programs the encoder is a ridge regression, with this ridge on unit directions.
BLEND_RIDGE = 0.25
EDGE_KINDS: dict[str, EdgeKind] = {"hard": "direct", "soft": "ancestral"}
FEEDBACK = "a program at one end depends on others in a way that no acyclic graph gives, as under feedback"
RESPONDER_METHOD = (
    "by the responder model, which refines LSCALE-I (Varici et al.) by maximum likelihood with any known "
    "measurement noise and a fraction of responding cells for each perturbation"
)
WITHOUT_EDGES = f"Programs were fitted {RESPONDER_METHOD}. Edges were not identified."


@dataclass(frozen=True, kw_only=True)
class ResponderFit(Fit):
    """A fit, with what a screen adds to it and what a refit starts from.

    mechanisms: in the coordinates of `frame`.
    firm: the programs whose mechanisms could be fitted; the others are plain shifts, without edges.
    separable: false for a firm program that is nearly a blend of the others, which has none either.
    varies: the programs that vary enough in the controls to be seen as an ancestor.
    overlapping: (programs, programs), pairs whose directions are too alike to have one.
    root, weight: see `maximise` and `fit_direct`; kept only if there is an edge to refit.
    """

    frame: Frame
    mechanisms: Mechanisms
    converged: bool
    firm: Mask
    separable: Mask
    varies: Mask
    overlapping: Mask
    misfit: Misfit
    root: Matrix | None = None
    weight: Matrix | None = None

    def unidentified(self, why: str) -> "ResponderFit":
        """The fit that calls no edge, if there is a reason why it cannot."""
        return replace(self.without({why: self.edges}), why_empty=why) if why else self


@dataclass(frozen=True)
class _Tests:
    calls: Edges
    separable: Mask
    overlapping: Mask
    cyclic: Mask
    root: Matrix | None = None
    weight: Matrix | None = None


def _frame(data: Environments) -> Frame:
    """Few controls borrow as many cells' worth of the pooled covariance as there are dimensions."""
    k = data.values.shape[1]
    return Frame.of(data.samples(0), shrinkage=k / (data.counts[0] + k), towards=np.cov(data.values.T))


def _framed(data: Environments, frame: Frame) -> tuple[Environments, Noise]:
    """The values and their noise in the frame. Without `data.noise` they are taken as exact."""
    k = data.values.shape[1]
    noise = data.noise.leading(k) if data.noise else Noise.uniform(np.zeros((k, k)), data.nodes)
    return replace(data, values=frame(data.values), noise=None), noise.project(frame.rows)


def _separable(overlap: Matrix) -> Mask:
    """Whether enough of each direction is left after regressing it on the others."""
    return (
        1 / np.diag(np.linalg.inv(overlap + np.sqrt(np.finfo(float).eps) * np.eye(len(overlap))))
        > MIN_OWN_SHARE
    )


def _varies(precision: Matrix) -> Mask:
    return 1 / np.diag(precision) > MIN_SIGNAL


def _total(effects: Matrix, kind: EdgeKind) -> Matrix:
    """The map from standardised noises to latents, `z = e total`."""
    return total_effects(effects) if kind == "direct" else np.eye(len(effects)) + effects


def _weights(effects: Matrix, kind: EdgeKind) -> Matrix:
    """Effects in standard deviations of the latents; an ancestor's is that of its own noise."""
    spread = np.linalg.norm(_total(effects, kind), axis=0)
    return effects / spread * (spread[:, None] if kind == "direct" else 1)


def _hidden_causes(model: Mechanisms, data: Environments) -> Matrix:
    """`h / (h . a) - a` of each program that significantly depends on factors outside all programs, else 0.

    Such a factor is a cause that no perturbation reaches, and what it passes on belongs to the latent.
    """
    dependence = model.reading / model.gain[:, None] - model.axis
    outside = null_space(model.axis)
    responders = np.bincount(data.node, data.counts[1:] * expit(model.log_odds))
    squares = responders * ((dependence @ outside) ** 2).sum(axis=1) / (1 + (dependence**2).sum(axis=1))
    return dependence * (squares > chdtri(max(outside.shape[1], 1), MISFIT_LEVEL))[:, None]


def _coders(
    model: Mechanisms, values: Matrix, noise: Noise, effects: Matrix, hidden: Matrix, kind: EdgeKind
) -> tuple[Matrix, Matrix]:
    """Encoder and decoder, both (programs, k), for the coordinates that the model was fitted in.

    The encoder takes the expected true state given the measured one, splits it along the programs'
    directions by generalised least squares, and passes each noise on to its descendants. Only direct
    edges say what of a direction comes through descendants, so otherwise the decoder keeps all of it.
    hidden: (programs, k), from `_hidden_causes`.
    """
    k, precise, total = len(model.mean), signal_precision(model, noise), _total(effects, kind)
    spread = (model.axis @ precise * model.axis).sum(axis=1, keepdims=True) ** -0.5
    directions = spread * model.axis
    overlap = directions @ precise @ directions.T
    ridge = 0 if _separable(overlap).all() else BLEND_RIDGE
    split = np.linalg.solve(overlap + ridge * np.eye(len(total)), directions @ precise)
    inherited = hidden @ precise @ (np.eye(k) - directions.T @ split)
    excess = np.atleast_2d(np.cov(model.whiten(values).T)) - np.eye(k)
    added = map_spectrum(excess, lambda spectrum: spectrum.clip(min=0))
    denoise = (np.linalg.inv(precise) + added) @ np.linalg.inv(np.eye(k) + added)
    own = np.linalg.solve(total, directions) if kind == "direct" else directions
    encoder = (total.T @ split + inherited / spread) @ denoise @ model.whitening
    return encoder, own @ np.linalg.inv(model.whitening).T


def _described(calls: Edges, encoder: Matrix, offset: Vector, kind: EdgeKind, fdr: float) -> Fit:
    recovery: Recovery = "exact" if kind == "direct" else "parents" if calls.graph.any() else "noise"
    action = "cuts it off from its causes" if kind == "direct" else "changes how it depends on its causes"
    tests = {column: calls.matrix(column) for column in ("p_value", "q_value")}
    weights = _weights(calls.matrices()["weights"], kind)
    return Fit(
        encoder=encoder,
        offset=offset,
        **Edges.of(calls.graph, kind, weight=weights, **tests).matrices(),
        recovery=recovery,
        guarantee=state_guarantee(
            recovery,
            kind,
            f"each perturbation acts on one program and {action}, and programs act linearly on each "
            "other and on the genes",
        ),
        method=(
            f"Programs and edges were fitted {RESPONDER_METHOD}. "
            f"{kind.capitalize()} edges were called by Wald tests against a margin, at a false-discovery "
            f"rate of {fdr:g}."
        ),
    )


def _test_edges(
    model: Mechanisms, data: Environments, firm: Mask, noise: Noise, options: FitOptions
) -> tuple[Mechanisms, _Tests]:
    """Test the firm programs' edges. Under hard interventions their model is then moved to agree."""
    separable, none = np.ones(data.nodes, bool), np.zeros((data.nodes, data.nodes), bool)
    if firm.any():
        likelihood = Likelihood(restricted(data, firm))
        ancestry = read_ancestry(model, likelihood, noise)
        separable[firm] = _separable(ancestry.overlap)
    if separable[firm].sum() < 2:
        return model, _Tests(Edges.of(none, tested=False), separable, none, none)
    evidence, weight = weigh_evidence(model, likelihood, noise), None
    allowed = np.outer(separable[firm], separable[firm]) & ~evidence.overlapping
    np.fill_diagonal(allowed, False)
    uncorrected = read_ancestry(model, likelihood, replace(noise, extra=0 * noise.extra))
    correction = uncorrected.statistics(ancestry.spread) - evidence.statistics
    calls = call_ancestors(evidence, correction, allowed & _varies(ancestry.precision)[:, None], options.fdr)
    cyclic = touching(np.diag(closure(calls.among(firm).matrix("q_value") <= options.fdr)))
    if calls.graph.any() and options.intervention == "hard":
        calls, weight = call_direct(evidence, calls, allowed, options.fdr), evidence.weight
        model = model.like(model.flat() + constraint_step(evidence, calls))
    root = evidence.root.astype(np.float32) if calls.graph.any() else None
    alike = among(evidence.overlapping, firm, False)
    return model, _Tests(calls.among(firm), separable, alike, cyclic, root, weight)


def refine(data: Environments, options: FitOptions) -> ResponderFit:
    """Fit the responder model and test its edges. Each program's strongest perturbation comes first."""
    frame, kind = _frame(data), EDGE_KINDS[options.intervention]
    data, noise = _framed(data, frame)
    model, firm, converged = fit_firm(data)
    model, tests = _test_edges(model, data, firm, noise.of(firm), options)
    model, calls = with_shifts(model, data, firm), tests.calls
    precision = model.axis @ signal_precision(model, noise) @ model.axis.T
    hidden = _hidden_causes(model, data) * (kind == "direct")
    encoder, decoder = _coders(model, data.values, noise, calls.matrices()["weights"], hidden, kind)
    scale = (data.samples(0) @ encoder.T).std(axis=0)[:, None]
    misfit = find_misfit(data, model)
    doubts = {
        CONTRADICTED: touching(misfit.programs(data.node) | tests.overlapping.any(axis=0)),
        FEEDBACK: tests.cyclic,
        UNFINISHED: calls.graph & (not converged),
    }
    fit = _described(calls, encoder @ frame.rows / scale, frame.centre, kind, options.fdr).without(doubts)
    return ResponderFit(
        **vars(fit) | {"decoder": scale * decoder @ np.linalg.pinv(frame.rows).T},
        frame=frame,
        mechanisms=model,
        converged=converged,
        firm=firm,
        separable=tests.separable,
        varies=_varies(precision),
        overlapping=tests.overlapping,
        misfit=misfit,
        root=tests.root,
        weight=tests.weight,
    )


def refit(data: Environments, start: ResponderFit) -> Matrix:
    """The weights (programs, programs) of `start`'s edges on other cells, or in another dimension."""
    firm, warm = start.firm, data.values.shape[1] == len(start.frame.centre)
    frame, edges = start.frame if warm else _frame(data), start.proposed[np.ix_(firm, firm)] != 0
    data, noise = _framed(data, frame)
    likelihood = Likelihood(restricted(data, firm))
    if warm:
        model = maximise(likelihood, start.mechanisms.of(firm, data.node), start.root)[0]
    else:
        model = oriented(maximise(likelihood, starting_mechanisms(likelihood))[0], likelihood.node)
    ancestry = read_ancestry(model, likelihood, noise.of(firm))
    statistics = ancestry.statistics(ancestry.spread)
    if start.weight is not None:
        return among(_weights(fit_direct(statistics, start.weight, edges), "direct"), firm, 0.0)
    # In the first fit's units: a large effect's own would hide that it has shrunk.
    unit = np.sqrt(1 - (start.proposed**2).sum(axis=0))
    return among(edges * square(statistics, len(edges)), firm, 0.0) * unit


def shrunken_loadings(factor_loadings: Matrix, data: Environments, fit: ResponderFit) -> Matrix:
    """The genes' loadings (genes, programs), shrunk by their errors.

    A direction found at Z standard errors is off by 1 / Z in every whitened coordinate. Unshrunk,
    that would put the most variable genes at the head of every faint program.
    """
    model, frame, decoder = fit.mechanisms, fit.frame, fit.slopes(data.values)
    whitening = model.whitening @ frame.rows
    shifts = mean_shifts(model, data.project(frame.rows))
    significance = np.sqrt(np.bincount(data.node, (shifts**2).sum(axis=1)))
    length = np.linalg.norm(decoder @ whitening.T, axis=1)
    errors = np.outer(
        np.linalg.norm(factor_loadings @ np.linalg.inv(whitening), axis=1), length / significance
    )
    return shrunk(factor_loadings @ decoder.T, errors)
