"""Which column holds the labels, and whether another column tells a different story."""

import re
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial

import pandas as pd

from crl_core.arrays import Mask
from crl_core.errors import InputError
from crl_core.layout import CONTROL, MIN_CELLS
from crl_core.wording import flag, listed
from crlflow.data.labels.contexts import MOST_CONTEXTS, context_columns
from crlflow.data.labels.control_words import control_word
from crlflow.data.labels.lanes import Lanes
from crlflow.data.labels.parser import Level, Parsed, parse_labels
from crlflow.data.readers.column_names import (
    GUIDE_NAMES,
    LABEL_NAMES,
    TARGET_NAMES,
    VAGUE_NAMES,
    among,
    as_text,
    commonest,
    find_column,
    holdings,
    holds_labels,
    match_column,
    plain,
)
from crlflow.data.readers.source import LIMITS, check_size
from crlflow.data.vocabulary import Request

ROW_NAMES = "(row names)"
# Two columns tell the same story if one predicts the other in this share of the cells that both call.
AGREEMENT = 0.9
# Guides and their combinations outnumber targets. Past this, parsing them would be a long way to a refusal.
MOST_LABELS = 20 * LIMITS["perturbations"]
# A vector carries one guide or two, and doublets give more in a few per cent of the cells.
MOST_GUIDES, MANY_SHARE = 2, 0.1
# Dual-guide screens often keep each guide's target apart, as in gene_A and gene_B.
POSITION = re.compile(r"[-_. ]?[1-4]$|[-_. ][A-Da-d]$|(?<=[a-z])[A-D]$")
# In one of several such columns, these mean that the cell has no guide in that position.
VACANT = ("", "nan", "na", "none")


@dataclass(frozen=True)
class Labelling:
    """One column of labels, parsed."""

    column: str
    labels: pd.Series  # as written; None where missing
    parsed: Parsed
    condition: pd.Series  # "" for no call
    context: pd.Series | str = ""
    crowded: bool = False  # the cells carry many guides by chance
    set_aside: dict[str, int] = field(default_factory=dict)  # reason -> cells that had a call

    @cached_property
    def called(self) -> Mask:
        return (self.condition != "").to_numpy()

    @property
    def targets(self) -> dict[str, tuple[str, ...]]:
        """The targets of each condition."""
        rows = self.parsed.targets.items()
        return {CONTROL: ()} | {self.parsed.condition(label): row for label, row in rows if row is not None}

    @cached_property
    def is_summary(self) -> bool:
        called = pd.DataFrame({"label": self.labels, "context": self.context})[self.called].dropna()
        return len(called) > 1 and not self.crowded and not called.duplicated().any()

    @cached_property
    def n_guides(self) -> pd.Series:
        """Of each called cell."""
        return self.labels[self.called].map({label: len(row) for label, row in self.parsed.carried.items()})

    @property
    def scattered(self) -> float:
        """The share of the called cells whose several targets too few cells have together."""
        sizes, targets = self.condition[self.called].value_counts(), self.targets
        return sum(n for name, n in sizes.items() if n < MIN_CELLS and len(targets[name]) > 1) / max(
            sizes.sum(), 1
        )

    @property
    def looks_crowded(self) -> bool:
        """Whether most cells have a set of targets of their own, in rows that are no pairs or summary."""
        if self.scattered <= 0.5 or (self.n_guides > MOST_GUIDES).mean() < MANY_SHARE:
            return False
        carried = self.condition[self.called].map(self.targets).explode()
        return bool(carried.value_counts().median() >= MIN_CELLS)

    def marks_controls(self, values: pd.Series) -> bool:
        """Whether the controls share none of these values with the perturbed cells."""
        is_control = (self.condition == CONTROL).to_numpy()
        perturbed = values[self.called & ~is_control]
        return len(perturbed) > 0 and set(values[is_control].dropna()).isdisjoint(perturbed)

    def without(self, cells: Mask, reason: str) -> "Labelling":
        """With no condition for these cells. A label that only they had no longer counts as a control."""
        condition = self.condition.where(~cells, "")
        gone = set(self.labels[cells]) - set(self.labels[condition != ""])
        targets = {label: None if label in gone else row for label, row in self.parsed.targets.items()}
        set_aside = self.set_aside | {reason: int((cells & self.called).sum())}
        return replace(
            self, parsed=replace(self.parsed, targets=targets), condition=condition, set_aside=set_aside
        )


def has_labels(lanes: Lanes, request: Request) -> bool:
    """Whether a flag names a column of labels, or there is one to be recognised."""
    if request.perturbation is not None:
        return bool(request.perturbation)
    usual = among(lanes.obs.columns, LABEL_NAMES)
    named = request.guide or request.mapping or request.control is not None
    return bool(usual or named or _rows_are_conditions(lanes.obs, request.control))


