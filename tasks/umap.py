"""A UMAP of a subsample of the cells, for the report. Nothing else depends on it."""

from dataclasses import dataclass

import numpy as np

from crl_core import progress
from crl_core.arrays import Index, Matrix
from crlflow.data.store import Draft, Ref
from crlflow.tasks.preprocess import Prepared

# Below 4,096 points umap-learn finds exact neighbours, and the drawing stays light.
CELLS = 4000
NEIGHBOURS = 15


@dataclass(frozen=True)
class Embedding:
    rows: Index
    points: Matrix


def run(draft: Draft, *, preprocess: Ref, seed: int) -> Embedding:
    progress.report("loading umap-learn, which compiles for a minute or two on first use", 0, 1)
    from scipy.spatial.distance import cdist
    from umap import UMAP

    kept = np.flatnonzero(preprocess.load(Prepared).condition != "")
    rows = np.sort(np.random.default_rng(seed).choice(kept, min(CELLS, len(kept)), replace=False))
    components = preprocess.matrix("components").take(rows)
    # Given distances, umap-learn does not call a Python function for every pair of cells.
    model = UMAP(n_neighbors=NEIGHBOURS, metric="precomputed", n_epochs=200, random_state=seed, n_jobs=1)
    return Embedding(rows, model.fit_transform(cdist(components, components)))
