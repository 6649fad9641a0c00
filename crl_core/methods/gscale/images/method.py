"""GSCALE-I on pictures. `crl_core.methods.gscale.method` checks the environments, and hands over to this."""

from dataclasses import replace

import numpy as np
import torch

from crl_core.arrays import Index
from crl_core.environments import Environments
from crl_core.errors import InputError
from crl_core.fits import Fit, FitOptions
from crl_core.methods.gscale.checks import complete
from crl_core.methods.gscale.images import published, refined
from crl_core.methods.gscale.images.samples import Album
from crl_core.methods.gscale.images.smooth import Components, smooth_components
from crl_core.methods.gscale.pairing import pair
from crl_core.methods.gscale.verdict import Evidence, conclude
from crl_core.neural.training import Training
from crl_core.scores.estimators import Estimator
from crl_core.scores.networks import PLAIN_RATIO, STRUCTURED_RATIO

# Pairing reads this many components a node, under noise of this share of the n-th's variance. The noise hides
# faint components, which bend, so that two interventions on one node seem to differ in several ways.
PAIRING_COMPONENTS, PAIRING_NOISE = 2, 0.3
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
    album = Album(data, training)
    if options.variant == "published" and options.coupled:
        return published.fit(album, data.node, options, training)
    smooth = smooth_components(album, data.nodes if options.coupled else (len(data.node) + 1) // 2)
    pairings = [data.node] if options.coupled else _pairings(album, smooth, training.seed)
    linear = refined.best_restart(album, smooth, pairings, training)
    if options.variant == "published":
        result = published.fit(album, linear.node, options, training)
    else:
        result = _refined(album, smooth[0], linear, options, training)
    return (
        result if options.coupled else replace(result, node=linear.node, method=f"{PAIRED} {result.method}")
    )


def pairing_views(album: Album, smooth: list[Components], seed: int) -> list[Environments]:
    """The pictures as pairing should see them at each blur, the coarsest first."""
    generator, nodes = torch.Generator().manual_seed(seed), (len(album.labels.node) + 1) // 2
    leading = (blur.values[:, : PAIRING_COMPONENTS * nodes] for blur in smooth)
    return [
        album.labelled(y + PAIRING_NOISE**0.5 * torch.randn(y.shape, generator=generator)) for y in leading
    ]


def _pairings(album: Album, smooth: list[Components], seed: int) -> list[Index]:
    """The distinct pairings that the blurs give."""
    return list(np.unique([pair(view) for view in pairing_views(album, smooth, seed)], axis=0))


def _refined(
    album: Album, coarsest: Components, linear: refined.Restart, options: FitOptions, training: Training
) -> Fit:
    coder = refined.deepen(album, linear, training)
    with torch.no_grad():
        codes = album.through(coder.to_codes)
    missed = refined.learn_decoder(album, coder, codes, training)
    latents = album.labelled(codes, linear.node)
    covered = complete(latents, album.labelled(coarsest.values / coarsest.variances.sqrt()))
    result = conclude(latents, coder.frozen(), options, Evidence(METHOD, covered))
    return replace(result, warnings=result.warnings + [UNDECODED.format(missed)] * (missed > BLURRY))