def label_hint(obs: pd.DataFrame) -> str:
    """A sentence that names a column of another name that may hold the labels, or ""."""
    texts = obs.select_dtypes(exclude=["number", "bool"])
    likely = [name for name in texts if any(map(control_word, commonest(texts[name])[:1000]))]
    return f"{likely[0]!r} has a control label, so try {flag('perturbation', likely[0])}." if likely else ""


def choose_labels(
    lanes: Lanes, genes: Set[str], mapping: Mapping[str, str], request: Request
) -> tuple[Labelling, list[str]]:
    """The labels that --perturbation names or that the usual columns agree on, and any warnings."""
    obs, asked = lanes.obs, request.perturbation
    read = cache(partial(_read, obs, genes, mapping, request))

    def read_together(columns: list[str]) -> Labelling:
        name = ",".join(columns)
        return _read(obs.assign(**{name: _side_by_side(obs[columns])}), genes, mapping, request, name)

    if asked is not None and "," in asked and not match_column(obs.columns, asked):
        columns = [find_column(obs, name.strip(), "perturbation") for name in asked.split(",")]
        return read_together(columns), []
    chosen = (
        _recognise(lanes, request, read) if asked is None else read(find_column(obs, asked, "perturbation"))
    )
    witnesses = [read(column) for column in guide_columns(obs, request)]
    if others := _other_positions(obs, chosen.column):
        together = [chosen.column, *others]
        if asked is None:
            raise InputError(
                f"Beside {chosen.column!r}, {listed(others)} may hold further targets of the same cells. If "
                f"so, give {flag('perturbation', ','.join(together))}; if not, "
                f"{flag('perturbation', chosen.column)}. {holdings(obs[others])}"
            )
        witnesses.append(read_together(together))
    # With many guides a cell, a column of targets hides the control guides, or names only the top guide.
    for each in [*witnesses * (asked is None), chosen] * (request.moi != "low"):
        if (request.moi == "high" or each.looks_crowded) and _covers(each, chosen):
            return replace(each, crowded=True), []
    warnings = []
    for witness in witnesses:
        chosen, doubts = _without_further_targets(chosen, witness)
        warnings += doubts
    return chosen, warnings


def _covers(guides: Labelling, chosen: Labelling) -> bool:
    """Whether the cells' guides are read as the targets that their labels name, and perhaps more."""
    ours, theirs, both = chosen.targets, guides.targets, chosen.called & guides.called
    pairs = zip(chosen.condition[both], guides.condition[both], strict=True)
    return (
        sum(set(ours[label]) <= set(theirs[guide]) for label, guide in pairs)
        >= AGREEMENT * chosen.called.sum()
    )


def guide_columns(obs: pd.DataFrame, request: Request) -> list[str]:
    return [find_column(obs, request.guide, "guide")] if request.guide else among(obs.columns, GUIDE_NAMES)


def _side_by_side(table: pd.DataFrame) -> pd.Series:
    """The labels of several columns, joined in each cell. None where all are vacant."""
    rows = zip(*(as_text(column).fillna("") for _, column in table.items()), strict=True)
    labels = ["|".join(label for label in row if label.casefold() not in VACANT) or None for row in rows]
    return pd.Series(labels, index=table.index, dtype=object)


def _other_positions(obs: pd.DataFrame, column: str) -> list[str]:
    stem = plain(POSITION.sub("", column))
    others = [name for name in obs if name != column and POSITION.search(name)]
    return [name for name in others if plain(POSITION.sub("", name)) == stem and obs[name].nunique() > 1]


def _without_further_targets(chosen: Labelling, guides: Labelling) -> tuple[Labelling, list[str]]:
    """Leave out the cells that carry more targets than their label names, as when it is the top guide's."""
    known = {name for row in chosen.parsed.targets.values() for name in row or ()}
    pairs = pd.MultiIndex.from_arrays([chosen.labels.where(chosen.called), guides.labels])
    further, confirmed, checked = [], 0, 0
    for (ours, theirs), size in pairs.to_frame().value_counts().items():
        named = set(chosen.parsed.targets[ours] or ())
        carried = known.intersection(guides.parsed.targets[theirs] or ())
        further += [(ours, theirs)] * (named < carried)
        checked += size * bool(named and carried)
        confirmed += size * bool(named and named <= carried)
    if not further:
        return chosen, []
    # Labels that were shuffled as a check, or that mean something else, are not overruled by the guides.
    cells, overrules = pairs.isin(further), confirmed >= AGREEMENT * checked
    warning = (
        f"In {cells.sum():,} cells the column {guides.column!r} has further targets, which "
        f"{chosen.column!r} does not name.{' They are left out.' * overrules} Give "
        f"{flag('perturbation', guides.column)} to count those targets too."
    )
    return chosen.without(cells & overrules, "a further target"), [warning]


