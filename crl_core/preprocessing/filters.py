"""Which cells go into the analysis, and why the others do not."""

from dataclasses import dataclass, field, replace

import numpy as np

from crl_core.arrays import Index, Mask
from crl_core.errors import InputError
from crl_core.layout import CONTROL, MIN_CELLS, Layout, cells_by
from crl_core.preprocessing.assay import Assay
from crl_core.preprocessing.strata import (
    CULTURES,
    GUIDES,
    CellGroups,
    find_units,
    is_replicated,
    lacks_controls,
    stratify,
)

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
class Filtering:
    """What the filters did."""

    rules: list[str]  # of quality, in words
    dropped: dict[str, int]  # reason -> cells
    unmatched: dict[str, int]  # those of them that had no controls like them
    thinned: list[str]  # the conditions that lost heavily to the rules, the worst first
    scarce: list[str]  # the singles that were left with too few cells
    strata: list[str]  # the columns that make the batches
    types: list[str]  # the column of clusters that were kept apart as cell types, if any


@dataclass
class _Sieve:
    layout: Layout
    dropped: dict[str, int] = field(default_factory=dict)

    def drop(self, reason: str, cells: Mask) -> None:
        if count := int(np.sum(cells & self.layout.kept)):
            self.layout, self.dropped[reason] = self.layout.without(cells), count


def filter_cells(
    layout: Layout,
    assay: Assay,
    groups: CellGroups,
    types: dict[str, Index],
    min_depth: float | None,
    max_mito: float | None,
) -> tuple[Layout, Filtering]:
    """The cells that are left, with their strata as batches and with their units.

    Defaults are set from controls and single perturbations only. types: kept apart like the populations.
    """
    sieve, conditions = _Sieve(layout), np.array([CONTROL, *layout.singles])

    def left(dropped: dict[str, int], remedy: str) -> Index:
        """The cells of each condition, if they are enough for any comparison."""
        sizes = np.bincount(layout.code[sieve.layout.code >= 0], minlength=len(conditions))
        if sizes[0] < MIN_CELLS or (layout.singles and sizes[1:].max() < MIN_CELLS):
            raise InputError(
                f"The cell filters leave fewer than {MIN_CELLS} cells of the controls or of every "
                f"perturbation ({losses(dropped)}). {remedy}"
            )
        return sizes

    rules = _depth_rule(layout, assay, min_depth) | _mito_rule(layout, assay, max_mito)
    for reason, cells in rules.items():
        sieve.drop(reason, cells)
    sizes = left(sieve.dropped, "Lower --min-depth or raise --max-mito.")
    lost = 1 - sizes / np.bincount(layout.code + 1)[1:]
    thinned = conditions[np.argsort(-lost, kind="stable")[: np.sum(lost > HEAVY_LOSS)]].tolist()

    good = sieve.layout
    batch, strata = stratify(groups.populations | types, groups.samples, good.control, good.code >= 0)
    sieve.layout = replace(good, batch=batch)
    _drop_without_controls(sieve, assay, groups)
    sieve.layout = with_units = replace(sieve.layout, units=find_units(sieve.layout, groups))
    _drop_without_replicates(sieve)
    unmatched = {reason: count for reason, count in sieve.dropped.items() if reason not in rules}
    few = left(unmatched, UNMATCHED) < MIN_CELLS
    sieve.drop(f"perturbation left with fewer than {MIN_CELLS} cells", np.append(few, False)[layout.code])
    if sieve.layout is not with_units:
        # A kind of unit may have left with its cells.
        sieve.layout = replace(sieve.layout, units=find_units(sieve.layout, groups))
    scarce = conditions[few].tolist()
    return sieve.layout, Filtering([*rules], sieve.dropped, unmatched, thinned, scarce, strata, [*types])


def losses(dropped: dict[str, int]) -> str:
    return "; ".join(f"{count:,} cells: {reason}" for reason, count in dropped.items())


def _depth_rule(layout: Layout, assay: Assay, least: float | None) -> dict[str, Mask]:
    """The cells that are too shallow, under the rule in words."""
    if not assay.counted and (assay.scale == "continuous" or not assay.has_depth):
        if least:
            raise InputError("--min-depth needs counts, or log values with a --depth column. Leave it out.")
        return {}
    if least is not None:
        reason = f"a depth below {least:g}" if least else "no depth"
        return {reason: (assay.depth < least) | (assay.depth <= 0)}
    shallow = assay.depth <= 0
    for cells in cells_by(layout.batch):
        if len(typical := cells[layout.code[cells] >= 0]):
            shallow[cells] |= assay.depth[cells] < LOW_DEPTH_SHARE * np.median(assay.depth[typical])
    return {"a depth below a tenth of their batch's median": shallow}


def _mito_rule(layout: Layout, assay: Assay, most: float | None) -> dict[str, Mask]:
    if not assay.counted:
        if most is not None and most < 1:
            raise InputError("--max-mito needs raw counts. Name their --layer, or leave it out.")
        return {}
    # With a depth column the matrix may be a panel, whose own total overstates the share.
    mito = assay.mito * np.minimum(assay.molecules / np.where(assay.depth > 0, assay.depth, np.inf), 1)
    limit = max(MITO_LIMIT, 2 * np.median(mito[layout.code >= 0])) if most is None else most
    return {f"a mitochondrial share above {limit:.0%}": mito > limit} if mito.any() and limit < 1 else {}


def _drop_without_controls(sieve: _Sieve, assay: Assay, groups: CellGroups) -> None:
    batch, control = sieve.layout.batch, sieve.layout.control
    for name, population in groups.populations.items():
        sieve.drop(f"no controls with the same {name}", lacks_controls(population, control))
    for name, values in assay.covariates.items():
        seen = np.full(batch.max() + 1, np.nan)
        seen[batch[control]] = values[control]
        if not (unseen := values != seen[batch])[control].any():
            sieve.drop(f"no controls with the same {name}", unseen)
    lacking, condition = lacks_controls(batch, sieve.layout.control), sieve.layout.conditions[1] + 1
    elsewhere = np.bincount(condition, ~lacking)[condition] >= MIN_CELLS
    sieve.drop("in a batch without controls", lacking & elsewhere)


def _drop_without_replicates(sieve: _Sieve) -> None:
    for kind, unit in sieve.layout.units.items():
        if kind not in (GUIDES, CULTURES) and not is_replicated(sieve.layout, kind):
            alone = ~np.isin(unit, unit[sieve.layout.control])
            sieve.drop(f"in {kind} without controls or replicates", alone)
