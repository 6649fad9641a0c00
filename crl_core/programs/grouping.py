"""Group perturbations whose signatures lie on one line, whichever way along it they push."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import TypeVar

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform

from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.layout import cells_by, crossed
from crl_core.programs.profiles import SAME_PROGRAM, Profiles
from crl_core.programs.signatures import Signatures
from crl_core.targets import aimed

Resample = TypeVar("Resample")

# Stricter cosines, tried in turn when more programs are asked for than were found. The last parts all.
FINER = (0.8, 0.9, 0.95, 0.99, np.inf)
# Signatures whose cosines are good to this are clustered first; noisier ones cannot then bridge programs.
CLEAR_ERROR = 0.15
# The most signatures in one tree or one comparison, which bounds the memory for pairs.
MOST_COMPARED = 500
# A noisy signature joins a program only if it leans towards it by this many standard errors.
LEANING_Z = 3.5
# Names longer than this crowd a graph's nodes.
LONGEST_NAME = 24
MOST_NAMED = 3
# programs.csv has a column of this name beside one for each program.
GENE_COLUMN = "gene"


@dataclass(frozen=True)
class Grouping:
    """The arrays have an entry for each of the `perturbations`: by program, and the strongest first."""

    names: list[str]
    perturbations: list[str]
    program: Index  # into `names`
    sign: Index  # +1 is the way of the program's strongest
    strength: Vector
    stability: Vector

    @classmethod
    def of(
        cls,
        perturbations: list[str],
        labels: Index,
        sign: Index,
        strength: Vector,
        stable: Vector,
        rank: Index,
        names: list[str] | None = None,
    ) -> "Grouping":
        """labels: -1 for no program. rank: the order within programs. The first give the default names."""
        order = rank[np.argsort(labels[rank], kind="stable")][np.sum(labels < 0) :]
        members = [perturbations[row] for row in order]
        names = names or name_programs([[members[row] for row in rows] for rows in cells_by(labels[order])])
        return cls(names, members, labels[order], sign[order], strength[order], stable[order])

    @property
    def members(self) -> dict[str, list[str]]:
        """Each program's perturbations."""
        return {
            name: list(compress(self.perturbations, self.program == k)) for k, name in enumerate(self.names)
        }

    def labels(self, perturbations: Sequence[str]) -> Index:
        """The program of each of these, or -1."""
        program = dict(zip(self.perturbations, self.program, strict=True))
        return np.array([program.get(name, -1) for name in perturbations], int)


def find_programs(
    profiles: Profiles,
    asked: int | None = None,
    given: Mapping[str, str] | None = None,
    aims: Sequence[tuple[str, int]] | None = None,
) -> Grouping:
    """asked: the number of programs. given: each perturbation's program, in place of the learned ones.

    A given program needs an active member. They keep their order.
    aims: each perturbation's gene and direction, by default from its name. Those of one gene share a program.
    """
    singles, signatures, strength = profiles.perturbations, profiles.signatures, profiles.strength
    if not singles:
        return Grouping([], [], np.empty(0, int), np.empty(0, int), np.empty(0), np.empty(0))
    leader, way = _leaders(aims or list(map(aimed, singles)), strength)

    def regroup(signatures: Signatures) -> Index:
        labels = group(
            signatures,
            asked or profiles.most,
            exactly=bool(asked),
            threshold=profiles.threshold,
            optional=profiles.only_own,
        )[leader]
        return np.where(labels >= 0, np.searchsorted(np.unique(labels[labels >= 0]), labels), -1)

    if given is None:
        names, labels = None, regroup(signatures)
    else:
        active = set(singles)
        names = list(dict.fromkeys(name for single, name in given.items() if single in active))
        labels = np.array([names.index(given[single]) if single in given else -1 for single in singles])
    # The user's groups are not less stable for leaving a perturbation out.
    judged = (labels >= 0) | (given is None)
    overlap = stability(labels, profiles.resamples(), lambda again: np.where(judged, regroup(again), -1))
    sign, rank = orientation(signatures, labels, strength), np.lexsort((-strength, ~signatures.measurable))
    sign = np.where(labels == labels[leader], sign[leader] * way, sign)
    return Grouping.of(singles, labels, sign, strength, overlap * profiles.redetection, rank, names)


def _leaders(aims: Sequence[tuple[str, int]], strength: Vector) -> tuple[Index, Index]:
    """For each perturbation the strongest one of its gene, and whether it pushes the same way as that."""
    leader, strongest = np.arange(len(aims)), dict[str, int]()
    for row in np.argsort(-strength, kind="stable").tolist():
        if aims[row][1]:
            leader[row] = strongest.setdefault(aims[row][0].casefold(), row)
    way = np.array([way or 1 for _, way in aims])
    return leader, way * way[leader]


def name_programs(members: Sequence[Sequence[str]]) -> list[str]:
    """Name each program after its first members, which should be its strongest.

    >>> name_programs([["JAK2", "IFNGR1", "IFNGR2", "STAT1"], ["SMAD4"]])
    ['JAK2/IFNGR1/IFNGR2 (+1)', 'SMAD4']
    """
    names: list[str] = []
    for perturbations in members:
        shown = min(len(perturbations), MOST_NAMED)
        while shown > 1 and len("/".join(perturbations[:shown])) > LONGEST_NAME:
            shown -= 1
        name = "/".join(perturbations[:shown])
        if len(perturbations) > shown:
            name += f" (+{len(perturbations) - shown})"
        while name in (GENE_COLUMN, *names):
            name += " program"
        names.append(name)
    return names


