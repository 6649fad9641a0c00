"""What is known of a screen's values before any label is looked at."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from crl_core.arrays import Block, Index, Mask, Matrix, Vector
from crl_core.preprocessing.normalisation import Scale
from crl_core.targets import aimed

# From stored logarithms to the scale of the tests; None where that is the stored scale.
Undo: TypeAlias = Callable[[Block], Block] | None
# Single-cell expression has many zeros, and an instrument's readings have next to none.
FEWEST_ZEROS = 0.01


@dataclass(frozen=True)
class Assay:
    """The vectors have an entry for each cell."""

    scale: Scale  # on which perturbations are compared with the controls
    counted: bool  # the values are counts, or logarithms that hide counts
    genes: list[str]
    varies: Mask  # (genes,)
    molecules: Vector
    depth: Vector  # the molecules, unless it was given
    has_depth: bool
    detected: Index  # genes that are not zero
    mito: Vector  # the mitochondrial share of the molecules
    covariates: dict[str, Vector] = field(default_factory=dict)
    undo: Undo = None

    def take(self, rows: Index) -> "Assay":
        cells = {name: getattr(self, name)[rows] for name in ("molecules", "depth", "detected", "mito")}
        return replace(self, covariates={name: each[rows] for name, each in self.covariates.items()}, **cells)

    def standardised(self, sampled: Index) -> Matrix:
        """The covariates, (cells, covariates), with mean 0 and variance 1 in the `sampled` cells."""
        values = np.array(list(self.covariates.values()), float).reshape(-1, len(self.depth)).T
        sd = values[sampled].std(axis=0)
        return np.nan_to_num((values - values[sampled].mean(axis=0)) / np.where(sd > 0, sd, 1))

    def as_tested(self, block: Block) -> Block:
        return self.undo(block) if self.undo else block


def own_genes(genes: Sequence[str], singles: Sequence[str], scale: Scale = "counts") -> Index:
    """The gene that each single names, or -1. A continuous measurement of that name is no such gene."""
    if scale == "continuous":
        return np.full(len(singles), -1)
    exact = {gene: number for number, gene in enumerate(genes)}
    folded = {gene.casefold(): number for gene, number in exact.items()}
    names = (name if name in exact else aimed(name)[0] for name in singles)
    return np.array([exact.get(name, folded.get(name.casefold(), -1)) for name in names], int)


def are_mitochondrial(genes: Sequence[str]) -> Mask:
    return np.array([gene.upper().startswith(("MT-", "MT:")) for gene in genes], bool)
