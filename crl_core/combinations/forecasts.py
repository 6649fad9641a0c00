"""Predicted means with their intervals, and the latent cells around them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
from scipy.special import ndtri

from crl_core.arrays import Index, Matrix, Vector
from crl_core.combinations.addition import add_gene_by_gene
from crl_core.combinations.corrections import Correction, Sets
from crl_core.combinations.denoising import Singles
from crl_core.combinations.latents import LARGEST_R_HAT, Latents, Sampler, draw_latents
from crl_core.combinations.predictor import Members, Plan, Predictor, interaction, plan
from crl_core.wording import listed

LEVEL = 0.9
# The standard deviation of what the rule cannot foresee, relative to the singles' changes. The value at which
# 90% intervals cover 90% of the 55 pairs' means in Wessels et al. (2023), their own noise allowed for.
SURPRISE = 0.45
# A mean from neural scores is an average over this many cells at least, good to 0.03 standard deviations.
CELLS_FOR_A_MEAN = 1024


@dataclass(frozen=True)
class Forecast:
    """means: (combinations, genes), as are the three variances.

    noise: from the singles' sampling. doubts: from not knowing how they interact.
    exposure: what an unforeseen interaction as large as the singles' changes would add.
    inert: the members of each that were left out as such.
    trust: (combinations,), the weight of score addition. repaired: its sum of scores was no density.
    latents: empty if no cell was drawn.
    """

    means: Matrix
    noise: Matrix
    doubts: Matrix
    exposure: Matrix
    trust: Vector
    repaired: list[bool]
    inert: list[set[int]]
    latents: list[Latents]
    floor: float

    @property
    def errors(self) -> Matrix:
        """The means' standard errors."""
        return np.sqrt(self.noise + self.doubts)

    def take(self, rows: Index) -> "Forecast":
        """The means and variances of some of the combinations."""
        taken = {
            name: getattr(self, name)[rows] for name in ("means", "noise", "doubts", "exposure", "trust")
        }
        taken |= {name: [getattr(self, name)[row] for row in rows] for name in ("repaired", "inert")}
        return Forecast(**taken, latents=[], floor=self.floor)

    def corrected(self, correction: Correction, singles: Singles, combinations: Sets) -> "Forecast":
        """With what combinations have taught. A single stays, also beside an inert one that was in none."""
        seen, each = set().union(*correction.members), zip(combinations, self.inert, strict=True)
        joint = np.array([[len({*members} - (inert - seen)) > 1] for members, inert in each])
        means = self.means + joint * correction(singles, combinations, self.means - singles.control)
        doubts = self.doubts if correction.surprise is None else correction.surprise**2 * self.exposure
        return replace(self, means=np.maximum(means, self.floor), doubts=doubts)

    def interval(self) -> tuple[Matrix, Matrix]:
        """Lower and upper ends at `LEVEL`."""
        margin = ndtri((1 + LEVEL) / 2) * self.errors
        return np.maximum(self.means - margin, self.floor), self.means + margin

    def diagnostics(self, labels: Sequence[str]) -> dict[str, Sequence[Any]]:
        """The columns of a table with a row for each combination."""
        columns: dict[str, Sequence[Any]] = {"combination": labels}
        if self.latents:
            columns["acceptance"] = [each.acceptance for each in self.latents]
            columns["r_hat"] = [each.r_hat for each in self.latents]
            columns["ess"] = [each.effective_size for each in self.latents]
        return columns | {"repaired": self.repaired}


