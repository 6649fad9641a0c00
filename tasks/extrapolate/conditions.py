"""A screen's conditions as `extrapolate` and `evaluate` read them: cells, sums, scorable combinations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from crl_core.arrays import Index
from crl_core.combinations.cells import ConditionSums, ScreenCells
from crl_core.combinations.predictor import MOST_MEMBERS, Members
from crl_core.wording import listed
from crlflow.data.cache.store import Ref
from crlflow.data.vocabulary import Screen
from crlflow.tasks.factors import Factors
from crlflow.tasks.ingest import open_matrix
from crlflow.tasks.preprocess import Prepared, worth_compiling

# With fewer cells, a measured mean is mostly noise.
FEWEST_CELLS = 30


@dataclass(frozen=True)
class Scorable:
    """labels, members: the combinations that can be scored. left_out: why the others cannot, in sentences."""

    labels: list[str]
    members: list[Members]
    left_out: list[str]


def scorable(screen: Screen, singles: Sequence[str], cells: Mapping[str, float]) -> Scorable:
    """cells: each label's number of cells, NaN where a summary does not say."""
    row = {name: number for number, name in enumerate(singles)}
    labels, members, few, orphans, large = [], [], [], [], []
    for label, targets in sorted(screen.combinations.items()):
        if cells.get(label, 0) < FEWEST_CELLS:
            few.append(label)
        elif not row.keys() >= set(targets):
            orphans.append(label)
        elif len(targets) > MOST_MEMBERS:
            large.append(label)
        else:
            labels.append(label)
            members.append(tuple(row[target] for target in targets))
    reasons = {
        f"they have fewer than {FEWEST_CELLS} cells": few,
        "one of their singles was not measured": orphans,
        f"they have more than {MOST_MEMBERS} targets": large,
    }
    left_out = [
        f"Combinations not scored because {why}: {listed(which)}." for why, which in reasons.items() if which
    ]
    return Scorable(labels, members, left_out)


def open_cells(inputs: tuple[Path, ...], ingest: Ref, prepared: Prepared, factors: Ref) -> ScreenCells:
    """The cells with all their genes."""
    noise, coordinates = factors.load(Factors).noise, factors.matrix("coordinates")
    return ScreenCells(
        matrix=open_matrix(ingest, inputs),
        scale=ingest.peek("scale"),
        size=prepared.size,
        batch=prepared.design.batch,
        own_gene=prepared.own_gene,
        coordinates=coordinates,
        noise=noise.leading(coordinates.shape[1]).control if noise else None,
    )


def shuffled_rows(prepared: Prepared, labels: Sequence[str], rng: np.random.Generator) -> list[Index]:
    """The rows of each label in random order, so that any leading part is a fair sample."""
    rows = pd.Series(prepared.layout.condition).groupby(prepared.layout.condition).indices
    return [rng.permutation(rows.get(label, np.empty(0, int))) for label in labels]


def condition_sums(cells: ScreenCells, groups: Sequence[Index]) -> ConditionSums:
    """One pass over the matrix. groups: the rows of each condition."""
    if not worth_compiling(cells.matrix.shape, cells.scale):
        return cells.sums(groups)
    from crlflow.tasks.preprocess import kernels

    return cells.sums(groups, kernels.add_sums)
