"""GSCALE-I on pictures. `crl_core.methods.gscale.method` checks the environments, and hands over to this."""

from dataclasses import replace

import numpy as np
import torch

from crl_core.arrays import Index
from crl_core.environments import Environments
from crl_core.errors import InputError
from crl_core.fits import Fit, FitOptions
from crl_core.methods.gscale.checks import complete
from crl_core.methods.gscale.conclusions import Evidence, conclude
from crl_core.methods.gscale.grouping import match, pairing_costs, pairing_views
from crl_core.methods.gscale.images import published, refined
from crl_core.methods.gscale.images.first_latents import Components, smooth_components
from crl_core.methods.gscale.images.samples import PictureSamples
from crl_core.neural.training import Training
from crl_core.scores.estimators import Estimator
from crl_core.scores.networks import PLAIN_RATIO, STRUCTURED_RATIO

# A decoder that misses more of the pictures' variance than this is reported.
BLURRY = 0.3

METHOD = (
    "Latent variables were estimated after GSCALE-I (Varici et al.) with a convolutional encoder, trained "
    "through structured density ratios from the best of several linear encoders of the blurred pictures."
)
PAIRED = "The environments were paired by how nearly their blurred pictures differ along one direction."
UNDECODED = (
    "The decoder misses {0:.0%} of the variance of held-out pictures, so reconstructions and traversals "
    "show only an average picture for each value of the latent variables."
)


def fit(data: Environments, options: FitOptions, training: Training, estimator: Estimator | None) -> Fit:
    """Latent variables of the pictures, their graph, and a decoder."""
    if options.encoder is not None:
        raise InputError("Pictures have a convolutional encoder. Leave out `encoder`, which is for vectors.")
    if estimator not in (None, STRUCTURED_RATIO, PLAIN_RATIO):
        raise InputError("The scores of pictures come from convolutional classifiers. Leave out --scores.")
    samples = PictureSamples(data, training)
    if options.variant == "published" and options.coupled:
        return published.fit(samples, data.node, options)
    smooth = smooth_components(samples, data.nodes if options.coupled else (len(data.node) + 1) // 2)
    pairings = [data.node] if options.coupled else _pairings(samples, smooth)
    linear = refined.best_restart(samples, smooth, pairings)
    if options.variant == "published":
        result = published.fit(samples, linear.node, options)
    else:
        result = _refined(samples, smooth[0], linear, options)
    return (
        result if options.coupled else replace(result, node=linear.node, method=f"{PAIRED} {result.method}")
    )


def _pairings(samples: PictureSamples, smooth: list[Components]) -> list[Index]:
    """The distinct pairings that the blurs give."""
    return list(np.unique([match(pairing_costs(view)) for view in pairing_views(samples, smooth)], axis=0))


def _refined(
    samples: PictureSamples, coarsest: Components, linear: refined.Restart, options: FitOptions
) -> Fit:
    coder = refined.deepen(samples, linear)
    with torch.no_grad():
        codes = samples.through(coder.to_codes)
    missed = refined.learn_decoder(samples, coder, codes)
    latents = samples.labelled(codes, linear.node)
    covered = complete(latents, samples.labelled(coarsest.values / coarsest.variances.sqrt()))
    result = conclude(latents, coder.frozen(), options, Evidence(METHOD, covered))
    return replace(result, warnings=result.warnings + [UNDECODED.format(missed)] * (missed > BLURRY))
