"""Which cells go into the analysis, and why the others do not."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from crl_core.arrays import Index, Mask
from crl_core.effects.units import choose_plots
from crl_core.errors import InputError
from crl_core.wording import listed
from crlflow.data.labels.groupings import stratify
from crlflow.data.vocabulary import CONTROL, MIN_CELLS, Screen
from crlflow.tasks.screening.comparable import find_units, incomparable

# Barcodes this far below their batch's median depth are mostly debris and ambient RNA.
LOW_DEPTH_SHARE = 0.1
# The customary limit for dying cells. Some cell lines and panels lie above it, hence twice the median.
MITO_LIMIT = 0.2
# The default filters take a few percent of a screen. A loss of this share selects among a label's cells.
HEAVY_LOSS = 0.25
UNMATCHED = (
    "What the perturbations do cannot be told from that difference, so the design needs controls or "
    "replicates there. If you know it to be harmless, --batch '' ignores "
    "every column that groups the cells, and a covariate can be dropped."
)


@dataclass(frozen=True)
class Labels:
    """What is known of each cell before its values are read."""

    kept: Mask
    condition: Index  # 0 for a control, then the single perturbations; -1 for any other cell
    batch: Index  # the strata, each of which gets its own baseline
    units: dict[str, Index]  # kind -> each cell's unit, or -1
    plots: list[Index]  # for each kind, the plots in which its variation is studied

    @cached_property
    def control(self) -> Mask:
        return self.condition == 0

    @cached_property
    def single(self) -> Index:
        return np.maximum(self.condition - 1, -1)


@dataclass(frozen=True)
class Filtered:
    condition: pd.Series  # "" for a cell that is left out
    labels: Labels
    strata: list[str]  # the columns that make the batches
    singles: list[str]
    dropped: dict[str, int]
    warnings: list[str]
    method: str


def filter_cells(
    screen: Screen, types: dict[str, pd.Series], min_depth: float | None, max_mito: float | None, seed: int
) -> Filtered:
    """Apply the cell filters. Their defaults are set from controls and single perturbations only.

    types: clusters to be kept apart like the populations.
    """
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

    _check_left(screen, condition, dropped, "Lower --min-depth or raise --max-mito.")

    groupings, unpaired = screen.groupings, condition.where(condition.isin([CONTROL, *screen.singles]), "")
    apart = [*groupings.populations, *types]
    strata, used = stratify(groupings.table.assign(**types), apart, groupings.samples, unpaired.to_numpy(str))
    batch, filtered = pd.factorize(strata, sort=True)[0], set(dropped)
    for reason, cells in incomparable(screen, batch, condition):
        drop(reason, cells)
    if unmatched := {reason: count for reason, count in dropped.items() if reason not in filtered}:
        _check_left(screen, condition, unmatched, UNMATCHED)
        warnings.append(f"Cells that cannot be compared with controls were left out ({_losses(unmatched)}).")

    counts = condition.value_counts()
    if scarce := [name for name in screen.singles if counts.get(name, 0) < MIN_CELLS]:
        drop(f"perturbation left with fewer than {MIN_CELLS} cells", condition.isin(scarce).to_numpy())
        warnings.append(f"The cell filters left too few cells to test {listed(scarce)}.")
    singles = [name for name in screen.singles if counts.get(name, 0) >= MIN_CELLS]
    code, units = pd.Index([CONTROL, *singles]).get_indexer(condition), find_units(screen, batch, condition)
    plots = [choose_plots(code, unit, np.random.default_rng(seed)) for unit in units.values()]
    labels = Labels((condition != "").to_numpy(), code, batch, units, plots)
    method = f"Cells with {' or '.join(rules)} were left out. " if rules else ""
    return Filtered(condition, labels, used, singles, dropped, warnings, method)


def _check_left(screen: Screen, condition: pd.Series, dropped: dict[str, int], remedy: str) -> None:
    counts = condition.value_counts().reindex([CONTROL, *screen.singles], fill_value=0)
    if counts.iloc[0] < MIN_CELLS or counts.iloc[1:].max() < MIN_CELLS:
        raise InputError(
            f"The cell filters leave fewer than {MIN_CELLS} cells of the controls or of every perturbation "
            f"({_losses(dropped)}). {remedy}"
        )


def _losses(dropped: dict[str, int]) -> str:
    return "; ".join(f"{count:,} cells: {reason}" for reason, count in dropped.items())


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
    counted = screen.scale == "counts" or bool(screen.logs and screen.logs.counted)
    if counted or (screen.scale == "log" and screen.has_depth):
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
    if counted:
        # With a depth column the matrix may be a panel, whose own total overstates the share.
        mito = (cells["mito"] * (cells["molecules"] / cells["depth"]).clip(upper=1)).fillna(0).to_numpy()
        limit = max(MITO_LIMIT, 2 * np.median(mito[typical])) if max_mito is None else max_mito
        if mito.any() and limit < 1:
            rules[f"a mitochondrial share above {limit:.0%}"] = mito > limit
    elif max_mito is not None and max_mito < 1:
        raise InputError("--max-mito needs raw counts. Name their --layer, or leave it out.")
    return rules
