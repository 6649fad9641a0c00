"""Stage `preprocess`: filter the cells, remove depth and batch, select genes and reduce."""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from crl_core.arrays import Index
from crl_core.blocks import Shelf
from crl_core.layout import Layout
from crl_core.preprocessing.assay import Assay
from crl_core.preprocessing.filters import HEAVY_LOSS, losses
from crl_core.preprocessing.normalisation import Scale, uncapped
from crl_core.preprocessing.preparation import Preparation, prepare
from crl_core.preprocessing.strata import CellGroups
from crl_core.wording import counted, joined, listed
from crlflow.data.cache.store import Draft, Ref
from crlflow.data.labels.groupings import REPLICATE
from crlflow.data.vocabulary import Screen
from crlflow.tasks.contexts import in_context, naming
from crlflow.tasks.ingest import open_matrix
from crlflow.tasks.parallel import fan_out

# Cells times genes from which the compiled loops save more time than loading them takes. It depends on the
# shape alone, so that every format of one screen gives the same digits.
COMPILED_FROM = 2**28


@dataclass(frozen=True)
class Part:
    """One context, prepared as if it were the whole screen."""

    context: str
    rows: Index  # into the screen's cells
    prepared: Preparation
    prefix: str  # of its matrices' names

    def store(self, preprocess: Ref) -> Shelf:
        return Shelf(preprocess, self.prefix)


@dataclass(frozen=True)
class Prepared(Preparation):
    """With contexts this is all of them together, whose perturbations are arms, for the programs."""

    by_context: list[Part]
    warnings: list[str]
    method: str

    @property
    def parts(self) -> list[Part]:
        """What perturbations are tested and predicted in."""
        return self.by_context or [Part("", np.arange(len(self.size)), self, "")]

    @property
    def dropped(self) -> dict[str, int]:
        return _dropped([part.prepared for part in self.parts])


def _dropped(parts: list[Preparation]) -> dict[str, int]:
    return dict(sum((Counter(part.filtering.dropped) for part in parts), Counter()))


def run(
    draft: Draft,
    *,
    inputs: tuple[Path, ...],
    ingest: Ref,
    min_depth: float | None,
    max_mito: float | None,
    seed: int,
) -> Prepared:
    screen, matrix = ingest.load(Screen), open_matrix(ingest, inputs)
    job = partial(prepare, seed=seed, min_depth=min_depth, max_mito=max_mito, fan_out=fan_out)
    assay, groups, parts, warnings = assay_of(screen), groups_of(screen), [], []
    # The work on the sample leaves a core idle, which loads the compiled loops by running one on one value.
    with ThreadPoolExecutor(1) as aside:
        if worth_compiling(matrix.shape, screen.scale):
            job = partial(job, add_sums=partial(_compiled, "add_sums"), select=partial(_compiled, "select"))
            one = np.ones((1, 1), np.float32)
            aside.submit(_compiled, "select", one, np.zeros(1, int), uncapped("counts", 1), np.ones(1))
        layout, left_out = layout_of(screen), np.ones(matrix.shape[0], bool)
        for number, context in enumerate(filter(None, screen.contexts)):
            rows, prefix = screen.rows_in(context), f"context{number}_"
            own = matrix.of(rows), layout.take(rows), assay.take(rows), groups.take(rows)
            with naming(context):
                parts.append(Part(context, rows, job(*own, Shelf(draft, prefix)), prefix))
            warnings += in_context(context, _warnings(screen, parts[-1].prepared, max_mito))
            left_out[rows] = ~parts[-1].prepared.layout.kept
        if parts:
            layout, groups = _in_arms(screen, groups)
            layout, job = layout.without(left_out), partial(job, min_depth=0, max_mito=1)
        found = job(matrix, layout, assay, groups, draft)
    warnings = warnings if parts else list(_warnings(screen, found, max_mito))
    dropped = _dropped([part.prepared for part in parts] or [found])
    method = _method(screen, found, dropped)
    return Prepared(**vars(found), by_context=parts, warnings=warnings, method=method)


def worth_compiling(shape: tuple[int, int], scale: Scale) -> bool:
    return scale != "continuous" and shape[0] * shape[1] >= COMPILED_FROM


def _compiled(loop: str, *arguments: Any, **options: Any) -> Any:
    """Run one of the kernels, which are not loaded before."""
    from crlflow.tasks.preprocess import kernels

    return getattr(kernels, loop)(*arguments, **options)


def layout_of(screen: Screen) -> Layout:
    """The design as it was read, before any filter, and whatever the context."""
    code, conditions = pd.factorize(screen.cells["condition"])
    batch = pd.factorize(screen.cells["batch"])[0]
    if screen.crowded:
        return Layout.of_guides(screen.guides, batch).without((screen.cells["condition"] == "").to_numpy())
    return Layout.of(list(conditions), code, screen.combinations, batch)


