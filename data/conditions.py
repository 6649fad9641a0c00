"""Each cell's condition: which column holds the labels, what they mean, and whether they make a screen."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from crl_core.errors import InputError
from crlflow.data.columns import (
    GUIDE_COUNT_NAMES,
    GUIDE_NAMES,
    TARGET_NAMES,
    VAGUE_NAMES,
    among,
    as_text,
    commonest,
    find_column,
    holdings,
)
from crlflow.data.label_words import control_word
from crlflow.data.labels import Level, Parsed, parse_labels
from crlflow.data.lanes import LANE, Lanes
from crlflow.data.limits import LIMITS, check_size
from crlflow.data.request import Request
from crlflow.data.screen import CONTROL
from crlflow.data.tables import read_mapping
from crlflow.data.wording import flag, listed, suggestion

ROW_NAMES = "(row names)"
# Two columns tell the same story if one predicts the other in this share of the cells that both call.
AGREEMENT = 0.9
# A vector carries one guide or two. More in most cells is a high-multiplicity design.
MOST_GUIDES = 2
# Guides and their combinations outnumber targets. Past this, parsing them would be a long way to a refusal.
MOST_LABELS = 20 * LIMITS["perturbations"]
EMPTY_LABELS = 'An empty label may mean a control or no call: give --control "" if those are the controls.'
MANY_GUIDES = (
    "Most cells carry three guides or more. The methods do not model such high-multiplicity screens: they "
    "learn from the cells with one target, which are few here and may not be typical."
)


@dataclass(frozen=True)
class Labelling:
    """One column of labels, parsed."""

    column: str
    labels: pd.Series  # as written; None where missing
    parsed: Parsed
    condition: pd.Series  # "" for no call

    @property
    def is_summary(self) -> bool:
        called = self.labels[self.condition != ""]
        return len(called) > 1 and called.is_unique


def read_conditions(
    lanes: Lanes, genes: Set[str], request: Request
) -> tuple[Labelling, list[str], list[str]]:
    """The labelling of the cells, with notes and warnings about it."""
    own = read_mapping(request.mapping) if request.mapping else {}
    mapping = {guide: target for source in lanes.sources for guide, target in source.targets.items()} | own
    labelling = _choose(lanes, genes, mapping, request)
    warnings = labelling.parsed.warnings + _many_guides(labelling, lanes.obs)
    _check_lanes(labelling, lanes.obs)
    _check_controls(labelling, request.control)
    parsed, notes = labelling.parsed, []
    check_size(
        "The screen", perturbations=len({name for row in parsed.targets.values() for name in row or ()})
    )
    if unused := [label for label in own if label not in parsed.guides]:
        message = (
            f"The --mapping file lists {listed(unused, 5)}, which are not in the column {labelling.column!r}"
        )
        if len(unused) == len(own):
            raise InputError(f"{message}. Its labels are {listed(commonest(labelling.labels))}.")
        warnings.append(f"{message}.")
    if parsed.guides:
        examples = ", ".join(
            f"{guide} as {target or 'no call'}" for guide, target in sorted(parsed.guides.items())[:3]
        )
        notes.append(
            f"{len(parsed.guides):,} guides or labels are read as their targets, such as {examples}."
        )
    if parsed.targets.get("", ()) is None:
        warnings.append(f"{int((labelling.labels == '').sum()):,} cells are left out for now. {EMPTY_LABELS}")
    return labelling, notes, warnings


def _choose(lanes: Lanes, genes: Set[str], mapping: Mapping[str, str], request: Request) -> Labelling:
    obs = lanes.obs
    read = partial(_read, obs, genes, mapping, request)
    if request.perturbation is not None:
        return read(find_column(obs, request.perturbation, "perturbation"))
    names = TARGET_NAMES + GUIDE_NAMES
    usual = among(lanes.second_file, names) or among(obs.columns, names)
    if request.guide and not among(usual, TARGET_NAMES):
        return read(find_column(obs, request.guide, "guide"))
    if not usual:
        return _summary_by_row_names(obs, request.control, read)
    readings = [read(column) for column in usual if column in obs]
    first = next((reading for reading in readings if reading.parsed.controls), readings[0])
    rivals = []
    for other in readings:
        # A column with the better name may hold the perturbations, under a control that is not recognised.
        is_better = among([first.column], VAGUE_NAMES) or usual.index(other.column) < usual.index(
            first.column
        )
        is_likely = is_better and not among([other.column], VAGUE_NAMES) and other.labels.nunique() > 1
        if other is not first and (other.parsed.controls or is_likely) and not _agree(first, other):
            rivals.append(other.column)
    if rivals:
        columns = [first.column, *rivals]
        raise InputError(
            f"The columns {listed(columns)} could each hold the perturbations, and they disagree. Name one "
            f"with --perturbation. {holdings(obs[columns])}"
        )
    return first


def _summary_by_row_names(
    obs: pd.DataFrame, control: str | None, read: Callable[[str], Labelling]
) -> Labelling:
    """The last place to look for labels: a summary's row names, exactly one of which is the control."""
    names = obs.index if len(obs) <= LIMITS["perturbations"] else []
    if sum(name == control or control_word(name) is not None for name in names) != 1:
        raise InputError(_no_labels(obs))
    return read(ROW_NAMES)


