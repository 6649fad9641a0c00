"""One context's means, for input without single cells: a condition summary, or bulk samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pandas as pd

from crl_core.arrays import Index, Matrix, Vector
from crl_core.combinations.denoising import Singles, denoise, raw_singles
from crl_core.combinations.means import Means
from crl_core.effects.noise import Noise, noise_of_rows
from crl_core.effects.samples import (
    SampleDesign,
    borrowed_variance,
    compare_samples,
    least_squares,
    levelled,
    sample_sizes,
)
from crl_core.effects.summaries import compare_means
from crl_core.effects.tables import Contrasts
from crl_core.layout import CONTROL
from crl_core.preprocessing.assay import own_genes
from crl_core.preprocessing.normalisation import dense, group_means, group_sums
from crl_core.preprocessing.reduction import leading_directions
from crlflow.data.cache.store import Ref
from crlflow.data.screen.samples import sample_design
from crlflow.data.vocabulary import Screen
from crlflow.tasks.ingest import open_matrix

# Controls that have no row are taken to be so many that their noise does not matter.
UNSEEN_CONTROLS = 1e6
# The directions along which samples vary together that are kept.
MOST_SHARED = 30
# A gene's typical noise is read from at most this many singles.
NOISE_ROWS = 100


def open_summary(inputs: tuple[Path, ...], ingest: Ref, screen: Screen, context: str = "") -> "Summary":
    return (Samples if screen.bulk else Summary)(inputs, ingest, screen, context)


@dataclass(frozen=True)
class Summary:
    """A row for each condition. Controls without one are a row of zeros."""

    inputs: tuple[Path, ...]
    ingest: Ref
    screen: Screen
    context: str

    @cached_property
    def conditions(self) -> pd.Series:
        """Under each one's row."""
        return self.screen.cells["condition"].reset_index(drop=True)[self.screen.rows_in(self.context)]

    @cached_property
    def singles(self) -> list[str]:
        return sorted(set(self.screen.singles).intersection(self.conditions))

    @property
    def cell_counts(self) -> dict[str, float]:
        """Each condition's number of cells; NaN where that is not known."""
        return dict(
            zip(self.conditions, self.screen.cells["n_cells"].iloc[self.conditions.index], strict=True)
        )

    def means(self, labels: Sequence[str]) -> Means:
        """Cell counts are used only if each of the `labels` has one."""
        place = pd.Index(self.conditions).get_indexer(labels)
        rows, seen = self.conditions.index.to_numpy()[place], place >= 0
        values = self._values(rows) * seen[:, None]
        variances = (
            self.ingest.matrix("variance").take(rows).astype(float) if self.screen.has_variance else None
        )
        if variances is not None:
            variances[~seen] = variances[seen].mean(axis=0)
        cells = np.where(seen, self.screen.cells["n_cells"].to_numpy(float)[rows], UNSEEN_CONTROLS)
        return Means(values, variances, cells if (cells > 0).all() else None)

    def adrift(self, labels: Sequence[str], members: Sequence[Sequence[int]]) -> Vector | None:
        """`Measured.adrift` for these combinations. A summary has no batches."""
        return None

    @cached_property
    def measured(self) -> Means:
        """The controls, then the singles."""
        return self.means([CONTROL, *self.singles])

    @cached_property
    def raw(self) -> Singles:
        return raw_singles(self.measured, own_genes(self.screen.genes, self.singles, self.screen.scale))

    @cached_property
    def denoised(self) -> Singles:
        return denoise(self.raw)

    @property
    def unit(self) -> float:
        """What a difference of means is multiplied by, to make one of logarithms a log2 fold change."""
        means = self.measured
        # Nothing shows the base of bare log ratios, so they stay as they are.
        is_bare = not (means.values[0].any() or (self.screen.has_variance and CONTROL in self.cell_counts))
        return 1 if self.screen.scale == "continuous" or is_bare else 1 / np.log(2)

    def contrasts(self) -> Contrasts:
        means = self.measured
        genes = partial(compare_means, means.values, means.variances, means.cells, self.unit)
        n_cells = np.round([self.cell_counts[name] for name in self.singles])
        return Contrasts(
            self.singles, n_cells, self._effects, self.raw.own_gene, genes, np.full(len(n_cells), np.nan)
        )

    def noise(self, contrasts: Contrasts) -> Noise | None:
        """None if the input does not give it."""
        cells, rows = self.measured.cells, np.arange(len(self.singles))
        if cells is None or not len(rows):
            return None
        rows, controls = (
            rows[:: 1 + len(rows) // NOISE_ROWS],
            np.nan if cells[0] == UNSEEN_CONTROLS else cells[0],
        )
        level = self.measured.values[0]
        # The errors of bulk expression and of bare ratios are relative already.
        if (self.screen.bulk and self.screen.scale != "continuous") or not level.any():
            level = np.ones(len(level))
        return noise_of_rows(contrasts.genes(rows), rows, 1.0 * cells[1:], controls, level, self._freedom)

    @property
    def _freedom(self) -> int:
        """What the conditions pool to learn a gene's variance."""
        return 0

    @property
    def _effects(self) -> Vector:
        return np.hypot(np.linalg.norm(self.denoised.changes, axis=1), self.denoised.own_change)

    def _values(self, rows: Index) -> Matrix:
        return dense(open_matrix(self.ingest, self.inputs).take(rows)).astype(float)


class Samples(Summary):
    """A few rows for each condition. Its means are those of a linear model with the blocks."""

    @cached_property
    def singles(self) -> list[str]:
        """Those that can be told from the blocks."""
        seen = sorted(set(self.screen.singles).intersection(self.conditions))
        return np.array(seen)[self._design(seen)[2].estimable].tolist()

    @property
    def cell_counts(self) -> dict[str, float]:
        others = sorted(set(self.conditions) - {CONTROL, *self.singles})
        estimable = self._design(labels := [*self.singles, *others])[2].estimable
        return dict.fromkeys(np.array(labels)[estimable].tolist(), np.nan)

    def means(self, labels: Sequence[str]) -> Means:
        """Combinations are in the model only when they are asked for, so they never shape a single."""
        modelled = [*self.singles, *(label for label in labels if label not in (CONTROL, *self.singles))]
        design, values, size = self._samples(modelled, self.screen.scale == "counts")
        values = np.log1p(values / size[:, None]) if self.screen.scale == "counts" else values
        fit = least_squares(design, values, np.ones(values.shape))
        residuals = values - fit.fitted(design)
        variance, freedom = borrowed_variance(residuals, design.freedom, values.mean(axis=0))
        rows, sizes = pd.Index([CONTROL, *modelled]).get_indexer(labels), np.bincount(design.condition)
        cells = np.where(sizes > 0, sizes, UNSEEN_CONTROLS)[rows]
        variances, shared = np.tile(variance, (len(rows), 1)), residuals / np.sqrt(design.freedom)
        if len(shared) > MOST_SHARED and shared.any():
            shared = leading_directions(shared.T, MOST_SHARED, 0).T @ shared
        return Means(fit.levels[rows], variances, cells, freedom=freedom, shared=shared)

    def adrift(self, labels: Sequence[str], members: Sequence[Sequence[int]]) -> Vector:
        # The design's nuisance columns are orthonormal within conditions, so their slopes have unit variance.
        design = self._design([*self.singles, *labels])[2]
        centres = Means(group_means(design.nuisance, design.condition))
        return np.sum(
            (centres.values[-len(labels) :] - centres.values[0] - centres.added(members)) ** 2, axis=1
        )

    def departures(self, genes: Index) -> tuple[Index, Matrix]:
        """Each sample's single, or -1, and how far some genes are from the controls of its block."""
        design, values, size = self._samples(self.singles, self.screen.counted)
        values = np.log1p(values[:, genes] / size[:, None]) if self.screen.counted else values[:, genes]
        fit = least_squares(design, values, np.ones(values.shape))
        return design.condition - 1, values - design.nuisance @ fit.slopes - fit.levels[0]

    @property
    def unit(self) -> float:
        return np.log2(self.screen.logs.base) if self.screen.logs else 1.0

    def contrasts(self) -> Contrasts:
        screen = self.screen
        design, values, size = self._samples(self.singles, screen.counted)
        table = compare_samples(design, values, size, "counts" if screen.counted else screen.scale, self.unit)

        n_samples = self.conditions.value_counts()[self.singles].to_numpy(float)
        return Contrasts(
            self.singles, n_samples, self._effects, self.raw.own_gene, table.of, n_samples * np.nan
        )

    @property
    def _freedom(self) -> int:
        return self._design(self.singles)[2].freedom

    def _design(self, labels: Sequence[str]) -> tuple[Index, Index, SampleDesign]:
        """The rows of the controls and these conditions, the sample that each measures, and their design."""
        condition = pd.Index([CONTROL, *labels]).get_indexer(self.conditions)
        rows = self.conditions.index.to_numpy()[condition >= 0]
        return rows, *sample_design(
            self.screen.groupings, self.screen.covariates, rows, condition[condition >= 0]
        )

    def _samples(self, labels: Sequence[str], as_counts: bool) -> tuple[SampleDesign, Matrix, Vector]:
        """With each sample's values and size. Repeated measurements of one sample are joined."""
        screen, (rows, sample, design) = self.screen, self._design(labels)
        values, reference = self._values(rows), design.condition <= len(self.singles)
        if not as_counts:
            values, is_absolute = (
                group_means(values, sample),
                screen.scale == "log" and (design.condition == 0).any(),
            )
            return design, levelled(values, reference) if is_absolute else values, np.ones(len(values))
        counts = group_sums(
            screen.logs.undo(values).astype(float) if screen.logs else values, sample, sample.max() + 1
        )
        depth = np.bincount(sample, screen.cells["depth"].iloc[rows])
        return (
            design,
            counts,
            depth / np.median(depth[reference]) if screen.has_depth else sample_sizes(counts, reference),
        )
