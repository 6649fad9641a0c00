"""What the network may be trusted for, why it is empty, and which experiment would fill it."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pandas as pd

from crl_core.network.building import Network
from crl_core.network.totals import ASSUMED, SEEN, STATED
from crl_core.network.unreplicated import FEWEST_ROWS
from crl_core.preprocessing.genes import beyond_chance
from crl_core.targets import DOWN, UP
from crl_core.wording import counted, joined, listed
from crlflow.data.vocabulary import Screen
from crlflow.tasks.effects import Check

# The advice names this many genes.
ADVISED = 5
# A change of this size in a gene that is counted must be able to reach this score.
HALVING, USUAL_Z = 0.5, 2.0
MEANING = (
    "A direct edge is one that no measured RNA of a perturbed gene explains; it may still pass through "
    "proteins or other genes."
)


def next_targets(changed: pd.DataFrame, arms: list[str], network: Network) -> str:
    """The experiment that would give edges. changed: the table of genes.csv."""
    own = changed[changed["perturbation"].isin(arms) & ~changed["gene"].isin(network.totals.nodes.names)]
    genes = list(own.sort_values("q_value", kind="stable")["gene"].unique()[:ADVISED])
    if not genes:
        return "More cells or replicates, or a condition in which these genes are at work, could show some."
    return f"To get edges, also perturb genes that these do change, such as {joined(genes, 'and')}."


def _why_empty(network: Network, advice: str) -> str:
    totals = network.totals
    if len(totals.nodes.names) < 2:
        return f"An edge needs two perturbed genes, and there are fewer. {advice}"
    if not len(totals.nodes.genes):
        return (
            "No label is the name of a measured gene, so no perturbation can be seen to move another's "
            "target. Name the targets as the genes are named (--mapping), or add them to the panel."
        )
    if np.isnan(np.fmax.reduce(totals.error, axis=None, initial=np.nan)):
        return (
            "The input holds no measure of noise for the perturbed genes. That takes cells, replicates, "
            f"variances, or {FEWEST_ROWS} perturbations."
        )
    if not totals.tested.any():
        return f"No perturbed gene varies under another's perturbation. {advice}"
    if len(network.reason):
        return f"Every effect of one perturbed gene on another was withheld. {advice}"
    pairs = int(totals.tested.sum())
    least = beyond_chance(pairs) * np.median(totals.typical_errors[np.isfinite(totals.typical_errors)])
    size = f"of {least:.0%}" if totals.of_transcripts else f"of {least:.0%} of the gene's level or spread"
    return (
        f"No perturbation clearly moved another perturbed gene, in {counted(pairs, 'pair')}. A typical one "
        f"would have needed a change {size}, so smaller ones are not ruled out. {advice}"
    )


def why_unlifted(network: Network, advice: str) -> str:
    if not (network.reason == "").any():
        return _why_empty(network, advice)
    return (
        "The edges between genes join no two programs: they stay within one, end at a gene without a "
        f"program, or leave the rest of the target's program unmoved. {advice}"
    )


def verdict(network: Network, advice: str, fdr: float) -> str:
    called, checked = (network.reason == "").any(), network.calibration
    sentences = [
        f"Called at a false-discovery rate of {fdr:g}. {MEANING}" if called else _why_empty(network, advice)
    ]
    if checked.splits:
        sentences.append(
            f"Controls taken for targets gave an edge in {checked.failed} of {checked.splits} splits."
        )
    elif called:
        sentences.append("The input has too few rows of controls to check the test on them.")
    withheld = Counter(filter(None, network.reason))
    sentences += [f"{counted(n, 'pair')} withheld, because {reason}." for reason, n in withheld.items()]
    return " ".join(sentences)


def warnings(network: Network) -> Iterator[str]:
    if network.calibration.widening > 1:
        yield (
            "The controls, taken for targets, give edges too often. The network's standard errors were "
            f"widened {network.calibration.widening:.2f} times, so that they no longer do."
        )
    if network.recentred:
        yield (
            "Nearly every perturbation moves nearly every perturbed gene, through feedback or because the "
            "controls differ in some other way. The network has only what stands out from the median "
            "perturbation of the same direction."
        )
    names, sources = np.array(network.totals.perturbations), np.unique(network.row[network.reason == ""])
    basis, way, own = (each[sources] for each in (network.basis, network.direction, network.totals.own_way))
    doubts = {
        "down, though nothing shows it": (basis == ASSUMED) & (own != UP),
        "down, though the gene's own RNA rises": (basis != STATED) & (way == DOWN) & (own == UP),
        "up, since the screen's targets rise": (basis == SEEN) & (way == UP) & network.totals.of_transcripts,
    }
    for doubt, marked in doubts.items():
        if marked.any():
            who = listed(names[sources[marked]])
            yield f"The signs of edges from {who} take the direction to be {doubt}. --direction sets it."


def checks(network: Network, arms: list[str], screen: Screen) -> Iterator[Check]:
    totals, names = network.totals, network.totals.nodes.names
    for edge in np.flatnonzero(network.kin & network.direct & (network.reason == "")):
        detail = (
            f"{names[network.target[edge]]} is named like it and moves the same way. Check that the guides "
            "do not match that gene too before trusting the edge."
        )
        yield arms[network.row[edge]], "may hit a paralogue", detail
    if screen.counted and totals.tested.any():
        errors = totals.typical_errors
        for row in np.flatnonzero(np.isin(totals.nodes.of, np.flatnonzero(errors * USUAL_Z > HALVING))):
            detail = "Its gene has too few counts for a halving to show, so edges into it can be missing."
            yield arms[row], "too rare to be an edge's target", detail


def method(fdr: float) -> str:
    return (
        "Edges between perturbed genes were called from each perturbation's effect on the others, by local "
        f"false-discovery rates (Efron et al. 2001) with a prior for each source, at a rate of {fdr:g}. An "
        "edge is direct if paths through other perturbed genes leave three standard errors of it unexplained."
    )
