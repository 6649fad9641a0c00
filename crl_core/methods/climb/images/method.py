"""CLIMB's default for pictures: read the factors, choose their graph, then learn the style and the decoder.

The likelihood cannot tell the factors from mixtures of them, nor from style. The further assumption here is
that a factor either moves a part of its own, or is an appearance that a whole object shares.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from crl_core.arrays import Mask, Matrix
from crl_core.blocks import pieces
from crl_core.edges import Edges
from crl_core.environments import Environments
from crl_core.fits import Fit, FitOptions, state_guarantee
from crl_core.graphs import touching
from crl_core.methods.climb import refined
from crl_core.methods.climb.conclusions import as_fit
from crl_core.methods.climb.images.coder import ImageCoder
from crl_core.methods.climb.images.first_factors import FEWEST, Start, find_start
from crl_core.methods.climb.images.graph import MOST_ORDERED, find_graph, misfitting, why_mixed
from crl_core.methods.climb.images.readers import BLANK, Reader, enlarged
from crl_core.methods.climb.mixtures import fit_mixture, weighted_mixture
from crl_core.methods.climb.model import standard_log_density
from crl_core.methods.climb.phases import BLOCK, MECHANISM_BATCH, Learner, assemble, latent_counts
from crl_core.neural.descent import Schedule, in_blocks
from crl_core.neural.training import Training

# The mechanisms may be far from linear, as a shadow's length is, so they get a longer fit than for vectors.
MECHANISMS = Schedule(learning_rate=0.05, anneal=15, clip=10.0)

ASSUMPTION = (
    "each factor either moves a part of the picture that no other part overlaps, without driving that "
    "part's other movements, or is the contrast, colour or local pattern of a whole object"
)
IDENTIFIED = state_guarantee(
    "componentwise", "direct", f"{ASSUMPTION}; and no hidden factor drives two of them"
)
NOT_IDENTIFIED = (
    f"The graph is not identified, and no edge is called: {{}}. The factors are identified if {ASSUMPTION}."
)
JOINED = "two parts are ends of one object, so their movements may be mixtures of its properties"
REVERSIBLE = "the factors depend on each other, but the edges fit as well reversed"
NOT_ADDITIVE = "a factor is not a function of its parents plus independent noise, as the edges' tests assume"


@dataclass(frozen=True)
class _Judgement:
    """tests: the called edges, or None. cause: why there are none. mixed: it rules out the factors too."""

    tests: Edges | None = None
    cause: str = ""
    mixed: bool = False
    warnings: list[str] = field(default_factory=list)


def fit(data: Environments, options: FitOptions, training: Training) -> Fit:
    """The factors that the pictures show, and the edges whose conditions hold."""
    assert data.image
    factors, style = latent_counts(data, options)
    start = find_start(data.values, data.image, factors, training.seed)
    if start.reader.count < factors:
        return _learned(data, options, training).withheld(_shortfall(start, factors, len(data.values)))
    if options.style is None and start.whole and len(start.names) == factors:
        style = 0
    readings, collaged = _assemble(data, start, replace(options, style=style), training)
    model, judged = readings.model, _judge(start, readings, options.fdr)
    if judged.tests:
        model.graph.copy_(model.on_device(judged.tests.graph))
    _fit_mechanisms(readings)
    _fit_decoder(collaged)
    if style:
        _free_style(collaged)
    names = "; ".join(start.names[:factors])
    method = f"CLIMB with {options.flow} flows. The factors are, in order: {names}."
    guarantee = IDENTIFIED if judged.tests else NOT_IDENTIFIED.format(judged.cause)
    result = as_fit(model, data, judged.tests, "componentwise", guarantee, method)
    return result.withheld(judged.cause) if judged.mixed else replace(result, warnings=judged.warnings)


def _learned(data: Environments, options: FitOptions, training: Training) -> Fit:
    """The fit of vectors without its sparse rotation, since pixels are not sparse in their causes."""
    learner = assemble(data, options, training, posterior="full")
    refined.find_noise(learner, np.random.default_rng(training.seed))
    method = "CLIMB (Kori et al.) with convolutional networks, fitted in phases."
    return as_fit(learner.model, data, tests=None, recovery="none", guarantee="", method=method)


def _assemble(
    data: Environments, start: Start, options: FitOptions, training: Training
) -> tuple[Learner, Learner]:
    """One model with the start's reader in its coder, to train on the pictures' readings and on collages."""
    reader, rng = start.reader, np.random.default_rng(training.seed)
    learner = assemble(data, options, training, posterior="diagonal")
    model, device = learner.model.cpu(), learner.split.device
    assert isinstance(model.coder, ImageCoder)
    model.coder.reader, model.sizes["coder_sizes"] = reader, reader.sizes
    blocks = [data.values[rows] for rows in pieces(len(data.values), BLOCK)]
    readings = torch.cat([reader(torch.as_tensor(block).float()) for block in blocks])
    learner = replace(learner, values=readings.to(device))
    mixed = (collages(data.values, len(block), reader, start.cells, rng) for block in blocks)
    prepared = torch.cat([model.coder.prepare(block) for block in mixed])
    model.to(device)
    return learner, replace(learner, values=prepared.to(device), labels=None)


def _fit_decoder(collaged: Learner) -> None:
    """Maximise the bound. The factors of a collage are independent, so their prior is a plain one."""

    def prior(latents: Tensor, labels: Tensor | None, generator: torch.Generator) -> Tensor:
        return standard_log_density(latents[:, : collaged.model.factors]) + collaged.model.log_style(latents)

    collaged.train_bound("climb-decoder", prior)


def _free_style(collaged: Learner) -> None:
    """Take out of the style what the factors predict of it, so that an intervention moves that part too."""
    model, latents, n = collaged.model, collaged.centres(), collaged.model.factors
    assert model.style_prior
    with torch.no_grad():
        memberships = model.style_prior.log_joint(model.on_device(latents[:, n:])).softmax(dim=1)
    matrix = np.eye(model.width)
    matrix[n:, :n] = -np.linalg.lstsq(latents[:, :n] - latents[:, :n].mean(axis=0), latents[:, n:])[0].T
    model.turn(matrix, np.zeros(model.width))
    model.style_prior.assign(weighted_mixture(latents @ matrix[n:].T, memberships.cpu().double().numpy().T))


def _fit_mechanisms(readings: Learner) -> None:
    """Fit the flows, then the mixture. A mixture fitted with them would take over their work."""
    model = readings.model

    def loss(c: Tensor, labels: Tensor | None, generator: torch.Generator) -> Tensor:
        u, log_determinant = model.mechanisms.abduct(c, model.graph)
        density = standard_log_density(u) if labels is None else model.noise_prior.log_density(u, labels)
        return -(density + log_determinant)

    modules = [model.mechanisms, model.noise_prior]
    readings.train("climb-mechanisms", modules, loss, MECHANISM_BATCH, MECHANISMS)
    noise = in_blocks(lambda c: model.mechanisms.abduct(c, model.graph)[0], readings.values)
    components, rng = len(model.noise_prior.logits), np.random.default_rng(readings.split.training.seed)
    model.noise_prior.assign(fit_mixture(noise, components, readings.labels, rng))


def _judge(start: Start, readings: Learner, fdr: float) -> _Judgement:
    """Test the factors' axes, and then their graph."""
    factors = readings.values.cpu().double().numpy()[shuffled := readings.split.order]
    labels = None if readings.labels is None else readings.labels[shuffled]
    if start.joined:
        return _Judgement(cause=JOINED, mixed=True)
    if (found := len(start.names)) > start.reader.count:
        cause = f"the pictures show {found} factors, and one left out may drive the others. Ask for {found}"
        return _Judgement(cause=cause, mixed=any(len(extent) > 1 for extent in start.extents))
    if cause := why_mixed(factors, labels, start.extents):
        return _Judgement(cause=cause, mixed=True)
    if found > MOST_ORDERED:
        return _Judgement(cause=f"a graph of pictures is sought among {MOST_ORDERED} factors at most")
    tests, doubtful = find_graph(factors, labels, fdr)
    misfit = misfitting(factors, labels, tests.graph)
    faults = {REVERSIBLE: doubtful, NOT_ADDITIVE: tests.graph & touching(misfit)}
    causes = "; and ".join(cause for cause, edges in faults.items() if edges.any())
    lost = doubtful | faults[NOT_ADDITIVE]
    if causes and (lost == tests.graph).all():
        return _Judgement(cause=causes)
    warning = (
        f"{lost.sum()} of the {tests.graph.sum()} edges that passed their test are not called: {causes}."
    )
    return _Judgement(tests.having(called=tests.graph & ~lost), warnings=[warning] * bool(causes))


