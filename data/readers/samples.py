"""The samples of `cellranger multi`: which one each cell is from, and their matrices as one."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from crl_core.arrays import Mask
from crl_core.errors import InputError
from crlflow.data.readers.input_files import Sample
from crlflow.data.readers.rows import Block, Rows
from crlflow.data.readers.source import MAIN, SAMPLE, Guides, Source, Values
from crlflow.data.readers.stored import opened
from crlflow.data.readers.tables import text_lines

APART = "They are not from one run: give each sample's folder as an input of its own."


def sample_table(cells: pd.Index, samples: list[Sample]) -> pd.DataFrame:
    """The cells with their samples, if there are any. A cell that no sample has is in none."""
    names = np.full(len(cells), None, object)
    for sample in samples:
        inside = cells.isin(_listed_cells(sample.cells)) if sample.cells else np.ones(len(cells), bool)
        if others := set(names[inside]) - {None}:
            raise InputError(f"The samples {min(others)!r} and {sample.name!r} share barcodes. {APART}")
        names[inside] = sample.name
    return pd.DataFrame({SAMPLE: names} if names.any() else {}, index=cells)


def join_samples(folder: Path, sources: list[Source]) -> Source:
    """The samples of a run that has no matrix of all its cells, as before Cell Ranger 10."""
    sources = [source for source in sources if len(source.obs)] or sources[:1]
    first, obs = sources[0], pd.concat(source.obs for source in sources)
    if obs.index.has_duplicates:
        raise InputError(f"The samples in {folder} share barcodes. {APART}")
    counts = [source.guides.counts for source in sources if source.guides]
    return replace(
        first,
        obs=obs,
        matrices={MAIN: _stacked(folder, [source.matrices[MAIN] for source in sources])},
        guides=Guides(_stacked(folder, counts), obs.index) if len(counts) == len(sources) else None,
        calls=tuple(file for source in sources for file in source.calls),
        targets={guide: target for source in sources for guide, target in source.targets.items()},
    )


@dataclass(frozen=True)
class Stacked:
    """Matrices with the same columns, one under another."""

    parts: list[Rows]

    @property
    def shape(self) -> tuple[int, int]:
        return sum(part.shape[0] for part in self.parts), self.parts[0].shape[1]

    @property
    def n_values(self) -> int:
        return sum(part.n_values for part in self.parts)

    def blocks(self) -> Iterator[Block]:
        return (block for part in self.parts for block in part.blocks())

    def sample(self, keep: Mask) -> Block:
        masks = np.split(keep, np.cumsum([part.shape[0] for part in self.parts])[:-1])
        part, mask = max(zip(self.parts, masks, strict=True), key=lambda pair: pair[1].sum())
        return part.sample(mask)


def _stacked(folder: Path, parts: list[Values]) -> Values:
    if not all(part.var.index.equals(parts[0].var.index) for part in parts):
        raise InputError(f"The samples in {folder} list different features. {APART}")
    return Values(Stacked([part.rows for part in parts]), parts[0].var)


def _listed_cells(path: Path) -> list[str]:
    """The barcodes of a matrix, or all the fields of a list, which may have a genome's name before each."""
    if path.suffix != ".h5":
        return [field for _, line in text_lines(path) for field in re.split(r'[\s,;"]+', line)]
    with opened(path) as root:
        return list(root["matrix/barcodes"].asstr()[:])
