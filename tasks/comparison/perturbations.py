"""comparison.csv: each perturbation of either run, and whether it does the same in the other."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from crl_core.arrays import Index
from crl_core.effects.comparison import Agreement, compare_effects
from crl_core.effects.paired import Design, Side
from crl_core.preprocessing.assay import own_genes
from crl_core.wording import counted
from crlflow.tasks.comparison.names import paired, paired_arms, paired_contexts
from crlflow.tasks.comparison.runs import EFFECTS, FOLD_CHANGES, Run

SIDES = ("first", "second")
VERDICTS = ("differs", "same", "undecided")
QUIET = "neither run detects an effect"
ONLY_OWN = "in its own gene, the only shared one that changed"
# comparison.csv names this many of the genes that differ.
NAMED_GENES = 20
FIGURES = ["correlation", "q_value", "same_q_value", "strength", "n_changed"]
COLUMNS = [
    *("perturbation", "correlation", "q_value", "verdict", "reason", "same_q_value", "strength", "n_changed"),
    *("n_genes", "genes", "first_cells", "second_cells", "first_q_value", "second_q_value", "second_label"),
    "context",
]


@dataclass(frozen=True)
class Screens:
    """Two runs, and what they have in common."""

    runs: tuple[Run, Run]
    fdr: float

    @cached_property
    def genes(self) -> Index:
        """The places of the shared ones in either run, (2, genes)."""
        return paired(self.runs[0].genes, self.runs[1].genes)

    @cached_property
    def gene_names(self) -> list[str]:
        return [self.runs[0].genes[at] for at in self.genes[0]]

    @property
    def scale(self) -> Any:
        return self.runs[0].input.get("scale", "counts")

    @cached_property
    def contexts(self) -> dict[str, tuple[str | None, str | None]]:
        return paired_contexts(self.runs[0].contexts, self.runs[1].contexts)

    @cached_property
    def arms(self) -> pd.DataFrame:
        """For each perturbation in each context, its row in the `first` run and in the `second`, or -1."""
        tables = []
        for name, own in self.contexts.items():
            a, b = (run.arms[run.arms["context"] == each] for run, each in zip(self.runs, own, strict=True))
            tables.append(pd.DataFrame(paired_arms(a, b).T, columns=list(SIDES)).assign(context=name))
        return pd.concat(tables, ignore_index=True)

    @cached_property
    def sides(self) -> list[pd.DataFrame]:
        """What either run says of the `arms`."""
        rows = (self.arms[side] for side in SIDES)
        return [
            run.arms.reindex(own).reset_index(drop=True) for run, own in zip(self.runs, rows, strict=True)
        ]

    @cached_property
    def shared(self) -> Index:
        """The arms that both runs have."""
        return np.flatnonzero(self.arms[list(SIDES)].min(axis=1) >= 0)

    @cached_property
    def opposed(self) -> pd.Series:
        return self.sides[0]["direction"] * self.sides[1]["direction"] < 0

    @cached_property
    def limit(self) -> str:
        """Why nothing can be tested, or ""."""
        for side, run in zip(SIDES, self.runs, strict=True):
            if not run.effects:
                return f"the {side} run has no {EFFECTS}"
            if not run.has_errors:
                return f"the {side} run has no standard errors"
        first, second = (run.unit for run in self.runs)
        return f"the first run has {first}, and the second {second}" * (first != second)

    @cached_property
    def design(self) -> Design:
        measured = any(run.input.get("scale") == "continuous" for run in self.runs)
        return Design(
            tested=not self.limit,
            ratios=self.runs[0].unit == FOLD_CHANGES,
            offset=not (measured or all(run.has_depth for run in self.runs)),
            bulk=any(run.is_bulk for run in self.runs),
        )

    def read(self, arms: Index) -> tuple[Side, Side]:
        first, second = (
            run.side(self.arms[side].to_numpy()[arms], genes)
            for run, side, genes in zip(self.runs, SIDES, self.genes, strict=True)
        )
        return first, second

    @cached_property
    def agreement(self) -> Agreement | None:
        """Of the `shared` arms."""
        if not (len(self.shared) and all(run.effects for run in self.runs)):
            return None
        first, second = (side.iloc[self.shared] for side in self.sides)
        own_gene = own_genes(self.gene_names, list(first["perturbation"]), self.scale)
        quiet = np.array([first["q_value"], second["q_value"]]) > self.fdr
        return compare_effects(
            lambda at: self.read(self.shared[at]),
            len(self.gene_names),
            own_gene,
            quiet,
            self.design,
            self.fdr,
        )


def perturbation_table(screens: Screens) -> pd.DataFrame:
    """Its index is that of `screens.arms`. Those that differ come first, the clearest at the top."""
    first, second = screens.sides
    table = screens.arms.assign(
        perturbation=first["perturbation"].where(screens.arms["first"] >= 0, second["perturbation"]),
        second_label=second["perturbation"],
        opposed=screens.opposed,
    )
    for side, own in zip(SIDES, screens.sides, strict=True):
        table[f"{side}_cells"], table[f"{side}_q_value"] = (
            own["n_cells"].round().astype("Int64"),
            own["q_value"],
        )
    figures = pd.DataFrame(columns=[*FIGURES, "only_own", "n_genes", "genes", "verdict"])
    if found := screens.agreement:
        figures = pd.DataFrame(
            {name: getattr(found, name) for name in [*FIGURES, "only_own"]}, screens.shared
        )
        figures["n_genes"] = list(map(len, found.genes))
        figures["genes"] = [
            " ".join(screens.gene_names[at] for at in own[:NAMED_GENES]) for own in found.genes
        ]
        figures["verdict"] = np.select([found.differs, found.same], VERDICTS[:2], VERDICTS[2])
    table = table.join(figures).astype(dict.fromkeys([*FIGURES, "n_genes"], float))
    table["verdict"] = table["verdict"].where(table["verdict"].notna(), VERDICTS[2])
    counts = ["n_changed", "n_genes"]
    table[counts] = table[counts].where(table["q_value"].notna(), axis=0).astype("Int64")
    table["reason"] = [_reason(row, screens) for row in table.itertuples()]
    table["rank"] = table["verdict"].map(VERDICTS.index)
    table["doubt"] = table["q_value"].where(table["verdict"] == "differs", table["same_q_value"])
    table = table.sort_values(["rank", "doubt", "q_value"], kind="stable")
    return table[COLUMNS if any(screens.contexts) else COLUMNS[:-1]]


def _reason(row: Any, screens: Screens) -> str:
    if min(row.first, row.second) < 0:
        return f"only in the {SIDES[row.first < 0]} run"
    if screens.limit:
        return screens.limit
    q_values = row.first_q_value, row.second_q_value
    if untested := [side for side, q in zip(SIDES, q_values, strict=True) if np.isnan(q)]:
        return "not tested in either run" if untested[1:] else f"not tested in the {untested[0]} run"
    if np.isnan(row.q_value):
        return "no gene was tested in both runs"
    opposed = "; lowered in one run and raised in the other" * bool(row.opposed)
    if row.verdict == "differs":
        return (f"in {counted(row.n_genes, 'gene')}" if row.n_genes else "a little in many genes") + opposed
    if row.verdict == "same":
        changed = f"over {counted(row.n_changed, 'changed gene')}"
        return (ONLY_OWN if row.only_own else changed) + opposed
    if min(q_values) > screens.fdr:
        return QUIET + opposed
    return (
        "neither clearly alike nor clearly apart" if row.n_changed else "no shared gene changed clearly"
    ) + opposed
