"""Group perturbations whose signatures lie on one line, whichever way along it they push."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform

from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.programs.signatures import Signatures

Resample = TypeVar("Resample")

# In simulated screens cosines were above 0.85 within a program, and seldom above 0.7 between a program and
# its child, which counting noise keeps from being orthogonal.
SAME_PROGRAM = 0.75
# Stricter cosines, tried in turn when more programs are asked for than were found. The last parts all.
FINER = (0.8, 0.9, 0.95, 0.99, np.inf)
# Signatures whose cosines are good to this are clustered first; noisier ones cannot then bridge programs.
CLEAR_ERROR = 0.15
# The most signatures in one tree or one comparison, which bounds the memory for pairs.
MOST_COMPARED = 500
# A noisy signature joins a program only if it leans towards it by this many standard errors.
LEANING_Z = 3.5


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
    order = np.argsort(np.where(signatures.measurable, signatures.error, np.inf), kind="stable")
    members = [
        order[labels[order] == program][: max(MOST_COMPARED // len(programs), 5)] for program in programs
    ]
    columns = np.concatenate(members)
    weights = (labels[columns, None] == programs) / np.maximum(
        signatures.error[columns, None], CLEAR_ERROR
    ) ** 2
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
        both = _group_sizes(labels * (again.max() + 2) + again + 1)
        overlaps.append((again >= 0) * both / (_group_sizes(labels) + _group_sizes(again) - both))
    return np.mean(overlaps, axis=0)


def _group_sizes(labels: Index) -> Index:
    _, inverse, counts = np.unique(labels, return_inverse=True, return_counts=True)
    return counts[inverse]


def _cluster(signatures: Signatures, threshold: float) -> Index:
    """Average linkage on the clear signatures, then on those that joined none; the rest stand alone."""
    labels = np.full(len(signatures.shift), -1)
    order = np.argsort(signatures.error, kind="stable")
    for eligible in (signatures.measurable & (signatures.error < CLEAR_ERROR), signatures.measurable):
        pool = order[(eligible & (labels < 0))[order]][:MOST_COMPARED]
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