def _recognise(lanes: Lanes, request: Request, read: Callable[[str], Labelling]) -> Labelling:
    obs, names = lanes.obs, LABEL_NAMES
    usual = among(lanes.second_file if holds_labels(lanes.second_file, None) else obs.columns, names)
    usual = [name for name in usual if name not in context_columns(obs, request)]
    if request.guide and not among(usual, TARGET_NAMES):
        return read(find_column(obs, request.guide, "guide"))
    if not usual:
        if not (request.ratios or _rows_are_conditions(obs, request.control)):
            raise InputError(_no_sheet(obs) if lanes.lacks_sheet else _no_labels(obs))
        return read(ROW_NAMES)
    readings = [read(column) for column in usual]
    # A cell with many guides is seldom a control, and a column of stimuli may have a level "untreated".
    usable = (each for each in readings if each.parsed.controls or each.looks_crowded)
    first = next(usable, readings[0])
    rivals = []
    for rank, other in enumerate(readings):
        # A column with the better name may hold the perturbations, under a control that is not recognised.
        is_better = among([first.column], VAGUE_NAMES) or rank < usual.index(first.column)
        is_likely = is_better and not among([other.column], VAGUE_NAMES) and other.labels.nunique() > 1
        is_context = among([other.column], VAGUE_NAMES) and not is_better and crosses(other.labels, first)
        if (
            other is not first
            and not is_context
            and (other.parsed.controls or is_likely)
            and not _agree(first, other)
        ):
            rivals.append(other.column)
    if rivals:
        columns = [first.column, *rivals]
        raise InputError(
            f"The columns {listed(columns)} could each hold the perturbations, and they disagree. Name one "
            f"with --perturbation. {holdings(obs[columns])}"
        )
    return first


def crosses(values: pd.Series, labelling: Labelling) -> bool:
    """Whether a column has few levels, each with controls and with perturbed cells of its own."""
    is_control = (labelling.condition == CONTROL)[labelling.called]
    if labelling.looks_crowded:
        return values.nunique() <= MOST_CONTEXTS
    kinds = is_control.groupby(values[labelling.called].to_numpy()).nunique()
    return len(kinds) <= MOST_CONTEXTS and bool((kinds == 2).all())


def _rows_are_conditions(obs: pd.DataFrame, control: str | None) -> bool:
    """The last place to look for labels: a summary's row names, exactly one of which is the control."""
    names = obs.index if len(obs) <= LIMITS["perturbations"] else []
    return sum(name == control or control_word(name) is not None for name in names) == 1


def _read(
    obs: pd.DataFrame, genes: Set[str], mapping: Mapping[str, str], request: Request, column: str
) -> Labelling:
    labels = as_text(obs[column] if column in obs else obs.index.to_series())
    distinct = list(labels.dropna().unique())
    if len(distinct) > MOST_LABELS:
        check_size(f"The column {column!r}", perturbations=len(distinct))
    guides = guide_columns(obs, request)
    level: Level = "either"
    if column in guides:
        level = "guides"
    elif len(distinct) == len(labels) or any(obs[guide].nunique() > len(distinct) for guide in guides):
        level = "targets"
    parsed = parse_labels(distinct, genes, request.control, mapping, level)
    condition = labels.map({label: parsed.condition(label) for label in distinct}).astype(object)
    return Labelling(column, labels, parsed, condition.where(condition.notna(), ""))


def _agree(first: Labelling, other: Labelling) -> bool:
    """Whether `other` only spells the same conditions, or the guides behind them."""
    both = ((first.condition != CONTROL) | (other.condition != CONTROL)) & first.called & other.called
    ours, theirs = first.condition[both], other.condition[both]
    if not both.any() or (ours == theirs).mean() >= AGREEMENT:
        return True
    table = pd.DataFrame({"ours": ours, "theirs": theirs}).value_counts()
    if table.groupby(level="theirs").max().sum() < AGREEMENT * len(ours):
        return False
    # A column of "Perturbed" and "NT" is predicted by the guides too, but its values name no target.
    names = set(ours) - {CONTROL}
    lumps = (
        len(names) == 1
        and theirs[theirs != CONTROL].nunique() > 1
        and not theirs.str.contains(min(names), regex=False).any()
    )
    same_partition = table.groupby(level="ours").max().sum() >= AGREEMENT * len(ours)
    return not lumps and (bool(among([other.column], GUIDE_NAMES)) or same_partition)


def _no_sheet(obs: pd.DataFrame) -> str:
    return (
        f"The table has a row for each gene, and nothing says what its columns {listed(obs.index, 4)} are. "
        "Give --labels a table with a row for each of them, under a header such as sample,condition. If each "
        "is a perturbation's log ratios to the controls, give --ratios."
    )


def _no_labels(obs: pd.DataFrame) -> str:
    hint = label_hint(obs) or "Only --method climb works without labels."
    return (
        "Found no perturbation labels: no column has one of the usual names. Name the column with "
        f"--perturbation, or give a file of labels or guide calls with --labels. {hint} {holdings(obs)}"
    )
