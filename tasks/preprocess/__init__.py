"""Stage `preprocess`: filter the cells, remove depth and batch, select genes and reduce."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from crl_core.arrays import Index
from crl_core.layout import Layout
from crl_core.preprocessing.assay import Assay
from crl_core.preprocessing.filters import HEAVY_LOSS, Filtering, losses
from crl_core.preprocessing.normalisation import Scale, uncapped
from crl_core.preprocessing.preparation import Preparation, prepare
from crl_core.preprocessing.strata import CellGroups
from crl_core.wording import listed
from crlflow.data.cache.store import Draft, Ref
from crlflow.data.labels.groupings import REPLICATE
from crlflow.data.vocabulary import Screen
from crlflow.tasks.ingest import open_matrix
from crlflow.tasks.parallel import fan_out

# Cells times genes from which the compiled loops save more time than loading them takes. It depends on the
# shape alone, so that every format of one screen gives the same digits.
COMPILED_FROM = 2**28


@dataclass(frozen=True)
class Prepared(Preparation):
    warnings: list[str]
    method: str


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
    job = partial(prepare, min_depth=min_depth, max_mito=max_mito, fan_out=fan_out)
    # The work on the sample leaves a core idle, which loads the compiled loops by running one on one value.
    with ThreadPoolExecutor(1) as aside:
        if worth_compiling(matrix.shape, screen.scale):
            job = partial(job, add_sums=partial(_compiled, "add_sums"), select=partial(_compiled, "select"))
            one = np.ones((1, 1), np.float32)
            aside.submit(_compiled, "select", one, np.zeros(1, int), uncapped("counts", 1), np.ones(1))
        found = job(matrix, layout_of(screen), assay_of(screen), groups_of(screen), draft, seed)
    warnings = list(_warnings(screen, found.filtering, max_mito))
    return Prepared(**vars(found), warnings=warnings, method=_method(screen, found))


def worth_compiling(shape: tuple[int, int], scale: Scale) -> bool:
    return scale != "continuous" and shape[0] * shape[1] >= COMPILED_FROM


def _compiled(loop: str, *arguments: Any, **options: Any) -> Any:
    """Run one of the kernels, which are not loaded before."""
    from crlflow.tasks.preprocess import kernels

    return getattr(kernels, loop)(*arguments, **options)


def layout_of(screen: Screen) -> Layout:
    """The design as it was read, before any filter."""
    code, conditions = pd.factorize(screen.cells["condition"])
    return Layout.of(list(conditions), code, screen.combinations, pd.factorize(screen.cells["batch"])[0])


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
        replicates=[name for name in groupings.samples if REPLICATE.search(name)],
        populations=codes(groupings.populations),
        clusters=codes(groupings.clusters),
    )


def _warnings(screen: Screen, filtering: Filtering, max_mito: float | None) -> Iterator[str]:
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


def _method(screen: Screen, found: Preparation) -> str:
    rules = found.filtering.rules
    filters = f"Cells with {' or '.join(rules)} were left out. " * bool(rules)
    source = "the given depth" if screen.has_depth else "a weighted total that no single gene dominates"
    scaling = {
        "counts": f"Counts were divided by a size factor from {source}, and log-transformed. ",
        "log": "The input's log values were used. ",
        "continuous": "The measurements were used as they are. ",
    }[screen.tested_scale]
    if screen.logs and screen.logs.undone:
        scaling = f"The input's logarithms, in base {screen.logs.base:.3g}, were undone. {scaling}"
    removed = ", ".join([*found.filtering.strata, *["depth"] * found.depth_removed, *screen.covariates])
    regression = f"The effects of {removed} were fitted on the controls and removed. " * bool(removed)
    n_added = found.own_loadings.shape[1] - found.n_principal
    added = f", with {n_added} further directions in which perturbations moved genes" * bool(n_added)
    return (
        f"{filters}{scaling}{regression}{len(found.genes):,} of {len(screen.genes):,} genes were "
        f"standardised and reduced to {found.n_principal} principal components{added}."
    )
