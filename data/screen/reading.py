"""Reading a screen: first all that its tables can tell, then one pass over its values."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from crl_core.arrays import Block, Matrix, Vector
from crl_core.errors import InputError
from crl_core.layout import CONTROL, MIN_CELLS
from crl_core.preprocessing.normalisation import Scale, dense
from crl_core.wording import flag, listed
from crlflow.data.labels.conditions import NO_LABELS, read_conditions
from crlflow.data.labels.contexts import context_columns
from crlflow.data.labels.groupings import GroupFinder
from crlflow.data.labels.guide_umis import RULE
from crlflow.data.labels.label_columns import Labelling
from crlflow.data.labels.lanes import Lanes, open_lanes
from crlflow.data.labels.optional_columns import OptionalColumns
from crlflow.data.readers.column_names import BARCODE, among, as_text
from crlflow.data.readers.pixels import describe
from crlflow.data.readers.rows import kept_blocks
from crlflow.data.screen.design import Design, row_counts
from crlflow.data.screen.genes import Joined, guides_among, join_values, symbols
from crlflow.data.screen.refusals import check_design
from crlflow.data.screen.samples import with_blocks
from crlflow.data.screen.scale import CELLS, SAMPLES, SUMMARY, are_cells, sample_logs
from crlflow.data.screen.survey import Survey, copies, survey
from crlflow.data.vocabulary import Groupings, Place, Receipt, Request, Screen

SCALE_PHRASES = {"counts": "counts", "log": "log-normalised values", "continuous": "continuous measurements"}
# A small panel leaves the odd cell empty. A Zarr store that has lost a chunk leaves many, and no other trace.
MOST_EMPTY = 0.05
BASE_TWO = (
    "The logarithms do not show their base, and are taken to be in base 2. If they are natural ones, the "
    "tests stand and the log2 fold changes are 1.44 times as large."
)


@dataclass(frozen=True)
class Reading:
    """A screen whose labels, columns and scale are settled, and whose values have only been sampled."""

    request: Request
    lanes: Lanes
    labelling: Labelling
    joined: Joined
    bulk: bool
    cells: pd.DataFrame  # condition, guide, batch, context and, in a summary, n_cells
    groupings: Groupings
    covariates: pd.DataFrame
    columns: dict[str, str]
    notes: list[str]
    warnings: list[str]

    @property
    def scale(self) -> Scale:
        return self.joined.choices[0].scale

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.cells), len(self.joined.genes.names)

    @property
    def is_expression(self) -> bool:
        """Whether the rows are cells' counts or logarithms, which are neither negative nor all zero."""
        return (
            self.scale == "counts"
            if self.bulk
            else self.scale != "continuous" and not self.labelling.is_summary
        )

    @property
    def place(self) -> Place | None:
        """Where the matrix lies, if it can be read in chunks as it is."""
        key = self.joined.rows.key
        return Place(key, np.flatnonzero(self.joined.keep)) if key and len(self.lanes.sources) == 1 else None

    def variance(self) -> Matrix | None:
        """A summary's variances, (conditions, genes), if it has them."""
        layer = self.lanes.sources[0].matrices.get("variance")
        if layer is None or not self.labelling.is_summary or len(self.lanes.sources) > 1:
            return None
        variance = np.vstack([dense(block) for block in kept_blocks(layer.rows.blocks(), self.lanes.keep[0])])
        if variance.shape != self.shape or not (np.isfinite(variance) & (variance >= 0)).all():
            raise InputError(
                "The layer 'variance' needs a finite value, not below zero, for every value of the matrix. "
                "Correct it, or remove the layer."
            )
        return variance