def _in_arms(screen: Screen, groups: CellGroups) -> tuple[Layout, CellGroups]:
    """The design in which each context has its own perturbations and baselines."""
    context = pd.Index(screen.contexts).get_indexer(screen.cells["context"]).clip(min=0)
    guides = screen.guides.in_arms(context, screen.contexts) if screen.crowded else None
    populations = {screen.receipt.columns["context"]: context} | groups.populations
    return layout_of(screen).in_arms(context, screen.contexts), replace(
        groups, populations=populations, guides=guides
    )


def assay_of(screen: Screen) -> Assay:
    return Assay(
        scale=screen.tested_scale,
        counted=screen.counted,
        genes=screen.genes,
        varies=screen.varies,
        molecules=screen.cells["molecules"].to_numpy(float),
        depth=screen.cells["depth"].to_numpy(float),
        has_depth=screen.has_depth,
        detected=screen.cells["detected"].to_numpy(),
        mito=screen.cells["mito"].to_numpy(float),
        covariates={name: screen.covariates[name].to_numpy(float) for name in screen.covariates},
        undo=screen.logs.undo if screen.logs and screen.logs.undone else None,
    )


def groups_of(screen: Screen) -> CellGroups:
    groupings, guide = screen.groupings, screen.cells["guide"]

    def codes(names: list[str]) -> dict[str, Index]:
        return {name: pd.factorize(groupings.table[name], sort=True)[0] for name in names}

    return CellGroups(
        guide=pd.factorize(guide.mask(guide == ""), sort=True)[0],
        samples=codes(groupings.samples),
        replicates=[
            name for name in groupings.samples if name == groupings.replicate or REPLICATE.search(name)
        ],
        populations=codes(groupings.populations),
        clusters=codes(groupings.clusters),
        guides=screen.guides,
    )


def _warnings(screen: Screen, found: Preparation, max_mito: float | None) -> Iterator[str]:
    filtering = found.filtering
    if found.joint and found.entries and not found.entries.has_control_guides:
        if quiet := np.count_nonzero(found.joint.quiet):
            yield (
                f"The {quiet:,} targets that are like the median one stand in for control guides. That is "
                "wrong if most targets do one and the same thing."
            )
        else:
            yield (
                "Too few targets are alike to stand in for control guides, so each is compared with carrying "
                "none. A state of the cell that changes how many guides are seen can pass for an effect."
            )
    if filtering.thinned:
        yield (
            f"The cell filters took over {HEAVY_LOSS:.0%} of the cells of {listed(filtering.thinned)}, which "
            "may be the very cells that responded. Compare a run with --min-depth 0 --max-mito 1."
        )
    if max_mito is not None and max_mito < 1 and not (screen.cells["mito"] > 0).any():
        yield "--max-mito did nothing, because no mitochondrial gene was recognised."
    if filtering.unmatched:
        yield f"Cells that cannot be compared with controls were left out ({losses(filtering.unmatched)})."
    if filtering.scarce:
        yield f"The cell filters left too few cells to test {listed(filtering.scarce)}."


def _method(screen: Screen, found: Preparation, dropped: dict[str, int]) -> str:
    """A filter that took no cell is not mentioned."""
    reasons = "; ".join(f"{reason}: {count:,}" for reason, count in dropped.items())
    filters = f"Filters left out {counted(sum(dropped.values()), 'cell')} ({reasons}). " * bool(dropped)
    source = "the given depth" if screen.has_depth else "a weighted total that no single gene dominates"
    scaling = {
        "counts": f"Counts were divided by a size factor from {source}, and log-transformed. ",
        "log": "The input's log values were used. ",
        "continuous": "The measurements were used as they are. ",
    }[screen.tested_scale]
    if screen.logs and screen.logs.undone:
        scaling = f"The input's logarithms, in base {screen.logs.base:.3g}, were undone. {scaling}"
    removed = [*found.filtering.strata, *["depth"] * found.depth_removed, *screen.covariates]
    reference = "all cells" if screen.crowded else "the controls"
    regression = (
        f"The effects of {joined(removed, 'and')} were fitted on {reference} and removed. " if removed else ""
    )
    n_added = found.own_loadings.shape[1] - found.n_principal
    added = f", with {n_added} further directions in which perturbations moved genes" * bool(n_added)
    kind = "variables" if screen.scale == "continuous" else "genes"
    chosen = "All" if len(found.genes) == len(screen.genes) else f"{len(found.genes):,} of the"
    return (
        f"{filters}{scaling}{regression}{chosen} {len(screen.genes):,} {kind} were standardised and reduced "
        f"to {found.n_principal} principal components{added}."
    )
