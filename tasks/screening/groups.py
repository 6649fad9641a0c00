"""The user's own grouping, applied to the active perturbations."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from crl_core.arrays import Index
from crl_core.errors import InputError
from crlflow.data.tables import read_groups
from crlflow.tasks.naming import GENE_COLUMN, listed


@dataclass(frozen=True)
class GivenGroups:
    names: list[str]
    labels: Index  # (active perturbations,) into `names`, or -1
    warnings: list[str]


def given_groups(path: Path, singles: list[str], active: list[str]) -> GivenGroups:
    """A program needs a member with a detectable effect. Programs keep the file's order."""
    program = read_groups(path)
    known, effective = set(singles), set(active)
    if not known & program.keys():
        raise InputError(
            f"{path.name} names none of this screen's perturbations. It has {listed(list(program))}; "
            f"the screen has {listed(singles)}."
        )
    if GENE_COLUMN in program.values():
        raise InputError(
            f"{path.name} has a program called {GENE_COLUMN!r}, a column of the results. Rename it."
        )
    names = list(dict.fromkeys(name for single, name in program.items() if single in effective))
    problems = {
        "are not among the perturbations tested": [single for single in program if single not in known],
        "have no detectable effect, and so no program": [s for s in program if s in known - effective],
        "have an effect but no group, and so no program": [s for s in active if s not in program],
    }
    warnings = [f"Under --groups, these {what}: {listed(who)}." for what, who in problems.items() if who]
    labels = np.array([names.index(program[single]) if single in program else -1 for single in active], int)
    return GivenGroups(names, labels, warnings)
