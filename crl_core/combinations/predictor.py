"""The rule that turns singles into a combination.

Score addition holds when the singles move different latent variables that also vary among the controls. So
the rule trusts it as far as the singles show that, and otherwise adds their denoised changes, saturates
where they share a program, and scales the sum down as real combinations do.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, product

import numpy as np

from crl_core.arrays import Index, Matrix, Stack, Vector
from crl_core.combinations.addition import Gaussian, add_gaussians
from crl_core.combinations.denoising import Singles
from crl_core.combinations.learning import Correction

# The rows of the singles that make up a combination.
Members = tuple[int, ...]

# What is left of the saturated sum. The best of 0.50, 0.55 ... 1.00 on the 126 pairs of Norman et al. (2019);
# `crlflow bench pairs` learns it on each real screen and scores it on the other.
GAIN = 0.8
# Where two latents act on a third together, that one term shows in the covariance of both singles, and a sum
# of Gaussian scores counts it twice. Half of its departure from the sum of the means is right for such a
# term, and still mends three quarters of the squared error where one single cuts the other off.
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
    """

    singles: Singles
    program: Index
    published: bool
    nonnegative: bool
    gain: float = GAIN
    responses: Responses | None = None
    cell_variances: Matrix | None = None
    correction: Correction | None = None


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


def saturation(gram: Matrix) -> float:
    """The factor on a sum of changes with inner products `gram` (r, r), once they saturate.

    The overlapping share of each cross term is dropped from the squared length. So two equal changes make
    sqrt(2) times one of them, and changes at right angles or opposed are simply added.

    >>> round(2 * saturation(np.ones((2, 2))), 3), saturation(np.eye(2))
    (1.414, 1.0)
    """
    shared = (gram * overlap(gram)).sum() - np.trace(gram)
    # With many members, opposed ones can cancel the sum down to less than what is shared.
    return float(np.sqrt(max(1 - shared / (gram.sum() + 1e-30), 1 / len(gram))))


def plan(predictor: Predictor, members: Members) -> Plan:
    """Apply the rule in each state of responders, and average."""
    rows, responses = np.array(members), predictor.responses
    fraction = np.ones(len(rows)) if responses is None else responses.fraction[rows]
    changes = predictor.singles.whitened(rows).astype(float) / fraction[:, None]
    gram, trust = changes @ changes.T, trust_in_scores(predictor, rows)
    sharing = np.maximum((1 - trust) * overlap(gram), np.eye(len(rows)))
    weights, probabilities, states = np.zeros(len(rows)), [], []
    departure = np.zeros(0 if responses is None else responses.shift.shape[1])
    for responding in product(*([True, False] if share < 1 else [True] for share in fraction)):
        chance = float(np.where(responding, fraction, 1 - fraction).prod())
        active = list(compress(range(len(rows)), responding))
        inside = np.ix_(active, active)
        factor = predictor.gain * saturation(gram[inside]) if active and len(rows) > 1 else 1.0
        weights[active] += chance * factor / fraction[active]
        if responses is not None:
            shifts = responses.shift[rows[active]]
            summed = add_gaussians(
                shifts, responses.covariance[rows[active]], 1 / sharing[inside].sum(axis=1)
            )
            beyond = (summed.mean - shifts.sum(axis=0)) * (1 if predictor.published else GAUSSIAN_CREDIT)
            mean = trust * beyond + (trust + (1 - trust) * factor) * shifts.sum(axis=0)
            departure += chance * beyond
            probabilities.append(chance)
            states.append(Gaussian(mean, summed.precision, summed.repaired))
    weights, tempering = trust + (1 - trust) * weights, 1 / sharing.sum(axis=1)
    return Plan(members, weights, trust, tempering, departure, np.array(probabilities), states)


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
