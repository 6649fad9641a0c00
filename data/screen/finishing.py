"""The screen and its receipt, after one pass over the values."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from crl_core.arrays import Block, Vector
from crl_core.errors import InputError
from crl_core.layout import CONTROL, MIN_CELLS
from crl_core.wording import joined
from crlflow.data.labels.conditions import NO_LABELS
from crlflow.data.labels.optional_columns import OptionalColumns
from crlflow.data.readers.column_names import as_text
from crlflow.data.readers.text import clean, spelt_out
from crlflow.data.screen.design import Design
from crlflow.data.screen.method import method
from crlflow.data.screen.reading import Reading
from crlflow.data.screen.refusals import check_design
from crlflow.data.screen.scale import sample_logs
from crlflow.data.screen.survey import Survey, copies, survey
from crlflow.data.vocabulary import NO_CALL, NOT_TAKEN, Receipt, Screen

# A small panel leaves the odd cell empty. A Zarr store that has lost a chunk leaves many, and no other trace.
MOST_EMPTY = 0.05
BASE_TWO = (
    "The logarithms do not show their base, and are taken to be in base 2. If they are natural ones, the "
    "tests stand and the log2 fold changes are 1.44 times as large."
)


def finish(reading: Reading, blocks: Iterable[Block] | None) -> Screen:
    """The screen, after the full pass over `joined.blocks()` or a stream that copies them on the way.

    Without `blocks`, no cell counts as empty or gene as constant.
    """
    labelling, lanes, genes = reading.labelling, reading.lanes, reading.joined.genes
    n_cells, n_genes = reading.shape
    if blocks is None:
        ones, every = np.ones(n_cells, int), np.ones(n_genes, bool)
        seen = Survey(ones, ones, np.zeros(n_cells), ones, np.arange(n_cells), every, None, [])
    else:
        cell_names, is_given = reading.cells.index, reading.request.scale is not None
        seen = survey(
            blocks, cell_names, genes.names, labelling.called, reading.scale, reading.is_expression, is_given
        )
    scale = "counts" if seen.logs and seen.logs.counted else reading.scale
    if n_cells > 1 and not seen.varies.any():
        raise InputError(
            "No gene varies between the labelled cells. Check the matrix, or name another with --layer."
        )
    optional = OptionalColumns(lanes.obs, labelling, dict(reading.columns), reading.warnings + seen.warnings)
    total = None if blocks is None else seen.molecules
    depth = None if labelling.is_summary else optional.depth(reading.request.depth, scale, total)
    condition, dropped = _leave_out(reading, seen, depth, optional.warnings)
    design = Design(reading.cells.assign(condition=condition), labelling, reading.request, reading.bulk)
    optional.warnings += check_design(design, reading.groupings, reading.covariates, lanes.obs)
    dropped[f"in a condition with fewer than {MIN_CELLS} cells"] = int(design.rare.sum())
    condition = condition.where(~design.rare, "")
    singles = sorted({name for sizes in design.enough.values() for name in design.singles(sizes)})
    # A summary's row counts as one, however many cells are behind it.
    in_contexts = {
        name: sizes.fillna(1) ** (not labelling.is_summary) for name, sizes in design.enough.items()
    }
    sizes = pd.concat(in_contexts.values()).groupby(level=0).sum()
    targets = {CONTROL: ()} | {name: (name,) for name in singles} if labelling.crowded else labelling.targets
    logs, notes = seen.logs, reading.notes
    if reading.bulk and reading.scale == "log":
        logs = sample_logs(reading.joined.rows.sample(reading.joined.keep))
        notes = [
            *notes,
            f"The logarithms were found to be in base {logs.base:.3g}." if logs.undone else BASE_TWO,
        ]
    choices, parsed = reading.joined.choices, labelling.parsed
    if labelling.crowded:
        parsed = replace(parsed, targets=parsed.meanings)
    labels = {label: parsed.condition(label) for label in sorted(parsed.targets)}
    receipt = Receipt(
        format=_distinct(source.format for source in lanes.sources)
        + f", {len(lanes.sources)} lanes" * (len(lanes.sources) > 1),
        n_cells=lanes.n_cells,
        n_genes=n_genes + genes.n_unshared,
        n_values=reading.joined.rows.n_values,
        matrix=_distinct(choice.name for choice in choices),
        matrix_reason=_distinct(choice.reason for choice in choices),
        scale=reading.scale,
        scale_reason=_distinct(choice.scale_reason for choice in choices),
        summary=labelling.is_summary,
        columns=optional.columns,
        controls=[label for label, name in labels.items() if name == CONTROL],
        labels=labels,
        conditions={
            name: int(sizes[name]) for name in sorted(sizes.index, key=lambda n: (len(targets[n]), n))
        },
        dropped_cells=_nonzero(dropped),
        dropped_genes=_nonzero(
            {"not in every lane": genes.n_unshared, "constant": int((~seen.varies).sum())}
        ),
        dropped_conditions=design.small,
        scanned=blocks is not None,
        notes=notes,
        warnings=optional.warnings,
        image=lanes.sources[0].image,
        bulk=reading.bulk,
        crowded=labelling.crowded,
        design=design.describe(reading.groupings),
        contexts={name: own.sort_index().astype(int).to_dict() for name, own in in_contexts.items() if name},
        where=_selection(reading.request.where),
    )
    depths = (
        seen.molecules if depth is None else np.where(np.isfinite(depth) & (depth > 0), depth, seen.molecules)
    )
    cells = reading.cells.assign(
        total=seen.total, depth=depths, mito=seen.mito, molecules=seen.molecules, detected=seen.detected
    )
    cells["condition"] = condition
    seen_singles = [
        (name, context, own[name]) for context, own in design.sizes.items() for name in design.singles(own)
    ]
    return Screen(
        scale=reading.scale,
        summary=labelling.is_summary,
        bulk=reading.bulk,
        crowded=labelling.crowded,
        genes=genes.names,
        varies=seen.varies,
        cells=cells,
        has_depth=depth is not None,
        has_variance=reading.variance() is not None,
        logs=logs,
        groupings=reading.groupings,
        covariates=reading.covariates,
        obs=_storable(lanes.obs),
        singles=singles,
        combinations={name: list(targets[name]) for name in receipt.conditions if len(targets[name]) > 1},
        contexts=list(design.enough),
        sizes=pd.DataFrame(seen_singles, columns=["perturbation", "context", "n_cells"]),
        guides=design.guides,
        receipt=receipt,
        method=method(receipt, list(reading.covariates)),
        place=reading.place,
        image=receipt.image,
        pixel_range=reading.joined.pixel_range,
        loci=genes.loci,
        umap=lanes.umap,
    )


def _leave_out(
    reading: Reading, seen: Survey, depth: Vector | None, warnings: list[str]
) -> tuple[pd.Series, dict[str, int]]:
    """The conditions, with "" for the cells that are empty or copies, and the cells left out by reason."""
    labelling, called = reading.labelling, reading.labelling.called
    empty = called & (seen.total == 0) & reading.is_expression
    if empty.sum() > MOST_EMPTY * called.sum():
        warnings.append(
            f"{empty.sum():,} of the {called.sum():,} labelled cells are empty. Check that the matrix was "
            "copied whole, and that the labels belong to it."
        )
    condition = labelling.condition.where(~empty, "")
    repeated = np.zeros(len(condition), bool)
    # Pictures of a few shapes repeat by design, and without labels nothing tells a copy from chance.
    if not reading.lanes.sources[0].image and labelling.column != NO_LABELS and not labelling.is_summary:
        fingerprint = seen.fingerprint if depth is None else seen.fingerprint + np.pi * depth
        repeated = copies(fingerprint, seen.detected, condition.to_numpy(object))
    set_aside = {reason: count for reason, count in labelling.set_aside.items() if reason != NO_CALL}
    dropped = {
        NOT_TAKEN: reading.lanes.n_cells - len(condition),
        NO_CALL: int((~called).sum()) - sum(set_aside.values()),
        **set_aside,
        "empty": int(empty.sum()),
        "a copy of another cell": int(repeated.sum()),
    }
    return condition.where(~repeated, ""), dropped


def _storable(obs: pd.DataFrame) -> pd.DataFrame:
    """The cells' columns as they were spelt, each of one type. Lanes and second files can leave a mixture."""
    mixed = [name for name in obs if obs[name].dtype == object]
    columns = {name: obs[name].infer_objects() for name in mixed}
    for name, column in columns.items():
        if column.dtype == object:
            is_text = [isinstance(value, str) for value in column.tolist()]
            columns[name] = column.where(is_text, as_text(column.mask(is_text))).astype("category")
    return obs.assign(**columns)


def _distinct(texts: Iterable[str]) -> str:
    return "; ".join(dict.fromkeys(texts))


def _nonzero(counts: dict[str, int]) -> dict[str, int]:
    return {reason: count for reason, count in counts.items() if count}


def _selection(clauses: Sequence[str]) -> str:
    """Several values of one column are alternatives.

    >>> _selection(["rep=1", "line = K562", "rep=2"])
    'rep=1 or 2, and line=K562'
    """
    values: dict[str, list[str]] = {}
    for name, _, value in (map(clean, clause.partition("=")) for clause in clauses):
        values.setdefault(name, []).append(value or '""')
    return spelt_out(", and ".join(f"{name}={joined(own, 'or')}" for name, own in values.items()))
