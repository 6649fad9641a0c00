"""The rule that turns singles into a combination.

Score addition holds when the singles move different latent variables that also vary among the controls. So
the rule trusts it as far as the singles show that, and otherwise weighs their denoised changes by `sharing`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress, product

import numpy as np

from crl_core.arrays import Index, Mask, Matrix, Stack, Vector
from crl_core.combinations.addition import Gaussian, add_gaussians
from crl_core.combinations.corrections import Correction
from crl_core.combinations.denoising import Singles
from crl_core.combinations.sharing import Routes, affordable, counted_once, saturated

# The rows of the singles that make up a combination.
Members = tuple[int, ...]

# Where two latents act on a third together, that one term shows in the covariance of both singles, and a sum
# of Gaussian scores counts it twice. Half of its departure from the sum of the means is right for such a
# term. All of it is right along a program that one single cuts off from the other.
GAUSSIAN_CREDIT = 0.5
# Each subset of responding perturbations is a state of its own, so the cost doubles with each member.
MOST_MEMBERS = 8
# The score estimators that need no network.
CLOSED_FORM = ("gaussian", "mixture")


@dataclass(frozen=True)
class Responses:
    """The singles' cells, in k coordinates in which the controls are N(0, I).

    fraction (singles,), shift (singles, k), covariance (singles, k, k): the responders of each single.
    support: (singles,), the `alignment` of each single's change with the controls' own variation, 0 to 1.
        It is no edge's support: stored models fix the field's name.
    noise: (k, k), the coordinates' measurement error. slopes: (k, genes), the genes' regression on them.
    estimator: the name of the score estimator. networks: for a neural one, each single's arrays, or {}.
    """

    fraction: Vector
    shift: Matrix
    covariance: Stack
    support: Vector
    noise: Matrix
    slopes: Matrix
    estimator: str
    networks: list[dict[str, Matrix]]


@dataclass(frozen=True)
class Predictor:
    """program: (singles,), a code shared by the singles of one program, or -1.

    published: the paper's plain score addition, on singles that were not denoised.
    nonnegative: whether no mean can be below zero. responses: None for a condition summary.
    cell_variances: (1 + singles, genes), only for the published rule on a summary that has them.
    correction: what was learned from measured combinations, if that was asked for.
    routes: None if there is no network. gain: only in a stored model of format version 1.
    """

    singles: Singles
    program: Index
    published: bool
    nonnegative: bool
    gain: float | None = None
    responses: Responses | None = None
    cell_variances: Matrix | None = None
    correction: Correction | None = None
    routes: Routes | None = None


@dataclass(frozen=True)
class Plan:
    """One combination: its change is weights @ the singles' changes + trust * departure @ slopes.

    trust: the weight of score addition, from 0 to 1. tempering: (r,), the weight of each score difference.
    departure: (k,), the mean under score addition minus the sum of the singles' means.
    probabilities, states: for each subset of the members that may respond, its chance and its density.
    """

    members: Members
    weights: Vector
    trust: float
    tempering: Vector
    departure: Vector
    probabilities: Vector
    states: list[Gaussian]


def spell(members: Members, singles: Sequence[str]) -> str:
    """A combination's label."""
    return "+".join(sorted(singles[member] for member in members))


def overlap(gram: Matrix) -> Matrix:
    """The share of one change that another explains, if they point the same way: max(cosine, 0)^2."""
    sizes = np.sqrt(np.diag(gram))
    shares = (np.maximum(gram, 0) / (np.outer(sizes, sizes) + 1e-30)) ** 2
    return np.where(np.eye(len(gram), dtype=bool), 1.0, shares)


def plan(predictor: Predictor, members: Members) -> Plan:
    """The plan of the members that are not inert. One that is left alone is predicted as that single."""
    acting = ~inert(predictor, np.array(members))
    if acting.all() or not acting.any():
        return _plan(predictor, members)
    found = _plan(predictor, tuple(compress(members, acting)))
    weights, tempering = np.zeros((2, len(acting)))
    weights[acting], tempering[acting] = found.weights, found.tempering
    trust = found.trust if acting.sum() > 1 else 0.0
    return replace(found, members=members, weights=weights, tempering=tempering, trust=trust)


def inert(predictor: Predictor, rows: Index) -> Mask:
    """The unclear singles that have no program. The published rule and that of format version 1 know none."""
    if predictor.published or predictor.gain is not None:
        return np.zeros(len(rows), bool)
    return predictor.singles.unclear(rows) & (predictor.program[rows] < 0)


