"""Cells that the input holds more than once, as when a file is joined to itself."""

import numpy as np
import pandas as pd

from crl_core.arrays import Index, Mask

# Twins are copies when they are this many times as common within conditions as between them.
BEYOND_CHANCE = 10


def copies(fingerprint: np.ndarray, detected: Index, condition: np.ndarray) -> Mask:
    """The later of cells that have the same values and condition, unless chance explains such twins.

    Cells with few `detected` genes are often alike by chance, so each number of them is judged by itself.
    """
    cells = pd.DataFrame({"detected": detected, "print": fingerprint, "condition": condition})
    cells = cells[condition != ""]
    later = cells.duplicated()
    found = np.zeros(len(condition), bool)
    if later.any():
        alike, twins, everyone, together = (
            _pairs(cells, *columns) for columns in (["print"], ["print", "condition"], [], ["condition"])
        )
        chance = (alike - twins) / (everyone - together).clip(lower=1) * together
        found[cells.index] = later & cells["detected"].map(twins > BEYOND_CHANCE * chance)
    return found


def _pairs(cells: pd.DataFrame, *columns: str) -> pd.Series:
    """For each number of detected genes, the pairs of cells that agree in the `columns`."""
    sizes = cells.groupby(["detected", *columns]).size()
    return (sizes * (sizes - 1) / 2).groupby(level=0).sum()
