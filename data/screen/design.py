"""The design of a screen: how many rows each condition has in each context, and which have enough."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from crl_core.layout import CONTROL, Guides, arm, indicator
from crl_core.wording import counted
from crlflow.data.labels.guides import many_guides, single_guides
from crlflow.data.labels.label_columns import Labelling
from crlflow.data.vocabulary import Groupings, Request


def row_counts(labelling: Labelling) -> tuple[pd.Series, pd.Series]:
    """The rows of the controls, and of each single, in each context."""
    rows = pd.DataFrame({"context": labelling.context, "condition": labelling.condition})[labelling.called]
    sizes, targets = rows.value_counts(), labelling.targets
    n_targets = np.array([len(targets[name]) for _, name in sizes.index])
    return sizes[n_targets == 0], sizes[n_targets == 1]


def _natural(name: str) -> list[str | float]:
    """A key by which 6h comes before 24h."""
    return [
        float(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d+(?:\.\d+)?)", name))
    ]


@dataclass(frozen=True)
class Design:
    """cells: `condition`, `context`, `guide` and, in a summary, `n_cells`."""

    cells: pd.DataFrame
    labelling: Labelling
    request: Request
    bulk: bool

    @cached_property
    def guides(self) -> Guides:
        return (many_guides if self.labelling.crowded else single_guides)(self.cells, self.labelling)

    @cached_property
    def sizes(self) -> dict[str, pd.Series]:
        """In each context, each condition's cells, or those that carry each target. NaN where unknown."""
        contexts = sorted(
            self.cells[self.cells["condition"] != ""].groupby("context"), key=lambda each: _natural(each[0])
        )
        if "n_cells" in self.cells:
            return {name: rows["n_cells"].set_axis(rows["condition"]) for name, rows in contexts}
        if not self.labelling.crowded:
            return {name: rows["condition"].value_counts() for name, rows in contexts}
        code, targets = pd.factorize(pd.Index(self.guides.targets))
        carries = (self.guides.carried @ indicator(code) > 0).astype(int)
        sizes = {name: (self.cells["context"] == name).to_numpy() @ carries for name, _ in contexts}
        return {name: pd.Series(counts, targets)[counts > 0] for name, counts in sizes.items()}

    @cached_property
    def enough(self) -> dict[str, pd.Series]:
        """The same for the conditions and the contexts that can be tested."""
        least = 0 if self.bulk else self.request.fewest_cells
        large = {name: sizes[~(sizes < least)] for name, sizes in self.sizes.items()}
        return {name: sizes for name, sizes in large.items() if not name or self.singles(sizes)}

    @property
    def small(self) -> dict[str, int]:
        """The size of each of the others, in the contexts that are tested."""
        return {
            arm(name, context): int(size)
            for context, kept in self.enough.items()
            for name, size in self.sizes[context].drop(kept.index).sort_index().items()
        }

    @property
    def rare(self) -> pd.Series:
        """The rows that are left out for that. A cell with many guides still informs the others."""
        is_kept = self.cells["context"].isin(list(self.enough))
        if not self.labelling.crowded:
            kept = [(context, name) for context, sizes in self.enough.items() for name in sizes.index]
            is_kept = pd.MultiIndex.from_frame(self.cells[["context", "condition"]]).isin(kept)
        return (self.cells["condition"] != "") & ~is_kept

    def singles(self, sizes: pd.Series) -> list[str]:
        if self.labelling.crowded:
            return sorted(sizes.index.drop(CONTROL, errors="ignore"))
        targets = self.labelling.targets
        return sorted(name for name in sizes.index if len(targets[name]) == 1)

    def describe(self, groupings: Groupings) -> str:
        """In a sentence, for the receipt."""
        return "; ".join(self._facts(groupings))

    def _facts(self, groupings: Groupings) -> Iterator[str]:
        called = (self.cells["condition"] != "").to_numpy()
        if self.labelling.crowded:
            each, controls = (
                self.guides.carried.sum() / called.sum(),
                int((self.guides.n_controls > 0).sum()),
            )
            yield (
                f"many guides a cell ({each:.1f} seen on average, and a control guide in "
                f"{counted(controls, 'cell')}), so each target is estimated beside the others"
            )
        elif self.labelling.is_summary:
            yield "one row a condition"
        else:
            yield "bulk samples" if self.bulk else "one perturbation a cell, or a designed combination"
        if self.request.ratios:
            yield "log ratios to the controls, on your word"
        if name := groupings.replicate:
            within = ["context"] + ["condition"] * (not self.labelling.crowded)
            typical = groupings.table[name][called].groupby([self.cells[each] for each in within]).nunique()
            yield f"the replicates of {name!r} are the unit of inference ({typical.median():g} a condition)"
        elif self.bulk:
            yield "each row is a replicate"
        if self.request.context:
            yield f"{counted(len(self.enough), 'context')}, each with its own controls"
