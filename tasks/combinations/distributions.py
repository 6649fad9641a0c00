"""Generated cells against measured ones, in the principal components of the selected genes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from crl_core.arrays import Index, Matrix, Vector
from crl_core.combinations.decoding import Decoder
from crl_core.combinations.distances import discrepancies, principal_axes, published_mmd, typical_distance
from crl_core.combinations.forecasts import Forecast, forecast
from crl_core.combinations.latents import Sampler
from crl_core.combinations.scoring import ADDITIVE
from crl_core.preprocessing.normalisation import dense
from crlflow.tasks.combinations.cells import Cells
from crlflow.tasks.combinations.fitting import Recipe, train
from crlflow.tasks.combinations.scorecard import CEILING, COLUMNS, OURS

# The customary number in single-cell work, fitted on this many controls and singles.
COMPONENTS, COMPONENT_CELLS = 30, 3000
# The most cells in one sample. A distance costs their square.
PAIR_CELLS, SINGLE_CELLS = 500, 200
# Measured cells are read this many at a time.
HELD_CELLS = 10_000
# Singles are checked if a half of their cells is at least this many, and at most this many are.
FEWEST_HELD_OUT, MOST_CHECKED = 10, 120
# If their cells are under this share of all, they are copied out, so that the rest are read only once.
COPIED_SHARE = 0.25
# Generated singles are poor if they keep this share of the controls' distance, where that is beyond noise.
POOR_SHARE, CLEAR_MMD = 1 / 3, 0.01
# What a report can show.
MOST_DRAWN, DRAWN_CELLS = 12, 150
METRICS = ("mmd", "energy", "mmd_published")


@dataclass(frozen=True)
class Space:
    """Where cells are compared. offsets: (batches, genes). axes: (genes, components). scale: the kernel's."""

    cells: Cells
    offsets: Matrix
    centre: Vector
    axes: Matrix
    scale: float

    def measured(self, groups: Sequence[Index]) -> Iterator[Matrix]:
        """Each group's cells without their batch effects, read in few passes."""
        block = np.cumsum([len(rows) for rows in groups]) // HELD_CELLS
        for number in np.unique(block):
            part = [groups[i] for i in np.flatnonzero(block == number).tolist()]
            rows = np.concatenate(part)
            values = dense(self.cells.take(rows)) - self.offsets[self.cells.batch[rows]]
            yield from np.split(values, np.cumsum([len(each) for each in part])[:-1])

    def project(self, values: Matrix) -> Matrix:
        return ((values - self.centre) @ self.axes).astype(np.float32)

    def distances(self, x: Matrix, y: Matrix) -> tuple[float, ...]:
        """The `METRICS`, at equal sample sizes."""
        x, y = x[: len(y)], y[: len(x)]
        return *discrepancies(self.project(x), self.project(y), self.scale), published_mmd(x, y)


def make_space(cells: Cells, offsets: Matrix, groups: Sequence[Index], rng: np.random.Generator) -> Space:
    """groups: the rows of the controls, then of the singles. No measured combination shapes the space."""
    space = Space(cells, offsets.astype(np.float32), np.zeros(0), np.zeros(0), 1.0)
    sample, controls = space.measured(
        [rng.permutation(np.concatenate(groups))[:COMPONENT_CELLS], groups[0][:PAIR_CELLS]]
    )
    centre = sample.mean(axis=0)
    space = replace(space, centre=centre, axes=principal_axes(sample - centre, COMPONENTS))
    return replace(space, scale=typical_distance(space.project(controls)))


