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
from crl_core.methods.climb.phases import assemble, latent_counts, standard_prior
from crl_core.neural.descent import seeded
from crl_core.neural.training import Training

# Higgins et al.'s usual weight of the divergence.
BETA = 4.0
# VaDE starts its mixture from a trained autoencoder. This share of the rounds goes to that.
PRETRAINING = 0.3


def _beta_vae(data: Environments, options: FitOptions, training: Training) -> Climb:
    learner = assemble(data, options, training, posterior="diagonal")
    learner.train_bound("beta-vae", standard_prior, beta=BETA)
    return learner.model


def _vade(data: Environments, options: FitOptions, training: Training) -> Climb:
    """A learned mixture prior, without labels."""
    unlabelled = replace(data, environment=0 * data.environment, node=data.node[:0])
    learner = assemble(unlabelled, options, training, posterior="diagonal")
    model, schedule = learner.model, learner.model.coder.schedule
    first = max(round(PRETRAINING * schedule.anneal), 1)
    learner.train_bound("vade-start", standard_prior, replace(schedule, anneal=first))
    rng = np.random.default_rng(training.seed)
    model.noise_prior.assign(fit_mixture(learner.centres(), model.width + 1, None, rng))
    rest = max(schedule.anneal - first, 1)
    learner.train_bound("vade", learner.mixture_prior, replace(schedule, anneal=rest))
    return model


def _ivae(data: Environments, options: FitOptions, training: Training) -> Climb:
    """A Gaussian prior for each environment. The encoder does not see the label, so it works on new rows."""
    learner = replace(assemble(data, options, training, posterior="diagonal"), labels=data.environment)
    learner.train_bound("ivae", learner.mixture_prior)
    return learner.model


def _pca(data: Environments, options: FitOptions, training: Training) -> Climb:
    """Of the standardised columns; for images, of the pixels as they are."""
    model = assemble(replace(data, image=None), options, training, posterior="diagonal").model
    coder, x = model.coder, model.on_device(data.values)
    assert isinstance(coder, VectorCoder)
    with seeded(training.seed):
        coder.adapt(x, standardise=not data.image)
    coder.project(coder.prepare(x), torch.eye(model.width, coder.axes.shape[1]).to(x))
    return model


def _untrained(data: Environments, options: FitOptions, training: Training) -> Climb:
    return assemble(data, options, training, posterior="diagonal", started=False).model


BASELINES: dict[str, Callable[[Environments, FitOptions, Training], Climb]] = {
    "beta-VAE": _beta_vae,
    "VaDE": _vade,
    "iVAE": _ivae,
    "PCA": _pca,
    "untrained": _untrained,
}


def fit_baseline(name: str, data: Environments, options: FitOptions, training: Training) -> Fit:
    """One of BASELINES. iVAE takes the environments as its auxiliary variable."""
    model = BASELINES[name](data, FitOptions(factors=sum(latent_counts(data, options)), style=0), training)
    method = f"The baseline {name}."
    return as_fit(model, data, tests=None, recovery="noise", guarantee="None.", method=method)
