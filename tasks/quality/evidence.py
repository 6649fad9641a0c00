"""One context of a screen, as the checks of quality see it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from crl_core.effects.guides import Likeness, compare_units
from crl_core.effects.paired import CHANGED
from crl_core.layout import CONTROL, arm, crossed
from crl_core.preprocessing.assay import own_genes
from crl_core.tables import row_blocks
from crlflow.data.cache.store import Ref
from crlflow.data.labels.groupings import REPLICATE
from crlflow.data.results.effects import StoredEffects
from crlflow.data.vocabulary import Screen
from crlflow.tasks.effects import Effects
from crlflow.tasks.effects.guides import guide_codes
from crlflow.tasks.preprocess import Part

# What parts the guides in the label of a cell that has several.
SEVERAL = r"[|,;]"
# A few targets may well be of one pathway. More than the most would change no share.
FEWEST_ALIKE, MOST_ALIKE, NEARLY_ALL = 8, 200, 0.8


@dataclass(frozen=True)
class Evidence:
    """A condition summary and bulk samples have no `part` and no `preprocess`."""

    screen: Screen
    effects: Effects
    stored: StoredEffects
    context: str
    part: Part | None
    preprocess: Ref | None
    direction: str | None
    seed: int

    @cached_property
    def cells(self) -> pd.DataFrame:
        """Those with a label, before the filters, which would hide how shallow they are."""
        return self.screen.cells.iloc[self.screen.rows_in(self.context)]

    @cached_property
    def targets(self) -> pd.DataFrame:
        """Under each one's name, tested or not: its `row` in effects.h5ad, `n_cells`, `tested`, `active`."""
        obs, active = self.stored.obs, self.effects.perturbations.query("active")["perturbation"]
        table = obs.assign(row=np.arange(len(obs)), active=obs.index.isin(active))
        table = table[self.effects.arms["context"].to_numpy() == self.context]
        return table.set_axis(table["perturbation"].astype(str))

    @cached_property
    def guide_labels(self) -> pd.DataFrame:
        """The screen's, with their columns of guides.csv. One that only other contexts have has no cells."""
        table, known = self.effects.guides, self.screen.guides
        table = table[table["context"] == self.context] if self.context else table
        every = pd.DataFrame({"guide": known.names, "perturbation": known.targets}, dtype=object)
        return every.merge(table, "left").fillna({"n_cells": 0})

    @cached_property
    def guides(self) -> pd.DataFrame:
        """A row for each guide of each label, under the label's place.

        A cell that took up two guides of one target has a label of its own, which is no further guide.
        """
        table = self.guide_labels
        table = table.assign(guide=table["guide"].astype(str).str.split(SEVERAL)).explode("guide")
        is_control = table["guide"].isin(table["guide"][table["perturbation"] == CONTROL])
        return table.assign(perturbation=table["perturbation"].mask(is_control, CONTROL))

    @cached_property
    def constructs(self) -> pd.Series:
        """For each label, its guides without the control guides, which make it no sibling of itself."""
        aimed = self.guides["guide"][self.guides["perturbation"] != CONTROL]
        return aimed.groupby(level=0).agg("|".join).reindex(self.guide_labels.index)

    @cached_property
    def own_changes(self) -> pd.DataFrame:
        """For the targets whose own gene is in the matrix: its `change` and that one's standard `error`."""
        gene = own_genes(self.screen.genes, self.targets.index.tolist())
        measured, gene = self.targets[gene >= 0], gene[gene >= 0]
        values = np.empty((len(gene), 2))
        for block in row_blocks((len(gene), len(self.screen.genes))):
            tables = self.stored.rows(measured["row"].to_numpy()[block], "se")
            values[block] = np.hstack([np.take_along_axis(each, gene[block, None], 1) for each in tables])
        return pd.DataFrame(values, measured.index, ["change", "error"])

    @cached_property
    def common_genes(self) -> list[str]:
        """Those that nearly all targets change one way, as they would if the controls were the odd ones."""
        rows = self.targets["row"][self.targets["tested"]].to_numpy()
        if len(rows) < FEWEST_ALIKE:
            return []
        change, q_value = self.stored.rows(rows[:: 1 + len(rows) // MOST_ALIKE])
        share = np.abs(np.mean(np.where(q_value <= CHANGED, np.sign(change), 0), axis=0))
        order = np.argsort(-share, kind="stable")
        return list(self.stored.genes[order[share[order] >= NEARLY_ALL]])

    @property
    def replicate(self) -> str:
        """The column of --replicate, or one that is named like it, or else the first of the batches."""
        groupings = self.screen.groupings
        return groupings.replicate or next(
            iter([*filter(REPLICATE.search, groupings.samples), *groupings.samples]), ""
        )

    @cached_property
    def replicates(self) -> tuple[np.ndarray, pd.Index]:
        """Each of the part's cells' replicate, and their names."""
        assert self.part
        if not self.replicate:
            return np.full(len(self.part.rows), -1), pd.Index([])
        return pd.factorize(self.screen.groupings.table[self.replicate].iloc[self.part.rows], sort=True)

    @cached_property
    def likeness(self) -> list[Likeness]:
        """Of the guides, and of the replicates. Cell types and treatments may differ, so are kept apart."""
        assert self.part and self.preprocess
        part, groupings, prepared = self.part, self.screen.groupings, self.part.prepared
        rows = prepared.entries.cell if prepared.entries else np.arange(len(part.rows))
        kinds = [
            pd.factorize(groupings.table[name].iloc[part.rows])[0][rows] for name in groupings.populations
        ]
        return compare_units(
            *prepared.compared(part.store(self.preprocess)),
            [
                np.append(pd.factorize(self.constructs)[0], -1)[guide_codes(self.screen, part)],
                self.replicates[0][rows],
            ],
            range(len(prepared.layout.singles)),
            self.seed,
            crossed(*kinds) if kinds else None,
        )

    @property
    def active(self) -> np.ndarray:
        """Of the part's singles."""
        assert self.part
        return self.effects.tests.among(
            [arm(name, self.context) for name in self.part.prepared.layout.singles]
        ).active
