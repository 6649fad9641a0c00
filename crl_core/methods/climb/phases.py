"""The steps that CLIMB's fits and its baselines are put together from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from crl_core.arrays import Index, Matrix
from crl_core.environments import Environments
from crl_core.errors import InputError
from crl_core.fits import FitOptions
from crl_core.methods.climb.model import CODERS, Climb, Posterior, standard_log_density
from crl_core.neural.descent import Schedule, Split, in_blocks, seeded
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
class Learner:
    """A model, and its prepared rows on the device. labels: each row's mixture component, if known.

    split: of all rows as one environment, since the mixture's weights are learned from their proportions.
    """

    model: Climb
    values: Tensor
    labels: Index | None
    split: Split

    def train(
        self, name: str, modules: Sequence[nn.Module], loss: Term, batch: int, schedule: Schedule
    ) -> None:
        """Minimise the mean over the rows of `loss`."""
        labels = None if self.labels is None else torch.as_tensor(self.labels, device=self.values.device)

        def on(rows: Tensor, generator: torch.Generator) -> Tensor:
            return loss(self.values[rows[0]], None if labels is None else labels[rows[0]], generator).mean()

        self.split.fit(name, modules, on, batch, schedule)

    def train_bound(self, name: str, prior: Term, schedule: Schedule | None = None, beta: float = 1) -> None:
        """Maximise E_q log p(x | c, z) - beta KL(q || prior) (equation 9).

        A `prior` that is a module is trained too. The schedule is by default the coder's.
        """

        def loss(y: Tensor, labels: Tensor | None, generator: torch.Generator) -> Tensor:
            draw = self.model.draw(y, generator)
            density = prior(draw.latents, labels, generator)
            return -(draw.log_likelihood + beta * (density + draw.entropy))

        modules = [part for part in (self.model, prior) if isinstance(part, nn.Module)]
        self.train(name, modules, loss, self.model.coder.batch, schedule or self.model.coder.schedule)

    def train_mechanisms(self) -> None:
        """Fit the flows on the model's graph, and the priors, to the encoded rows by maximum likelihood."""
        model = self.model

        def loss(latents: Tensor, labels: Tensor | None, _: torch.Generator) -> Tensor:
            return -model.log_prior(latents, labels)

        encoded = replace(self, values=model.on_device(self.centres()))
        modules = [part for part in (model.mechanisms, model.noise_prior, model.style_prior) if part]
        encoded.train("climb-mechanisms", modules, loss, MECHANISM_BATCH, MECHANISMS)

    def centres(self) -> Matrix:
        """Each row's (c, z) at the centre of its posterior."""
        return in_blocks(self.model.latents, self.values)

    def mixture_prior(self, latents: Tensor, labels: Tensor | None, generator: torch.Generator) -> Tensor:
        """The model's mixtures on the latents themselves, without the flows."""
        model = self.model
        return model.noise_prior.log_density(latents[:, : model.factors], labels) + model.log_style(latents)


def latent_counts(data: Environments, options: FitOptions) -> tuple[int, int]:
    """The numbers of factors and of style latents. By default each intervened node has a factor."""
    coder = CODERS["images" if data.image else "vectors"]
    return options.factors or data.nodes, coder.style if options.style is None else options.style


def assemble(
    data: Environments, options: FitOptions, training: Training, posterior: Posterior, started: bool = True
) -> Learner:
    """A model with the coder that suits the data, and the rows to train it on.

    Each environment is a mixture component; without labels there are factors + 1 (the paper's assumption 4).
    started: False leaves the coder at its random weights.
    """
    factors, style = latent_counts(data, options)
    count, columns = data.values.shape
    kept = min(count, columns, max(KEPT, 2 * (factors + style)))
    vectors = {"columns": columns, "kept": kept, "hidden": HIDDEN}
    coder, sizes = ("images", {"image": list(data.image)}) if data.image else ("vectors", vectors)
    components = len(data.node) + 1 if data.nodes else factors + 1
    split = Split(np.zeros(count), training, min(HELD_SHARE, MOST_HELD / count))
    x = torch.from_numpy(np.require(data.values, np.float32, ["C", "W"]))
    with seeded(training.seed), torch.no_grad():
        model = Climb(factors, style, components, style + 1, options.flow, posterior, coder, sizes)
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
    return Learner(
        model.to(split.device), y.to(split.device), data.environment if data.nodes else None, split
    )


def standard_prior(latents: Tensor, labels: Tensor | None, generator: torch.Generator) -> Tensor:
    """The prior of a plain VAE."""
    return standard_log_density(latents)
