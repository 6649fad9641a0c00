"""CLIMB's default: find the noise in phases, then let a sparse decoder fix the factors, if it can."""

from dataclasses import replace

import numpy as np
import torch
from scipy.linalg import block_diag

from crl_core.arrays import Matrix, Stack
from crl_core.environments import Environments
from crl_core.fits import Fit, FitOptions
from crl_core.linalg import Frame
from crl_core.methods.climb.coders import VectorCoder
from crl_core.methods.climb.conclusions import Conclusion, as_fit
from crl_core.methods.climb.mixtures import fit_mixture, weighted_mixture
from crl_core.methods.climb.model import Climb
from crl_core.methods.climb.phases import FLAT, Learner, assemble, standard_prior
from crl_core.methods.climb.shallow_decoder import fit_shallow_decoder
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


def fit(data: Environments, options: FitOptions, training: Training) -> Fit:
    """The phased fit and the sparse rotation."""
    learner, rng = assemble(data, options, training, posterior="full"), np.random.default_rng(training.seed)
    model, n = learner.model, learner.model.factors
    latents, memberships, settled = find_noise(learner, rng)
    errors = rotation_errors(weighted_mixture(latents[:, :n], memberships), len(latents))
    rotation = sparse_rotation(_slope_grams(model, data, latents[learner.split.order]), rng)
    structure = None
    if rotation.supported:
        factors = _turn(model, block_diag(rotation.rows, np.eye(model.width - n)), latents)[:, :n]
        structure = choose_graph(factors, memberships, options.fdr, labelled=bool(data.nodes))
        _install(model, factors, memberships, structure.tests.matrix("weight") * ~structure.doubtful)
        learner.train_mechanisms()
    verdict = Conclusion(rotation, structure, errors, settled)
    tests = structure.tests if structure and verdict.identified else None
    method = f"CLIMB (Kori et al.) with {options.flow} flows, fitted in phases. {verdict.evidence}"
    result = as_fit(model, data, tests, verdict.recovery, verdict.guarantee, method)
    return replace(result, warnings=verdict.warnings)


def find_noise(learner: Learner, rng: np.random.Generator) -> tuple[Matrix, Matrix, bool]:
    """Train until the latents are (u, z). Returns them, the memberships, and whether the start settled."""
    coder, settled = learner.model.coder, True
    schedule = replace(coder.schedule, anneal=max(coder.schedule.anneal // PHASES, 1))
    # Components that are only rounding error would hide the size of the noise.
    leading = int((learner.values[:, :START_COMPONENTS].std(dim=0) > FLAT).sum())
    if isinstance(coder, VectorCoder) and learner.model.width <= min(START_LATENTS, leading - 1):
        settled = _start_coder(learner, coder, leading, rng)
        coder.decoder.requires_grad_(False)
        learner.train_bound("climb-encoder", standard_prior, schedule)
        coder.decoder.requires_grad_(True)
        schedule = replace(schedule, learning_rate=GENTLY * schedule.learning_rate)
    else:
        learner.train_bound("climb-autoencoder", standard_prior, schedule)
    memberships = None
    for phase in ("climb-mixture", "climb-mixture-again"):
        memberships = _remix(learner, rng, memberships)[1]
        learner.train_bound(phase, learner.mixture_prior, schedule)
    return *_remix(learner, rng, memberships), settled


def _start_coder(learner: Learner, coder: VectorCoder, leading: int, rng: np.random.Generator) -> bool:
    """Start the coder at a shallow decoder of the `leading` components. True if that settled."""
    model, part = learner.model, learner.split.order[learner.split.held.numel() :][:START_ROWS]
    labels = None if learner.labels is None else np.unique(learner.labels[part], return_inverse=True)[1]
    y = learner.values[part]
    points = y[:, :leading].cpu().double().numpy()
    decoder, settled = fit_shallow_decoder(points, model.width, len(model.noise_prior.logits), labels, rng)
    coder.imitate(y, codes := decoder.codes.to(y), decoder.kinks.to(y))
    with torch.no_grad():
        model.log_sigma.copy_((y - coder.generate(codes)).square().mean().clamp(min=1e-6).log() / 2)
    return settled


def _remix(learner: Learner, rng: np.random.Generator, guess: Matrix | None) -> tuple[Matrix, Matrix]:
    """Fit a mixture to the latents, turn them so that it is diagonal, and make it the prior.

    The latents that tell its components apart most are the noise, and the rest are style. Returns the new
    latents, and each row's shares in the components, (components, rows).
    """
    model, latents, n = learner.model, learner.centres(), learner.model.factors
    latents = _turn(model, Frame.of(latents, shrinkage=FULL_RANK).rows, latents)
    mixture = fit_mixture(latents, len(model.noise_prior.logits), learner.labels, rng, guess)
    memberships, unmixing = mixture.memberships(latents, learner.labels), diagonalise(mixture)
    latents = _turn(model, unmixing[np.argsort(-divergences(mixture.project(unmixing)))], latents)
    model.noise_prior.assign(weighted_mixture(latents[:, :n], memberships))
    if model.style_prior:
        model.style_prior.assign(fit_mixture(latents[:, n:], len(model.style_prior.logits), None, rng))
    return latents, memberships


def _turn(model: Climb, matrix: Matrix, latents: Matrix) -> Matrix:
    """Make the model's latents `matrix @ latents`, standardised, and return their new values."""
    centre = latents.mean(axis=0)
    matrix = matrix / (latents @ matrix.T).std(axis=0)[:, None]
    model.turn(matrix, centre)
    return (latents - centre) @ matrix.T


def _slope_grams(model: Climb, data: Environments, latents: Matrix) -> Stack:
    """Each well-explained feature's mean outer product of slopes, (features, n, n). latents: shuffled."""
    sample = model.on_device(latents[: min(START_ROWS, SLOPE_VALUES // data.values.shape[1] + 100)])
    jacobian = slopes(lambda each: model.coder.restore(model.generate(each)), sample, model.factors)
    grams = torch.einsum("rji,rjk->jik", jacobian, jacobian).cpu().double().numpy() / len(sample)
    covariance = np.atleast_2d(np.cov(latents[:, : model.factors].T))
    explained = np.tensordot(grams, covariance, 2) > LEAST_EXPLAINED * data.values.var(axis=0)
    return grams[explained & (np.ptp(data.values, axis=0) > 0)]


def _install(model: Climb, factors: Matrix, memberships: Matrix, weights: Matrix) -> None:
    """Start the flows at the linear mechanisms `weights` (n, n), and the prior at their noise."""
    noise = factors - factors @ weights
    scales = noise.std(axis=0)
    model.graph.copy_(model.on_device(weights != 0))
    model.mechanisms.make_linear(*map(model.on_device, (weights, 0 * scales, scales)))
    model.noise_prior.assign(weighted_mixture(noise / scales, memberships))
