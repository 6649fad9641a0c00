"""What a method is given, by its declared needs: which cells, under which labels, as what values."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np
import pandas as pd
from scipy.sparse import diags_array, eye_array

from crl_core.arrays import Index, Matrix, Vector
from crl_core.environments import Environments, Noise
from crl_core.factors.dimension import balanced_sample
from crl_core.factors.measuring import FITTED_CELLS
from crl_core.layout import CONTROL, MIN_CELLS, Layout
from crl_core.preprocessing.normalisation import CAP_SD, Scale, dense
from crl_core.preprocessing.preparation import LEAST_SD
from crlflow.data.cache.matrices import CellMatrix
from crlflow.data.cache.store import Ref
from crlflow.data.readers.stored import ScreenMatrix
from crlflow.data.vocabulary import Screen
from crlflow.tasks.factors import Factors, environments
from crlflow.tasks.measurements import Measurements, has_nuisance
from crlflow.tasks.preprocess import Prepared

# A measurement with no more than this share of its size left over is constant, and is left out.
ROUNDING = 1e-7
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
class Features:
    """Log expression or measurements, less what batch, depth and covariates explain, standardised.

    Pixels are left as they are: they have no terms, and a deviation of 1.
    No cell's features depend on another cell, so they also serve new input.
    """

    genes: list[str]
    scale: Scale
    depth: float  # the median, to which counts are normalised
    batches: list[str]
    covariates: dict[str, float]  # name -> mean
    coefficients: Matrix  # (batches + depth + covariates, genes)
    deviation: Vector  # (genes,)

    def levels(self, screen: Screen, rows: Index, block: Matrix) -> Matrix:
        """The scale of results: log1p of depth-normalised counts, or else the input's own."""
        if self.scale != "counts":
            return block
        return np.log1p(block / self._size(screen, rows)[:, None], dtype=np.float32)

    def standardised(self, screen: Screen, rows: Index, block: Matrix) -> Matrix:
        """block: (rows, genes), as in the input."""
        values = (
            self.levels(screen, rows, block) - self._terms(screen, rows) @ self.coefficients
        ) / self.deviation
        return (values if self.scale == "continuous" else values.clip(-CAP_SD, CAP_SD)).astype(np.float32)

    def _size(self, screen: Screen, rows: Index) -> Vector:
        return np.fmax(screen.cells["depth"].to_numpy(float)[rows], 1) / self.depth

    def _terms(self, screen: Screen, rows: Index) -> Matrix:
        """A batch that the fit never saw is taken as the mean of those that it did."""
        batch = pd.Index(self.batches).get_indexer(screen.cells["batch"].iloc[rows])[:, None]
        known = np.arange(len(self.batches))
        terms = [np.where(batch < 0, 1 / max(len(known), 1), batch == known)]
        if self.scale != "continuous":
            terms.append(np.log(self._size(screen, rows))[:, None])
        centred = screen.covariates.iloc[rows][list(self.covariates)] - pd.Series(
            self.covariates, dtype=float
        )
        return np.hstack([*terms, centred.fillna(0).to_numpy(float)], dtype=np.float32)


def fit_features(
    screen: Screen, genes: Index, rows: Index, block: Matrix, reference: Index, batched: bool
) -> Features:
    """Fit the terms on the `reference` rows of a sample, which should be free of perturbations.

    batched: whether the batches hold enough controls for their effects to be removed.
    """
    names = [screen.genes[gene] for gene in genes]
    pixels = Features(
        names, screen.scale, 1.0, [], {}, np.zeros((0, len(names)), "f"), np.ones(len(names), "f")
    )
    if screen.image:
        return pixels
    fitted = rows[reference]
    found = replace(
        pixels,
        depth=max(float(screen.cells["depth"].iloc[rows].median()), 1.0),
        batches=sorted(set(screen.cells["batch"].iloc[fitted])) if batched else [""],
        covariates=screen.covariates.iloc[fitted].mean().fillna(0).to_dict(),
    )
    levels, terms = found.levels(screen, rows, block), found._terms(screen, rows)
    coefficients = np.linalg.lstsq(terms[reference].astype(float), levels[reference])[0]
    deviation = (levels - terms @ coefficients).std(axis=0)
    if screen.scale != "continuous":
        return replace(found, coefficients=coefficients, deviation=np.maximum(deviation, LEAST_SD))
    varies = deviation > ROUNDING * np.abs(levels).max(axis=0)
    return replace(
        found,
        genes=list(compress(names, varies)),
        coefficients=coefficients[:, varies],
        deviation=deviation[varies],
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


def by_arm(members: dict[str, list[str]], condition: np.ndarray, guide: np.ndarray) -> Assignment:
    """Each program's strongest perturbations, or the guides of its only one. "" is no condition or guide."""
    environment, names, node = np.where(condition == CONTROL, 0, -1), [], []
    cells_of = pd.Series(condition).groupby(condition).indices
    for number, own in enumerate(members.values()):
        arms = {member: cells_of[member] for member in own[:MOST_ARMS]}
        if len(arms) == 1:
            arms = _by_guide(cells_of[own[0]], guide) or arms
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
    space: Measurements, screen: Screen, prepared: Prepared, cells: Assignment, seed: int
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
