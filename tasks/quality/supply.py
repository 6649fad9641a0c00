"""The checks of what the screen had to work with: molecules, calls and cells."""

import math

import numpy as np
import pandas as pd

from crl_core.effects.cells import FEW_CONTROLS
from crl_core.layout import CONTROL, MIN_CELLS
from crl_core.wording import counted
from crlflow.data.vocabulary import NO_CALL, Screen
from crlflow.tasks.quality.evidence import Evidence
from crlflow.tasks.quality.measures import Measure, share_of

# All are conventions, and docs/quality.md has the reasons. A whole transcriptome needs the first of each
# pair, and a panel the second for each of its genes.
LEAST_DEPTH, DEPTH_A_GENE = 2000, 0.2
LEAST_GENES, DETECTED_SHARE = 500, 0.05
# Empty droplets hold about this many molecules, so no panel may have fewer, unless whole cells were counted.
DROPLET_DEPTH = 100
LEAST_CALLED = 0.5
LEAST_CELLS_A_TARGET = 50
LEAST_TESTED = 0.75
DEEPER = "Sequence deeper, and check the cells' viability. If this is a targeted panel, give only its genes."
MORE_CELLS = "Profile more cells, or use a smaller or more even library."
UNLABELLED = Measure("No perturbation is labelled.")
NO_GUIDES = Measure("The input names no guides. Give their column with --guide.")
NO_NOISE = Measure("The input holds no measure of noise.")


def no_cells(screen: Screen) -> Measure:
    return Measure(
        f"The input holds {'bulk samples' if screen.bulk else 'a row for each condition'}, not cells."
    )


def depth(seen: Evidence) -> Measure:
    """A depth column well above the matrix's totals is of whole cells. Then both must do."""
    screen, cells = seen.screen, seen.cells
    if not seen.part:
        return no_cells(screen)
    if not screen.counted and (screen.scale == "continuous" or not screen.has_depth):
        return Measure("The values are not counts. It takes counts, or log values with a --depth column.")
    n_genes, own = int(screen.varies.sum()), cells["molecules" if screen.counted else "depth"]
    is_subset = screen.counted and cells["depth"].median() > 2 * own.median()
    least = float(np.clip(DEPTH_A_GENE * n_genes, 0 if is_subset else DROPLET_DEPTH, LEAST_DEPTH))
    detail = f"The median cell has {own.median():,.0f} molecules"
    detail += f" of the {counted(n_genes, 'gene')} here" * screen.counted
    if is_subset:
        detail += f", and {cells['depth'].median():,.0f} in all"
        own, least = (cells["depth"], LEAST_DEPTH) if own.median() >= least else (own, least)
    medians = own.groupby(cells["batch"], observed=True).median()
    shallow = list(medians.index[medians < least]) if own.median() >= least else []
    weakness = "Some batches are too shallow", shallow
    return Measure(f"{detail}.", own.median(), least, [weakness], DEEPER)


def genes(seen: Evidence) -> Measure:
    screen, detected = seen.screen, seen.cells["detected"]
    if not seen.part:
        return no_cells(screen)
    n_genes = int(screen.varies.sum())
    if screen.scale == "continuous" or (not screen.counted and detected.min() >= n_genes):
        return Measure("The values do not show which genes were detected in a cell.")
    detail = f"The median cell has {detected.median():,.0f} of {counted(n_genes, 'gene')}."
    return Measure(
        detail, detected.median(), min(math.ceil(DETECTED_SHARE * n_genes), LEAST_GENES), remedy=DEEPER
    )


