"""The steps that CLIMB's fits and its baselines are put together from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pkgutil import resolve_name

import numpy as np
import torch
from torch import Tensor, nn

from crl_core.arrays import Index, Matrix
from crl_core.environments import Environments
from crl_core.errors import InputError
from crl_core.fits import FitOptions
from crl_core.methods.climb.coders import CODERS, Coder
from crl_core.methods.climb.flows import Flow
from crl_core.methods.climb.mixtures import Mixture
from crl_core.methods.climb.model import Climb, MixturePrior, Posterior, standard_log_density
from crl_core.neural.descent import Schedule, in_blocks, seeded
from crl_core.neural.split import Split
from crl_core.neural.training import Training

# The validation rows only choose among rounds, for which a few hundred are enough.
HELD_SHARE, MOST_HELD = 0.1, 500
# Vectors are reduced to this many principal components, as single cells usually are, or twice the latents.
KEPT = 50
# Units in each hidden layer of the vector coder.
HIDDEN = 64
# A principal component with this share of the leading ones' spread is rounding error.
FLAT = 1e-4
# Rows that are prepared at a time, and from which the size of the noise is first taken.
BLOCK = 1000
# The mechanisms start at the best linear ones, so a round that finds nothing better soon ends their fit.
MECHANISMS = Schedule(learning_rate=0.01, steps=50, improvement=2e-3, patience=2)
MECHANISM_BATCH = 256

# A loss or log density (rows,) of some values, given their labels if any, and a generator for its own draws.
Term = Callable[[Tensor, Tensor | None, torch.Generator], Tensor]


@dataclass(frozen=True)
class Rows:
    """Prepared rows on the device. labels: each row's mixture component, if known.

    split: of all rows as one environment, since the mixture's weights are learned from their proportions.
    """

    values: Tensor
    labels: Index | None
    split: Split

    def fit(
        self, name: str, modules: Sequence[nn.Module], loss: Term, batch: int, schedule: Schedule
    ) -> None:
        """Minimise the mean over the rows of `loss`."""
        labels = None if self.labels is None else torch.as_tensor(self.labels, device=self.values.device)

        def on(rows: Tensor, generator: torch.Generator) -> Tensor:
            return loss(self.values[rows[0]], None if labels is None else labels[rows[0]], generator).mean()

        self.split.fit(name, modules, on, batch, schedule)


def latent_counts(data: Environments, options: FitOptions) -> tuple[int, int]:
    """The numbers of factors and of style latents. By default each intervened node has a factor."""
    coder: type[Coder] = resolve_name(CODERS["images" if data.image else "vectors"])
    return options.factors or data.nodes, coder.style if options.style is None else options.style


def assemble(
    data: Environments,
    factors: int,
    style: int,
    training: Training,
    *,
    flow: Flow = "affine",
    posterior: Posterior = "full",
    started: bool = True,
) -> tuple[Climb, Rows]:
    """A model with the coder that suits the data, and the rows to train it on.

    Each environment is a mixture component; without labels there are factors + 1 (the paper's assumption 4).
    started: False leaves the coder at its random weights.
    """
    count, columns = data.values.shape
    kept = min(count, columns, max(KEPT, 2 * (factors + style)))
    vectors = {"columns": columns, "kept": kept, "hidden": HIDDEN}
    coder, sizes = ("images", {"image": list(data.image)}) if data.image else ("vectors", vectors)
    components = len(data.node) + 1 if data.nodes else factors + 1
    split = Split(np.zeros(count), training, min(HELD_SHARE, MOST_HELD / count))
    x = torch.from_numpy(np.require(data.values, np.float32, ["C", "W"]))
    with seeded(training.seed), torch.no_grad():
        model = Climb(factors, style, components, style + 1, flow, posterior, coder, sizes)
        model.coder.adapt(x)
        y = model.coder.prepare(x)
        if not data.image and y[:, model.width - 1].std() < FLAT:
            raise InputError(
                f"The columns span fewer than {model.width} dimensions, so they cannot hold that many "
                "factors and style latents. Ask for fewer."
            )
        if started:
            model.coder.start(y)
        few = y[split.order[:BLOCK]]
        misfit = few - model.generate(model.latents(few))
        model.log_sigma.copy_(misfit.square().mean().clamp(min=few.var() / 100).log() / 2)
    return model.to(split.device), Rows(y.to(split.device), data.environment if data.nodes else None, split)


def standard_prior(latents: Tensor, labels: Tensor | None, generator: torch.Generator) -> Tensor:
    """The prior of a plain VAE."""
    return standard_log_density(latents)


def mixture_prior(model: Climb) -> Term:
    """The model's mixtures on the latents themselves, without the flows."""
    n = model.factors
    return lambda latents, labels, _: model.log_mixtures(latents[:, :n], latents[:, n:], labels)


def train_bound(
    name: str, model: Climb, rows: Rows, schedule: Schedule, prior: Term, beta: float = 1.0
) -> None:
    """Maximise E_q log p(x | c, z) - beta KL(q || prior) (equation 9).

    A `prior` that is a module is trained too.
    """

    def loss(y: Tensor, labels: Tensor | None, generator: torch.Generator) -> Tensor:
        draw = model.draw(y, generator)
        density = prior(draw.latents, labels, generator)
        return -(draw.log_likelihood + beta * (density + draw.entropy))

    modules = [part for part in (model, prior) if isinstance(part, nn.Module)]
    rows.fit(name, modules, loss, model.coder.batch, schedule)


def train_mechanisms(model: Climb, rows: Rows) -> None:
    """Fit the flows on the model's graph, and the priors, to the encoded rows by maximum likelihood."""

    def loss(latents: Tensor, labels: Tensor | None, _: torch.Generator) -> Tensor:
        return -model.log_prior(latents, labels)

    encoded = replace(rows, values=on_device(centres(model, rows), model))
    modules = [part for part in (model.mechanisms, model.noise_prior, model.style_prior) if part]
    encoded.fit("climb-mechanisms", modules, loss, MECHANISM_BATCH, MECHANISMS)


def centres(model: Climb, rows: Rows) -> Matrix:
    """Each row's (c, z) at the centre of its posterior."""
    return in_blocks(model.latents, rows.values)


def on_device(values: Matrix, model: Climb) -> Tensor:
    """An array as a tensor that the model can take."""
    return torch.tensor(np.ascontiguousarray(values)).to(model.frame)


def turn(model: Climb, matrix: Matrix, latents: Matrix) -> Matrix:
    """Make the model's latents `matrix @ latents`, standardised, and return their new values."""
    centre = latents.mean(axis=0)
    matrix = matrix / (latents @ matrix.T).std(axis=0)[:, None]
    model.turn(on_device(matrix, model), on_device(centre, model))
    return (latents - centre) @ matrix.T


def set_prior(prior: MixturePrior, mixture: Mixture) -> None:
    """Give a prior the weights, means and variances of a fitted mixture."""
    prior.assign(*(torch.tensor(part) for part in (mixture.weights, mixture.means, mixture.variances)))
