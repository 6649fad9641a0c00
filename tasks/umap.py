"""A UMAP of a subsample of the cells, for the report. Nothing else depends on it."""

from dataclasses import dataclass

import numpy as np

from crl_core.arrays import Index, Matrix
from crl_core.preprocessing.umap import umap
from crlflow.data.cache.store import Draft, Ref
from crlflow.tasks.preprocess import Prepared

# Exact neighbours of this many cells take a moment, and the drawing stays light.
CELLS = 4000


@dataclass(frozen=True)
class Embedding:
    rows: Index
    points: Matrix


def run(draft: Draft, *, preprocess: Ref, seed: int) -> Embedding:
    kept, rng = np.flatnonzero(preprocess.load(Prepared).condition != ""), np.random.default_rng(seed)
    rows = np.sort(rng.choice(kept, min(CELLS, len(kept)), replace=False))
    return Embedding(rows, umap(preprocess.matrix("components").take(rows), rng))
