"""A screen's conditions as `extrapolate` and `evaluate` read them: cells, sums, scorable combinations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

from crl_core.arrays import Index
from crl_core.blocks import Chunked, Subset
from crl_core.combinations.cells import ConditionSums, ScreenCells
from crl_core.combinations.denoising import Singles, raw_singles
from crl_core.combinations.means import Means
from crl_core.combinations.predictor import MOST_MEMBERS, Members
from crl_core.preprocessing.normalisation import dense
from crl_core.preprocessing.preparation import Preparation
from crl_core.wording import listed
from crlflow.data.cache.store import Ref
from crlflow.data.vocabulary import Screen
from crlflow.tasks.factors import Factors
from crlflow.tasks.ingest import open_matrix
from crlflow.tasks.preprocess import Prepared, worth_compiling
from crlflow.tasks.summaries import Summary, open_summary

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
        if label not in cells and (screen.bulk or any(screen.contexts)):
            continue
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


@dataclass(frozen=True)
class SingleCells:
    """One context's cells, of one perturbation or combination each. values: of the selected genes."""

    prepared: Preparation
    cells: ScreenCells
    values: Chunked
    rows: Index  # into the screen's cells

    @property
    def singles(self) -> list[str]:
        return self.prepared.layout.singles

    @property
    def cell_counts(self) -> dict[str, float]:
        return pd.Series(self.prepared.layout.condition).value_counts().to_dict()


@dataclass(frozen=True)
class JointMeans:
    """One context of a crowded screen, as the means of cells with no perturbation and with each alone."""

    singles: list[str]
    measured: Means
    raw: Singles
    cell_counts: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, prepared: Preparation, cells: ScreenCells) -> "JointMeans":
        joint, kept = prepared.joint, prepared.layout.kept
        assert joint
        sums, rank = np.zeros((len(joint.inverse) + 1, cells.matrix.shape[1])), joint.design.basis.shape[1]
        fit, squares = np.zeros((rank, sums.shape[1])), np.zeros(sums.shape[1])
        members = sparse.hstack([kept[:, None], joint.members], format="csr")
        for rows, block in cells.matrix.chunks():
            values = cells.scaled(block, rows)
            sums += dense(members[rows].T @ values)
            fit += (joint.design.rows(rows).T * kept[rows]) @ values
            squares += kept[rows].astype(float) @ values**2
        effects, sizes = joint.solve(sums[1:], fit), members.sum(axis=0)
        explained = np.sum(fit**2, axis=0) + np.sum(effects * (sums[1:] - joint.overlap @ fit), axis=0)
        variance = np.maximum(squares - explained, 0) / max(sizes[0] - rank - len(effects), 1)
        effects = joint.effects(effects)
        baseline = (sums[0] - (sizes[1:] * joint.estimable) @ effects) / sizes[0]
        values = baseline + np.pad(effects[joint.estimable], [(1, 0), (0, 0)])
        worth = np.r_[sizes[0], 1 / joint.variance[joint.estimable]]
        means = Means(
            values if cells.scale == "continuous" else values.clip(min=0),
            np.tile(variance, (len(values), 1)),
            worth,
        )
        singles = list(compress(prepared.layout.singles, joint.estimable))
        return cls(singles, means, raw_singles(means, prepared.own_gene[joint.estimable]))

    def means(self, labels: Sequence[str]) -> Means:
        raise AssertionError("A crowded screen has no measured combinations.")


def sources(
    inputs: tuple[Path, ...], ingest: Ref, screen: Screen, preprocess: Ref | None, factors: Ref | None
) -> dict[str, SingleCells | JointMeans | Summary]:
    """What each context's predictor is fitted on and scored against."""
    if not preprocess or not factors:
        return {context: open_summary(inputs, ingest, screen, context) for context in screen.contexts}
    noise, coordinates = factors.load(Factors).noise, factors.matrix("coordinates")
    found: dict[str, SingleCells | JointMeans | Summary] = {}
    for part in preprocess.load(Prepared).parts:
        prepared = part.prepared
        cells = ScreenCells(
            matrix=open_matrix(ingest, inputs).of(part.rows),
            scale=screen.scale,
            size=prepared.size,
            batch=prepared.design.batch,
            own_gene=prepared.own_gene,
            coordinates=Subset(coordinates, part.rows) if part.context else coordinates,
            noise=noise.leading(coordinates.shape[1]).control if noise else None,
        )
        values = part.store(preprocess).matrix("values")
        found[part.context] = (
            JointMeans.of(prepared, cells)
            if prepared.joint
            else SingleCells(prepared, cells, values, part.rows)
        )
    return found


def shuffled_rows(prepared: Preparation, labels: Sequence[str], rng: np.random.Generator) -> list[Index]:
    """The rows of each label in random order, so that any leading part is a fair sample."""
    rows = pd.Series(prepared.layout.condition).groupby(prepared.layout.condition).indices
    return [rng.permutation(rows.get(label, np.empty(0, int))) for label in labels]


def condition_sums(cells: ScreenCells, groups: Sequence[Index]) -> ConditionSums:
    """One pass over the matrix. groups: the rows of each condition."""
    if not worth_compiling(cells.matrix.shape, cells.scale):
        return cells.sums(groups)
    from crlflow.tasks.preprocess import kernels

    return cells.sums(groups, kernels.add_sums)
