"""Edges between programs from the network: a perturbed gene stands for the program that it acts on."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from crl_core.arrays import Index
from crl_core.edges import Edges
from crl_core.effects.tables import GeneEffects, GeneTable
from crl_core.graphs import closure
from crl_core.network.building import Network
from crl_core.network.calling import running_rate
from crl_core.programs.grouping import Grouping

# The anchors that are tried for a pair of programs, and the target's genes that each is checked in.
MOST_ANCHORS, MOST_GENES = 3, 50
# The source must move those genes by this score in all. These shares of them may fall short, and clearly so.
FOLLOWS_Z, MOST_SHORT, MOST_LACKING = 3.0, 0.2, 0.1
MEANS, COVARIANCE = "means", "covariance"


def lift(network: Network, grouping: Grouping, arms: Sequence[str], genes: GeneTable, fdr: float) -> Edges:
    """arms: the network's perturbations, as the grouping names them. genes: their effects on every gene.

    A weight is the share of a perturbation of the target program that one of the source's brings about.
    """
    program, nodes = grouping.labels(arms), network.totals.nodes
    signs = dict(zip(grouping.perturbations, grouping.sign, strict=True))
    leading = {members[0] for members in grouping.members.values() if members}
    # Each gene's perturbation that has a program.
    anchor_row = np.full(len(nodes.names), -1)
    anchor_row[nodes.of[program >= 0]] = np.flatnonzero(program >= 0)
    candidates: dict[tuple[int, int], list[tuple[int, int, int]]] = {}
    for edge in np.argsort(network.chance, kind="stable"):
        a, b = network.row[edge], anchor_row[network.target[edge]]
        if not network.reason[edge] and b >= 0 and 0 <= program[a] != program[b]:
            candidates.setdefault((program[a], program[b]), []).append((edge, a, b))
    found = []
    for pair, anchors in candidates.items():
        for edge, a, b in anchors[:MOST_ANCHORS]:
            share = network.totals.change[a, network.target[edge]] / network.anchor[b]
            aimed = nodes.genes[[node for node in nodes.of[[a, b]] if node < len(nodes.genes)]]
            if _follows(genes(np.array([a, b])), share, aimed, fdr, arms[b] in leading):
                found.append(
                    (
                        *pair,
                        signs[arms[a]] * signs[arms[b]] * share,
                        network.support[edge],
                        network.chance[edge],
                    )
                )
                break
    source, target, weight, support, chance = np.reshape(found, (-1, 5)).T
    q_value = running_rate(chance)
    ends = source.astype(int), target.astype(int)
    return Edges(len(grouping.names), *ends, q_value <= fdr, weight, support, chance, q_value, "ancestral")


def _follows(effects: GeneEffects, share: float, aimed: Index, fdr: float, leads: bool) -> bool:
    """Whether the first perturbation also moves the other genes of the second, by about this `share`.

    An anchor is one gene, which may itself lie in the source's program. A program that is nothing but its
    anchor has no others to show, but a later member without any cannot stand for the one that `leads`.
    """
    changed = np.setdiff1d(np.flatnonzero((effects.q_value[1] <= fdr) & (effects.error[0] > 0)), aimed)
    changed = changed[np.argsort(-np.abs(effects.z[1, changed]))[:MOST_GENES]]
    if not len(changed):
        return leads
    pattern, (error, own_error) = effects.change[1, changed], effects.error[:, changed]
    along = np.sign(share) * np.sign(pattern) * effects.change[0, changed]
    # Responses saturate, so the anchor promises less than the genes' own median does.
    least = max(np.median(along / np.abs(pattern)) / 2, min(abs(share), 1) / 3)
    surplus = (along - least * np.abs(pattern)) / np.hypot(error, least * own_error)
    score = np.median(along / error) * np.sqrt(2 / np.pi * len(changed))
    return bool(
        score > FOLLOWS_Z
        and np.mean(surplus < 0) <= MOST_SHORT
        and np.mean(surplus < -FOLLOWS_Z) <= MOST_LACKING
    )


def combined(fitted: Edges, lifted: Edges, names: Sequence[str]) -> dict[str, np.ndarray]:
    """The columns of edges.csv, from the edges of a fit and those of the means.

    An edge of the means adds nothing where the fit has a path, and gives way where it has one the other way.
    """
    graph, of_means = fitted.graph, lifted.graph
    reach = closure(graph)
    is_new = lifted.called & ~(reach | reach.T)[lifted.source, lifted.target]
    agrees = of_means & (np.sign(lifted.matrix("weight")) == np.sign(fitted.matrix("weight")))
    both = agrees[fitted.source, fitted.target][fitted.called]
    evidence = [*np.where(both, f"{COVARIANCE} and {MEANS}", COVARIANCE), *[MEANS] * is_new.sum()]
    first, second = fitted.table(names), replace(lifted, called=is_new).table(names)
    return {name: np.concatenate([first[name], second[name]]) for name in first} | {
        "evidence": np.array(evidence, str)
    }
