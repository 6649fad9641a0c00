"""Input without labels, or without controls, for a method that needs neither."""

from collections.abc import Mapping

import pandas as pd

from crl_core.layout import CONTROL, MIN_CELLS
from crlflow.data.labels.column_names import MISSING
from crlflow.data.labels.label_columns import Labelling
from crlflow.data.labels.parser import Parsed

NO_LABELS = "none"
UNLABELLED = "No labels are used: every cell counts as a control, and there is no perturbation."


def without_labels(cells: pd.Index) -> Labelling:
    """Every cell a control."""
    condition = pd.Series(CONTROL, index=cells, dtype=object)
    parsed = Parsed({}, {}, {}, {}, [], [])
    return Labelling(NO_LABELS, pd.Series(None, index=cells, dtype=object), parsed, condition)


def without_controls(found: Labelling, mapping: Mapping[str, str]) -> tuple[Labelling, str]:
    """Labels that name kinds of cell and no perturbations, with a note. The commonest is the baseline.

    They are kept as written, since the plus of "CD4+ T" joins nothing and "negative" may be a class.
    """
    kinds = {label: mapping.get(label, label) for label in found.labels.dropna().unique()}
    kinds = {label: "" if kind in MISSING else kind for label, kind in kinds.items()}
    named = found.labels.map(kinds).astype(object)
    named = named.where(named.notna(), "")
    sizes = named[named != ""].value_counts().sort_index()
    if sizes.empty or sizes.max() < MIN_CELLS:
        reason = f"No label in the column {found.column!r} has {MIN_CELLS} cells."
        return without_labels(found.labels.index), f"{reason} {UNLABELLED}"
    baseline = sizes.idxmax()
    targets: dict[str, tuple[str, ...] | None] = {
        label: None if not kind else () if kind == baseline else (kind,) for label, kind in kinds.items()
    }
    parsed = Parsed(targets, dict.fromkeys(kinds, 1), {}, {}, [], [])
    note = (
        f"No label is a control, so the labels are taken as written, and the commonest, {baseline!r}, stands "
        "in for the controls. --control names another."
    )
    return Labelling(found.column, found.labels, parsed, named.where(named != baseline, CONTROL)), note
