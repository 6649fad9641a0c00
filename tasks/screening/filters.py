"""Which cells go into the analysis, and why the others do not."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from crl_core.arrays import Index, Mask
from crl_core.errors import InputError
from crlflow.data.screen import CONTROL, MIN_CELLS, Screen
from crlflow.tasks.naming import listed

# Barcodes this far below their batch's median depth are mostly debris and ambient RNA.
LOW_DEPTH_SHARE = 0.1
# The customary limit for dying cells. Some cell lines and panels lie above it, hence twice the median.
MITO_LIMIT = 0.2
# The fewest controls from which a batch gets its own baseline. The tests allow for that baseline's error.
BATCH_CONTROLS = 3


@dataclass(frozen=True)
class Filtered:
    condition: pd.Series  # "" for a cell that is left out
    batch: Index  # into `batches`
    batches: list[str]
    singles: list[str]
    dropped: dict[str, int]
    warnings: list[str]
    method: str


def filter_cells(screen: Screen, min_depth: float | None, max_mito: float | None) -> Filtered:
    """Apply the cell filters. Their defaults are set from controls and single perturbations only."""
    condition = screen.cells["condition"].astype(str).reset_index(drop=True)
    dropped: dict[str, int] = {}
    warnings: list[str] = []

    def drop(reason: str, cells: Mask) -> None:
        if count := int(np.sum(cells := cells & (condition != "").to_numpy())):
            dropped[reason] = count
            condition[cells] = ""

    rules = _quality_rules(screen, condition.isin([CONTROL, *screen.singles]).to_numpy(), min_depth, max_mito)
    for reason, cells in rules.items():
        drop(reason, cells)

    batch, batches = pd.factorize(screen.cells["batch"].astype(str), sort=True)
    controls = np.bincount(batch[condition == CONTROL], minlength=len(batches))
    if len(batches) > 1 and controls[controls >= BATCH_CONTROLS].sum() < MIN_CELLS:
        warnings.append("The batches hold too few controls each, so batch effects were not removed.")
        batch, batches = np.zeros_like(batch), pd.Index([""])
    elif (lacking := controls[batch] < BATCH_CONTROLS).any():
        elsewhere = pd.Series(~lacking).groupby(condition).transform("sum").to_numpy() >= MIN_CELLS
        names = listed(list(batches[np.unique(batch[lacking & (condition != "")])]))
        drop("in a batch without controls", lacking & elsewhere)
        if names:
            warnings.append(
                f"These batches have fewer than {BATCH_CONTROLS} controls: {names}. Their cells were left "
                "out, except for perturbations with too few cells elsewhere, whose effects cannot be told "
                "from their batch's."
            )

    counts = condition.value_counts()
    scarce = [name for name in screen.singles if counts.get(name, 0) < MIN_CELLS]
    if counts.get(CONTROL, 0) < MIN_CELLS or len(scarce) == len(screen.singles):
        lost = "; ".join(f"{count:,} cells: {reason}" for reason, count in dropped.items())
        raise InputError(
            f"The cell filters leave fewer than {MIN_CELLS} cells of the controls or of every perturbation "
            f"({lost}). Lower --min-depth or raise --max-mito."
        )
    if scarce:
        drop(f"perturbation left with fewer than {MIN_CELLS} cells", condition.isin(scarce).to_numpy())
        warnings.append(f"The cell filters left too few cells to test {listed(scarce)}.")
    singles = [name for name in screen.singles if counts.get(name, 0) >= MIN_CELLS]
    method = f"Cells with {' or '.join(rules)} were left out. " if rules else ""
    return Filtered(condition, batch, list(batches), singles, dropped, warnings, method)


def _quality_rules(
    screen: Screen, typical: Mask, min_depth: float | None, max_mito: float | None
) -> dict[str, Mask]:
    """The cells that each rule rejects, under the rule in words."""
    cells, rules = screen.cells, {}
    if screen.scale == "counts" or (screen.scale == "log" and screen.has_depth):
        depth = cells["depth"]
        if min_depth is None:
            median = depth.where(typical).groupby(cells["batch"], observed=True).transform("median")
            reason, least = (
                "a depth below a tenth of their batch's median",
                LOW_DEPTH_SHARE * median.fillna(0),
            )
        else:
            reason, least = f"a depth below {min_depth:g}" if min_depth else "no depth", min_depth
        rules[reason] = ~((depth >= least) & (depth > 0)).to_numpy()
    elif min_depth is not None:
        raise InputError("--min-depth needs counts, or log values with a --depth column. Leave it out.")
    if screen.scale == "counts":
        # With a depth column the matrix may be a panel, whose own total overstates the share.
        mito = (cells["mito"] * (cells["total"] / cells["depth"]).clip(upper=1)).fillna(0).to_numpy()
        limit = max(MITO_LIMIT, 2 * np.median(mito[typical])) if max_mito is None else max_mito
        if mito.any() and limit < 1:
            rules[f"a mitochondrial share above {limit:.0%}"] = mito > limit
    elif max_mito is not None:
        raise InputError("--max-mito needs raw counts. Name their --layer, or leave it out.")
    return rules
