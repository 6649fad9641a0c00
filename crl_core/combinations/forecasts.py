"""Predicted means with their intervals, and the latent cells around them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri

from crl_core.arrays import Matrix, Vector
from crl_core.combinations.addition import add_gene_by_gene
from crl_core.combinations.latents import Latents, Sampler, draw_latents
from crl_core.combinations.predictor import Members, Plan, Predictor, plan

LEVEL = 0.9
# The standard deviation of what the rule cannot foresee, relative to the singles' changes. The value at which
# 90% intervals cover 90% of the 55 pairs' means in Wessels et al. (2023), their own noise allowed for.
SURPRISE = 0.45
# A mean from neural scores is an average over this many cells at least, good to 0.03 standard deviations.
CELLS_FOR_A_MEAN = 1024


@dataclass(frozen=True)
class Forecast:
    """means, errors: (combinations, genes), the predicted means and their standard errors.

    trust: (combinations,), the weight of score addition. repaired: its sum of scores was no density.
    latents: empty if no cell was drawn.
    """

    means: Matrix
    errors: Matrix
    trust: Vector
    repaired: list[bool]
    latents: list[Latents]
    floor: float

    def interval(self) -> tuple[Matrix, Matrix]:
        """Lower and upper ends at `LEVEL`."""
        margin = ndtri((1 + LEVEL) / 2) * self.errors
        return np.maximum(self.means - margin, self.floor), self.means + margin


def forecast(
    predictor: Predictor,
    combinations: Sequence[Members],
    rng: np.random.Generator,
    cells: int = 0,
    sampler: Sampler | None = None,
    device: str = "cpu",
) -> Forecast:
    """Predict each combination, and draw at least `cells` latent cells of it."""
    singles, responses = predictor.singles, predictor.responses
    plans, sampler = [plan(predictor, members) for members in combinations], sampler or Sampler()
    latents: list[Latents] = []
    if responses is not None and any(responses.networks):
        plans, latents = _by_sampling(predictor, plans, max(cells, CELLS_FOR_A_MEAN), sampler, rng, device)
    elif responses is not None and cells:
        latents = draw_latents(responses, plans, cells, sampler, rng, device)
    changes = np.array([_change(predictor, each) for each in plans])
    joint = [number for number, members in enumerate(combinations) if len(members) > 1]
    if predictor.correction is not None and joint:
        changes[joint] += predictor.correction(singles, [combinations[i] for i in joint], changes[joint])
    energy = np.einsum("ig,ig->g", singles.changes, singles.changes, dtype=float)
    profile = energy / ((energy / singles.gene_noise).sum() + 1e-30)
    floor = 0.0 if predictor.nonnegative else -np.inf
    return Forecast(
        means=np.maximum(singles.control + changes, floor),
        errors=np.sqrt([_variance(predictor, each, profile) for each in plans]),
        trust=np.array([each.trust for each in plans]),
        repaired=[each.repaired for each in latents] or [any(s.repaired for s in p.states) for p in plans],
        latents=latents,
        floor=floor,
    )


def vet_networks(predictor: Predictor, rng: np.random.Generator) -> tuple[Predictor, list[int]]:
    """The predictor without the networks that cannot reproduce their own single, and those singles."""
    responses = predictor.responses
    if responses is None or not any(responses.networks):
        return predictor, []
    trained = [single for single, arrays in enumerate(responses.networks) if arrays]
    found = forecast(predictor, [(single,) for single in trained], rng)
    refused = [single for single, latents in zip(trained, found.latents, strict=True) if not latents.neural]
    networks = [{} if single in refused else arrays for single, arrays in enumerate(responses.networks)]
    return replace(predictor, responses=replace(responses, networks=networks)), refused


def _by_sampling(
    predictor: Predictor,
    plans: list[Plan],
    cells: int,
    sampler: Sampler,
    rng: np.random.Generator,
    device: str,
) -> tuple[list[Plan], list[Latents]]:
    """Read each departure off the chains. Singles are sampled too, so that their networks' errors cancel."""
    assert predictor.responses is not None
    members = sorted({member for each in plans if len(each.members) > 1 for member in each.members})
    alone = [plan(predictor, (member,)) for member in members]
    drawn = draw_latents(predictor.responses, plans + alone, cells, sampler, rng, device)
    latents, means = drawn[: len(plans)], [each.values.mean(axis=0) for each in drawn]
    own = dict(zip(members, means[len(plans) :], strict=True))
    plans = [
        replace(each, departure=mean - sum(own[member] for member in each.members))
        if sampled.neural and len(each.members) > 1
        else each
        for each, sampled, mean in zip(plans, latents, means, strict=False)
    ]
    return plans, latents


def _own_changes(predictor: Predictor, members: Members) -> Matrix:
    """Each member's change in its own target, (r, genes)."""
    singles, rows = predictor.singles, np.array(members)
    return (np.arange(len(singles.control)) == singles.own_gene[rows, None]) * singles.own_change[rows, None]


def _interaction(predictor: Predictor, plan: Plan) -> Vector | float:
    return 0.0 if predictor.responses is None else plan.trust * plan.departure @ predictor.responses.slopes


def _change(predictor: Predictor, plan: Plan) -> Vector:
    """A target's own change is the perturbation itself, so it neither saturates nor falls short."""
    rows = np.array(plan.members)
    changes, own = predictor.singles.changes[rows], _own_changes(predictor, plan.members)
    if (variances := predictor.cell_variances) is not None:
        return add_gene_by_gene(changes + own, variances[1 + rows], variances[0])
    return plan.weights @ changes + own.sum(axis=0) + _interaction(predictor, plan)


def _variance(predictor: Predictor, plan: Plan, profile: Vector) -> Vector:
    """The singles' own uncertainty, and the interaction that they cannot reveal.

    That interaction falls on the genes that the members move, and on those that the screen moves anywhere
    (`profile`, (genes,), of unit length in noise units). Score addition's own term is as large as its error.
    """
    singles, rows = predictor.singles, np.array(plan.members)
    measured = (
        plan.weights**2 @ singles.variances[rows] + (plan.weights.sum() - 1) ** 2 * singles.control_variance
    )
    if len(rows) == 1:
        return measured
    sizes = np.linalg.norm(singles.whitened(rows), axis=1)
    moved = ((singles.changes[rows] + _own_changes(predictor, plan.members)) ** 2).sum(axis=0)
    elsewhere = (sizes.sum() ** 2 - sizes @ sizes) / 2 * profile
    doubt = 1.0 if predictor.published else 1 - plan.trust
    return measured + doubt * SURPRISE**2 * (moved + elsewhere) + _interaction(predictor, plan) ** 2
