"""An AnnData that is open already, whether in memory, a view or backed, read in blocks and never copied."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import sparse

from crl_core.arrays import Block
from crl_core.errors import InputError
from crlflow.data.readers.rows import SAMPLE_VALUES, sliced
from crlflow.data.readers.source import MAIN, RAW, Source, Values, split_features

if TYPE_CHECKING:
    from anndata import AnnData


def read_memory(adata: "AnnData") -> Source:
    has_main = not adata.isbacked or "X" in adata.file
    found = {MAIN: (adata.X if has_main else None, adata.var)}
    if adata.raw is not None:
        found[RAW] = adata.raw.X, adata.raw.var
    found |= {name: (layer, adata.var) for name, layer in adata.layers.items()}
    matrices = {name: _values(matrix, var) for name, (matrix, var) in found.items() if matrix is not None}
    if not matrices:
        raise InputError("The AnnData has no matrix in X, a layer or .raw. Give one that has its counts.")
    return Source("AnnData", adata.obs, matrices, umap=adata.obsm.get("X_umap"))


def _values(matrix: Any, var: pd.DataFrame) -> Values:
    def read(rows: slice) -> Block:
        block = matrix[rows]
        if not sparse.issparse(block):
            return np.asarray(block, np.float32)
        block = sparse.csr_array(block).astype(np.float32)
        block.sum_duplicates()
        return block

    rows = sliced(matrix.shape, read, max(1, SAMPLE_VALUES // max(1, len(var))))
    return split_features(Values(rows, var))[0]
