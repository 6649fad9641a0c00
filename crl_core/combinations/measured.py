"""Combinations as they were measured, and what guides and wells add to their noise."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.blocks import Chunked
from crl_core.combinations.cells import offset_covariance, take_groups
from crl_core.combinations.fitting import MOST_CELLS
from crl_core.combinations.means import Means
from crl_core.combinations.predictor import Members
from crl_core.effects.cells import MOST_CONTROLS
from crl_core.effects.components import fit_baseline
from crl_core.linalg import Frame
from crl_core.preprocessing.preparation import Preparation
from crl_core.preprocessing.units import inflation, with_doubt

Labels = NDArray[np.str_]


@dataclass(frozen=True)
class Units:
    """What guides and wells do to each combination less its singles.

    added: (combinations,), in variances of a control cell. shared: the factor on the programs' variance.
    factor, doubt: (combinations, genes), that on each gene's, and one over its degrees of freedom.
    strength: for each combination, the variance of each member's coefficient that its guides cause.
    """

    added: Vector
    shared: Vector
    factor: Matrix
    doubt: Matrix
    strength: list[Vector]


@dataclass(frozen=True)
class Measured:
    """singles: the controls, then the singles. means: the combinations. targets: each single's gene, or -1.

    Cells also give `halves`, the combinations' changes in each half of their cells, and `units`.
    adrift: what the batches' offsets add to each combination less its singles, in variances of a cell.
    """

    members: Sequence[Members]
    singles: Means
    means: Means
    targets: Index | None = None
    halves: tuple[Matrix, Matrix] | None = None
    units: Units | None = None
    adrift: Vector | None = None

    @property
    def has_errors(self) -> bool:
        return all(
            each.variances is not None and each.cells is not None for each in (self.singles, self.means)
        )

    def untargeted(self) -> Mask:
        """(combinations, genes)."""
        found = np.ones(self.means.values.shape, bool)
        for row, members in zip(found, self.members, strict=True):
            genes = np.empty(0, int) if self.targets is None else self.targets[list(members)]
            row[genes[genes >= 0]] = False
        return found


def units_of(
    prepared: Preparation,
    varies: Mask,
    coordinates: Chunked,
    guide: Labels,
    groups: Sequence[Index],
    combinations: Mapping[Members, Index],
) -> Units:
    """guide: each cell's label. groups: the shuffled rows of the controls, then of each single.

    combinations: the rows of each.
    """
    variation, design, units = prepared.variation, prepared.design, prepared.layout.units
    by_kind, of_cells = np.zeros((len(combinations), len(units))), np.zeros((len(combinations), 1))
    for number, (members, rows) in enumerate(combinations.items()):
        terms = [(rows, 1), (groups[0], len(members) - 1), *((groups[1 + single], -1) for single in members)]
        weights = np.concatenate([np.full(len(part), sign / len(part)) for part, sign in terms])
        cells, of_cells[number] = np.concatenate([part for part, _ in terms]), weights @ weights
        by_kind[number] = [np.sum(np.bincount(unit[cells] + 1, weights)[1:] ** 2) for unit in units.values()]
    load = (by_kind / of_cells)[:, [list(units).index(name) for name in variation.names]]
    shared, factor = np.ones(len(load)), np.ones((len(load), len(varies)))
    doubt = np.zeros(factor.shape)
    if probes := variation.probes:
        factor[:, varies], doubt[:, varies] = with_doubt(variation.excesses, load)
        controls = np.sort(groups[0][:MOST_CONTROLS])
        cells = np.flatnonzero(np.max([kind.plot for kind in probes], axis=0) >= 0)
        baseline = fit_baseline(coordinates.take(controls).astype(float), design.rows(controls))
        baseline = baseline.with_units(probes, cells, coordinates.take(cells), design.rows(cells))
        shared = inflation(baseline.excesses, load)[0].max(axis=1)
    uneven = _unevenness(coordinates, guide, groups, sorted(set().union(*combinations)))
    strength = [
        uneven * np.array([_mismatch(guide[groups[1 + single]], guide[rows]) for single in members])
        for members, rows in combinations.items()
    ]
    return Units(by_kind @ list(variation.rho.values()), shared, factor, doubt, strength)


def adrift(batch: Index, groups: Sequence[Index], combinations: Mapping[Members, Index]) -> Vector:
    """`Measured.adrift`. It is large for a combination in other batches than its singles."""
    alone, joined = (
        np.array([np.bincount(batch[rows], minlength=batch.max() + 1) for rows in each], float)
        for each in (groups, combinations.values())
    )
    shares = Means(alone / alone.sum(axis=1, keepdims=True))
    net = joined / joined.sum(axis=1, keepdims=True) - shares.values[0] - shares.added(list(combinations))
    return np.sum(net @ offset_covariance(alone) * net, axis=1)


def _unevenness(coordinates: Chunked, guide: Labels, groups: Sequence[Index], singles: list[int]) -> float:
    """The variance of a guide's strength, as a multiple of its siblings' effect, beyond sampling noise."""
    varied = [rows[:MOST_CELLS] for each in singles if len(set(guide[rows := groups[1 + each]])) > 1]
    if not varied:
        return 0.0
    controls, *parts = take_groups(coordinates, [groups[0][:MOST_CONTROLS], *varied])
    frame, excess, worth = Frame.of(controls), 0.0, 1e-30
    for rows, cells in zip(varied, map(frame, parts), strict=True):
        shift, code = cells.mean(axis=0), np.unique(guide[rows], return_inverse=True)[1]
        along, sizes = (cells - shift) @ shift, np.bincount(code)
        between = np.sum(np.bincount(code, along) ** 2 / sizes)
        excess += between - (len(sizes) - 1) * (along @ along - between) / max(len(rows) - len(sizes), 1)
        worth += (len(rows) - sizes @ sizes / len(rows)) * (shift @ shift) ** 2
    return max(excess / worth, 0)


def _mismatch(alone: Labels, joined: Labels) -> float:
    """The squared differences between each guide's share of a single's cells and of a combination's.

    A combination's label that names none of the single's guides counts as a further guide.
    """
    shares = {label: count / len(alone) for label, count in Counter(alone.tolist()).items()}
    known = set(shares)
    for label, count in Counter(joined.tolist()).items():
        own = min(known.intersection(re.split(r"\s*[+|;,]\s*", label)), default=label)
        shares[own] = shares.get(own, 0) - count / len(joined)
    return sum(share**2 for share in shares.values())
