"""From the profiles to programs, with their memberships, families, stability and shared responses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from crl_core import progress
from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.programs.clustering import Clustering
from crl_core.programs.directions import Directions, renumbered
from crl_core.programs.grouping import Grouping, overlap, stays
from crl_core.programs.hierarchy import find_families
from crl_core.programs.memberships import Parts, find_parts
from crl_core.programs.profiles import Profiles
from crl_core.programs.shared import shared_responses
from crl_core.programs.signatures import Signatures
from crl_core.targets import aimed

# Stricter cosines, tried in turn when more programs are asked for than were found.
FINER = (0.8, 0.9, 0.95, 0.99)
# So many are modelled cell by cell if the user has chosen them. The cost rises with their sixth power.
MOST_CHOSEN = 50


@dataclass(frozen=True)
class Structure:
    """All that the profiles show. An array with a row for each perturbation is in their order.

    modelled: the part of the grouping that a causal model can be fitted on, cell by cell.
    parts: of each perturbation, along programs that point the way of their strongest members.
    support: (perturbations, parts), the share of resamples that have each part.
    axes: (programs, d), those directions. family: (programs,).
    shared: (perturbations, responses), each one's shift along every shared response. signatures: the rest.
    shaping: those that the directions rest on. natural: the number of programs, had none been asked for.
    """

    grouping: Grouping
    modelled: Grouping
    parts: Parts
    support: Matrix
    axes: Matrix
    family: Index
    shared: Matrix
    signatures: Signatures
    shaping: Mask
    natural: int

    def readout(self, profiles: Profiles) -> Matrix:
        """From a cell's components to its values on the programs that are not modelled."""
        return profiles.whiten @ self.axes[len(self.modelled.names) :].T

    def memberships(self, perturbations: Sequence[str]) -> dict[str, np.ndarray]:
        """The columns of memberships.csv. perturbations: those of the profiles.

        One that was put in a program other than its strongest, as by the user, gets that program alone.
        """
        program, size = self.parts.program, np.abs(self.parts.part)
        listed = (program >= 0) & ((size.argmax(axis=1) == 0)[:, None] | (np.arange(size.shape[1]) == 0))
        total = np.sum(size * listed, axis=1, keepdims=True) + np.finfo(float).tiny
        weight = np.where(listed.sum(axis=1, keepdims=True) > 1, size / total, 1.0)
        # The delta method, for parts whose errors are independent.
        squares = (self.parts.error * listed) ** 2
        variance = (1 - 2 * weight) * squares + weight**2 * squares.sum(axis=1, keepdims=True)
        place = {name: row for row, name in enumerate(perturbations)}
        order = np.array([place[name] for name in self.grouping.perturbations], int)
        sign = np.where(self.parts.part < 0, -1, 1)
        sign[order, 0] = self.grouping.sign
        rows, slot = np.nonzero(listed[order])
        at = order[rows], slot
        return {
            "perturbation": np.array(perturbations, object)[at[0]],
            "program": np.array(self.grouping.names, object)[program[at]],
            "weight": weight[at],
            "se": np.where(weight < 1, np.sqrt(variance.clip(min=0)) / total, np.nan)[at],
            "support": self.support[at],
            "sign": sign[at],
        }


def find_programs(
    profiles: Profiles,
    asked: int | None = None,
    given: Mapping[str, str] | None = None,
    aims: Sequence[tuple[str, int]] | None = None,
) -> Structure:
    """asked: the number of programs. given: each perturbation's program, in place of the learned ones.

    A given program needs an active member. They keep their order.
    aims: each perturbation's gene and direction, by default from its name. Those of one gene share a program.
    """
    singles, whole, strength = profiles.perturbations, profiles.signatures, profiles.strength
    leader, way = _leaders(aims or list(map(aimed, singles)), strength)
    shared = np.empty((whole.shift.shape[1], 0))
    clustering = Clustering.among(whole, profiles.tested, profiles.threshold, profiles.common)
    if not profiles.measurements:
        shared, clustering = shared_responses(clustering, profiles.tested)
    natural = clustering.labels()
    # All that is clear of these is a gene that others move, which says more than a faint likeness does.
    apart = profiles.only_own & profiles.downstream
    loners = _loners(np.where(apart, -1, natural), profiles) & (not asked)

    def regroup(again: Clustering) -> Index:
        labels = _exactly(again, profiles, asked) if asked else again.labels()
        return renumbered(_alone(labels, ((labels < 0) | apart) & loners)[leader])

    if given is None:
        names, labels = None, regroup(clustering)
        # A sum of programs goes to the one that it has most of, which need not be the nearest.
        strongest = _parts(clustering, labels)[1].strongest
        labels = labels if asked else renumbered(strongest[leader])
        labels = _by_weight(labels, strength * whole.measurable, asked or profiles.most)
    else:
        active = set(singles)
        names = list(dict.fromkeys(name for single, name in given.items() if single in active))
        labels = np.array([names.index(given[single]) if single in given else -1 for single in singles], int)
    directions, parts = _parts(clustering, labels)
    rank = np.lexsort((-strength, ~clustering.clear, parts.mixed, ~whole.measurable))
    ranked = rank[labels[rank] >= 0]
    turn = np.where(parts.part[ranked[np.unique(labels[ranked], return_index=True)[1]], 0] < 0, -1, 1)
    parts = replace(parts, part=parts.part * np.append(turn, 1)[parts.program])
    sign = np.where((parts.part[:, 0] < 0) & whole.measurable, -1, 1)
    sign = np.where(labels == labels[leader], sign[leader] * way, sign)

    # The user's groups are not less stable for leaving a perturbation out.
    judged, held, overlaps = (labels >= 0) | (given is None), [], []
    for number, resample in enumerate(profiles.resamples(shared) if singles else (), 1):
        again = replace(clustering, signatures=resample)
        regrouped = np.where(judged, regroup(again), -1)
        overlaps.append(overlap(labels, regrouped))
        found = find_parts(Directions(again.signatures, directions.labels), labels).program
        has_part = (parts.program[:, :, None] == found[:, None]).any(axis=2)
        has_part[:, 0] = stays(labels, regrouped) | (parts.mixed & has_part[:, 1])
        held.append(has_part)
        progress.report("resamples of the programs", number, profiles.n_resamples)
    stable = np.sum(overlaps, axis=0) / profiles.n_resamples * profiles.redetection
    grouping = Grouping.of(singles, labels, sign, strength, stable, rank, names)
    # The model gives each perturbation one program. A user's groups are taken at their word.
    several = [singles[row] for row in np.flatnonzero(parts.mixed & (given is None))]
    most = max(profiles.most, MOST_CHOSEN) if asked or given else profiles.most
    support = np.sum(held, axis=0) / profiles.n_resamples * np.ones(parts.part.shape)
    if given is not None:
        support[:, 0] = np.nan
    axes = turn[:, None] * directions.axes
    return Structure(
        grouping=grouping,
        modelled=grouping.first(most, several),
        parts=parts,
        support=support,
        axes=axes,
        family=find_families(axes if profiles.whiten is None else axes @ np.linalg.pinv(profiles.whiten)),
        shared=whole.shift @ shared,
        signatures=clustering.signatures,
        shaping=directions.labels >= 0,
        natural=int(natural.max(initial=-1)) + 1,
    )