def calling(seen: Evidence) -> Measure:
    """Over all contexts, since a cell without a call may have none."""
    screen, receipt = seen.screen, seen.screen.receipt
    if not seen.part or not screen.singles:
        return UNLABELLED if seen.part else no_cells(screen)
    total = len(screen.cells)
    uncalled = receipt.dropped_cells.get(NO_CALL, 0)
    stray = sum(n for name, n in receipt.dropped_conditions.items() if name not in seen.effects.arms.index)
    share = 1 - (uncalled + stray) / total
    if not uncalled and share >= LEAST_CALLED:
        return Measure("Every cell has a label, so the input does not show how many had no guide called.")
    detail = f"{uncalled:,} of {total:,} cells have no guide called"
    detail += f", and {stray:,} have a combination that is too rare to use" * bool(stray)
    if screen.crowded and screen.guides.carried.sum() < 2 * (total - uncalled) and share < LEAST_CALLED:
        return Measure(
            f"{detail}. Cells with many guides show few here, so this may be a part of the library."
        )
    remedy = (
        "Check the capture of guides, their depth and the caller's threshold. If the input has the calls of "
        "only a part of the library, that explains it."
    )
    return Measure(f"{detail}.", share, LEAST_CALLED, remedy=remedy)


def cells_a_guide(seen: Evidence) -> Measure:
    if not seen.part or not seen.screen.singles:
        return UNLABELLED if seen.part else no_cells(seen.screen)
    if seen.constructs.isna().all():
        return NO_GUIDES
    sizes = seen.guides.groupby(["perturbation", "guide"])["n_cells"].sum()
    # Control guides are pooled, so each may have few cells. A guide with two targets has two rows.
    aimed, every = (
        sizes.drop(CONTROL, errors="ignore"),
        sizes.groupby("guide").max().sort_values(kind="stable"),
    )
    few, targets = every[every < MIN_CELLS], aimed.groupby("perturbation").agg(["max", "size"])
    whole = targets["size"][(targets["max"] < MIN_CELLS) & (targets["size"] > 1)]
    weaknesses = [
        (f"{share_of(len(few), len(every), 'guide')} under {MIN_CELLS} cells", _with_cells(few)),
        ("Some targets have only such guides", [f"{name} (all {n})" for name, n in whole.items()]),
    ]
    detail = f"The median targeting guide has {aimed.median():,g} cells."
    return Measure(detail, aimed.median(), MIN_CELLS, weaknesses, MORE_CELLS)


def cells_a_target(seen: Evidence) -> Measure:
    sizes = seen.targets["n_cells"].dropna().sort_values(kind="stable")
    if not seen.screen.singles:
        return UNLABELLED
    if seen.screen.bulk or sizes.empty:
        return no_cells(seen.screen) if seen.screen.bulk else Measure('The summary has no obs["n_cells"].')
    few = sizes[sizes < LEAST_CELLS_A_TARGET]
    weakness = (
        f"{share_of(len(few), len(sizes), 'target')} under {LEAST_CELLS_A_TARGET} cells",
        _with_cells(few),
    )
    detail = f"The median target has {sizes.median():,g} cells."
    return Measure(detail, sizes.median(), LEAST_CELLS_A_TARGET, [weakness], MORE_CELLS)


def _with_cells(sizes: pd.Series) -> list[str]:
    return [f"{name} ({n:.0f})" for name, n in sizes.items()]


def targets_tested(seen: Evidence) -> Measure:
    tested = seen.targets["tested"]
    if not tested.any():
        return NO_NOISE if seen.screen.singles else UNLABELLED
    if seen.screen.bulk and tested.all():
        return Measure("Bulk samples are tested however few they are.")
    weakness = (
        "Some targets have too few cells to be tested, or no controls like them",
        list(tested.index[~tested]),
    )
    detail = f"{tested.sum():,} of {counted(len(tested), 'target')} could be tested."
    return Measure(detail, tested.mean(), LEAST_TESTED, [weakness], MORE_CELLS)


def controls(seen: Evidence) -> Measure:
    if not seen.screen.singles:
        return UNLABELLED
    if not seen.part:
        given = seen.cells[seen.cells["condition"] == CONTROL].get("n_cells")
        if given is None or given.isna().all():
            return no_cells(seen.screen)
        count = int(given.sum())
    elif entries := seen.part.prepared.entries:
        if not entries.has_control_guides:
            return Measure(
                "Control guides are too few to be the baseline, and other targets stand in for them."
            )
        count = len(np.unique(entries.cell[entries.layout.control]))
    else:
        count = int(seen.part.prepared.layout.control.sum())
    remedy = "Give the control guides a larger share of the library."
    return Measure(f"The controls have {count:,} cells.", count, FEW_CONTROLS, remedy=remedy)
