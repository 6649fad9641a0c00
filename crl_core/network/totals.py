"""Each perturbation's total effect on each perturbed gene, and the way that it pushes its own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import ndtri

from crl_core import progress
from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.effects.tables import GeneTable, two_sided
from crl_core.inference.rates import q_values
from crl_core.preprocessing.assay import own_genes
from crl_core.tables import BLOCK_ENTRIES, by_rows, row_blocks, table
from crl_core.targets import DOWN, UP, aimed

# A gene's own change is clear at this score and, for a transcript, this relative size.
CLEAR_Z, CLEAR_CHANGE = 3.0, 0.5
# The share of targets that must clearly move one way for that to be the design, and not feedback. Rises
# must also be this many, or all.
BY_DESIGN, FEWEST_RISES = 0.2, 3
STATED, SEEN, ASSUMED = "stated", "seen", "assumed"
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
        spelling = {name.casefold(): name for name in reversed(aims)}
        aims = [name if at >= 0 else spelling[name.casefold()] for name, at in zip(aims, own, strict=True)]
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
    of_transcripts: bool  # and not of measurements, which no guide can hit by mistake

    @classmethod
    def of(
        cls, perturbations: list[str], effects: GeneTable, genes: Sequence[str], level: Vector | None
    ) -> "Totals":
        """level: (genes,), what differences are divided by. None if the changes are log2 fold changes."""
        nodes = Nodes.among(genes, perturbations)
        z, change, error = (table((len(nodes.of), len(nodes.genes))) for _ in range(3))
        for rows in row_blocks((len(z) if z.size else 0, len(genes))):
            some = effects(np.r_[rows])
            z[rows], own, spread = (each[:, nodes.genes] for each in (some.z, some.change, some.error))
            progress.report("perturbations read", rows.stop, len(z))
            if level is None:
                change[rows], error[rows] = np.exp2(own) - 1, np.log(2) * spread * np.exp2(own / 2)
            else:
                change[rows], error[rows] = own / level[nodes.genes], spread / level[nodes.genes]
        return cls(perturbations, nodes, z, change, error, level is None)

    @cached_property
    def tested(self) -> Mask:
        """The pairs that can be edges."""
        columns = np.arange(self.z.shape[1])
        return by_rows(lambda z, own: ~np.isnan(z) & (own[:, None] != columns), self.z, self.nodes.of)

    def q_values(self, fdr: float) -> Vector:
        """Benjamini and Hochberg's among all tested pairs, of those that can reach `fdr`."""
        least, parts = -ndtri(fdr / 2), [np.empty(0)]
        for rows in row_blocks(self.z.shape):
            parts.append(two_sided(self.z[rows][self.tested[rows] & (np.abs(self.z[rows]) >= least)]))
        p = np.concatenate(parts)
        return q_values(p) * self.tested.sum() / max(len(p), 1)

    @cached_property
    def typical_errors(self) -> Vector:
        """Each measured node's median error over evenly spread sources, or infinity if none tests it."""
        rows = slice(None, None, 1 + self.z.size // BLOCK_ENTRIES)
        return np.ma.median(np.ma.masked_array(self.error[rows], ~self.tested[rows]), axis=0).filled(np.inf)

    def widened(self, factor: float) -> "Totals":
        if factor == 1:
            return self
        return replace(
            self, z=by_rows(lambda z: z / factor, self.z), error=by_rows(lambda e: e * factor, self.error)
        )

    def own(self, values: Matrix) -> Vector:
        """Each perturbation's entry for its own gene, or NaN."""
        rows, own = np.flatnonzero(self.nodes.of < values.shape[1]), np.full(len(values), np.nan)
        own[rows] = values[rows, self.nodes.of[rows]]
        return own

    @cached_property
    def own_way(self) -> Index:
        """The way that each perturbation clearly moved its own gene, or 0."""
        z, change = self.own(self.z), self.own(self.change)
        is_clear = (np.abs(z) > CLEAR_Z) & (np.abs(change) >= CLEAR_CHANGE * self.of_transcripts)
        return np.where(is_clear, np.sign(z), 0).astype(int)

    def directions(self, given: int = 0) -> tuple[Index, np.ndarray]:
        """Each perturbation's, and its basis: it is `STATED` by the label or as `given`, `SEEN` or `ASSUMED`.

        A measurement shows which way it was pushed. One transcript does not, since a knockout may leave it,
        or raise it by feedback. The screen's targets then decide together.
        """
        stated = np.array([aimed(name)[1] or given for name in self.perturbations], int)
        ways = self.own_way[(stated == 0) & ~np.isnan(self.own(self.z))]
        counts = {way: int(np.sum(ways == way)) for way in (DOWN, UP)}
        least = {DOWN: 1, UP: min(FEWEST_RISES, len(ways))}
        designed = [
            way for way, count in counts.items() if count >= max(least[way], BY_DESIGN * len(ways), 1)
        ]
        by_itself = (self.own_way != 0) & (len(designed) == 2 or not self.of_transcripts)
        seen = np.where(by_itself, self.own_way, max(designed, key=counts.__getitem__, default=DOWN))
        basis = np.where(stated != 0, STATED, np.where(by_itself | bool(designed), SEEN, ASSUMED))
        return np.where(stated == 0, seen, stated), basis

    def has_unfit_controls(self, direction: Index, fdr: float) -> bool:
        """Whether nearly every pair differs from the controls, and there are others to compare with."""
        if not self.tested.any() or np.unique(direction, return_counts=True)[1].min() < FEWEST_PEERS:
            return False
        return bool(np.sum(self.q_values(fdr) <= fdr) > UNFIT_SHARE * self.tested.sum())

    def against_peers(self, direction: Index) -> "Totals":
        """With the median perturbation of the same direction in place of the controls.

        A feedback loop also moves everything one way. Unless opposite perturbations share the shift, which
        rules that out, an effect must therefore hold against both baselines.
        """
        change, error, centres = self.change.copy(), self.error.copy(), []
        for rows in (direction == way for way in np.unique(direction)):
            peers = np.ma.masked_array(self.change[rows], ~self.tested[rows])
            centre = np.ma.median(peers, axis=0).filled(np.nan)
            centres.append(np.nan_to_num(centre))
            level = np.where(centre > -1, 1 + centre, 1)
            change[rows] = (change[rows] - centre) / level
            error[rows] *= np.sqrt(1 + np.pi / 2 / rows.sum()) / level
        z = change / error
        if len(centres) < 2 or np.mean(centres[0] * centres[1] > 0) < UNFIT_SHARE:
            z = np.clip(z, np.minimum(self.z, 0), np.maximum(self.z, 0))
            return replace(self, z=z)
        return replace(self, z=z, change=change, error=error)