def _parts(clustering: Clustering, labels: Index) -> tuple[Directions, Parts]:
    """A member that is a sum of programs, or nearer to another, bends the direction, and is then left out."""
    signatures, clear = clustering.signatures, clustering.clear
    first, pure = Directions.of(signatures, labels, clear), clear & (labels >= 0)
    pure[pure] = first.nearest(np.flatnonzero(pure))[0] == labels[pure]
    directions = Directions.of(signatures, labels, pure & ~find_parts(first, labels).mixed)
    return directions, find_parts(directions, labels)


def _alone(labels: Index, rows: Mask) -> Index:
    """With a program for each of some more rows."""
    return np.where(rows, labels.max(initial=-1) + np.cumsum(rows), labels)


def _loners(labels: Index, profiles: Profiles) -> Mask:
    """Those that are a program of their own unless they join one: they surely act, and the model has room.

    With measurements it always has, since the papers' interventions change nothing but a variance. Short of
    room, only those whose gene another perturbation moves are worth a place, as the ends of edges.
    """
    room = profiles.most - labels.max(initial=-1) - 1
    for chosen in (profiles.sure, profiles.downstream):
        if profiles.measurements or np.sum(chosen & (labels < 0)) <= room:
            return chosen
    return np.zeros(len(labels), bool)


def _exactly(clustering: Clustering, profiles: Profiles, asked: int) -> Index:
    """Too few groups are split. Of too many the weightiest stay, and the others' members join the nearest,
    unless they moved only their own gene. Merging by likeness would instead fuse real programs while lone
    oddities, which resemble nothing, took up the places."""
    for threshold in (clustering.threshold, *(finer for finer in FINER if finer > clustering.threshold)):
        labels = replace(clustering, threshold=threshold).labels()
        if (labels := _alone(labels, labels < 0)).max(initial=0) + 1 >= asked:
            break
    else:
        labels = np.arange(len(labels))
    strength, needed = profiles.strength * clustering.signatures.measurable, ~profiles.only_own
    kept = np.lexsort((-np.bincount(labels, strength), np.bincount(labels, needed) == 0))[:asked]
    labels = renumbered(np.where(np.isin(labels, kept), labels, -1))
    moved = np.flatnonzero((labels < 0) & needed)
    labels[moved] = Directions.of(clustering.signatures, labels, clustering.clear).nearest(moved)[0]
    return labels


def _by_weight(labels: Index, strength: Vector, most: int) -> Index:
    """The `most` programs of largest summed strength first. Both they and the rest go by their strongest."""
    member, peak = labels >= 0, np.zeros(labels.max(initial=-1) + 1)
    np.maximum.at(peak, labels[member], strength[member])
    place = np.argsort(np.argsort(-np.bincount(labels[member], strength[member]), kind="stable"))
    return np.append(np.argsort(np.lexsort((-peak, place >= most))), -1)[labels]


def _leaders(aims: Sequence[tuple[str, int]], strength: Vector) -> tuple[Index, Index]:
    """For each perturbation the strongest one of its gene, and whether it pushes the same way as that."""
    leader, strongest = np.arange(len(aims)), dict[str, int]()
    for row in np.argsort(-strength, kind="stable").tolist():
        if aims[row][1]:
            leader[row] = strongest.setdefault(aims[row][0].casefold(), row)
    way = np.array([way or 1 for _, way in aims])
    return leader, way * way[leader]
