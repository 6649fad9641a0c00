"""Figures of what the perturbations do to the genes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import scipy

from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.tables import row_blocks
from crlflow.data.results.effects import StoredEffects
from crlflow.tasks.figures.spec import (
    DOWN,
    GREY,
    UP,
    Figure,
    Heat,
    Link,
    Series,
    Symbol,
    apart,
    rounded,
    shortened,
)

MOST_ROWS, MOST_COLUMNS, LARGEST_CHANGES = 50, 50, 20
# Perturbations are compared on this many genes, which the strongest so many of them move most clearly.
COMPARED_GENES = 500
# effects.h5ad holds no smaller q-value, and one that is zero there is drawn as this.
LEAST_Q = 1e-38
ALIKE = 0.5
CHANCE = "Evidence (-log10 q-value)"


@dataclass(frozen=True)
class EffectFigures:
    """unit: what a change is, in words. fdr: the rate at which a perturbation, and then a gene, is called."""

    effects: StoredEffects
    unit: str
    fdr: float

    @cached_property
    def ranked(self) -> Index:
        """The rows with a detectable effect, or without tests all that were measured, the strongest first."""
        obs = self.effects.obs.reset_index(drop=True)
        shown = obs["q_value"] <= self.fdr if obs["tested"].any() else obs["effect"].notna()
        return obs["effect"][shown].sort_values(ascending=False, kind="stable").index.to_numpy()

    def changed(self, rows: Index, q: Matrix) -> Mask:
        """The entries that genes.csv has."""
        return (q <= self.fdr) & (self.effects.obs["q_value"].to_numpy()[rows, None] <= self.fdr)

    def volcano(self, row: int) -> Figure:
        """Without tests, the largest changes."""
        name, genes = self.effects.obs.index[row], self.effects.genes
        (change,), (q,) = self.effects.rows([row])
        if np.isnan(q).all():
            top = np.argsort(-np.abs(np.nan_to_num(change)), kind="stable")[
                : min(LARGEST_CHANGES, np.isfinite(change).sum())
            ]
            caption = "These changes were not tested, since the input holds no measure of their noise."
            return signed_bars(
                f"volcano-{name}",
                f"Largest changes under {name}",
                caption,
                self.unit,
                pd.Series(change[top], genes[top]),
            )
        height, is_changed = (
            -np.log10(np.maximum(q, LEAST_Q, dtype=float)),
            self.changed(np.r_[row], q[None])[0],
        )
        groups: dict[tuple[str, str, Symbol], Mask] = {
            ("Not clearly changed", GREY, "circle"): ~is_changed,
            ("Up", UP, "triangle-up"): is_changed & (change > 0),
            ("Down", DOWN, "triangle-down"): is_changed & (change <= 0),
        }
        order = np.lexsort((-np.abs(change), q))[: is_changed.sum()]
        caption = "Each point is a gene. The higher it is, the surer its change, up to 38."
        ends, bar = (
            [float(end(np.nan_to_num(change), initial=0)) for end in (np.min, np.max)],
            -math.log10(self.fdr),
        )
        series = [Series("line", ends, [bar, bar], symbol=None, name=f"q = {self.fdr:g}", dashed=True)]
        series += _genes(genes, change, height, groups, order)
        return Figure(
            f"volcano-{name}", f"What {name} changes", caption, x=self.unit, y=CHANCE, series=series
        )

    def comparison(self, first: int, second: int) -> Figure:
        """Two perturbations, or one in two contexts, gene by gene."""
        names, (change, q) = self.effects.obs.index[[first, second]], self.effects.rows([first, second])
        a, b = self.changed(np.r_[first, second], q)
        change = np.where(np.isfinite(q) | np.isnan(q).all(), change, np.nan)
        groups: dict[tuple[str, str, Symbol], Mask] = {
            ("Changed in neither" if np.isfinite(q).any() else "Not tested", GREY, "circle"): ~a & ~b,
            (f"Only in {names[0]}", DOWN, "square"): a & ~b,
            (f"Only in {names[1]}", UP, "diamond"): ~a & b,
            ("In both", "#009e73", "cross"): a & b,
        }
        order = np.argsort(-np.nan_to_num(np.hypot(*change)) * (a | b | np.isnan(q).all()), kind="stable")
        x, y = (f"{self.unit} under {name}" for name in names)
        caption = "Each point is a gene. One on the diagonal changes alike in both."
        ends = [float(end(np.nan_to_num(change), initial=0)) for end in (np.min, np.max)]
        series = [Series("line", ends, ends, symbol=None, dashed=True)]
        series += _genes(self.effects.genes, change[0], change[1], groups, order)
        return Figure(
            f"{names[0]}-against-{names[1]}",
            f"{names[0]} against {names[1]}",
            caption,
            x=x,
            y=y,
            series=series,
        )

    def heatmap(self, rows: Index | None = None, genes: Index | None = None) -> Figure | None:
        """By default the strongest perturbations, and the genes that each in turn changes most clearly."""
        if not len(rows := self.ranked[:MOST_ROWS] if rows is None else rows):
            return None
        change, q = self.effects.rows(rows)
        genes = _clearest(change, q, MOST_COLUMNS, self.fdr) if genes is None else genes
        change, marked = change[:, genes], self.changed(rows, q[:, genes])
        down, across = _clustered(change), _clustered(change.T)
        signs = (
            "A sign marks a significant change."
            if np.isfinite(q).any()
            else "Nothing was tested, and a sign marks a large change."
        )
        limit = float(np.quantile(np.abs(np.nan_to_num(change)), 0.98)) or 1.0
        marked = marked if np.isfinite(q).any() else np.abs(change) > limit / 2
        table = np.ix_(down, across)
        heat = self._heat(
            change[table], marked[table], rows[down], self.effects.genes[genes[across]], self.unit, limit
        )
        caption = (
            f"{self._among(rows)}Like rows and like columns stand together. {signs} A gap was not measured."
        )
        return Figure("heatmap", "Perturbations by genes", caption, _height(heat), heat=heat, keyed=True)

    def similarity(self, rows: Index | None = None) -> Figure | None:
        if len(rows := self.ranked[:MOST_ROWS] if rows is None else rows) < 2:
            return None
        profiles = self._profiles(rows)
        rows, profiles = rows[order := _clustered(profiles)], profiles[order]
        alike = profiles @ profiles.T
        heat = self._heat(alike, np.abs(alike) >= ALIKE, rows, self.effects.obs.index[rows], "Similarity", 1)
        caption = (
            f"{self._among(rows)}Similarity is the cosine of two perturbations' changes in the "
            f"{profiles.shape[1]:,} "
            "clearest genes: 1 if alike and -1 if opposite. Noise draws it towards 0. "
            f"A sign marks a size of {ALIKE} or more."
        )
        return Figure(
            "similarity", "Which perturbations act alike", caption, _height(heat), heat=heat, keyed=True
        )

    def neighbours(self, count: int) -> dict[int, list[tuple[int, float]]]:
        """For each `ranked` row, the most alike or opposed of its own context, with the similarity."""
        if len(rows := self.ranked) < 2:
            return {}
        profiles, found = self._profiles(rows), {}
        context = pd.factorize(self.effects.obs.get("context", pd.Series("", self.effects.obs.index)))[0][
            rows
        ]
        for part in row_blocks((len(rows), len(rows))):
            alike = (
                profiles[part] @ profiles.T * ((context[part, None] == context) & (rows[part, None] != rows))
            )
            best = np.argpartition(-np.abs(alike), min(count, len(rows) - 1), axis=1)[:, :count]
            for row, own, places in zip(rows[part].tolist(), alike, best, strict=True):
                near = [(int(rows[place]), round(float(own[place]), 2)) for place in places if own[place]]
                found[row] = sorted(near, key=lambda each: -each[1])
        return found

    def contexts(self, differences: pd.DataFrame) -> Figure:
        """differences: the table of contexts.csv."""
        names = differences.sort_values("q_value", kind="stable")["perturbation"][: MOST_ROWS // 2].tolist()
        obs = self.effects.obs.astype({"perturbation": str, "context": str}).set_index(
            ["perturbation", "context"]
        )
        sizes, q = (obs[column].unstack().reindex(names) for column in ("effect", "q_value"))
        differs = set(differences["perturbation"][differences["q_value"] <= self.fdr])
        ticks = [
            f"{short} *" if name in differs else short
            for name, short in zip(names, shortened(names), strict=True)
        ]
        heat = Heat(
            values=rounded(sizes),
            marks=np.where(q <= self.fdr, "+", "").tolist(),
            rows=names,
            columns=list(sizes),
            ticks=(ticks, shortened(list(sizes))),
            links=[["perturbation", name] for name in names],
            unit="Size of effect",
            limit=float(np.nan_to_num(sizes.max(axis=None))) or 1.0,
        )
        caption = "The input holds no measure of noise, so no difference was tested."
        if q.notna().any(axis=None):
            caption = (
                "A sign marks a detectable effect, and a star a perturbation that acts differently between "
                "contexts. A gap was not tested. "
                f"These are the {len(names)} of {len(differences):,} that come "
                "nearest to differing."
            )
        title = "Each perturbation in each context"
        return Figure("contexts", title, caption, _height(heat), heat=heat, keyed=True)

    @cached_property
    def _compared(self) -> tuple[Index, Vector]:
        """The genes on which perturbations are compared, and their usual errors, or else 1."""
        rows = (
            self.ranked[:COMPARED_GENES]
            if len(self.ranked)
            else np.arange(len(self.effects.obs))[:COMPARED_GENES]
        )
        genes = _clearest(*self.effects.rows(rows), COMPARED_GENES, self.fdr)
        errors = pd.DataFrame(self.effects.rows(rows, "se")[1][:, genes]).median()
        return genes, errors.where(errors > 0, errors.max() if errors.max() > 0 else 1).to_numpy()

    def _profiles(self, rows: Index) -> Matrix:
        (genes, errors), parts = self._compared, row_blocks((len(rows), len(self.effects.genes)))
        change = (
            np.nan_to_num(np.vstack([self.effects.rows(rows[part])[0][:, genes] for part in parts])) / errors
        )
        return change / (np.linalg.norm(change, axis=1, keepdims=True) + 1e-30)

    def _among(self, rows: Index) -> str:
        """Said only of the strongest, and not of chosen ones."""
        obs = self.effects.obs
        if set(rows) != set(self.ranked[: len(rows)]):
            return ""
        noun = "pairings of a perturbation and a context" if "context" in obs else "perturbations"
        which = "with a detectable effect" if obs["tested"].any() else "that were measured"
        part = f"The {len(rows):,} strongest of the" if len(rows) < len(self.ranked) else "All"
        return f"{part} {len(self.ranked):,} {noun} {which}. "

    def _heat(
        self, values: Matrix, marked: Mask, rows: Index, columns: Sequence[str], unit: str, limit: float
    ) -> Heat:
        names, marks = (
            list(self.effects.obs.index[rows]),
            np.where(marked, np.where(values > 0, "+", "\N{MINUS SIGN}"), ""),
        )
        links: list[Link] = [["perturbation", name] for name in self.effects.obs["perturbation"].iloc[rows]]
        ticks = shortened(names), shortened(list(columns))
        return Heat(rounded(values), marks.tolist(), names, list(columns), ticks, links, unit, limit)


def signed_bars(name: str, title: str, caption: str, unit: str, values: pd.Series) -> Figure:
    """values: under the genes' names."""
    values = values.sort_values(ascending=False, kind="stable")
    ticks, series = np.array(shortened(list(values.index)), object), []
    for colour, kept in ((UP, values > 0), (DOWN, values <= 0)):
        genes = list(values.index[kept])
        links = [["gene", gene] for gene in genes]
        series.append(
            Series("bars", rounded(values[kept]), ticks[kept].tolist(), colour, labels=genes, links=links)
        )
    return Figure(name, title, caption, 90 + 18 * len(values), x=unit, series=series)


