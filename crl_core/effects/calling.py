"""Which perturbations are active, and which genes each changes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from scipy.special import ndtr, ndtri

from crl_core import progress
from crl_core.arrays import Index, Mask, Vector
from crl_core.effects.tables import Contrasts, GeneEffects, simes
from crl_core.inference.rates import q_values
from crl_core.layout import arm
from crl_core.tables import row_blocks

# A targeted gene is one test, named in advance, so it needs only the usual 5% level.
OWN_GENE_Z = 1.96
# Whether a perturbation would be found again rests on its clearest genes. More would add next to nothing.
LEADING = 20


@dataclass(frozen=True)
class EffectTests:
    """The arrays have an entry for each of the single `perturbations`, which with contexts are arms."""

    perturbations: list[str]
    n_cells: Vector
    effect: Vector  # a distance, in standard deviations of the controls
    q_value: Vector  # NaN if it was not tested
    active: Mask
    redetection: Vector  # roughly the chance that resampled cells would make it active
    only_own: Mask  # the only gene that it changed is its target
    moved_own: Mask  # its target is among the genes that it changed
    downstream: Mask  # and among those that another active perturbation changed

    def among(self, singles: list[str]) -> "EffectTests":
        """Those of some of the perturbations, in that order."""
        place = {name: row for row, name in enumerate(self.perturbations)}
        arrays = {name: each for name, each in vars(self).items() if name != "perturbations"}
        rows = np.array([place[name] for name in singles], int)
        return EffectTests(singles, **{name: each[rows] for name, each in arrays.items()})


@dataclass(frozen=True)
class GeneCalls:
    """The genes that one perturbation changed, the most significant first, if it is active at all."""

    genes: Index
    log2_fold_change: Vector
    q_value: Vector
    least_q: float  # among all genes
    own_change: float  # that of its own gene, or NaN
    unmoved: bool  # that gene is measured, and its change is within chance
    leading: Index  # the genes with the largest scores, whether or not they are called
    scores: Vector  # theirs, or NaN


def in_rows(contrasts: Contrasts, n_genes: int) -> Iterator[tuple[Index, GeneEffects]]:
    """The whole table, a few perturbations at a time."""
    for part in row_blocks((len(contrasts.perturbations), n_genes)):
        yield np.r_[part], contrasts.genes(np.r_[part])
        progress.report("perturbations tested gene by gene", part.stop, len(contrasts.perturbations))


def call_genes(effects: GeneEffects, own_gene: Index, fdr: float) -> list[GeneCalls]:
    """own_gene: of each row, or -1."""
    calls = []
    for row, (q, least, own) in enumerate(
        zip(effects.q_value, simes(effects.q_value), own_gene, strict=True)
    ):
        genes, z, change = np.flatnonzero(q <= fdr), np.abs(effects.z[row]), effects.change[row]
        genes = genes[np.argsort(-z[genes], kind="stable")]
        own_change, unmoved = (change[own], z[own] < OWN_GENE_Z) if own >= 0 else (np.nan, False)
        leading = np.argpartition(-z, min(LEADING, len(z)) - 1)[:LEADING].copy()
        own_gene_figures, clearest = (float(own_change), bool(unmoved)), (leading, effects.z[row, leading])
        calls.append(GeneCalls(genes, change[genes], q[genes], float(least), *own_gene_figures, *clearest))
    return calls


def call_perturbations(
    by_context: dict[str, Contrasts], calls: Sequence[GeneCalls], fdr: float
) -> EffectTests:
    """One false-discovery rate holds over all contexts. calls: of every perturbation, in the same order."""
    parts = by_context.values()
    n_cells, effect, own_gene, others = (
        np.concatenate([getattr(part, name) for part in parts])
        for name in ("n_cells", "effect", "own_gene", "p_value")
    )
    share = np.concatenate([np.full(len(part.perturbations), part.gene_share) for part in parts])
    q_value = q_values(np.minimum(np.fmin([each.least_q for each in calls] / share, others), 1))
    only_own = [each.genes.tolist() == [own] for each, own in zip(calls, own_gene, strict=True)]
    moved_own = np.array([own in each.genes for each, own in zip(calls, own_gene, strict=True)], bool)
    beside = (each.genes[each.genes != own] for each, own in zip(calls, own_gene, strict=True))
    return EffectTests(
        perturbations=[
            arm(name, context) for context, part in by_context.items() for name in part.perturbations
        ],
        n_cells=n_cells,
        effect=effect,
        q_value=q_value,
        active=q_value <= fdr,
        redetection=ndtr(ndtri(fdr / 2) - ndtri(q_value / 2)),
        only_own=np.array(only_own, bool),
        moved_own=moved_own,
        downstream=moved_own
        & np.isin(own_gene, np.concatenate([np.empty(0, int), *compress(beside, q_value <= fdr)])),
    )