def sampler_warnings(diagnostics: Mapping[str, Sequence[Any]]) -> list[str]:
    """What the user must be told of the columns of `Forecast.diagnostics`."""
    labels, r_hat, warnings = diagnostics.get("combination", []), diagnostics.get("r_hat", []), []
    if repaired := list(compress(labels, diagnostics.get("repaired", []))):
        warnings.append(
            f"The summed scores of {listed(repaired)} were no density, or their chains strayed. They were "
            "repaired with Gaussian or mixture scores, adding means and variances where those fail too."
        )
    if unsettled := list(compress(labels, np.greater(r_hat, LARGEST_R_HAT))):
        warnings.append(
            f"The chains of {listed(unsettled)} did not converge (R-hat up to {np.max(r_hat):.2f}), "
            "so their cells may be unrepresentative. Raise `steps` in the section [sampler] and run again."
        )
    return warnings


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
    if responses is not None:
        draw = partial(draw_latents, responses, sampler=sampler, rng=rng, device=device)
        if any(responses.networks):
            plans, latents = _by_sampling(predictor, plans, partial(draw, cells=max(cells, CELLS_FOR_A_MEAN)))
        elif cells:
            latents = draw(plans, cells)
    changes = np.array([_change(predictor, each) for each in plans])
    energy = np.einsum("ig,ig->g", singles.changes, singles.changes, dtype=float)
    profile = energy / ((energy / singles.gene_noise).sum() + 1e-30)
    floor = 0.0 if predictor.nonnegative else -np.inf
    noise, doubts, exposure = np.swapaxes([_variances(predictor, each, profile) for each in plans], 0, 1)
    found = Forecast(
        means=singles.control + changes,
        noise=noise,
        doubts=doubts,
        exposure=exposure,
        trust=np.array([each.trust for each in plans]),
        repaired=[each.repaired for each in latents] or [any(s.repaired for s in p.states) for p in plans],
        inert=[set(compress(each.members, each.tempering == 0)) for each in plans],
        latents=latents,
        floor=floor,
    )
    if predictor.correction:
        return found.corrected(predictor.correction, singles, combinations)
    return replace(found, means=np.maximum(found.means, floor))


def _by_sampling(
    predictor: Predictor, plans: list[Plan], draw: Callable[[list[Plan]], list[Latents]]
) -> tuple[list[Plan], list[Latents]]:
    """Read each departure off the chains. Singles are sampled too, so that their networks' errors cancel."""
    members = sorted({member for each in plans if len(each.members) > 1 for member in each.members})
    drawn = draw(plans + [plan(predictor, (member,)) for member in members])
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


def _change(predictor: Predictor, plan: Plan) -> Vector:
    """A target's own change is the perturbation itself, so it does not saturate."""
    rows = np.array(plan.members)
    changes, own = predictor.singles.changes[rows], _own_changes(predictor, plan.members)
    if (variances := predictor.cell_variances) is not None:
        return add_gene_by_gene(changes + own, variances[1 + rows], variances[0])
    beside, own = plan.weights @ changes + interaction(predictor, plan), own.sum(axis=0)
    if predictor.nonnegative and not predictor.published and predictor.gain is None:
        # A knockdown takes its share of what the partners leave of its gene.
        lowered, control = np.flatnonzero(own < 0), predictor.singles.control[own < 0]
        before, left, alone = (
            np.expm1(np.clip(control + x, 0, 30)) for x in (0, beside[lowered], own[lowered])
        )
        own[lowered] = np.log1p(left * alone / np.maximum(before, 1e-12)) - control - beside[lowered]
    return beside + own


def _variances(predictor: Predictor, plan: Plan, profile: Vector) -> tuple[Vector, Vector, Vector]:
    """The `noise`, `doubts` and `exposure` of a `Forecast`.

    An unforeseen interaction falls on the genes that the members move, and on those that the screen moves
    anywhere (`profile`, (genes,), of unit length in noise units). A foreseen one is as large as its error.
    """
    singles, rows = predictor.singles, np.array(plan.members)
    noise = np.where(plan.tempering > 0, plan.weights**2, 1) @ singles.variances[rows]
    noise += (plan.weights.sum() - 1) ** 2 * singles.control_variance
    if len(rows) == 1:
        return noise, np.zeros(len(noise)), np.zeros(len(noise))
    sizes = np.linalg.norm(singles.whitened(rows), axis=1)
    moved = ((singles.changes[rows] + _own_changes(predictor, plan.members)) ** 2).sum(axis=0)
    exposure = moved + (sizes.sum() ** 2 - sizes @ sizes) / 2 * profile
    # The intervals of format version 1 were set with its gain.
    lost = (plan.weights - 1) * (predictor.gain is None)
    foreseen = lost @ singles.changes[rows] + interaction(predictor, plan)
    doubt = 1.0 if predictor.published else 1 - plan.trust
    return noise, doubt * SURPRISE**2 * exposure + foreseen**2, exposure
