"""Each program's interventions: its strongest perturbations, or the guides of its only one."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from crl_core.arrays import Index
from crl_core.environments import Environments
from crl_core.layout import CONTROL, MIN_CELLS
from crl_core.methods.gscale.checks import discrepant
from crl_core.wording import listed
from crlflow.data.vocabulary import MIN_CELLS
from crlflow.tasks.figures import Exhibit
from crlflow.tasks.programs import Programs

# Two suffice in theory. Of four, two are likelier to differ, and the classifier's cost grows as their square.
MOST_INTERVENTIONS = 4
TWO, ALIKE, ONE = "two or more that differ", "none that differ", "only one"
COST = (
    "GSCALE-I identifies a latent variable by comparing two different interventions on it. Without them, the "
    "latent may be mixed with the program's causes or with other programs, and its genes and edges with it"
)


@dataclass(frozen=True)
class Interventions:
    names: list[str]  # of environments 1..m
    node: Index  # (m,), into Programs.names; each program's strongest comes first
    environment: Index  # (cells,): 0 for a control, -1 for a cell that is not fitted


def choose_interventions(grouping: Programs, condition: np.ndarray, guide: np.ndarray) -> Interventions:
    """condition, guide: (cells,), "" where there is none."""
    environment, names, node = np.where(condition == CONTROL, 0, -1), [], []
    cells_of = pd.Series(condition).groupby(condition).indices
    for number, program in enumerate(grouping.names):
        members = grouping.members["perturbation"][grouping.members["program"] == program]
        arms = {member: cells_of[member] for member in members.head(MOST_INTERVENTIONS)}
        if len(arms) == 1:
            arms = _by_guide(cells_of[members.iloc[0]], guide) or arms
        for name, cells in arms.items():
            names.append(name)
            node.append(number)
            environment[cells] = len(names)
    return Interventions(names, np.array(node, int), environment)


def _by_guide(cells: Index, guide: np.ndarray) -> dict[str, Index]:
    """The cells of a perturbation's commonest guides, if two or more have enough."""
    sizes = pd.Series(guide[cells]).value_counts().sort_index().sort_values(ascending=False, kind="stable")
    names = [name for name, size in sizes.items() if name and size >= MIN_CELLS][:MOST_INTERVENTIONS]
    return {name: cells[guide[cells] == name] for name in names} if len(names) > 1 else {}


def standings(latents: Environments) -> list[str]:
    """What each node has of the two different interventions that the theory needs."""
    counts = np.bincount(latents.node)
    return [
        TWO if differ else ALIKE if count > 1 else ONE
        for differ, count in zip(discrepant(latents), counts, strict=True)
    ]


def shortfalls(names: list[str], standing: list[str]) -> Iterator[str]:
    """The programs that lack what the theory needs, and what that costs."""
    lacks = {
        ONE: "have only one intervention, with no second perturbation or guide",
        ALIKE: "have interventions that cannot be told apart, which count as one",
    }
    lacking = {
        lack: [name for name, has in zip(names, standing, strict=True) if has == lack] for lack in lacks
    }
    if parts := [
        f"These programs {lacks[lack]}: {listed(who, len(who))}." for lack, who in lacking.items() if who
    ]:
        yield f"{' '.join(parts)} {COST}. A further perturbation of another strength would settle it."


def overview(names: list[str], chosen: Interventions, standing: list[str]) -> Exhibit:
    """The report's table of what each latent variable rests on."""
    sizes = np.bincount(chosen.environment[chosen.environment > 0] - 1)
    arms = pd.Series([f"{name} ({size:,})" for name, size in zip(chosen.names, sizes, strict=True)])
    table = {
        "program": names,
        "interventions (cells)": arms.groupby(chosen.node).agg(", ".join),
        "has": standing,
    }
    caption = f"The strongest perturbations of each program, or the guides of its only one. {COST}."
    return Exhibit("Interventions on each program", caption, pd.DataFrame(table))
