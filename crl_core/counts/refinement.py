"""LSCALE-I refined for screens: noisy coordinates, cells that escape, several perturbations a program."""

from dataclasses import dataclass, replace

import numpy as np

from crl_core.arrays import Mask, Matrix, Vector
from crl_core.counts.ancestry import Ancestry, Noise, read_ancestry, signal_precision, uncertainty
from crl_core.counts.edges import (
    Calls,
    call_ancestors,
    call_direct,
    constraint_step,
    distance_weight,
    fit_direct,
    overlapping,
    square,
    total_effects,
)
from crl_core.counts.responders import Likelihood, Mechanisms, maximise
from crl_core.counts.start import starting_mechanisms
from crl_core.environments import Environments
from crl_core.fits import EdgeKind, Fit, Recovery, state_guarantee
from crl_core.methods import FitOptions

# A program with less of its direction outside the others' span cannot be told from their blend.
MIN_OWN_SHARE = 0.1
# With such programs the encoder is a ridge regression, with this ridge on unit directions.
BLEND_RIDGE = 0.25


@dataclass(frozen=True)
class Frame:
    """Coordinates `rows (y - centre)` in which the controls are roughly white."""

    centre: Vector
    rows: Matrix

    @classmethod
    def of(cls, data: Environments) -> "Frame":
        """Few controls borrow as many cells' worth of the pooled covariance as there are dimensions."""
        controls, k = data.samples(0), data.values.shape[1]
        centre = controls.mean(axis=0)
        scatter = (controls - centre).T @ (controls - centre) + k * np.atleast_2d(np.cov(data.values.T))
        return cls(centre, np.linalg.inv(np.linalg.cholesky(scatter / (len(controls) + k))))

    def __call__(self, values: Matrix) -> Matrix:
        return (values - self.centre) @ self.rows.T

    def likelihood(self, data: Environments) -> Likelihood:
        return Likelihood(replace(data, values=self(data.values), noise=None))


@dataclass(frozen=True)
class Refinement:
    """A fit, with what a screen adds to it and what a refit starts from.

    decoder: (programs, k), how the coordinates move with one unit of each latent.
    mechanisms: in the coordinates of `frame`.
    separable: the programs that can be told from a blend of the others; only they can have edges.
    overlapping: (programs, programs), pairs whose directions are too alike to have one.
    root, weight: see `maximise` and `fit_direct`; kept only if there is an edge to refit.
    """

    fit: Fit
    decoder: Matrix
    frame: Frame
    mechanisms: Mechanisms
    converged: bool
    separable: Mask
    overlapping: Mask
    root: Matrix | None = None
    weight: Matrix | None = None


def _oriented(model: Mechanisms, data: Environments) -> Mechanisms:
    """Turn each program so that its first perturbation raises it. The likelihood does not change."""
    first = np.unique(data.node, return_index=True)[1]
    sign = np.where(model.displacement(data.node)[first] < 0, -1.0, 1.0)
    return replace(
        model,
        direction=sign[:, None] * model.direction,
        reading=sign[:, None] * model.reading,
        shift=sign[data.node] * model.shift,
    )


def _separable(ancestry: Ancestry) -> Mask:
    """Whether enough of each direction is left after regressing it on the others."""
    overlap = ancestry.overlap + np.sqrt(np.finfo(float).eps) * np.eye(len(ancestry.overlap))
    return 1 / np.diag(np.linalg.inv(overlap)) > MIN_OWN_SHARE


def _total(effects: Matrix, kind: EdgeKind) -> Matrix:
    """The map from standardised noises to latents, `z = e total`."""
    return total_effects(effects) if kind == "direct" else np.eye(len(effects)) + effects


def _weights(effects: Matrix, kind: EdgeKind) -> Matrix:
    """Effects in standard deviations of the latents; an ancestor's is that of its own noise."""
    spread = np.linalg.norm(_total(effects, kind), axis=0)
    return effects / spread * (spread[:, None] if kind == "direct" else 1)


def _coders(
    model: Mechanisms, values: Matrix, noise: Noise, ancestry: Ancestry, total: Matrix
) -> tuple[Matrix, Matrix]:
    """Encoder and decoder, both (programs, k), for the coordinates that the model was fitted in.

    The encoder takes the expected true state given the measured one, splits it along the programs'
    directions by generalised least squares, and passes each noise on to its descendants.
    """
    k, directions = len(model.mean), ancestry.spread[:, None] * model.axis
    ridge = 0 if _separable(ancestry).all() else BLEND_RIDGE
    precise = signal_precision(model, noise)
    split = np.linalg.solve(ancestry.overlap + ridge * np.eye(len(total)), directions @ precise)
    x = model.whiten(values)
    excess, axes = np.linalg.eigh(np.atleast_2d(np.cov(x.T)) - np.eye(k))
    added = axes * np.maximum(excess, 0) @ axes.T
    denoise = (np.linalg.inv(precise) + added) @ np.linalg.inv(np.eye(k) + added)
    decoder = np.linalg.solve(total, directions) @ np.linalg.inv(model.whitening).T
    return total.T @ split @ denoise @ model.whitening, decoder


