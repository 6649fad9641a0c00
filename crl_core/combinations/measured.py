"""Combinations as they were measured, and the noise in each one's contrast with its singles."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from crl_core.arrays import Index, Mask, Matrix, Stack, Vector
from crl_core.blocks import Chunked
from crl_core.combinations.means import MEDIAN_SQUARE, Means, row_noise, sampling_noise
from crl_core.combinations.predictor import Members, Predictor, Responses
from crl_core.effects.cells import MOST_CONTROLS
from crl_core.effects.components import fit_baseline
from crl_core.effects.summaries import PATTERNS
from crl_core.linalg import map_spectrum
from crl_core.network.unreplicated import FEWEST_ROWS
from crl_core.preprocessing.preparation import Preparation
from crl_core.preprocessing.reduction import leading_directions
from crl_core.preprocessing.units import inflation, with_doubt

# The screen's patterns are those of this many of its strongest singles.
PATTERN_SINGLES = 100
# A summary does not say how its genes vary together. Its k-th pattern is taken to hold this share over k of
# the cells' variance: the first component holds 1.3% in the controls of Papalexi et al. (2021).
SHARED_VARIANCE = 0.01
# The degrees of freedom of a variance that is read off the means.
GUESSED_FREEDOM = 30


@dataclass(frozen=True)
class Units:
    """What guides and wells do to each combination less its singles.

    added: (combinations,), in variances of a control cell. shared: the factor on the programs' variance.
    factor, doubt: (combinations, genes), that on each gene's, and one over its degrees of freedom.
    """

    added: Vector
    shared: Vector
    factor: Matrix
    doubt: Matrix


@dataclass(frozen=True)
class Measured:
    """singles: the controls, then the singles. means: the combinations.

    Cells also give `halves`, the combinations' changes in each half of their cells, and `units`.
    """

    members: Sequence[Members]
    singles: Means
    means: Means
    halves: tuple[Matrix, Matrix] | None = None
    units: Units | None = None

    @property
    def has_errors(self) -> bool:
        return all(
            each.variances is not None and each.cells is not None for each in (self.singles, self.means)
        )

    def untargeted(self, own_gene: Index) -> Mask:
        """(combinations, genes)."""
        found = np.ones(self.means.values.shape, bool)
        for row, members in zip(found, self.members, strict=True):
            genes = own_gene[list(members)]
            row[genes[genes >= 0]] = False
        return found


@dataclass(frozen=True)
class Contrast:
    """One combination, on the `genes` that vary and that it does not target.

    The rows of `values`, of the cells' `variances` and of `cells` are the controls, the members and the
    combination. Each row's mean has an error of its own, and one that is `shared` (directions, genes) with
    covariance `spreads` (rows, directions, directions). factor, doubt: as in `Units`.
    """

    genes: Index
    values: Matrix
    variances: Matrix
    cells: Vector
    shared: Matrix
    spreads: Stack
    factor: Vector
    doubt: Vector

    @property
    def errors(self) -> Matrix:
        return self.variances / self.cells[:, None] * self.factor

    def covariance(self, directions: Matrix, slopes: Matrix) -> Matrix:
        """That of `directions` (n, genes) times the sum of the rows, weighted by `slopes` (rows, genes)."""
        own = directions * np.sum(slopes**2 * self.errors, axis=0) @ directions.T
        along = np.array([directions * row @ self.shared.T for row in slopes])
        return own + np.sum(along @ self.spreads @ along.mT, axis=0)


class Patterns:
    """The ways in which the strongest singles differ from each other, in units of each gene's noise."""

    def __init__(self, predictor: Predictor, singles: Means, sd: Vector) -> None:
        self.rows = np.argsort(-predictor.singles.sizes(), kind="stable")[:PATTERN_SINGLES]
        self.changes, self.sd = (singles.values[1 + self.rows] - singles.values[0]) / sd, sd

    def without(self, members: Members) -> Matrix:
        """(patterns, genes), to multiply changes by. They have no noise of these members or the controls."""
        others = self.changes[~np.isin(self.rows, members)]
        if len(others) < 2 or not (others := others - others.mean(axis=0)).any():
            return others[:0]
        return leading_directions(others, 2 * PATTERNS, 1e-6 * np.abs(others).max()).T / self.sd

    def assumed(self) -> Matrix:
        """Loadings (patterns, genes) on the cells' variation, as `SHARED_VARIANCE` has it."""
        if not self.changes.any():
            return self.changes[:0]
        axes = leading_directions(self.changes, 2 * PATTERNS, 1e-6 * np.abs(self.changes).max()).T
        return np.sqrt(SHARED_VARIANCE * len(self.sd) / np.arange(1, len(axes) + 1))[:, None] * axes * self.sd


