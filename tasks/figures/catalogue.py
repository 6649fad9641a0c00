"""The figures of one run, from its tables. The report and a results folder both give those."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import pandas as pd
from pydantic import TypeAdapter

from crl_core.errors import InputError
from crlflow.data.results.effects import StoredEffects
from crlflow.tasks.figures import graphs
from crlflow.tasks.figures.effects import EffectFigures, signed_bars
from crlflow.tasks.figures.spec import DOWN, GREY, UP, Figure, Series, apart, rounded

FILE_NAME = "figures.json"
PROGRAM_GENES = 12
# The two graphs: the table of each, what its nodes are, and its title.
GRAPHS = {
    "network": ("network", "gene", "The network between genes"),
    "graph": ("edges", "program", "The graph of programs"),
}


@dataclass(frozen=True)
class Kept:
    """The content of figures.json: the figures that no table can give again."""

    format_version: Literal[1]
    figures: list[Figure]


def keep_figures(folder: Path, figures: list[Figure]) -> None:
    (folder / FILE_NAME).write_bytes(TypeAdapter(Kept).dump_json(Kept(1, figures), exclude_defaults=True))


def kept_figures(path: Path) -> list[Figure]:
    try:
        return TypeAdapter(Kept).validate_json(path.read_bytes()).figures
    except ValueError as error:
        raise InputError(f"{path} is damaged, or from a newer crlflow. Upgrade, or run again.") from error


@dataclass(frozen=True)
class Catalogue:
    """table: from a CSV file's name to its table, or to None. stored: None without effects.h5ad."""

    table: Callable[[str], pd.DataFrame | None]
    stored: StoredEffects | None
    scale: str
    fdr: float

    @property
    def unit(self) -> str:
        """An input without tests may be bare log ratios, whose base nothing shows."""
        if self.scale == "continuous":
            return "Difference"
        return "Log2 fold change" if self.stored and self.stored.obs["tested"].any() else "Log fold change"

    @cached_property
    def effects(self) -> EffectFigures | None:
        return EffectFigures(self.stored, self.unit, self.fdr) if self.stored else None

    def overview(self) -> Iterator[Figure]:
        """Those that the run has, of the figures about the whole screen."""
        found = [figure for name in GRAPHS for figure in self.graphs(name).values()]
        if self.effects:
            found += filter(None, [self.effects.heatmap(), self.effects.similarity()])
            if (differences := self.table("contexts")) is not None and len(differences):
                found.append(self.effects.contexts(differences))
        yield from [*found, *filter(None, [self.errors(), self.interactions()])]

    def graphs(self, name: str, node: str | None = None) -> dict[str, Figure]:
        """For each context that has an edge, one of `GRAPHS`, or the neighbourhood of a `node` in it."""
        table, kind, title = GRAPHS[name]
        if (edges := self.table(table)) is None:
            return {}
        edges, found = edges if node is None else edges[(edges[["source", "target"]] == node).any(axis=1)], {}
        for context, own in edges.groupby(edges.get("context", lambda _: ""), sort=False):
            if node is not None:
                found[context] = graphs.neighbourhood(own, kind, node, context)
            else:
                shown, which = self._simplified(own, kind)
                named = (
                    (f"{name}-{context}", f"{title}{which}, in {context}")
                    if context
                    else (name, title + which)
                )
                found[context] = graphs.graph(shown, kind, *named, context)
        return found

    def _simplified(self, edges: pd.DataFrame, kind: str) -> tuple[pd.DataFrame, str]:
        """The edges to draw, and what the title says of them."""
        if kind == "gene":
            # Indirect edges between genes are many, and mostly repeat the paths.
            direct = edges[edges["kind"] == "direct"]
            return (direct, ", direct edges") if 0 < len(direct) < len(edges) else (edges, "")
        if (
            len({*edges["source"], *edges["target"]}) > graphs.MOST_NODES
            and (families := self.table("hierarchy")) is not None
        ):
            joined = graphs.between_families(edges, families.set_index("program")["family"])
            return (joined, ", by families") if len(joined) else (edges, "")
        return edges, ""

    def programs(self) -> dict[str, Figure]:
        loadings, found = self.table("programs"), {}
        assert loadings is not None
        caption = (
            "The genes that rise and fall most with the program. "
            "Some may only vary with it among the controls."
        )
        for place, name in enumerate(loadings.columns[1:], 1):
            values = loadings.iloc[:, place].set_axis(loadings.iloc[:, 0])
            top = pd.concat(
                [values[values > 0].nlargest(PROGRAM_GENES), values[values < 0].nsmallest(PROGRAM_GENES)]
            )
            found[name] = signed_bars(
                f"program-{name}", f"The genes of {name}", caption, "Change with the program", top
            )
        return found

    def errors(self) -> Figure | None:
        if (table := self.table("evaluation")) is None or table.empty:
            return None
        errors = table[table["metric"] == "l2"].groupby("method", sort=False)["value"].mean()
        ratios = (errors / (errors["additive"] + 1e-30)).sort_values(kind="stable")
        series = [
            Series("bars", rounded([x]), [name], UP if name == "crlflow" else GREY, labels=[name])
            for name, x in ratios.items()
        ]
        caption = "Shorter is better." + " The noise ceiling is a perfect prediction's score." * (
            "noise ceiling" in ratios
        )
        axis = "Error, over that of adding the singles"
        return Figure(
            "errors",
            "Predicted against measured combinations",
            caption,
            90 + 24 * len(ratios),
            axis,
            series=series,
        )

    def interactions(self) -> Figure | None:
        """The pairs whose coefficients are known to within 1."""
        if (table := self.table("interactions")) is None or "type" not in table or table.empty:
            return None
        table = table[(table["high_1"] - table["low_1"] < 2) & (table["high_2"] - table["low_2"] < 2)]
        table = table[table["single_3"].isna()] if "single_3" in table else table
        if table.empty:
            return None
        table = table.sort_values("relative_departure", ascending=False, kind="stable", ignore_index=True)
        named = apart(
            table["coefficient_1"].tolist(),
            table["coefficient_2"].tolist(),
            table.index[table["type"] != "additive"].tolist(),
            6,
        )
        styles = {
            "additive": (GREY, "circle"),
            "synergy": (UP, "triangle-up"),
            "suppression": (DOWN, "triangle-down"),
            "epistasis": ("#009e73", "diamond"),
            "redundancy": ("#cc79a7", "square"),
            "neomorphic": ("#e69f00", "star"),
        }
        series = [
            Series(
                "points",
                rounded(own["coefficient_1"]),
                rounded(own["coefficient_2"]),
                *styles[kind],  # type: ignore[arg-type]
                name=kind.capitalize() + ", not confirmed" * bool(is_lead),
                hollow=bool(is_lead),
                labels=own["combination"].tolist(),
                named=[place for place, row in enumerate(own.index) if row in named],
                links=[["pair", *pair] for pair in own[["single_1", "single_2"]].to_numpy().tolist()],
            )
            for (kind, is_lead), own in table.groupby(
                ["type", (table["type"] != "additive") & ~table["confirmed"]]
            )
        ]
        caption = (
            "Each point is a measured pair. One that adds lies at 1 and 1. "
            "Pairs with very uncertain shares are left out."
        )
        axes = "Share of the first single's effect", "Share of the second single's effect"
        return Figure(
            "interactions", "What each pair keeps of its singles", caption, 460, *axes, series=series
        )