def group(
    signatures: Signatures,
    most: int,
    *,
    exactly: bool = False,
    threshold: float = SAME_PROGRAM,
    optional: Mask | None = None,
) -> Index:
    """Each perturbation's program, numbered from the one with the strongest member.

    If there are more than `most` groups the weightiest stay, `optional` perturbations' last, and the others'
    members get -1. With `exactly` those that are not optional join the nearest instead, and if there are too
    few groups they are split.
    """
    labels = _cluster(signatures, threshold)
    for finer in FINER:
        if exactly and len(np.unique(labels)) < min(most, len(labels)) and finer > threshold:
            labels = _cluster(signatures, finer)
    strength = np.sqrt(signatures.energy) * signatures.measurable
    if len(np.unique(labels)) > most:
        optional = np.zeros(len(labels), bool) if optional is None else optional
        labels = _keep_weightiest(signatures, labels, strength, optional, most, exactly)
    ranked = labels[np.argsort(-strength, kind="stable")]
    numbers = {label: number for number, label in enumerate(dict.fromkeys(ranked[ranked >= 0]))}
    return np.array([numbers.get(label, -1) for label in labels], int)


def affinity(signatures: Signatures, rows: Index, labels: Index) -> tuple[Index, Matrix]:
    """The programs, and the mean |cosine| of `rows` with each one's clearest members: (rows, programs)."""
    programs = np.unique(labels[labels >= 0])
    each = max(MOST_COMPARED // len(programs), 5)
    columns = np.concatenate([signatures.clearest(labels == program)[:each] for program in programs])
    errors = np.maximum(signatures.error[columns, None], CLEAR_ERROR)
    weights = (labels[columns, None] == programs) / errors**2
    return programs, np.abs(signatures.cosines(rows, columns)) @ (weights / weights.sum(axis=0))


def orientation(signatures: Signatures, labels: Index, strength: Vector) -> Index:
    """+1 for a perturbation that pushes its program the way its strongest member does, else -1."""
    sign = np.ones(len(labels), int)
    for program in np.unique(labels[labels >= 0]):
        members = np.flatnonzero((labels == program) & signatures.measurable)
        if len(members):
            strongest = members[[strength[members].argmax()]]
            sign[members] = np.where(signatures.cosines(members, strongest)[:, 0] < 0, -1, 1)
    return sign


def stability(labels: Index, resamples: Iterable[Resample], regroup: Callable[[Resample], Index]) -> Vector:
    """For each perturbation, the mean Jaccard index of its program with its program in a resample."""
    overlaps = []
    for resample in resamples:
        again = regroup(resample)
        both = _group_sizes(crossed(labels, again))
        overlaps.append((again >= 0) * both / (_group_sizes(labels) + _group_sizes(again) - both))
    return np.mean(overlaps, axis=0)


def _group_sizes(labels: Index) -> Index:
    _, inverse, counts = np.unique(labels, return_inverse=True, return_counts=True)
    return counts[inverse]


def _cluster(signatures: Signatures, threshold: float) -> Index:
    """Average linkage on the clear signatures, then on those that joined none; the rest stand alone."""
    labels = np.full(len(signatures.shift), -1)
    for eligible in (signatures.measurable & (signatures.error < CLEAR_ERROR), signatures.measurable):
        pool = signatures.clearest(eligible & (labels < 0))[:MOST_COMPARED]
        if len(pool) and np.isfinite(threshold):
            labels[pool] = labels.max() + _cut(signatures, pool, threshold)
            _attach(signatures, labels, threshold)
    labels[labels < 0] = labels.max() + 1 + np.arange(np.sum(labels < 0))
    return labels


def _cut(signatures: Signatures, pool: Index, threshold: float) -> Index:
    """Clusters, from 1, whose mean |cosine| reaches the threshold."""
    if len(pool) == 1:
        return np.ones(1, int)
    distances = squareform(1 - np.abs(signatures.cosines(pool, pool)), checks=False)
    return fcluster(linkage(distances, "average"), 1 - threshold, "distance")


def _attach(signatures: Signatures, labels: Index, threshold: float) -> None:
    """Put each free signature in its nearest program, unless its cosine is clearly below the threshold."""
    free = np.flatnonzero(signatures.measurable & (labels < 0))
    programs, cosines = affinity(signatures, free, labels)
    best = cosines.max(axis=1)
    leans = best * np.sqrt(signatures.energy[free]) > LEANING_Z * np.sqrt(signatures.variance[free])
    joins = leans & (best + np.minimum(signatures.error[free], 1 - threshold) >= threshold)
    labels[free[joins]] = programs[cosines.argmax(axis=1)][joins]


def _keep_weightiest(
    signatures: Signatures, labels: Index, strength: Vector, optional: Mask, most: int, exactly: bool
) -> Index:
    """Keep the groups of largest summed strength. Merging by likeness would instead fuse real programs
    while lone oddities, which resemble nothing, took up the places."""
    groups, inverse = np.unique(labels, return_inverse=True)
    needed = np.bincount(inverse, ~optional) > 0
    order = np.lexsort((-np.bincount(inverse, strength), ~needed))
    kept = groups[order[: most if exactly else min(most, needed.sum())]]
    labels = np.where(np.isin(labels, kept), labels, -1)
    moved = np.flatnonzero((labels < 0) & ~optional)
    if exactly and len(moved):
        programs, cosines = affinity(signatures, moved, labels)
        labels[moved] = programs[cosines.argmax(axis=1)]
    return labels
