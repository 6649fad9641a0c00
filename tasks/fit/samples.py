"""What a method is given, by its declared needs: which cells, under which labels, as what values."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy.sparse import diags_array, eye_array

from crl_core.arrays import Index, Matrix
from crl_core.environments import Environments, Noise
from crl_core.factors.dimension import balanced_sample
from crl_core.factors.measuring import FITTED_CELLS
from crl_core.layout import CONTROL, MIN_CELLS, Layout
from crl_core.preprocessing.normalisation import dense
from crlflow.data.cache.matrices import CellMatrix
from crlflow.data.cache.store import Ref
from crlflow.data.readers.stored import ScreenMatrix
from crlflow.data.vocabulary import Screen
from crlflow.tasks.factors import Factors, environments
from crlflow.tasks.fit.features import Features, fit_features
from crlflow.tasks.measurements import Measured, has_nuisance
from crlflow.tasks.preprocess import Prepared
from crlflow.tasks.programs import Programs

# Two arms suffice in theory. Of four, two are likelier to differ, and the cost grows as their square.
MOST_ARMS = 4
# Without programs, each label is an environment. The cells of weaker perturbations are only projected.
MOST_LABELS = 24
# A sample of standardised values has at most this many rows, and this many values (256 MB).
MOST_ROWS, MOST_VALUES = 20_000, 2**26
UNADJUSTED = (
    "The method was fitted on the values as they are, so batches and covariates were not removed from its "
    "latent variables."
)


@dataclass(frozen=True)
class Assignment:
    """Which environment each cell is in."""

    names: list[str]  # of environments 1..m
    node: Index  # (m,); each node's strongest comes first
    environment: Index  # (cells,): 0 for a control, -1 for a cell that is not fitted


@dataclass(frozen=True)
class Sample:
    """The cells that are fitted, and the way to all the others."""

    data: Environments
    rows: Index
    chunks: Callable[[], Iterator[tuple[slice, Matrix]]]  # every cell, in the columns of `data`
    genes: list[str]
    basis: Matrix  # (genes, columns), perhaps sparse: each gene's change for one unit of each column
    warnings: list[str] = field(default_factory=list)
    features: Features | None = None


def by_label(layout: Layout, active: list[str]) -> Assignment:
    """A node for each of the strongest perturbations. Those without an effect count as controls."""
    names, inert = active[:MOST_LABELS], sorted(set(layout.singles) - set(active))
    environment = np.where(layout.environment(inert) > 0, 0, layout.environment(names))
    return Assignment(names, np.arange(len(names)), environment)


def by_arm(grouping: Programs, condition: np.ndarray, guide: np.ndarray) -> Assignment:
    """Each program's strongest perturbations, or the guides of its only one. "" is no condition or guide."""
    environment, names, node = np.where(condition == CONTROL, 0, -1), [], []
    cells_of = pd.Series(condition).groupby(condition).indices
    for number, program in enumerate(grouping.names):
        members = grouping.members["perturbation"][grouping.members["program"] == program]
        arms = {member: cells_of[member] for member in members.head(MOST_ARMS)}
        if len(arms) == 1:
            arms = _by_guide(cells_of[members.iloc[0]], guide) or arms
        for name, cells in arms.items():
            names.append(name)
            node.append(number)
            environment[cells] = len(names)
    return Assignment(names, np.array(node, int), environment)


def _by_guide(cells: Index, guide: np.ndarray) -> dict[str, Index]:
    """The cells of a perturbation's commonest guides, if two or more have enough."""
    sizes = pd.Series(guide[cells]).value_counts().sort_index().sort_values(ascending=False, kind="stable")
    names = [name for name, size in sizes.items() if name and size >= MIN_CELLS][:MOST_ARMS]
    return {name: cells[guide[cells] == name] for name in names} if len(names) > 1 else {}


def of_coordinates(
    factors: Ref, genes: list[str], names: list[str], cells: Assignment | None, seed: int
) -> Sample:
    """The coordinates of the cells that `factors` chose, unless other `cells` are given."""
    reduced, coordinates = factors.load(Factors), factors.matrix("coordinates")
    rows, data = reduced.rows, environments(factors, names)
    if cells:
        rows = balanced_sample(np.random.default_rng(seed), cells.environment, FITTED_CELLS)
        noise = data.noise and Noise.uniform(
            data.noise.leading(coordinates.shape[1]).control, len(set(cells.node))
        )
        data = Environments(coordinates.take(rows).astype(float), cells.environment[rows], cells.node, noise)
    return Sample(data, rows, coordinates.chunks, genes, reduced.sensitivity[:, None] * reduced.loadings)


def of_measurements(
    space: Measured, screen: Screen, prepared: Prepared, cells: Assignment, seed: int
) -> Sample:
    """Continuous values as they are."""
    rows, data = space.sample(cells.environment, cells.node, seed)
    warnings = [UNADJUSTED] * has_nuisance(prepared) + space.cut_short(cells.environment)
    genes = [screen.genes[column] for column in space.columns]
    return Sample(data, rows, space.chunks, genes, eye_array(len(genes)), warnings)


def of_features(
    matrix: ScreenMatrix | CellMatrix, screen: Screen, prepared: Prepared, cells: Assignment, seed: int
) -> Sample:
    """Standardised values. matrix: every pixel of images, and otherwise the selected genes."""
    genes = np.arange(len(screen.genes)) if screen.image else prepared.genes
    size = min(MOST_ROWS, MOST_VALUES // len(genes))
    rows = balanced_sample(np.random.default_rng(seed), cells.environment, size)
    block, environment = dense(matrix.take(rows)), cells.environment[rows]
    batched = prepared.design.levels.shape[1] > 1
    features = fit_features(screen, genes, rows, block, np.flatnonzero(environment == 0), batched)
    varying = np.isin(np.array(screen.genes)[genes], features.genes)
    columns = slice(None) if varying.all() else varying

    def chunks() -> Iterator[tuple[slice, Matrix]]:
        for part, chunk in matrix.chunks():
            yield part, features.standardised(screen, np.r_[part], dense(chunk)[:, columns])

    values = features.standardised(screen, rows, block[:, columns])
    data = Environments(values, environment, cells.node, image=screen.image)
    return Sample(data, rows, chunks, features.genes, diags_array(features.deviation), features=features)