def _plan(predictor: Predictor, members: Members) -> Plan:
    """Weigh the members, and add their scores in each state of responders."""
    rows, responses = np.array(members), predictor.responses
    fraction = np.ones(len(rows)) if responses is None else responses.fraction[rows]
    changes = predictor.singles.whitened(rows).astype(float)
    gram = changes @ changes.T
    once = counted_once(gram, limits(predictor, rows))
    # Where the network shows a route, it explains the pair.
    trust = trust_in_scores(predictor, rows) * (
        once.min() if predictor.routes and not predictor.published else 1
    )
    sharing = np.maximum((1 - trust) * overlap(gram), np.eye(len(rows)))
    subsets = product(*([True, False] if share < 1 else [True] for share in fraction))
    chances = {each: float(np.where(each, fraction, 1 - fraction).prod()) for each in subsets}
    if predictor.gain is not None:
        kept = _by_gain(predictor.gain, gram / np.outer(fraction, fraction), chances) / fraction
    else:
        kept = once + _saturation(predictor.singles, rows, once) if trust < 1 else once
    weights, tempering = trust + (1 - trust) * kept, 1 / sharing.sum(axis=1)
    if responses is None:
        return Plan(members, weights, trust, tempering, np.zeros(0), np.zeros(0), [])
    departure, states = np.zeros(responses.shift.shape[1]), []
    for responding, chance in chances.items():
        active = list(compress(range(len(rows)), responding))
        shifts, inside = responses.shift[rows[active]], np.ix_(active, active)
        summed = add_gaussians(shifts, responses.covariance[rows[active]], 1 / sharing[inside].sum(axis=1))
        beyond = _credited(predictor, rows[active], shifts, summed.mean - shifts.sum(axis=0))
        mean = trust * beyond + (weights[active] @ shifts if len(active) > 1 else shifts.sum(axis=0))
        departure += chance * beyond
        states.append(Gaussian(mean, summed.precision, summed.repaired))
    return Plan(members, weights, trust, tempering, departure, np.array(list(chances.values())), states)


def _saturation(singles: Singles, rows: Index, weights: Vector) -> Vector:
    lost = saturated(singles, rows, weights) - weights
    return affordable(singles, rows, lost @ singles.changes[rows]) * lost


def limits(predictor: Predictor, rows: Index) -> Matrix:
    """`Routes.limits`, and within a program the share of its variance that the column's responders lack.

    A perturbation that narrows its program holds it, and a second one then has that much less to move.
    """
    found = predictor.routes.limits(rows) if predictor.routes else np.zeros((len(rows), len(rows)))
    program, responses = predictor.program[rows], predictor.responses
    if responses is None:
        return found
    axes = responses.shift[rows] / (np.linalg.norm(responses.shift[rows], axis=1, keepdims=True) + 1e-30)
    held = 1 - np.einsum("ri,rij,rj->r", axes, responses.covariance[rows], axes)
    return np.maximum(found, held * ((program[:, None] == program) & (program >= 0)))


def _credited(predictor: Predictor, rows: Index, shifts: Matrix, departure: Vector) -> Vector:
    """What counts of a Gaussian sum's departure. The fitted graph says which members lie downstream."""
    if predictor.published:
        return departure
    program, cut = predictor.program[rows], np.zeros(len(departure))
    if predictor.routes and (known := program >= 0).any():
        below = shifts[known][predictor.routes.upstream[np.ix_(program[known], program[known])].any(axis=0)]
        cut = departure @ np.linalg.pinv(below) @ below
    return cut + GAUSSIAN_CREDIT * (departure - cut)


def _by_gain(gain: float, gram: Matrix, chances: dict[tuple[bool, ...], float]) -> Vector:
    """The rule of format version 1, to which such a model's correction was fitted.

    In each state, the overlapping share of each cross term leaves the squared length of the sum.
    """
    weights = np.zeros(len(gram))
    for responding, chance in chances.items():
        if any(responding):
            inner = gram[np.ix_(responding, responding)]
            shared = ((inner * overlap(inner)).sum() - np.trace(inner)) / (inner.sum() + 1e-30)
            weights += chance * gain * np.sqrt(max(1 - shared, 1 / len(inner))) * np.array(responding)
    return weights


def interaction(predictor: Predictor, plan: Plan) -> Vector | float:
    """What score addition adds to the genes beyond the sum of the means, as far as it is trusted."""
    return 0.0 if predictor.responses is None else plan.trust * plan.departure @ predictor.responses.slopes


def trust_in_scores(predictor: Predictor, rows: Index) -> float:
    """Every member must meet the theory's assumption, and no two may act on one program."""
    if predictor.published or len(rows) == 1:
        return 1.0
    programs = predictor.program[rows][predictor.program[rows] >= 0]
    if predictor.responses is None or len(set(programs)) < len(programs):
        return 0.0
    return float(np.sort(predictor.responses.support[rows])[:2].prod())
