"""The network of a condition summary or of bulk samples, whose rows are no cells."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from crl_core.arrays import Index, Vector
from crl_core.effects.tables import GeneTable
from crl_core.layout import CONTROL
from crl_core.network.building import Agreement, Network, build_network
from crl_core.network.cells import SHOWN
from crl_core.network.totals import Nodes, Totals
from crl_core.network.unreplicated import FEWEST_ROWS, against_the_rest
from crl_core.preprocessing.assay import own_genes
from crlflow.tasks.summaries import Samples, Summary

# A control sample is taken for a target this often, if there are enough for the rest to be controls.
SPLITS, FEWEST_CONTROLS = 10, 4
# No label is read with a space at its end.
DECOY = "decoy "


def network_of_rows(summary: Summary, fdr: float, seed: int, direction: int) -> tuple[Network, GeneTable]:
    """With the effects on every gene that it was read from."""
    screen, table = summary.screen, _effects(summary)
    totals = Totals.of(summary.singles, table, screen.genes, _levels(summary))
    null_scores = _null_scores(summary, totals.nodes, seed) if screen.bulk and totals.tested.any() else ()
    agreement = partial(_agreement, summary, totals.nodes) if isinstance(summary, Samples) else None
    network = build_network(
        totals, fdr, direction=direction, null_scores=null_scores, agreement=agreement, loci=screen.loci
    )
    return network, table


def _is_unreplicated(summary: Summary) -> bool:
    """Whether the other perturbations show a gene's noise better than anything else in the input does."""
    screen, means = summary.screen, summary.measured
    if len(summary.singles) < FEWEST_ROWS:
        return False
    if screen.bulk:
        return not screen.counted and means.cells is not None and bool(np.median(means.cells[1:]) == 1)
    return means.variances is None or means.cells is None


def _effects(summary: Summary) -> GeneTable:
    if not _is_unreplicated(summary):
        return summary.contrasts().genes
    screen, means = summary.screen, summary.measured
    n_controls = 1 if means.cells is None or not means.values[0].any() else means.cells[0]
    own_gene, is_measurement = own_genes(screen.genes, summary.singles), screen.scale == "continuous"
    found = against_the_rest(means.values[1:], means.values[0], n_controls, own_gene, is_measurement)
    return replace(found, change=found.change * summary.unit, error=found.error * summary.unit).of


def _levels(summary: Summary) -> Vector | None:
    """What differences are divided by. None where the changes are logarithms of ratios."""
    if summary.screen.scale != "continuous":
        return None
    values = summary.measured.values
    level = values.std(axis=0) if values.min() < 0 else values[0]
    return np.where(level > 0, level, 1)


def _null_scores(summary: Summary, nodes: Nodes, seed: int) -> Iterator[Vector]:
    """The scores of one control sample at a time, taken for a perturbation."""
    screen, controls = summary.screen, summary.conditions.index[summary.conditions == CONTROL]
    for row in np.random.default_rng(seed).permutation(controls)[
        : SPLITS * (len(controls) >= FEWEST_CONTROLS)
    ]:
        condition = screen.cells["condition"].astype(object).mask(np.arange(len(screen.cells)) == row, DECOY)
        relabelled = replace(
            screen, cells=screen.cells.assign(condition=condition), singles=[*screen.singles, DECOY]
        )
        split = Samples(summary.inputs, summary.ingest, relabelled, summary.context)
        if DECOY in split.singles:
            yield _effects(split)(np.array([split.singles.index(DECOY)])).z[0, nodes.genes]


def _agreement(samples: Samples, nodes: Nodes, singles: Index, targets: Index) -> dict[str, Agreement]:
    """The share of a source's samples that show each change. One far sample already widens the test."""
    single, departures = samples.departures(nodes.genes)
    each = (departures[single == source, target] for source, target in zip(singles, targets, strict=True))
    support = [
        np.mean(own * own.mean() >= SHOWN * own.mean() ** 2) if len(own) > 1 else np.nan for own in each
    ]
    return {"replicate": Agreement(np.array(support), np.zeros(len(singles), bool))}
