"""Which guides each cell carries, from its labels."""

import numpy as np
import pandas as pd
from scipy import sparse

from crl_core.layout import CONTROL, Guides, indicator
from crlflow.data.labels.label_columns import Labelling


def single_guides(cells: pd.DataFrame, labelling: Labelling) -> Guides:
    """Those of the controls and the singles. cells: with `condition` and `guide`."""
    alone = [name for name, targets in labelling.targets.items() if len(targets) < 2]
    pairs = pd.MultiIndex.from_frame(cells[["condition", "guide"]])
    kinds = pairs[cells["condition"].isin(alone) & (cells["guide"] != "")].unique().sort_values()
    carried = indicator(kinds.get_indexer(pairs), len(kinds))
    return Guides([guide for _, guide in kinds], [target for target, _ in kinds], carried)


def many_guides(cells: pd.DataFrame, labelling: Labelling) -> Guides:
    """Every guide that the labels name, in the cells that have a `condition`."""
    parsed = labelling.parsed
    aims = {guide: targets or (CONTROL,) for guide, targets in parsed.meanings.items() if targets is not None}
    kinds = sorted((target, guide) for guide, targets in aims.items() for target in targets)
    place = {kind: number for number, kind in enumerate(kinds)}
    code, labels = pd.factorize(labelling.labels.where(cells["condition"] != ""))
    rows = [
        sorted({place[aim, each] for each in parsed.carried[label] for aim in aims[each]}) for label in labels
    ]
    # A last row, which is empty, serves the cells without a label.
    columns, ends = np.concatenate([*rows, []]).astype(np.int32), np.cumsum([0, *map(len, rows), 0])
    carried = sparse.csr_array(
        (np.ones(len(columns), np.float32), columns, ends), (len(rows) + 1, len(kinds))
    )
    return Guides([guide for _, guide in kinds], [target for target, _ in kinds], carried[code])
