"""CLIMB's default: find the noise in phases, then let a sparse decoder fix the factors, if it can."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.linalg import block_diag

from crl_core.arrays import Matrix, Stack
from crl_core.environments import Environments
from crl_core.fits import Fit, FitOptions
from crl_core.linalg import Frame
from crl_core.methods.climb.coders import VectorCoder
from crl_core.methods.climb.conclusions import Verdict, as_fit
from crl_core.methods.climb.first_codes import fit_shallow_decoder
from crl_core.methods.climb.mixtures import fit_mixture, weighted_mixture
from crl_core.methods.climb.model import Climb
from crl_core.methods.climb.phases import (
    FLAT,
    Rows,
    assemble,
    centres,
    latent_counts,
    mixture_prior,
    on_device,
    set_prior,
    standard_prior,
    train_bound,
    train_mechanisms,
    turn,
)
from crl_core.methods.climb.structure import choose_graph
from crl_core.methods.climb.unmixing import diagonalise, divergences, rotation_errors, slopes, sparse_rotation
from crl_core.neural.training import Training

# The Gauss-Newton start costs the square of its weights for each row, so it sees this many rows and leading
# components, and more latents than this start from PCA instead.
START_ROWS, START_COMPONENTS, START_LATENTS = 2000, 20, 10
# The phases share the rounds of an end-to-end fit equally.
PHASES = 3
# After the Gauss-Newton start the decoder is close already, and a full learning rate would lose that.
GENTLY = 0.2
# The decoder's slopes are averaged over about this many values.
SLOPE_VALUES = 2**21
# A feature is evidence of sparsity only if the factors explain this share of its variance.
LEAST_EXPLAINED = 0.1
# With their covariance shrunk by this much, whitening drops none of the latents.
FULL_RANK = 1e-6


@dataclass(frozen=True)
class _Noise:
    """latents: (u, z) of each row. memberships: (components, rows). settled: the start, if any, converged."""

    latents: Matrix
    memberships: Matrix
    settled: bool


def fit(data: Environments, options: FitOptions, training: Training) -> Fit:
    """The phased fit and the sparse rotation."""
    model, rows = assemble(data, *latent_counts(data, options), training, flow=options.flow)
    rng = np.random.default_rng(training.seed)
    noise = find_noise(model, rows, rng)
    latents, memberships = noise.latents, noise.memberships
    errors = rotation_errors(weighted_mixture(latents[:, : model.factors], memberships), len(latents))
    rotation = sparse_rotation(_slope_grams(model, data, latents[rows.split.order]), rng)
    structure = None
    if rotation.supported:
        factors = turn(model, block_diag(rotation.rows, np.eye(model.width - model.factors)), latents)
        structure = choose_graph(
            factors[:, : model.factors], memberships, options.fdr, labelled=bool(data.nodes)
        )
    verdict = Verdict(rotation, structure, errors, noise.settled)
    if structure:
        weights = structure.tests.matrix("weight") * ~structure.doubtful
        _install(model, factors[:, : model.factors], memberships, weights)
        train_mechanisms(model, rows)
    return as_fit(
        model,
        data,
        identified=verdict.identified,
        recovery=verdict.recovery,
        guarantee=verdict.guarantee,
        method=f"CLIMB (Kori et al.) with {options.flow} flows, fitted in phases. {verdict.evidence}",
        tests=structure.tests if structure and verdict.identified else None,
        warnings=verdict.warnings,
    )


def find_noise(model: Climb, rows: Rows, rng: np.random.Generator) -> _Noise:
    """Train until the latents are (u, z)."""
    coder, settled = model.coder, True
    schedule = replace(coder.schedule, anneal=max(coder.schedule.anneal // PHASES, 1))
    # Components that are only rounding error would hide the size of the noise.
    leading = int((rows.values[:, :START_COMPONENTS].std(dim=0) > FLAT).sum())
    if isinstance(coder, VectorCoder) and model.width <= min(START_LATENTS, leading - 1):
        settled = _start_coder(model, coder, rows, leading, rng)
        coder.decoder.requires_grad_(False)
        train_bound("climb-encoder", model, rows, schedule, prior=standard_prior)
        coder.decoder.requires_grad_(True)
        schedule = replace(schedule, learning_rate=GENTLY * schedule.learning_rate)
    else:
        train_bound("climb-autoencoder", model, rows, schedule, prior=standard_prior)
    memberships = None
    for phase in ("climb-mixture", "climb-mixture-again"):
        memberships = _remix(model, rows, rng, memberships)[1]
        train_bound(phase, model, rows, schedule, prior=mixture_prior(model))
    return _Noise(*_remix(model, rows, rng, memberships), settled)


def _start_coder(
    model: Climb, coder: VectorCoder, rows: Rows, leading: int, rng: np.random.Generator
) -> bool:
    """Start the coder at a shallow decoder of the `leading` components. True if that settled."""
    part = rows.split.order[rows.split.held.numel() :][:START_ROWS]
    labels = None if rows.labels is None else np.unique(rows.labels[part], return_inverse=True)[1]
    y = rows.values[part]
    points = y[:, :leading].cpu().double().numpy()
    decoder, settled = fit_shallow_decoder(points, model.width, len(model.noise_prior.logits), labels, rng)
    coder.imitate(y, decoder.codes.to(y), decoder.kinks.to(y))
    with torch.no_grad():
        model.log_sigma.copy_(
            (y - coder.generate(decoder.codes.to(y))).square().mean().clamp(min=1e-6).log() / 2
        )
    return settled


def _remix(model: Climb, rows: Rows, rng: np.random.Generator, guess: Matrix | None) -> tuple[Matrix, Matrix]:
    """Fit a mixture to the latents, turn them so that it is diagonal, and make it the prior.

    The latents that tell its components apart most are the noise, and the rest are style. Returns the new
    latents, and each row's shares in the components.
    """
    latents, n = centres(model, rows), model.factors
    latents = turn(model, Frame.of(latents, shrinkage=FULL_RANK).rows, latents)
    mixture = fit_mixture(latents, len(model.noise_prior.logits), rows.labels, rng, guess)
    memberships, unmixing = mixture.memberships(latents, rows.labels), diagonalise(mixture)
    latents = turn(model, unmixing[np.argsort(-divergences(mixture.project(unmixing)))], latents)
    set_prior(model.noise_prior, weighted_mixture(latents[:, :n], memberships))
    if model.style_prior:
        set_prior(model.style_prior, fit_mixture(latents[:, n:], len(model.style_prior.logits), None, rng))
    return latents, memberships


def _slope_grams(model: Climb, data: Environments, latents: Matrix) -> Stack:
    """Each well-explained feature's mean outer product of slopes, (features, n, n). latents: shuffled."""
    sample = on_device(latents[: min(START_ROWS, SLOPE_VALUES // data.values.shape[1] + 100)], model)
    jacobian = slopes(lambda each: model.coder.restore(model.generate(each)), sample, model.factors)
    grams = torch.einsum("rji,rjk->jik", jacobian, jacobian).cpu().double().numpy() / len(sample)
    covariance = np.atleast_2d(np.cov(latents[:, : model.factors].T))
    explained = np.tensordot(grams, covariance, 2) > LEAST_EXPLAINED * data.values.var(axis=0)
    return grams[explained & (np.ptp(data.values, axis=0) > 0)]


def _install(model: Climb, factors: Matrix, memberships: Matrix, weights: Matrix) -> None:
    """Start the flows at the linear mechanisms `weights` (n, n), and the prior at their noise."""
    noise = factors - factors @ weights
    scales = noise.std(axis=0)
    model.graph.copy_(on_device(weights != 0, model))
    model.mechanisms.make_linear(*(on_device(part, model) for part in (weights, 0 * scales, scales)))
    set_prior(model.noise_prior, weighted_mixture(noise / scales, memberships))
