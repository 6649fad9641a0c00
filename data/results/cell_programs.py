"""cell_programs.csv: each cell's value on every program, for those who do not read h5ad."""

from typing import TYPE_CHECKING

import pandas as pd

from crlflow.data.labels.lanes import unique_names
from crlflow.data.results.activities import MATRIX, TABLE

if TYPE_CHECKING:
    from anndata import AnnData

# The columns of names, and the others before the programs', from those of `obs`.
NAMES = ("cell", "condition", "context")
FROM_OBS = {"crl_condition": "condition", "crl_context": "context", "crl_responder": "responder"}
# The values are in standard deviations, so further decimals would only add to the file.
DECIMALS = 4


def cell_programs(cells: "AnnData", has_contexts: bool) -> pd.DataFrame:
    """The latent values of cells.h5ad. Bulk samples have none, and get their activities, signed as those are.

    A program that is named like one of the first columns is numbered, as in `condition-1`.
    """
    is_fitted = "X_crl" in cells.obsm
    kept = ["crl_condition", *["crl_context"] * has_contexts, *["crl_responder"] * is_fitted]
    table = cells.obs[kept].rename(columns=FROM_OBS).rename_axis("cell").reset_index()
    names = unique_names([*NAMES, "responder", *cells.uns["programs"]])[len(NAMES) + 1 :]
    if is_fitted or MATRIX in cells.obsm:
        values = (
            cells.obsm["X_crl"] if is_fitted else cells.obsm[MATRIX] * cells.uns[TABLE]["sign"].to_numpy()
        )
        table = table.join(pd.DataFrame(values, columns=names, dtype="float32"))
    return table.round(DECIMALS)