def compare_combinations(
    space: Space,
    decoder: Decoder,
    found: Forecast,
    additive: Matrix,
    groups: dict[str, Index],
    controls: Index,
    drawn: Sequence[str],
    rng: np.random.Generator,
) -> tuple[dict[str, dict[str, Vector]], pd.DataFrame]:
    """Each method's distances from the measured cells, and points to draw for the labels in `drawn`.

    Every sample has half the size of the measured one, so that its two halves give the floor.
    `found` and `additive` hold the selected genes only.
    """
    (control,) = space.measured([controls[:PAIR_CELLS]])
    results: dict[str, list[Vector]] = {name: [] for name in (OURS, ADDITIVE, "no change", CEILING)}
    points, measured = {}, space.measured([rows[: 2 * PAIR_CELLS] for rows in groups.values()])
    for number, (label, real) in enumerate(zip(groups, measured, strict=True)):
        size = min(len(real) // 2, len(control))
        halves = real[:size], real[size : 2 * size]
        ours = decoder.draw_scaled(found.means[number], found.latents[number].values, size, rng)
        for name, sample in {OURS: ours, ADDITIVE: control + additive[number], "no change": control}.items():
            results[name].append(np.mean([space.distances(sample, half) for half in halves], axis=0))
        results[CEILING].append(np.array(space.distances(*halves)))
        if label in drawn:
            points[label] = _points(
                space, label, {"control": control[:size], "measured": halves[0], "predicted": ours}
            )
    scores = {name: dict(zip(METRICS, np.transpose(rows), strict=True)) for name, rows in results.items()}
    return scores, pd.concat([points[label] for label in drawn], ignore_index=True)


def check_singles(
    space: Space,
    names: Sequence[str],
    groups: Sequence[Index],
    recipe: Recipe,
    sampler: Sampler,
    rng: np.random.Generator,
    scratch: Path,
) -> tuple[pd.DataFrame, Forecast | None]:
    """The paper's Table 13: fit again without some cells of each single, and generate cells to meet them.

    groups: the shuffled rows of the controls, then of each single in `names`. scratch: an empty folder.
    """
    eligible = [single for single, rows in enumerate(groups[1:]) if len(rows) >= 2 * FEWEST_HELD_OUT]
    chosen = np.sort(rng.permutation(eligible)[:MOST_CHECKED]).astype(int)
    if not len(chosen):
        return pd.DataFrame(columns=COLUMNS["singles"]), None
    cells, groups = (
        replace(space.cells, own_gene=space.cells.own_gene[chosen]),
        [groups[i] for i in (0, *chosen + 1)],
    )
    if sum(map(len, groups)) < COPIED_SHARE * len(cells.size):
        cells, groups = cells.copy(groups, scratch)
    space = replace(space, cells=cells)
    sizes = [min(len(rows) // 2, len(groups[0]), SINGLE_CELLS) for rows in groups[1:]]
    kept = [rows[size:] for rows, size in zip(groups[1:], sizes, strict=True)]
    trained = train(cells, [groups[0], *kept], replace(recipe, program=recipe.program[chosen]), rng)
    alone = [(single,) for single in range(len(chosen))]
    found = forecast(trained.predictor, alone, rng, SINGLE_CELLS, sampler, recipe.training.device)
    (control,) = space.measured([groups[0][:SINGLE_CELLS]])
    rows = []
    measured = space.measured([each[: 2 * size] for each, size in zip(groups[1:], sizes, strict=True)])
    for number, real in enumerate(measured):
        held_out, seen = np.split(real, 2)
        ours = trained.decoder.draw_scaled(found.means[number], found.latents[number].values, len(seen), rng)
        generated, floor, unchanged = (space.distances(sample, held_out) for sample in (ours, seen, control))
        rows.append(
            (names[chosen[number]], len(seen), generated[0], floor[0], unchanged[0], generated[2], floor[2])
        )
    return pd.DataFrame(rows, columns=[*COLUMNS["singles"], "mmd_published", "mmd_published_floor"]), found


def singles_warnings(singles: pd.DataFrame) -> list[str]:
    """Say so if the model cannot even reproduce the singles."""
    generated, floor, control = (
        singles[name].mean() for name in ("mmd_generated", "mmd_floor", "mmd_control")
    )
    if not (control - floor > CLEAR_MMD and generated - floor > POOR_SHARE * (control - floor)):
        return []
    return [
        f"Cells generated for the singles differ clearly from held-out ones (MMD {generated:.3f}, against "
        f"{floor:.3f} between real samples and {control:.3f} for the controls). Do not rely on the "
        "shape of predicted cells."
    ]


def _points(space: Space, label: str, samples: dict[str, Matrix]) -> pd.DataFrame:
    """The three samples on their own two principal axes."""
    projected = np.vstack([space.project(sample[:DRAWN_CELLS]) for sample in samples.values()])
    projected = np.pad(projected - projected.mean(axis=0), [(0, 0), (0, 1)])  # a line still needs a y
    x, y = np.linalg.svd(projected, full_matrices=False).Vh[:2] @ projected.T
    source = np.repeat(list(samples), len(projected) // len(samples))
    return pd.DataFrame({"combination": label, "source": source, "x": x, "y": y})