def _untested(n: int) -> Calls:
    return Calls(np.zeros((n, n), bool), np.zeros((n, n)), np.ones((n, n)), np.ones((n, n)), np.ones((n, n)))


def _described(calls: Calls, encoder: Matrix, offset: Vector, kind: EdgeKind, fdr: float) -> Fit:
    recovery: Recovery = "exact" if kind == "direct" else "parents" if calls.edges.any() else "noise"
    action = "cuts it off from its causes" if kind == "direct" else "changes how it depends on its causes"
    return Fit(
        encoder=encoder,
        offset=offset,
        edges=calls.edges,
        weights=_weights(calls.edges * calls.effects, kind),
        p_values=calls.p_values,
        q_values=calls.q_values,
        support=np.full(calls.edges.shape, np.nan),
        kind=kind,
        recovery=recovery,
        guarantee=state_guarantee(
            recovery,
            kind,
            f"each perturbation acts on one program and {action}, and programs act linearly on each "
            "other and on the genes",
        ),
        method=(
            "Programs and edges were fitted by LSCALE-I (Varici et al.), refined by maximum likelihood with "
            "the factors' measurement noise and a fraction of responding cells for each perturbation. "
            f"{kind.capitalize()} edges were called by Wald tests against a margin, at a false-discovery "
            f"rate of {fdr:g}."
        ),
    )


def refine(data: Environments, noise: Noise, options: FitOptions) -> Refinement:
    """Fit the responder model and test its edges. Each program's strongest perturbation comes first."""
    n, frame = data.nodes, Frame.of(data)
    likelihood, noise = frame.likelihood(data), noise.project(frame.rows)
    model, converged = maximise(likelihood, starting_mechanisms(likelihood))
    model = _oriented(model, data)
    ancestry = read_ancestry(model, likelihood, noise)
    kind: EdgeKind = "direct" if options.intervention == "hard" else "ancestral"
    separable, alike, calls, root, weight = (
        _separable(ancestry),
        np.zeros((n, n), bool),
        _untested(n),
        None,
        None,
    )
    if separable.sum() > 1:
        statistics, spread = ancestry.statistics(ancestry.spread), uncertainty(model, likelihood, noise)
        alike = overlapping(statistics, spread, n)
        allowed = np.outer(separable, separable) & ~alike & ~np.eye(n, dtype=bool)
        calls = call_ancestors(statistics, spread, allowed, options.fdr)
        if calls.edges.any() and kind == "direct":
            weight = distance_weight(statistics, spread, n)
            calls = call_direct(statistics, spread, weight, calls, allowed, options.fdr)
            model = model.like(model.flat() + constraint_step(statistics, spread, weight, calls))
            ancestry = read_ancestry(model, likelihood, noise)
        root = spread.root.astype(np.float32) if calls.edges.any() else None

    total = _total(calls.edges * calls.effects, kind)
    encoder, decoder = _coders(model, frame(data.values), noise, ancestry, total)
    scale = (frame(data.samples(0)) @ encoder.T).std(axis=0)[:, None]
    return Refinement(
        _described(calls, encoder @ frame.rows / scale, frame.centre, kind, options.fdr),
        scale * decoder @ np.linalg.inv(frame.rows).T,
        frame,
        model,
        converged,
        separable,
        alike,
        root,
        weight,
    )


def refit(data: Environments, noise: Noise, start: Refinement) -> Matrix:
    """The weights (programs, programs) of `start`'s edges on other cells, or in another dimension."""
    if data.values.shape[1] == len(start.frame.centre):
        frame, likelihood = start.frame, start.frame.likelihood(data)
        model = maximise(likelihood, start.mechanisms, start.root)[0]
    else:
        frame = Frame.of(data)
        likelihood = frame.likelihood(data)
        model = _oriented(maximise(likelihood, starting_mechanisms(likelihood))[0], data)
    ancestry = read_ancestry(model, likelihood, noise.project(frame.rows))
    statistics, edges = ancestry.statistics(ancestry.spread), start.fit.edges
    if start.weight is None:
        return _weights(edges * square(statistics, len(edges)), start.fit.kind)
    return _weights(fit_direct(statistics, start.weight, edges), start.fit.kind)
