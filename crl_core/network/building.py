"""From the total effects to the network: calibrate, call, guard, and tell direct edges from the others."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.special import bdtr, ndtr, ndtri

from crl_core.arrays import Index, Mask, Vector
from crl_core.layout import indicator
from crl_core.network import guards
from crl_core.network.calling import any_effect, null_chances, running_rate
from crl_core.network.paths import DIRECT_Z, Paths
from crl_core.network.totals import Totals
from crl_core.tables import by_rows, table

# The controls refute the test if they give more edges than it would in this share of screens.
BELIEVED = 0.99


@dataclass(frozen=True)
class Agreement:
    """For some edges and one kind of unit: the share that show each, or NaN, and whether it rests on one."""

    support: Vector
    rests_on_one: Mask


@dataclass(frozen=True)
class Calibration:
    """Of some `splits` of the controls, those that `failed` gave an edge. `widening` divides all scores."""

    splits: int
    failed: int
    widening: float

    @classmethod
    def of(cls, null_scores: Iterable[Vector], fdr: float) -> "Calibration":
        """The least widening under which the splits are as quiet as the test promises."""
        splits = [z[np.isfinite(z)] for z in null_scores]
        allowed, widening = np.sum(bdtr(np.arange(len(splits)), len(splits), fdr) < BELIEVED), 1.0

        def failures() -> int:
            return sum(any_effect(z / widening) <= fdr for z in splits)

        failed = failures()
        while failures() > allowed:
            widening *= 1.05
        return cls(len(splits), failed, widening)


@dataclass(frozen=True)
class Network:
    """The vectors from `source` on have an entry for each significant pair, the most clearly direct first."""

    totals: Totals
    calibration: Calibration
    direction: Index  # (perturbations,)
    anchor: Vector  # (perturbations,): the change in its gene's activity, averaged over its cells
    basis: np.ndarray  # (perturbations,): that of the direction
    recentred: bool  # the controls were unfit
    source: Index
    target: Index
    row: Index  # the perturbation of the source that shows the edge best
    weight: Vector
    support: Vector
    chance: Vector  # that there is no such effect
    q_value: Vector
    direct: Mask
    kin: Mask  # the genes are named alike, and the target moves as the source does
    reason: np.ndarray  # why it is withheld, or "" if it is called

    def table(self, called: bool = True) -> dict[str, np.ndarray]:
        """The columns of network.csv, or the same for the withheld edges with their `reason`."""
        names = np.array(self.totals.nodes.names, str)
        columns = {"source": names[self.source], "target": names[self.target]}
        columns |= {name: getattr(self, name) for name in ("weight", "support", "q_value")}
        columns |= {"kind": np.where(self.direct, "direct", "ancestral"), "reason": self.reason}
        rows = (self.reason == "") == called
        return {name: column[rows] for name, column in columns.items() if name != "reason" or not called}

    def pushes(self) -> sparse.csr_array:
        """How far a perturbation moves another's gene, over a called edge, as a share of that one's own push.

        Returns (perturbations, perturbations). An activated transcript has no upper end, so there the share
        is one of logarithms.
        """
        totals, called = self.totals, self.reason == ""
        members = indicator(totals.nodes.of, len(totals.nodes.names))
        edges = (np.ones(called.sum()), (self.source[called], self.target[called]))
        row, column = (members @ sparse.csr_array(edges, members.shape[1:] * 2) @ members.T).nonzero()
        moves = np.array([np.nan_to_num(totals.change[row, totals.nodes.of[column]]), self.anchor[column]])
        if totals.of_transcripts:
            np.log1p(moves, out=moves, where=moves > 0)
        return sparse.csr_array((moves[0] / moves[1], (row, column)), members.shape[:1] * 2)


def build_network(
    totals: Totals,
    fdr: float,
    *,
    direction: int = 0,
    fractions: Vector | None = None,
    null_scores: Iterable[Vector] = (),
    agreement: Callable[[Index, Index], dict[str, Agreement]] | None = None,
    loci: guards.Loci | None = None,
) -> Network:
    """fractions: the most of each perturbation's cells that may respond, or NaN."""
    ways, basis = totals.directions(direction)
    if recentred := totals.has_unfit_controls(ways, fdr):
        totals = totals.against_peers(ways)
    calibration, nodes = Calibration.of(null_scores, fdr), totals.nodes
    totals = totals.widened(calibration.widening)
    real, chances, row, target, q_value = _significant(totals, fdr)
    responding = np.ones(len(ways)) if fractions is None else np.nan_to_num(fractions, nan=1)
    anchor = np.where(totals.own_way == ways, totals.own(totals.change), ways * responding)
    source, change, z = nodes.of[row], totals.change[row, target].astype(float), totals.z[row, target]

    units = agreement(row, target) if agreement and len(row) else {}
    doubts = {f"it rests on one {kind}": each.rests_on_one for kind, each in units.items()}
    moving, moved = np.nonzero(real)
    pair, signed = nodes.of[moving] * real.shape[1] + moved, ways[moving] * totals.z[moving, moved]
    contested = np.intersect1d(pair[signed > DIRECT_Z], pair[signed < -DIRECT_Z])
    doubts["the source's perturbations disagree on its sign"] = np.isin(
        source * real.shape[1] + target, contested
    )
    likeness = change / anchor[row]
    kin = guards.are_kin(nodes.names, source, target) & (likeness > 0) & totals.of_transcripts
    if totals.of_transcripts:
        near, is_measured = np.zeros(len(row), bool), source < len(nodes.genes)
        if loci:
            near[is_measured] = loci.are_near(*(nodes.genes[end[is_measured]] for end in (source, target)))
        doubts |= guards.by_the_guides(source, target, likeness, kin, near)
    reason = np.full(len(row), "", object)
    for words, marked in doubts.items():
        reason[marked] = words
    for each in np.flatnonzero(reason != ""):
        real[nodes.of == source[each], target[each]] = False

    left = Paths(totals, real, ways, anchor).unexplained()[source, target] if len(row) else np.empty(0)
    # Without guides or replicates, the chance that the same experiment would call it again.
    bar = np.abs(z).min(initial=-ndtri(fdr / 2 / max(totals.tested.sum(), 1)))
    power = (1 - chances[row, target]) * ndtr((np.abs(z) - bar) / np.sqrt(2))
    support = np.fmin.reduce([np.full(len(row), np.nan), *(each.support for each in units.values())])
    # A fall of 40% shows that at least 40% of the cells respond.
    undiluted = change / np.maximum(responding[row], np.minimum(-change, 1))
    columns = {
        "source": source,
        "target": target,
        "row": row,
        "weight": ways[row] * np.copysign(undiluted, z),
        "support": np.where(np.isnan(support), power, support).astype(float),
        "chance": chances[row, target].astype(float),
        "q_value": q_value,
        "direct": left > DIRECT_Z,
        "kin": kin,
        "reason": reason.astype(str),
    }
    order = np.argsort(-left, kind="stable")
    ordered = {name: column[order] for name, column in columns.items()}
    return Network(totals, calibration, ways, anchor, basis, recentred, **ordered)


def _significant(totals: Totals, fdr: float) -> tuple[Mask, Vector, Index, Index, Vector]:
    """The real effects and every one's chance of being null; then each edge's row, target and q-value.

    The mixture of real effects can be learned only if there are some, so a test that needs none comes first.
    """
    if totals.q_values(fdr).min(initial=1) > fdr:
        none = np.empty(0, int)
        return table(totals.z.shape, bool), np.broadcast_to(1.0, totals.z.shape), none, none, np.empty(0)
    chances = null_chances(totals.z, totals.tested)
    row, target = np.nonzero(by_rows(lambda each: each < 0.5, chances))
    order = np.lexsort((-np.abs(totals.z[row, target]), chances[row, target]))
    pairs = totals.nodes.of[row[order]] * chances.shape[1] + target[order]
    best = order[np.sort(np.unique(pairs, return_index=True)[1])]
    q_value = running_rate(chances[row[best], target[best]])
    row, target = row[best][q_value <= fdr], target[best][q_value <= fdr]
    bar = chances[row, target].max(initial=-1)
    return by_rows(lambda each: each <= bar, chances), chances, row, target, q_value[q_value <= fdr]