def _genes(
    genes: pd.Index, x: Vector, y: Vector, groups: dict[tuple[str, str, Symbol], Mask], order: Index
) -> list[Series]:
    known = np.isfinite(x) & np.isfinite(y)
    named, series = (
        apart(np.where(known, x, 0).tolist(), np.where(known, y, 0).tolist(), order[known[order]].tolist()),
        [],
    )
    for (name, colour, symbol), mask in groups.items():
        if len(own := np.flatnonzero(mask & known)):
            shown = np.flatnonzero(np.isin(own, named)).tolist()
            points = x[own].tolist(), y[own].tolist()
            series.append(
                Series(
                    "points",
                    *points,
                    colour,
                    symbol,
                    name,
                    4 if colour == GREY else 7,
                    labels=list(genes[own]),
                    named=shown,
                )
            )
    return series


def _clearest(change: Matrix, q: Matrix, count: int, fdr: float) -> Index:
    """Each row's clearest gene, then each one's next. Those that are changed in no row come last."""
    change, q = np.abs(np.nan_to_num(change)), np.nan_to_num(q, nan=1)
    ranks = np.lexsort((-change, q))[:, :count]
    weak = np.take_along_axis(q, ranks, axis=1).T.ravel() > fdr
    return pd.unique(ranks.T.ravel()[np.argsort(weak, kind="stable")])[:count]


def _clustered(values: Matrix) -> Index:
    """The order of the rows under average linkage of their directions."""
    values = np.nan_to_num(values)
    if len(values) < 3:
        return np.arange(len(values))
    directions, hierarchy = (
        values / (np.linalg.norm(values, axis=1, keepdims=True) + 1e-30),
        scipy.cluster.hierarchy,
    )
    return hierarchy.leaves_list(hierarchy.linkage(directions, "average", optimal_ordering=True))


def _height(heat: Heat) -> float:
    return 120 + 7 * max(map(len, heat.ticks[1])) + 15 * len(heat.rows)