def open_screen(request: Request) -> Reading:
    """Settle everything that needs no pass over the values, and refuse what can be refused already."""
    lanes = open_lanes(request)
    tables = {id(values.var): values.var for source in lanes.sources for values in source.matrices.values()}
    genes = {name for var in tables.values() for name in (*var.index, *symbols(var))}
    guides = guides_among(genes, lanes.obs)
    labelling, notes, warnings = read_conditions(lanes, genes - guides, request)
    if guides:
        notes.append(f"The features {listed(sorted(guides), 3)} are guides, and are not read as genes.")
    columns = {"perturbation": labelling.column, "context": ",".join(context_columns(lanes.obs, request))}
    optional = OptionalColumns(
        lanes.obs, labelling, {role: name for role, name in columns.items() if name}, warnings
    )
    finder = GroupFinder(lanes.obs, labelling, optional.columns, warnings)
    _check_flags(request, labelling)
    joined = _as_samples(lanes, labelling, request, guides)
    bulk = joined is not None
    cells = pd.DataFrame(
        {"condition": labelling.condition, "guide": "", "batch": "", "context": labelling.context}
    )
    if labelling.is_summary:
        _check_one_population(finder.populations() if request.batch != "" else {}, labelling)
        groupings = Groupings(pd.DataFrame(index=lanes.obs.index), [], [], [])
        cells["n_cells"] = _summary_sizes(labelling, lanes.obs)
    elif bulk:
        labelling, groupings = _read_samples(finder, cells, request)
        cells["condition"] = labelling.condition
    else:
        guide = optional.guide(request.guide)
        cells["guide"] = "" if labelling.crowded else guide
        groupings, cells["batch"] = finder.read(request)
    covariates = optional.covariates(request.covariates)
    # Its warnings wait until empty cells and copies are known.
    check_design(Design(cells, labelling, request, bulk), groupings, covariates, lanes.obs)
    joined = joined or join_values(lanes, request, SUMMARY if labelling.is_summary else CELLS, guides)
    notes = lanes.notes + joined.genes.notes + notes
    warnings = lanes.warnings + joined.genes.warnings + warnings
    reading = Reading(
        request,
        lanes,
        labelling,
        joined,
        bulk,
        cells,
        groupings,
        covariates,
        optional.columns,
        notes,
        warnings,
    )
    if request.ratios and reading.scale == "counts":
        raise InputError("--ratios: the values are counts, and no log ratios. Counts need rows of controls.")
    # Only to refuse a bad --depth now, before the pass over the values.
    OptionalColumns(lanes.obs, labelling).depth(request.depth, reading.scale, None)
    return reading


def _read_samples(finder: GroupFinder, cells: pd.DataFrame, request: Request) -> tuple[Labelling, Groupings]:
    """The blocks of bulk samples, and their labels less the populations that have no controls."""
    labelling, groupings = finder.labelling, with_blocks(finder.groupings(request), cells)
    finder.warn_of_contexts(groupings, "sample")
    roles = {
        "batch": " and ".join(groupings.populations + groupings.samples),
        "replicate": groupings.replicate,
    }
    finder.columns |= {role: name for role, name in roles.items() if name}
    is_control = cells["condition"] == CONTROL
    for name in groupings.populations:
        values = groupings.table[name]
        served = is_control.groupby([values, cells["context"]], observed=True).transform("any")
        # If no perturbed sample is served, the design is refused as confounded.
        if (lost := labelling.called & ~served).any() and (labelling.called & served & ~is_control).any():
            labelling = labelling.without(lost.to_numpy())
            finder.warnings.append(
                f"{lost.sum():,} samples are left out, since no controls have their {name} "
                f"({listed(values[lost].unique(), 4)})."
            )
    return labelling, groupings


def _check_flags(request: Request, labelling: Labelling) -> None:
    if request.context and labelling.column in request.context.split(","):
        raise InputError(f"--context: {labelling.column!r} holds the perturbations. Name another column.")
    if request.replicate and labelling.is_summary:
        raise InputError(
            f"--replicate: each label in {labelling.column!r} has one row, so nothing is replicated. If the "
            "labels name samples, give the column of their conditions with --perturbation."
        )


