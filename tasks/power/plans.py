"""The rows of power.csv, for perturbations, genes and edges."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from crl_core.arrays import Index, Matrix, Vector
from crl_core.network.totals import Nodes
from crl_core.power.beliefs import scores_of
from crl_core.power.chances import Pilot
from crl_core.power.designs import Design
from crl_core.power.planning import Choice, needs, planned, smallest
from crl_core.power.questions import Activity, Change, Family, Question, Scattered, testable
from crlflow.data.results.effects import StoredEffects
from crlflow.data.results.pilot import StoredPilot

# Conventions: the customary power, and what is sought where no effect was seen. Half a standard deviation
# is among the weaker effects that public screens find, and takes about 150 cells.
POWER, EFFECT, HALVING = 0.8, 0.5, -1.0
PERTURBATION, GENE, EDGE = "perturbation", "gene", "edge"
LIMITS = ["detectable_effect", "detectable_change", "detectable_scattered"]
COUNTS = ["n_cells", "cells_needed", "controls_needed", "guides_needed", "replicates_needed", "planned_cells"]
COLUMNS = [
    "perturbation",
    "gene",
    "question",
    "detected",
    "observed",
    "sought",
    *COUNTS,
    "chance",
    "detectable",
    "detectable_scattered",
]


@dataclass(frozen=True)
class Planner:
    """For one context."""

    stored: StoredPilot
    effects: StoredEffects
    context: str
    choice: Choice
    power: float = POWER

    @cached_property
    def pilot(self) -> Pilot:
        return self.stored.pilots[self.context]

    @cached_property
    def design(self) -> Design:
        return planned(self.pilot.noise, self.choice, self.stored.budgets[self.context])

    @cached_property
    def arms(self) -> pd.DataFrame:
        """Every single that was seen, by name, with its `row` in the pilot or -1, and `place` in the file."""
        obs = self.effects.obs.assign(place=np.arange(len(self.effects.obs)))
        obs = obs[obs["context"] == self.context] if self.context else obs
        names = pd.Index(obs["perturbation"].astype(object))
        row = np.where(obs["tested"], pd.Index(self.pilot.singles).get_indexer(names), -1)
        return obs.set_axis(names).assign(row=row)

    @cached_property
    def nodes(self) -> Nodes:
        return Nodes.among(list(self.effects.genes), self.pilot.singles)

    def perturbations(self, size: float | None = None) -> pd.DataFrame:
        """size: the effect that is sought, in place of the one that was found or else the usual one."""
        arms, question = self.arms, self._activity(self._rows(self.arms["row"].to_numpy()))
        noise = self.pilot.noise
        usual = EFFECT if noise.tests else -EFFECT * noise.sd[noise.reference]
        usual = usual if noise.borrowed is None else self._usual_change(noise.reference)
        table = self._answers(question, arms, arms["effect"], arms["q_value"] <= self.stored.fdr, size, usual)
        has_limit = table["detectable"].notna()
        return table.assign(
            gene="",
            question=PERTURBATION,
            # What was detected may have been so by its genes, whatever its `effect`.
            sought=table["sought"].where(~table["detected"] | bool(size)),
            detectable_scattered=np.where(has_limit, self._scattered[question.rows], np.nan),
        )[COLUMNS]

    def limits(self) -> pd.DataFrame:
        """The smallest effect, and the smallest fall in a well-measured gene, that each single could show."""
        rows, gene = self.pilot.rows, self.pilot.noise.reference
        one_gene = Activity(self.pilot, rows, self.stored.fdr, gene)
        change = -smallest(one_gene, self.design, self._usual_change(gene), self.power)
        effect = np.nan * change
        if self.pilot.noise.tests:
            effect = smallest(self._activity(rows), self.design, EFFECT, self.power)
        found = pd.DataFrame(dict(zip(LIMITS, (effect, change, self._scattered), strict=True)), rows)
        return found.reindex(self.arms["row"]).set_axis(self.effects.obs.index[self.arms["place"]])

    def gene(self, perturbation: str | None, gene: int) -> Change:
        """Without a tested perturbation, for one with the usual number of cells that changes nothing else."""
        row, genes = self._arm(perturbation)["row"].to_numpy(), np.arange(len(self.effects.genes))
        scores = self._scores(row) if row[0] >= 0 else np.full((1, len(genes)), np.nan)
        family = Family(self._rows(row), genes, scores, self.pilot.n_tests)
        return Change(self.pilot, family.rows[0], gene, family, self.stored.fdr, gated=True)

    def edge(self, source: str, gene: int, widening: float) -> Change:
        """source: a perturbation. gene: the target. widening: that of the network's errors."""
        row, nodes = self._rows(self._arm(source)["row"].to_numpy())[0], self.nodes
        rows, genes = np.union1d(self.pilot.sampled, [row]), np.union1d(nodes.genes, [gene])
        own = np.append(nodes.genes, -1)[np.minimum(nodes.of[rows], len(nodes.genes))]
        scores = np.where(own[:, None] == genes, np.nan, self._scores(rows)[:, genes])
        n_pairs = max(round(np.sum(~np.isnan(scores)) * len(self.pilot.rows) / len(rows)), 1)
        family = Family(rows, genes, scores, n_pairs, widening)
        return Change(self.pilot, row, gene, family, self.stored.fdr, gated=False)

    def change(
        self, question: Change, name: str | None, size: float | None, called: bool | None = None
    ) -> pd.DataFrame:
        """The row for a gene or an edge. name: its perturbation. called: whether the network has the edge."""
        arm, gene, observed, q_value = self._arm(name), question.gene, np.nan, np.nan
        if name is not None:
            observed, q_value = (float(each[0, gene]) for each in self.effects.rows(arm["place"].to_numpy()))
        if called is None:
            called = bool(q_value <= self.stored.fdr and arm["q_value"].iloc[0] <= self.stored.fdr)
        table = self._answers(question, arm, observed, called, size, self._usual_change(gene))
        table = table.assign(gene=self.effects.genes[gene], question=GENE if question.gated else EDGE)
        return table.reindex(columns=COLUMNS)

    def _answers(
        self,
        question: Question,
        arms: pd.DataFrame,
        observed: "pd.Series | float",
        detected: "pd.Series | bool",
        size: float | None,
        usual: float,
    ) -> pd.DataFrame:
        """A row for each of the `arms`. One that was not tested is planned as a typical single would be."""
        sought, is_seen = size or usual, arms["row"].to_numpy() >= 0
        as_seen = np.broadcast_to(np.asarray(detected), len(arms)) & (not size)

        def of_size(design: Design) -> Vector:
            return question.sized(design, np.array([sought]))[:, 0]

        def to_reach(design: Design) -> Vector:
            return (
                np.where(as_seen, question.seen(design), of_size(design))
                if as_seen.any()
                else of_size(design)
            )

        found, design = needs(question, to_reach, self.choice, self.power), self.design
        cells, replicates = found.cells, found.replicates
        if self.pilot.noise.borrowed is not None:
            cells, replicates = replicates, cells
        # A single without a test has no place in this screen's design, nor in one that is scaled from it.
        has_place = is_seen | bool(self.choice.cells) | (arms.index == "")
        is_assumed = bool(size) | (arms.index == "")
        chance = np.where(is_assumed, of_size(design), np.where(is_seen, question.seen(design), np.nan))
        at_design = {
            "planned_cells": design.n_cells[question.rows],
            "chance": (chance * testable(self.pilot, design, question.rows)).round(3),
            "detectable": smallest(question, design, sought, self.power),
        }
        table = pd.DataFrame(
            {
                "perturbation": arms.index,
                "detected": np.asarray(detected),
                "observed": np.asarray(observed),
                "sought": np.where(as_seen, observed, sought),
                "n_cells": arms["n_cells"].to_numpy(),
                "cells_needed": cells,
                "controls_needed": found.controls,
                "guides_needed": found.guides,
                "replicates_needed": replicates,
                **{name: np.where(has_place, each, np.nan) for name, each in at_design.items()},
            }
        )
        return table.assign(**{name: table[name].round().astype("Int64") for name in COUNTS})

    def _activity(self, rows: Index) -> Activity:
        gene = None if self.pilot.noise.tests else self.pilot.noise.reference
        return Activity(self.pilot, rows, self.stored.fdr, gene)

    @cached_property
    def _scattered(self) -> Vector:
        """Each single's limit. Without cells there are no components, and that in a gene says it all."""
        rows = self.pilot.rows
        if not self.pilot.noise.tests:
            return np.full(len(rows), np.nan)
        return smallest(Scattered(self.pilot, rows, self.stored.fdr), self.design, EFFECT, self.power)

    def _arm(self, name: str | None) -> pd.DataFrame:
        nobody = pd.DataFrame({"row": -1, "n_cells": np.nan}, pd.Index([""]))
        return nobody if name is None else self.arms.loc[[name]]

    def _rows(self, rows: Index) -> Index:
        """With the single of the median size in place of -1."""
        return np.where(rows < 0, np.argsort(self.pilot.noise.n_cells)[len(self.pilot.rows) // 2], rows)

    def _usual_change(self, gene: int) -> float:
        return -float(self.pilot.noise.sd[gene]) if self.stored.continuous else HALVING

    def _scores(self, rows: Index) -> Matrix:
        places = self.arms["place"][np.array(self.pilot.singles, object)[rows]].to_numpy()
        (change, error), q_value = self.effects.rows(places, "se"), self.effects.rows(places)[1]
        return np.array(list(map(scores_of, q_value, change / error)))


def has_too_few(table: pd.DataFrame) -> pd.Series:
    """The rows that were not found, and lacked the cells to show what is sought."""
    return ~table["detected"] & (_supply(table) < 1)


def neediest_first(table: pd.DataFrame) -> pd.DataFrame:
    return table.iloc[np.argsort(_supply(table).to_numpy(), kind="stable")]


def _supply(table: pd.DataFrame) -> pd.Series:
    """The cells or samples that each has, over those that it needs."""
    needed = table["cells_needed"].fillna(table["replicates_needed"])
    return (table["n_cells"] / needed).astype(float).fillna(0)
