"""What only single cells allow: generated cells against measured ones, and their export for cell-eval."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from crl_core.arrays import Index, Matrix
from crl_core.blocks import Held
from crl_core.combinations.cells import ScreenCells
from crl_core.combinations.distances import METRICS, Space
from crl_core.combinations.fitting import Recipe, fit_predictor
from crl_core.combinations.forecasts import Forecast, forecast, sampler_warnings
from crl_core.combinations.means import Means
from crl_core.combinations.measured import Measured, adrift, units_of
from crl_core.combinations.predictor import Members
from crl_core.combinations.scoring import (
    ADDITIVE,
    CEILING,
    OURS,
    Metrics,
    fair_forecast,
)
from crl_core.layout import CONTROL
from crl_core.neural.training import Training
from crlflow.data.cache.folders import CACHE_REMEDY
from crlflow.data.results.model import Model
from crlflow.data.results.predictions import Rows, Stream, write_h5ad
from crlflow.data.vocabulary import Screen
from crlflow.tasks.evaluate.scorecard import Evaluation, long_table, score_means
from crlflow.tasks.extrapolate.conditions import Scorable, SingleCells, condition_sums, shuffled_rows
from crlflow.tasks.parallel import fan_out

# The principal components are fitted on this many controls and singles.
COMPONENT_CELLS = 3000
# The most cells in one sample. A distance costs their square.
PAIR_CELLS, SINGLE_CELLS = 500, 200
# Singles are checked if a half of their cells is at least this many, and at most this many are.
FEWEST_HELD_OUT, MOST_CHECKED = 10, 120
# The check holds about this many values. With many genes it takes fewer singles, and so many cells of each.
HELD_VALUES, FEWEST_CHECKED_CELLS = 2**23, 500
# Generated singles are poor if they keep this share of the controls' distance, where that is beyond noise.
POOR_SHARE, CLEAR_MMD = 1 / 3, 0.01
# What a report can show.
MOST_DRAWN, DRAWN_CELLS = 12, 150
MMD_COLUMNS = ["mmd_generated", "mmd_floor", "mmd_control"]
SINGLE_COLUMNS = ["perturbation", "n_cells", *MMD_COLUMNS, "mmd_published", "mmd_published_floor"]
EXPORTS = ("cell-eval-predicted.h5ad", "cell-eval-measured.h5ad")
# Controls in the export, which is enough for its rank tests.
EXPORTED_CONTROLS = 2000


class CellEvaluation:
    """Cells are compared in principal components of the selected genes, which no combination shapes.

    singles: the means of the controls and the singles.
    """

    def __init__(
        self,
        model: Model,
        singles: Means,
        screen: Screen,
        source: SingleCells,
        training: Training,
        fdr: float,
    ) -> None:
        cells, values, prepared = source.cells, source.values, source.prepared
        self.model, self.singles, self.screen, self.cells = model, singles, screen, cells
        self.prepared, self.rows, self.training, self.fdr = prepared, source.rows, training, fdr
        # Another stream than that of `extrapolate`, which shuffled the same cells.
        self.rng = np.random.default_rng([training.seed, 1])
        self.groups = shuffled_rows(prepared, [CONTROL, *model.singles], self.rng)
        own_gene = pd.Index(prepared.genes).get_indexer(cells.own_gene)
        self.selected = replace(cells, matrix=values, own_gene=own_gene)
        self.offsets = singles.offsets[:, prepared.genes].astype(np.float32)
        rows = self.rng.permutation(np.concatenate(self.groups))[:COMPONENT_CELLS]
        sample, self.controls = self.selected.corrected([rows, self.groups[0][:PAIR_CELLS]], self.offsets)
        self.space = Space.of(sample, self.controls)

    def run(self, scored: Scorable, unscored: Evaluation, exports: Path | None) -> Evaluation:
        """unscored: what stands if there is no combination to score.

        exports: a folder for the files of cell-eval, if they are wanted.
        """
        singles, chains = self._singles()
        evaluation = self._combinations(scored, exports) if scored.labels else unscored
        sampler = pd.concat([evaluation.sampler, chains], ignore_index=True)
        return replace(
            evaluation,
            singles=singles,
            sampler=sampler,
            warnings=evaluation.warnings + singles_warnings(singles) + sampler_warnings(sampler),
            method=evaluation.method
            and (
                f"{evaluation.method} Cells were drawn by preconditioned Langevin dynamics, and compared "
                f"with measured ones by the unbiased squared MMD on {self.space.axes.shape[1]} principal "
                "components, beside that between two real samples."
            ),
        )

    def _singles(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The paper's Table 13: fit again without some cells of each single, and generate cells to meet them.

        Returns the distances and the sampler's diagnostics.
        """
        fitted, rng = self.model.predictor, self.rng
        assert fitted.responses is not None
        eligible = [single for single, rows in enumerate(self.groups[1:]) if len(rows) >= 2 * FEWEST_HELD_OUT]
        room = HELD_VALUES // len(self.prepared.genes)
        chosen = np.sort(rng.permutation(eligible)[: min(MOST_CHECKED, room // FEWEST_CHECKED_CELLS)]).astype(
            int
        )
        if not len(chosen):
            return pd.DataFrame(columns=SINGLE_COLUMNS), pd.DataFrame()
        cells = replace(self.selected, own_gene=self.selected.own_gene[chosen])
        taken = [self.groups[0][: room // 4], *(self.groups[i][: room // len(chosen)] for i in chosen + 1)]
        cells, (controls, *groups) = _gathered(cells, taken)
        sizes = [min(len(rows) // 2, len(controls), SINGLE_CELLS) for rows in groups]
        kept = [controls, *(rows[size:] for rows, size in zip(groups, sizes, strict=True))]
        recipe = Recipe(fitted.program[chosen], fitted.published, fitted.responses.estimator, self.training)
        means = condition_sums(cells, kept).means()
        predictor, decoder, _ = fit_predictor(cells, kept, means, recipe, rng, fan_out)

        alone, names = [(i,) for i in range(len(chosen))], [self.model.singles[single] for single in chosen]
        found = forecast(predictor, alone, rng, SINGLE_CELLS, self.model.sampler, self.training.device)
        tested, table = [rows[: 2 * size] for rows, size in zip(groups, sizes, strict=True)], []
        for number, real in enumerate(cells.corrected(tested, self.offsets)):
            held_out, seen = np.split(real, 2)
            ours = decoder.draw_scaled(found.means[number], found.latents[number].values, len(seen), rng)
            samples = ours, seen, self.controls
            mmd, _, published = np.transpose([self.space.distances(sample, held_out) for sample in samples])
            table.append((names[number], len(seen), *mmd, *published[:2]))
        return pd.DataFrame(table, columns=SINGLE_COLUMNS), pd.DataFrame(found.diagnostics(names))

    def _combinations(self, scored: Scorable, exports: Path | None) -> Evaluation:
        """The means as for a summary, and the distributions."""
        predictor, sampler = self.model.predictor, self.model.sampler
        rng, device = self.rng, self.training.device
        rows = dict(zip(scored.labels, shuffled_rows(self.prepared, scored.labels, rng), strict=True))
        measured = self._measure(scored.members, list(rows.values()))
        found = fair_forecast(predictor, measured, rng, cells=PAIR_CELLS, sampler=sampler, device=device)
        evaluation = score_means(self.model, self.screen, scored, measured, found, self.fdr, rng)
        drawn = list(evaluation.interactions["combination"][:MOST_DRAWN])
        metrics, points = self._distances(found, self.singles.added(scored.members), rows, drawn)
        if exports and predictor.nonnegative:
            self._export(exports, found, rows)
        distances = long_table(scored.labels, metrics)
        averages = distances.pivot_table("value", "method", "metric")[["mmd", "energy"]]
        table = pd.concat([evaluation.table, distances])
        return replace(
            evaluation,
            table=table.sort_values("combination", kind="stable", ignore_index=True),
            overview=evaluation.overview.join(averages, on="method"),
            points=points,
            sampler=pd.DataFrame(found.diagnostics(scored.labels)),
        )

    def _measure(self, members: list[Members], groups: list[Index]) -> Measured:
        """The combinations' means, and their changes in each half of the cells, in one pass.

        Both halves are taken from one mean of the controls, whose noise cancels in a prediction's error too.
        """
        singles, rows = self.singles, dict(zip(members, groups, strict=True))
        sums = condition_sums(self.cells, [half for rows in groups for half in np.array_split(rows, 2)])
        means = sums.joined().means(singles.offsets)
        halves = sums.means(singles.offsets).values - singles.values[0]
        guide = self.screen.cells["guide"].to_numpy()[self.rows]
        units = units_of(self.prepared, self.screen.varies, self.cells.coordinates, guide, self.groups, rows)
        offsets = adrift(self.cells.batch, self.groups, rows)
        return Measured(members, singles, means, None, (halves[0::2], halves[1::2]), units, offsets)

    def _distances(
        self, found: Forecast, additive: Matrix, rows: dict[str, Index], drawn: Sequence[str]
    ) -> tuple[Metrics, pd.DataFrame]:
        """Each method's distances from the measured cells, and points to draw for the labels in `drawn`.

        Every sample has half the size of the measured one, so that its two halves give the floor.
        """
        assert self.model.decoder is not None
        genes, control = self.prepared.genes, self.controls
        decoder, means = self.model.decoder.take(genes), found.means[:, genes]
        measured = self.selected.corrected([each[: 2 * PAIR_CELLS] for each in rows.values()], self.offsets)
        results: dict[str, list[Any]] = {name: [] for name in (OURS, ADDITIVE, "no change", CEILING)}
        points = {}
        for number, (label, real) in enumerate(zip(rows, measured, strict=True)):
            size = min(len(real) // 2, len(control))
            halves = real[:size], real[size : 2 * size]
            ours = decoder.draw_scaled(means[number], found.latents[number].values, size, self.rng)
            moved = control + additive[number, genes]
            for name, sample in {OURS: ours, ADDITIVE: moved, "no change": control}.items():
                results[name].append(np.mean([self.space.distances(sample, half) for half in halves], axis=0))
            results[CEILING].append(self.space.distances(*halves))
            if label in drawn:
                x, y = self.space.plane([each[: min(size, DRAWN_CELLS)] for each in (control, real, ours)]).T
                source = np.repeat(["control", "measured", "predicted"], len(x) // 3)
                points[label] = pd.DataFrame({"combination": label, "source": source, "x": x, "y": y})
        metrics = {
            name: dict(zip(METRICS, np.transpose(each), strict=True)) for name, each in results.items()
        }
        return metrics, pd.concat([points[label] for label in drawn], ignore_index=True)

    def _export(self, folder: Path, found: Forecast, rows: dict[str, Index]) -> None:
        """Two files with all genes, the same labels and numbers of cells, and the same measured controls."""
        decoder, control = self.model.decoder, self.cells.take(self.groups[0][:EXPORTED_CONTROLS])
        assert decoder is not None
        kept = [each[: len(drawn.values)] for each, drawn in zip(rows.values(), found.latents, strict=True)]
        predicted = (
            decoder.draw_scaled(found.means[i], found.latents[i].values, len(each), self.rng)
            for i, each in enumerate(kept)
        )
        n_rows = len(control) + sum(map(len, kept))
        for name, blocks in zip(EXPORTS, (predicted, map(self.cells.take, kept)), strict=True):
            labelled = map(_labelled, [CONTROL, *rows], chain([control], blocks))
            write_h5ad(folder / name, Stream(self.model.genes, n_rows, labelled), CACHE_REMEDY)


def _gathered(cells: ScreenCells, groups: list[Index]) -> tuple[ScreenCells, list[Index]]:
    """The cells of `groups` alone, in memory, and the groups' rows among them."""
    rows = np.sort(np.concatenate(groups))
    cells = replace(
        cells,
        matrix=Held(cells.matrix.take(rows)),
        size=cells.size[rows],
        batch=cells.batch[rows],
        coordinates=Held(cells.coordinates.take(rows)),
    )
    return cells, [np.searchsorted(rows, group) for group in groups]


def singles_warnings(singles: pd.DataFrame) -> list[str]:
    """Say so if the model cannot even reproduce the singles."""
    generated, floor, control = singles[MMD_COLUMNS].mean()
    if not (control - floor > CLEAR_MMD and generated - floor > POOR_SHARE * (control - floor)):
        return []
    return [
        f"Cells generated for the singles differ clearly from held-out ones (MMD {generated:.3f}, against "
        f"{floor:.3f} between real samples and {control:.3f} for the controls). Do not rely on the "
        "shape of predicted cells."
    ]


def _labelled(label: str, values: Matrix) -> Rows:
    """The second column is the one that cell-eval reads by default, with its word for the controls."""
    labels = {"perturbation": label, "target_gene": "non-targeting" if label == CONTROL else label}
    return Rows(pd.DataFrame(labels, index=range(len(values))), values)