def _read(
    obs: pd.DataFrame, genes: Set[str], mapping: Mapping[str, str], request: Request, column: str
) -> Labelling:
    labels = as_text(obs[column] if column in obs else obs.index.to_series())
    distinct = list(labels.dropna().unique())
    if len(distinct) > MOST_LABELS:
        check_size(f"The column {column!r}", perturbations=len(distinct))
    guides = [find_column(obs, request.guide, "guide")] if request.guide else among(obs.columns, GUIDE_NAMES)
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
    both = (first.condition != "") & (other.condition != "")
    both &= (first.condition != CONTROL) | (other.condition != CONTROL)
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


def _no_labels(obs: pd.DataFrame) -> str:
    texts = obs.select_dtypes(exclude=["number", "bool"])
    likely = [name for name in texts if any(map(control_word, commonest(texts[name])[:1000]))]
    hint = f" {likely[0]!r} has a control label, so try {flag('perturbation', likely[0])}." if likely else ""
    return (
        "Found no perturbation labels: no column has one of the usual names. Name the column with "
        f"--perturbation, or give a file of labels or guide calls with --labels.{hint} {holdings(obs)}"
    )


def _check_lanes(labelling: Labelling, obs: pd.DataFrame) -> None:
    if LANE in obs:
        has_labels = labelling.labels.notna().groupby(obs[LANE], observed=True).any()
        if not has_labels.all():
            raise InputError(
                f"No cell of {listed(has_labels.index[~has_labels])} has a label in the column "
                f"{labelling.column!r}. Keep the labels under one name in every lane, or give a --labels "
                "file for each."
            )


def _check_controls(labelling: Labelling, control: str | None) -> None:
    parsed, column = labelling.parsed, labelling.column
    if len(words := list(parsed.control_kinds.values())) > 1:
        raise InputError(
            f"The column {column!r} has several kinds of control: {listed(words)}. Name the baseline, as in "
            f"{flag('control', words[0])}, or pool them with {flag('control', ','.join(words))}."
        )
    if parsed.controls and not parsed.absent_controls:
        return
    labels = commonest(labelling.labels)
    if control is not None:
        absent = (parsed.absent_controls or [control])[0]
        cause = f"--control: no cell is labelled {absent!r} in the column {column!r}."
        cause += suggestion(absent, labels)
    elif "" in labels:
        cause = f"Found no controls in the column {column!r}. {EMPTY_LABELS} If not, name their label."
    else:
        cause = f"Found no controls in the column {column!r}. Name their label with --control."
    if labels and all(label.lstrip("-").isdecimal() for label in labels):
        cause += (
            " The labels are numbers, as a factor from R may become; --mapping can give them their names."
        )
    if missing := int(labelling.labels.isna().sum()):
        cause += f" {missing:,} cells have no label at all, and those are never controls."
    raise InputError(f"{cause} The labels are {listed(labels, 30)}.")


def _many_guides(labelling: Labelling, obs: pd.DataFrame) -> list[str]:
    called = (labelling.condition != "").to_numpy()
    counts = [labelling.labels[called].map(labelling.parsed.n_guides)]
    counts += [
        pd.to_numeric(obs[name][called].astype(object), errors="coerce")
        for name in among(obs.columns, GUIDE_COUNT_NAMES)
    ]
    return [MANY_GUIDES] if called.any() and any(np.mean(n > MOST_GUIDES) > 0.5 for n in counts) else []