def _as_samples(lanes: Lanes, labelling: Labelling, request: Request, guides: set[str]) -> Joined | None:
    """The values, if the rows are bulk samples: a few for each condition, which do not look like cells."""
    if labelling.is_summary or labelling.crowded or request.labels_optional or lanes.sources[0].image:
        return None
    controls, singles = row_counts(labelling)
    if not (singles.median() < MIN_CELLS or request.ratios):
        return None
    joined = join_values(lanes, request, SAMPLES, guides)
    scale = joined.choices[0].scale
    are_sparse = BARCODE.search(lanes.obs.index[0]) or are_cells(joined.rows.sample(joined.keep), scale)
    if request.ratios and are_sparse:
        raise InputError("--ratios: the values look like the expression of single cells. Leave the flag out.")
    # Where the rows could be tested as cells, only deep counts or the user's word make them samples.
    if controls.max() >= MIN_CELLS <= singles.max():
        return (
            joined if not are_sparse and (scale == "counts" or request.replicate or request.ratios) else None
        )
    return joined if not are_sparse or request.replicate else None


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
        method=_method(receipt),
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
    dropped = {
        "not taken by --where": reading.lanes.n_cells - len(condition),
        "no call": int((~called).sum()),
        "empty": int(empty.sum()),
        "a copy of another cell": int(repeated.sum()),
    }
    return condition.where(~repeated, ""), dropped


def _check_one_population(populations: dict[str, pd.Series], labelling: Labelling) -> None:
    """A summary has one row of controls, which is no baseline for another study or cell type."""
    for name, values in populations.items():
        if len(own := values[labelling.condition == CONTROL]):
            raise InputError(
                f"The rows mix studies, cell types or treatments: {name!r} has {listed(values.unique(), 4)}, "
                f"the controls {own.iloc[0]!r}. Give {flag('where', f'{name}={own.iloc[0]}')}, or "
                "--batch '' if they suit every row."
            )


def _summary_sizes(labelling: Labelling, obs: pd.DataFrame) -> pd.Series:
    """The cells behind each row of a summary, NaN where it does not say."""
    arms = pd.DataFrame({"condition": labelling.condition, "context": labelling.context})
    repeated = arms.duplicated(keep=False) & labelling.called
    if repeated.any():
        first = labelling.condition[repeated].iloc[0]
        raise InputError(
            f"Each label in {labelling.column!r} has one row, as in a summary, but "
            f"{listed(labelling.labels[labelling.condition == first], 5)} all mean {first!r}. A summary "
            "needs one row for each condition: average them. If the rows are cells, name another column "
            "with --perturbation."
        )
    names = among(obs.columns, ["ncells", "numcells"])
    if not names:
        return pd.Series(np.nan, index=obs.index)
    return pd.to_numeric(as_text(obs[names[0]]), errors="coerce").astype(float)


def _storable(obs: pd.DataFrame) -> pd.DataFrame:
    """The cells' columns, each of one type. Lanes and second files can leave a mixture."""
    mixed = [name for name in obs if obs[name].dtype == object]
    columns = {name: obs[name].infer_objects() for name in mixed}
    return obs.assign(
        **{name: as_text(c).astype("category") if c.dtype == object else c for name, c in columns.items()}
    )


def _distinct(texts: Iterable[str]) -> str:
    return "; ".join(dict.fromkeys(texts))


def _nonzero(counts: dict[str, int]) -> dict[str, int]:
    return {reason: count for reason, count in counts.items() if count}


def _method(receipt: Receipt) -> str:
    rows, values = receipt.rows, SCALE_PHRASES[receipt.scale]
    text = f"The input held {values} of {receipt.n_genes:,} genes in {receipt.n_cells:,} {rows}."
    if receipt.image:
        text = f"The input held {receipt.n_cells:,} images of {describe(receipt.image)}, scaled to 0..1."
    if RULE in receipt.notes:
        text += f" {RULE}"
    if receipt.dropped_cells:
        reasons = "; ".join(f"{reason}: {count:,}" for reason, count in receipt.dropped_cells.items())
        text += f" Of these {rows}, {receipt.n_read:,} were read ({reasons})."
    return text