def _shortfall(start: Start, factors: int, pictures: int) -> str:
    if pictures < FEWEST:
        return f"factors are read from parts and appearance only with {FEWEST} pictures or more. Give more"
    found = f"only {len(start.names)} of the {factors} factors could be read from parts or appearance"
    advice = f" ({'; '.join(start.names)}). Asking for {len(start.names)} would use them"
    return found + advice * bool(start.names)


def collages(
    values: Matrix, rows: int, reader: Reader, cells: Sequence[Mask], rng: np.random.Generator
) -> Tensor:
    """`rows` flat pictures, each with its simple parts' cells and its ink from different `values`.

    In them the factors that were read no longer depend on each other. An intervention asks for values that
    are never seen together, such as a shadow on the wrong side. A decoder that is trained on collages has
    seen them, and cannot draw one factor from another that usually goes with it.
    """

    def some() -> Tensor:
        drawn = values[rng.integers(len(values), size=rows)]
        return torch.as_tensor(drawn).float().unflatten(1, reader.image)

    pictures = _inked(some(), some(), reader) if reader.looks else some()
    for cell in cells:
        pictures = some().where(enlarged(torch.from_numpy(cell[..., None]), reader.image), pictures)
    return pictures.flatten(1)


def _inked(pictures: Tensor, donors: Tensor, reader: Reader) -> Tensor:
    """The pictures in the contrast and colour of their donors' strongest pixels, as far as those are read."""
    assert reader.appearance
    ink = reader.ink(donors).flatten(1, 2)
    contrast, strongest = ink.abs().amax(dim=2).max(dim=1)
    colour = ink[torch.arange(len(ink)), strongest] / contrast[:, None].clamp(min=BLANK)
    layout = reader.layout(pictures)
    if "contrast" in reader.looks:
        layout = layout * contrast[:, None, None, None]
    if "colour" in reader.looks:
        layout = layout * colour[:, None, None]
    return (reader.appearance.background + layout).clamp(0, 1)
