"""A UMAP of a subsample of the cells, for the report alone: the input's own, or else ours."""

from dataclasses import dataclass, field

import numpy as np

from crl_core.arrays import Index, Matrix
from crl_core.preprocessing.umap import is_one_map, umap
from crlflow.data.cache.store import Draft, Ref
from crlflow.data.vocabulary import LANE, Screen
from crlflow.tasks.preprocess import Prepared

# Exact neighbours of this many cells take a moment, and the drawing stays light.
CELLS, COMPONENTS = 4000, 50
GIVEN = 'The map is the input\'s own UMAP, from obsm["X_umap"].'
COMPUTED = "The map is a UMAP (McInnes et al. 2018) that crlflow computed from the principal components."


@dataclass(frozen=True)
class Embedding:
    rows: Index
    points: Matrix
    given: bool = False  # the points are from `Screen.umap`
    warnings: list[str] = field(default_factory=list)

    @property
    def method(self) -> str:
        return GIVEN if self.given else COMPUTED


def run(draft: Draft, *, ingest: Ref, preprocess: Ref, seed: int) -> Embedding:
    kept, rng = np.flatnonzero(preprocess.load(Prepared).layout.kept), np.random.default_rng(seed)
    rows = np.sort(rng.choice(kept, min(CELLS, len(kept)), replace=False))
    screen, components = ingest.load(Screen), preprocess.matrix("components").take(rows)[:, :COMPONENTS]
    if (given := screen.umap) is None:
        return Embedding(rows, umap(components, rng))
    lanes = screen.obs.get(LANE)
    if given.shape[1] < 2:
        fault = "it has no two columns of numbers"
    elif missing := int((~np.isfinite(given[kept, :2])).any(axis=1).sum()):
        fault = f"it has no place for {missing:,} of the cells"
    elif not np.ptp(given[rows, :2], axis=0).all():
        fault = "one of its axes is the same in every cell"
    elif lanes is not None and not is_one_map(given[rows, :2], components, lanes.to_numpy()[rows]):
        fault = "the lanes seem to have been embedded separately"
    else:
        return Embedding(rows, given[rows, :2], given=True)
    warning = f'The input\'s obsm["X_umap"] is not used: {fault}. The report shows a UMAP by crlflow instead.'
    return Embedding(rows, umap(components, rng), warnings=[warning])
