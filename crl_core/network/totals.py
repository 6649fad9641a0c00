"""Each perturbation's total effect on each perturbed gene, and the way that it pushes its own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.blocks import pieces
from crl_core.effects.calling import TABLE_VALUES
from crl_core.effects.tables import GeneTable, q_values, two_sided
from crl_core.preprocessing.assay import own_genes
from crl_core.targets import DOWN, UP, aimed

# A gene's own change is clear at this score and this relative size. A fall is read as a lost half.
CLEAR_Z, CLEAR_CHANGE = 3.0, 0.5
# The share of targets that must clearly move one way for that to be the design, and not feedback.
BY_DESIGN = 0.2
# Without feedback at most half of all pairs are joined by a path. Far more means that the controls differ.
UNFIT_SHARE, FEWEST_PEERS = 0.8, 5


@dataclass(frozen=True)
class Nodes:
    """The genes that some perturbations aim at. The measured ones come first."""

    names: list[str]
    genes: Index  # of the measured ones, into all genes
    of: Index  # (perturbations,)

    @classmethod
    def among(cls, genes: Sequence[str], perturbations: Sequence[str]) -> "Nodes":
        own = own_genes(genes, perturbations)
        measured = np.unique(own[own >= 0])
        aims = [genes[at] if at >= 0 else aimed(name)[0] for name, at in zip(perturbations, own, strict=True)]
        number = {name: n for n, name in enumerate(dict.fromkeys([*(genes[at] for at in measured), *aims]))}
        return cls(list(number), measured, np.array([number[name] for name in aims], int))


@dataclass(frozen=True)
class Totals:
    """The matrices are (perturbations, measured nodes), with NaN where there is no test.

    change: as a share of the gene's level in the controls. error: that of the change, had there been none.
    """

    perturbations: list[str]
    nodes: Nodes
    z: Matrix
    change: Matrix
    error: Matrix

    @classmethod
    def of(
        cls, perturbations: list[str], effects: GeneTable, genes: Sequence[str], level: Vector | None
    ) -> "Totals":
        """level: (genes,), what differences are divided by. None if the changes are log2 fold changes."""
        nodes = Nodes.among(genes, perturbations)
        z, change, error = np.empty((3, len(nodes.of), len(nodes.genes)), np.float32)
        for rows in pieces(len(z) if z.size else 0, TABLE_VALUES // len(genes)):
            table = effects(np.r_[rows])
            z[rows], own, spread = (each[:, nodes.genes] for each in (table.z, table.change, table.error))
            if level is None:
                change[rows], error[rows] = np.exp2(own) - 1, np.log(2) * spread * np.exp2(own / 2)
            else:
                change[rows], error[rows] = own / level[nodes.genes], spread / level[nodes.genes]
        return cls(perturbations, nodes, z, change, error)

    @cached_property
    def tested(self) -> Mask:
        """The pairs that can be edges."""
        return ~np.isnan(self.z) & (self.nodes.of[:, None] != np.arange(self.z.shape[1]))

    def own(self, table: Matrix) -> Vector:
        """Each perturbation's entry for its own gene, or NaN."""
        rows, own = np.flatnonzero(self.nodes.of < table.shape[1]), np.full(len(table), np.nan)
        own[rows] = table[rows, self.nodes.of[rows]]
        return own

    @cached_property
    def own_way(self) -> Index:
        """The way that each perturbation clearly moved its own gene, or 0."""
        z, change = self.own(self.z), self.own(self.change)
        return np.where((np.abs(z) > CLEAR_Z) & (np.abs(change) >= CLEAR_CHANGE), np.sign(z), 0).astype(int)

    def directions(self, given: int = 0) -> tuple[Index, bool]:
        """Each perturbation's, and whether some had to be assumed.

        The label comes first, then the `given` direction, then the screen's own changes. One gene's change
        is no guide: a knockout may leave its transcript, or raise it by feedback.
        """
        stated = np.array([aimed(name)[1] or given for name in self.perturbations], int)
        ways = self.own_way[(stated == 0) & ~np.isnan(self.own(self.z))]
        counts = {way: int(np.sum(ways == way)) for way in (DOWN, UP)}
        designed = [way for way, count in counts.items() if count and count >= BY_DESIGN * len(ways)]
        usual = max(designed, key=counts.__getitem__, default=DOWN)
        is_mixed = len(designed) == 2 and min(counts.values()) > 1
        seen = np.where(is_mixed & (self.own_way != 0), self.own_way, usual)
        return np.where(stated == 0, seen, stated), not designed and not stated.all()

    def has_unfit_controls(self, direction: Index, fdr: float) -> bool:
        """Whether nearly every pair differs from the controls, and there are others to compare with."""
        if not self.tested.any() or np.unique(direction, return_counts=True)[1].min() < FEWEST_PEERS:
            return False
        return bool(np.mean(q_values(two_sided(self.z[self.tested])) <= fdr) > UNFIT_SHARE)

    def against_peers(self, direction: Index) -> "Totals":
        """With the median perturbation of the same direction in place of the controls."""
        change, error = self.change.copy(), self.error.copy()
        for rows in (direction == way for way in np.unique(direction)):
            peers = np.ma.masked_array(self.change[rows], ~self.tested[rows])
            centre = np.ma.median(peers, axis=0).filled(np.nan)
            level = np.where(centre > -1, 1 + centre, 1)
            change[rows] = (change[rows] - centre) / level
            error[rows] *= np.sqrt(1 + np.pi / 2 / rows.sum()) / level
        return replace(self, z=change / error, change=change, error=error)
