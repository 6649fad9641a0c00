"""The default encoder of pictures: linear restarts on blurred pictures, then a convolutional network."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from crl_core.arrays import Index, Matrix
from crl_core.environments import Environments
from crl_core.fits import Fit, FitOptions
from crl_core.methods.gscale.checks import complete
from crl_core.methods.gscale.conclusions import conclude
from crl_core.methods.gscale.images.coder import ImageCoder, PictureSamples
from crl_core.methods.gscale.images.first_latents import Components, guess_latents
from crl_core.methods.gscale.ratios import Ratios
from crl_core.neural.descent import Schedule, seeded

# As a share of the n-th component's variance. Components that are smaller than this learn more slowly.
DAMPING = 0.1
LINEAR = Schedule(learning_rate=0.03, anneal=4)
CONVOLUTIONAL = Schedule(learning_rate=0.001, anneal=10, clip=1.0)
DECODING = Schedule(learning_rate=0.005, steps=250, anneal=6, clip=1.0)
# The pictures of a minibatch in each of the three.
LINEAR_BATCH, CONVOLUTIONAL_BATCH, DECODING_BATCH = 512, 192, 64
# A decoder that misses more of the pictures' variance than this is reported.
BLURRY = 0.3

METHOD = (
    "Latent variables were estimated after GSCALE-I (Varici et al.) with a convolutional encoder, trained "
    "through structured density ratios from the best of several linear encoders of the blurred pictures."
)
UNDECODED = (
    "The decoder misses {0:.0%} of the variance of held-out pictures, so reconstructions and traversals "
    "show only an average picture for each value of the latent variables."
)


@dataclass(frozen=True)
class Restart:
    """A linear encoder: the latents are (pictures - their mean) @ filters.T.

    loss: the held-out cross-entropy of the ratios, plus the share of the pictures that the latents do not
    explain. Ratios alone can hardly tell a latent from its absolute value.
    """

    node: Index
    filters: Tensor
    ratios: Ratios
    loss: float


def best_restart(samples: PictureSamples, smooth: list[Components], pairings: list[Index]) -> Restart:
    """A restart for each blur and each way in which the environments may belong to the nodes."""
    restarts: list[Restart] = []
    for node in pairings:
        guesses = guess_latents([samples.labelled(blur.values, node) for blur in smooth])
        for blur in smooth:
            name = f"restart {len(restarts) + 1}"
            restarts.append(_restart(name, samples, blur, smooth[-1], guesses, node))
    return min(restarts, key=lambda restart: restart.loss)


def fit(samples: PictureSamples, coarsest: Components, linear: Restart, options: FitOptions) -> Fit:
    """Go on from the best restart to the latents, their graph, and a decoder."""
    coder = deepen(samples, linear)
    with torch.no_grad():
        codes = samples.through(coder.to_codes)
    missed = learn_decoder(samples, coder, codes)
    latents = samples.labelled(codes, linear.node)
    covered = complete(latents, samples.labelled(coarsest.values / coarsest.variances.sqrt()))
    result = conclude(latents, coder.frozen(), options, METHOD, covered)
    return replace(result, warnings=result.warnings + [UNDECODED.format(missed)] * (missed > BLURRY))


def deepen(samples: PictureSamples, linear: Restart) -> ImageCoder:
    """Add a convolutional network that starts at zero, free the mechanisms, and train through the ratios."""
    with seeded(samples.training.seed):
        coder = ImageCoder.starting(samples, len(linear.filters), linear.filters)
    ratios = linear.ratios.requires_grad_()

    def loss(rows: Tensor, _: torch.Generator) -> Tensor:
        return ratios(samples.through(coder.to_codes, rows))

    samples.fit("convolutional encoder", [coder.encoder, ratios], loss, CONVOLUTIONAL_BATCH, CONVOLUTIONAL)
    return coder


def learn_decoder(samples: PictureSamples, coder: ImageCoder, latents: Tensor) -> float:
    """Train the decoder on fixed latents, and return the share of the held-out variance that it misses.

    It does not pull at the encoder, since pictures may also vary in ways that no intervention reaches.
    """

    def loss(rows: Tensor, _: torch.Generator) -> Tensor:
        return torch.cat([coder.errors(latents[part], x) for part, x in samples.blocks(rows)]).mean()

    return samples.fit("decoder", [coder.decoder], loss, DECODING_BATCH, DECODING)


def unexplained(latents: Tensor, values: Tensor) -> float:
    """The share of the squares of `values` (pictures, k) that a quadratic in the latents misses."""
    z = nn.functional.pad(latents.double(), (0, 1), value=1)
    first, second = torch.triu_indices(z.shape[1], z.shape[1])
    terms = z[:, first] * z[:, second]
    fitted = terms @ (torch.linalg.pinv(terms.T @ terms, hermitian=True) @ (terms.T @ values.double()))
    return float((values - fitted).square().sum() / values.square().sum())


def _restart(
    name: str, samples: PictureSamples, blur: Components, finest: Components, guesses: Matrix, node: Index
) -> Restart:
    """Regress the guesses on the components, then train. Linear mechanisms punish a folded latent."""
    n, scales = len(guesses.T), (blur.variances + DAMPING).rsqrt()
    inputs = blur.values * scales
    with seeded(samples.training.seed):
        encoder = nn.Linear(len(scales), n, bias=False)
    encoder.weight.data = torch.tensor(guesses.T, dtype=torch.float32) @ inputs / len(inputs)
    ratios = _linear_ratios(samples.labelled(encoder(inputs), node), samples.training.seed)

    def loss(rows: Tensor, _: torch.Generator) -> Tensor:
        return ratios(encoder(inputs[rows].to(samples.device)))

    entropy = samples.fit(name, [encoder, ratios], loss, LINEAR_BATCH, LINEAR)
    weights = encoder.weight.detach()
    missed = unexplained(inputs @ weights.T, finest.values)
    return Restart(node, weights * scales @ blur.filters, ratios, entropy + missed)


def _linear_ratios(latents: Environments, seed: int) -> Ratios:
    """Every mechanism starts without parents. Its network is held at zero until `deepen`."""
    ratios = Ratios(latents, np.zeros((latents.nodes, latents.nodes), bool), seed)
    ratios.reads = 1 - torch.eye(latents.nodes)
    nn.init.zeros_(ratios.last)
    for weight in (ratios.first, ratios.bias, ratios.last):
        weight.requires_grad_(False)
    return ratios
