"""Reading a screen: all that its tables can tell, before any pass over its values."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from crl_core.arrays import Matrix
from crl_core.errors import InputError
from crl_core.layout import CONTROL, MIN_CELLS
from crl_core.preprocessing.normalisation import Scale, dense
from crl_core.wording import flag, listed
from crlflow.data.labels.conditions import read_conditions
from crlflow.data.labels.contexts import context_columns
from crlflow.data.labels.groupings import GroupFinder
from crlflow.data.labels.label_columns import Labelling
from crlflow.data.labels.lanes import Lanes, open_lanes
from crlflow.data.labels.optional_columns import OptionalColumns
from crlflow.data.readers.column_names import BARCODE, among
from crlflow.data.readers.numerals import as_numbers
from crlflow.data.readers.rows import kept_blocks
from crlflow.data.screen.design import Design, row_counts
from crlflow.data.screen.genes import Joined, guides_among, join_values, symbols
from crlflow.data.screen.lengths import check_columns, check_kept, without_free_text
from crlflow.data.screen.refusals import check_design
from crlflow.data.screen.samples import with_blocks
from crlflow.data.screen.scale import CELLS, SAMPLES, SUMMARY, are_cells
from crlflow.data.vocabulary import Groupings, Place, Request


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
    check_columns(lanes.obs, request)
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
    finder = GroupFinder(without_free_text(lanes.obs), labelling, optional.columns, warnings)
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
    check_design(design := Design(cells, labelling, request, bulk), groupings, covariates, lanes.obs)
    check_kept(design)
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
            labelling = labelling.without(lost.to_numpy(), f"no controls of their {name}")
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
    return pd.Series(as_numbers(obs[names[0]]), index=obs.index)
