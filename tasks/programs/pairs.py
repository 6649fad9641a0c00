"""Programs as pairs, for measurements where an intervention may change a variance and no mean."""

import importlib
from collections.abc import Iterator
from functools import partial

import numpy as np

from crl_core.environments import Environments
from crl_core.layout import Layout
from crl_core.programs.finding import Grouping
from crl_core.programs.grouping import stability
from crl_core.programs.profiles import MOST_PROGRAMS, Profiles
from crlflow.tasks.gscale.space import Measured

GUESSED = (
    "The programs are pairs of perturbations that were matched from the data, which can join a variable with "
    "its close child. If you know which belong together, give --groups."
)
METHOD = (
    "Their mean shifts did not group the active perturbations, so they were matched in pairs that differ "
    "along one direction, as two hard interventions on one variable do. "
    "Stability is the mean Jaccard index with the pairs found in each half of the samples."
)


def in_pairs(
    pairing: str,
    space: Measured,
    layout: Layout,
    profiles: Profiles,
    shifted: Grouping,
    asked: int | None,
    seed: int,
) -> Grouping | None:
    """The pairs that the module `pairing` finds, if the shifts left most perturbations alone."""
    rank = np.argsort(-shifted.strength, kind="stable")
    members, program = [shifted.perturbations[row] for row in rank], shifted.program[rank]
    if not 2 <= len(members) <= 2 * (asked or MOST_PROGRAMS):
        return None
    measurable = np.isin(members, np.array(profiles.perturbations)[profiles.signatures.measurable])
    if np.mean(measurable & (np.bincount(program)[program] > 1)) > 0.5:
        return None

    module, each = importlib.import_module(pairing), np.arange(len(members))
    _, data = space.sample(layout.environment(members), each, seed, module.PAIRING_SAMPLES)
    regroup = partial(module.group_in_pairs, nodes=asked, seed=seed)
    node = regroup(data)
    if node.max() + 1 == len(members):
        return None
    # A sign compares mean shifts, so it is kept only where those agreed.
    first, sign = np.unique(node, return_index=True)[1][node], shifted.sign[rank]
    sign = np.where(program == program[first], sign * sign[first], 1)
    return Grouping.of(
        members, node, sign, shifted.strength[rank], stability(node, _halves(data), regroup), each
    )


def _halves(data: Environments) -> Iterator[Environments]:
    """Alternate samples of each environment."""
    rows = np.argsort(data.environment, kind="stable")
    return (data.take(rows[start::2]) for start in (0, 1))
