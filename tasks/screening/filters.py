"""Which cells go into the analysis, and why the others do not."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from crl_core.arrays import Index, Mask
from crl_core.errors import InputError
from crlflow.data.screen import CONTROL, MIN_CELLS, Screen
from crlflow.data.wording import listed

# Barcodes this far below their batch's median depth are mostly debris and ambient RNA.
LOW_DEPTH_SHARE = 0.1
# The customary limit for dying cells. Some cell lines and panels lie above it, hence twice the median.
MITO_LIMIT = 0.2
# The fewest controls from which a batch gets its own baseline. The tests allow for that baseline's error.
BATCH_CONTROLS = 3
# The default filters take a few percent of a screen. A loss of this share selects among a label's cells.
HEAVY_LOSS = 0.25


@dataclass(frozen=True)
class Filtered:
    condition: pd.Series  # "" for a cell that is left out
    batch: Index  # the batches whose effects are to be removed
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
    warnings += _quality_warnings(screen, (condition == "").to_numpy(), max_mito)

    batch, batches = pd.factorize(screen.cells["batch"].astype(str), sort=True)
    controls = np.bincount(batch[condition == CONTROL], minlength=len(batches))
    if len(batches) > 1 and controls[controls >= BATCH_CONTROLS].sum() < MIN_CELLS:
        warnings.append("The batches hold too few controls each, so batch effects were not removed.")
        batch = np.zeros_like(batch)
    elif (lacking := controls[batch] < BATCH_CONTROLS).any():
        elsewhere = pd.Series(~lacking).groupby(condition).transform("sum").to_numpy() >= MIN_CELLS
        names = list(batches[np.unique(batch[lacking & (condition != "")])])
        drop("in a batch without controls", lacking & elsewhere)
        if names:
            warnings.append(
                f"These batches have fewer than {BATCH_CONTROLS} controls: {listed(names)}. Their cells "
                "were left out, except for perturbations with too few cells elsewhere, whose effects cannot "
                "be told from their batch's."
            )

    counts = condition.value_counts()
    scarce = [name for name in screen.singles if counts.get(name, 0) < MIN_CELLS]
    if counts.get(CONTROL, 0) < MIN_CELLS or 0 < len(scarce) == len(screen.singles):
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
    return Filtered(condition, batch, singles, dropped, warnings, method)


def _quality_warnings(screen: Screen, rejected: Mask, max_mito: float | None) -> Iterator[str]:
    lost = pd.Series(rejected).groupby(screen.cells["condition"].to_numpy(str)).mean()
    lost = lost[[CONTROL, *screen.singles]].sort_values(ascending=False, kind="stable")
    if thinned := list(lost.index[lost > HEAVY_LOSS]):
        yield (
            f"The cell filters took over {HEAVY_LOSS:.0%} of the cells of {listed(thinned)}, which may be "
            "the very cells that responded. Compare a run with --min-depth 0 --max-mito 1."
        )
    if max_mito is not None and max_mito < 1 and not (screen.cells["mito"] > 0).any():
        yield "--max-mito did nothing, because no mitochondrial gene was recognised."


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
    elif min_depth:
        raise InputError("--min-depth needs counts, or log values with a --depth column. Leave it out.")
    if screen.scale == "counts":
        # With a depth column the matrix may be a panel, whose own total overstates the share.
        mito = (cells["mito"] * (cells["total"] / cells["depth"]).clip(upper=1)).fillna(0).to_numpy()
        limit = max(MITO_LIMIT, 2 * np.median(mito[typical])) if max_mito is None else max_mito
        if mito.any() and limit < 1:
            rules[f"a mitochondrial share above {limit:.0%}"] = mito > limit
    elif max_mito is not None and max_mito < 1:
        raise InputError("--max-mito needs raw counts. Name their --layer, or leave it out.")
    return rules