def contrasts(predictor: Predictor, measured: Measured) -> tuple[Patterns, Iterator[Contrast]]:
    singles, means, responses, units = measured.singles, measured.means, predictor.responses, measured.units
    used = np.r_[0, 1 + np.unique(np.concatenate(measured.members))]
    pooled, counts = predictor.singles.gene_noise, None if measured.has_errors else _guessed(measured, used)
    pooled = pooled if counts is None else counts[0]
    patterns, untargeted = (
        Patterns(predictor, singles, np.sqrt(pooled)),
        measured.untargeted(predictor.singles.own_gene),
    )
    shared = responses.slopes if responses else patterns.assumed() if means.shared is None else means.shared

    def contrast(number: int) -> Contrast:
        rows, own = np.r_[0, 1 + np.array(measured.members[number])], slice(number, number + 1)
        values = np.vstack([singles.values[rows], means.values[own]]).astype(float)
        genes = np.flatnonzero(untargeted[number] & (np.ptp(values, axis=0) > 0))
        if counts is None:
            first, second = singles.take(rows), means.take(np.r_[own])
            variances = np.vstack([first.variances, second.variances])[:, genes].astype(float)
            variances, cells = (
                np.where(variances > 0, variances, pooled[genes]),
                np.r_[first.cells, second.cells],
            )
            freedom = max(cells.min() - 1, 1) if means.freedom is None else means.freedom[genes]
        else:
            variances, freedom = np.tile(pooled[genes], (len(values), 1)), GUESSED_FREEDOM
            cells = counts[1][np.r_[np.searchsorted(used, rows), len(used) + number]]
        spreads = _spreads(responses, rows[1:] - 1) if responses else np.eye(len(shared))[None]
        spreads = spreads / cells[:, None, None] * (units.shared[number] if units else 1)
        factor, doubt = (units.factor[number, genes], units.doubt[number, genes]) if units else (1, 0)
        factor = factor * np.ones(len(genes))
        doubt = doubt + 1 / (freedom * factor**2)
        return Contrast(genes, values[:, genes], variances, cells, shared[:, genes], spreads, factor, doubt)

    return patterns, map(contrast, range(len(measured.members)))


def units_of(
    prepared: Preparation,
    varies: Mask,
    coordinates: Chunked,
    groups: Sequence[Index],
    combinations: Mapping[Members, Index],
) -> Units:
    """groups: the shuffled rows of the controls, then of each single. combinations: the rows of each."""
    variation, layout, design, by_kind, of_cells = (
        prepared.variation,
        prepared.layout,
        prepared.design,
        [],
        [],
    )
    for members, rows in combinations.items():
        terms = [(rows, 1), (groups[0], len(members) - 1), *((groups[1 + single], -1) for single in members)]
        weights = np.concatenate([np.full(len(part), sign / len(part)) for part, sign in terms])
        cells = np.concatenate([part for part, _ in terms])
        by_kind.append(
            [np.sum(np.bincount(unit[cells] + 1, weights)[1:] ** 2) for unit in layout.units.values()]
        )
        of_cells.append([weights @ weights])
    load = (np.array(by_kind) / of_cells)[:, [list(layout.units).index(name) for name in variation.names]]
    factor, doubt, shared = (
        np.ones((len(load), len(varies))),
        np.zeros((len(load), len(varies))),
        np.ones(len(load)),
    )
    if variation.probes:
        factor[:, varies], doubt[:, varies] = with_doubt(variation.excesses, load)
        controls = np.sort(groups[0][:MOST_CONTROLS])
        probed = np.flatnonzero(np.max([kind.plot for kind in variation.probes], axis=0) >= 0)
        baseline = fit_baseline(coordinates.take(controls).astype(float), design.rows(controls))
        baseline = baseline.with_units(
            variation.probes, probed, coordinates.take(probed), design.rows(probed)
        )
        shared = inflation(baseline.excesses, load)[0].max(axis=1)
    return Units(np.array(by_kind) @ list(variation.rho.values()), shared, factor, doubt)


def _spreads(responses: Responses, rows: Index) -> Stack:
    """The latents' covariance in the controls, each member and the combination, none below the controls'."""
    share, shift = responses.fraction[rows, None, None], responses.shift[rows, :, None]
    identity = np.eye(shift.shape[1])
    beyond = share * (responses.covariance[rows] - identity + (1 - share) * shift @ shift.mT)
    wider = [map_spectrum(each, lambda values: values.clip(min=0)) for each in beyond]
    return identity + np.array([0 * identity, *wider, np.sum(wider, axis=0)])


def _guessed(measured: Measured, used: Index) -> tuple[Vector, Vector]:
    """Where a summary lacks them: a variance for each gene, and cells for the `used` rows and the combinations.

    Among many combinations most leave a given gene additive, and so bound its noise from below.
    """
    singles, count = measured.singles, len(measured.members)
    others = np.setdiff1d(np.arange(len(singles.values)), used)[:PATTERN_SINGLES]
    values = np.vstack([singles.values[used], measured.means.values, singles.values[others]]).astype(float)
    changes = values[1:] - values[0]
    noise = np.r_[1e-9, row_noise(changes[:, changes.any(axis=0)], values[0, changes.any(axis=0)])]
    variance = sampling_noise(Means(values, None, 1 / noise))[1]
    if count >= FEWEST_ROWS:
        squares = (measured.means.values - values[0] - singles.added(measured.members)) ** 2
        of_singles = [noise[np.searchsorted(used, np.add(each, 1))].sum() for each in measured.members]
        squares /= (of_singles + noise[len(used) : len(used) + count])[:, None]
        variance = np.maximum(variance, np.median(squares, axis=0) / MEDIAN_SQUARE)
    return variance, 1 / noise
