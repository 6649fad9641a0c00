"""The table of guides.csv."""

import numpy as np
import pandas as pd

from crl_core.effects.guides import agreement, knockdown
from crl_core.layout import CONTROL
from crlflow.data.cache.store import Ref
from crlflow.data.vocabulary import Screen
from crlflow.tasks.preprocess import Part

GUIDE_COLUMNS = {"guide": str, "perturbation": str, "n_cells": int, "knockdown": float, "agreement": float}


def guide_table(
    screen: Screen, part: Part, preprocess: Ref, own_change: np.ndarray, active: np.ndarray, seed: int
) -> pd.DataFrame:
    """own_change, active: of the part's singles. A guide of any other has only the cells that were read."""
    guides, prepared = screen.guides.take(part.rows), part.prepared
    target = guides.target_among(prepared.layout.singles)
    is_tested = (target >= 0) | (np.array(guides.targets) == CONTROL)
    read = (screen.cells["context"] == part.context).to_numpy() @ screen.guides.carried
    n_cells = np.where(is_tested, prepared.layout.kept @ guides.carried, read)
    guide = guide_codes(screen, part)
    columns = (
        guides.names,
        guides.targets,
        n_cells,
        knockdown(prepared.own_expression, n_cells, target, own_change),
        agreement(*prepared.compared(part.store(preprocess)), guide, len(target), active, seed),
    )
    return pd.DataFrame(dict(zip(GUIDE_COLUMNS, columns, strict=True))).astype(GUIDE_COLUMNS)[read > 0]


def guide_codes(screen: Screen, part: Part) -> np.ndarray:
    """For each cell of the part, or each entry, its place among the screen's guides, or -1."""
    if part.prepared.entries:
        return part.prepared.entries.guide
    carried = screen.guides.carried[part.rows]
    return (carried @ np.arange(1, carried.shape[1] + 1)).astype(int) - 1
