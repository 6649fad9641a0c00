"""The paper's baselines and two plainer ones, made of CLIMB's parts.

As in the paper, each has as many latents as CLIMB has factors and style together. None has a graph.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from crl_core.environments import Environments
from crl_core.fits import Fit, FitOptions
from crl_core.methods.climb.coders import VectorCoder
from crl_core.methods.climb.conclusions import as_fit
from crl_core.methods.climb.mixtures import fit_mixture
from crl_core.methods.climb.model import Climb
from crl_core.methods.climb.phases import (
    Rows,
    assemble,
    centres,
    latent_counts,
    mixture_prior,
    set_prior,
    standard_prior,
    train_bound,
)
from crl_core.neural.descent import seeded
from crl_core.neural.training import Training

# Higgins et al.'s usual weight of the divergence.
BETA = 4.0
# VaDE starts its mixture from a trained autoencoder. This share of the rounds goes to that.
PRETRAINING = 0.3


def _beta_vae(data: Environments, width: int, training: Training) -> Climb:
    model, rows = _independent(data, width, training)
    train_bound("beta-vae", model, rows, model.coder.schedule, prior=standard_prior, beta=BETA)
    return model


def _vade(data: Environments, width: int, training: Training) -> Climb:
    """A learned mixture prior, without labels."""
    model, rows = _independent(
        replace(data, environment=0 * data.environment, node=data.node[:0]), width, training
    )
    schedule = model.coder.schedule
    first = max(round(PRETRAINING * schedule.anneal), 1)
    train_bound("vade-start", model, rows, replace(schedule, anneal=first), prior=standard_prior)
    rng = np.random.default_rng(training.seed)
    set_prior(model.noise_prior, fit_mixture(centres(model, rows), width + 1, None, rng))
    train_bound(
        "vade",
        model,
        rows,
        replace(schedule, anneal=max(schedule.anneal - first, 1)),
        prior=mixture_prior(model),
    )
    return model


def _ivae(data: Environments, width: int, training: Training) -> Climb:
    """A Gaussian prior for each environment. The encoder does not see the label, so it works on new rows."""
    model, rows = _independent(data, width, training)
    train_bound(
        "ivae",
        model,
        replace(rows, labels=data.environment),
        model.coder.schedule,
        prior=mixture_prior(model),
    )
    return model


def _pca(data: Environments, width: int, training: Training) -> Climb:
    """Of the standardised columns; for images, of the pixels as they are."""
    model, rows = _independent(replace(data, image=None), width, training)
    coder = model.coder
    assert isinstance(coder, VectorCoder)
    x = torch.as_tensor(data.values, dtype=torch.float32).to(rows.values)
    with seeded(training.seed):
        coder.adapt(x, standardise=not data.image)
    coder.project(coder.prepare(x), torch.eye(width, rows.values.shape[1]).to(x))
    return model


def _untrained(data: Environments, width: int, training: Training) -> Climb:
    return assemble(data, width, 0, training, posterior="diagonal", started=False)[0]


def _independent(data: Environments, width: int, training: Training) -> tuple[Climb, Rows]:
    return assemble(data, width, 0, training, posterior="diagonal")


BASELINES: dict[str, Callable[[Environments, int, Training], Climb]] = {
    "beta-VAE": _beta_vae,
    "VaDE": _vade,
    "iVAE": _ivae,
    "PCA": _pca,
    "untrained": _untrained,
}


def fit_baseline(name: str, data: Environments, options: FitOptions, training: Training) -> Fit:
    """One of BASELINES. iVAE takes the environments as its auxiliary variable."""
    model = BASELINES[name](data, sum(latent_counts(data, options)), training)
    return as_fit(
        model, data, identified=False, recovery="noise", guarantee="None.", method=f"The baseline {name}."
    )
