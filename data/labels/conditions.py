"""Each cell's condition: what the labels mean, and whether they make a screen."""

from collections.abc import Set

import numpy as np
import pandas as pd

from crl_core.errors import InputError
from crl_core.layout import CONTROL
from crl_core.wording import flag, listed, suggestion
from crlflow.data.labels.column_names import GUIDE_COUNT_NAMES, among, commonest
from crlflow.data.labels.guideless import guideless_controls, has_named_guide
from crlflow.data.labels.label_columns import Labelling, choose_labels, guide_columns, has_labels, label_hint
from crlflow.data.labels.unlabelled import UNLABELLED, without_controls, without_labels
from crlflow.data.labels.words import NEGATIVE_KINDS, control_kind
from crlflow.data.readers.limits import check_size
from crlflow.data.readers.tables import read_mapping
from crlflow.data.screen.lanes import LANE, Lanes
from crlflow.data.screen.request import Request

# A vector carries one guide or two. More in most cells is a high-multiplicity design.
MOST_GUIDES = 2
EMPTY_LABELS = 'An empty label may mean a control or no call: give --control "" if those are the controls.'
GUIDELESS = (
    "{:,} cells are labelled as controls but carry no guide. They may carry any perturbation undetected, so "
    "they are left out, and the cells with control guides are the controls."
)
MANY_GUIDES = (
    "Most cells carry three guides or more. The methods do not model such high-multiplicity screens: they "
    "learn from the cells with one target, which are few here and may not be typical."
)


def read_conditions(
    lanes: Lanes, genes: Set[str], request: Request
) -> tuple[Labelling, list[str], list[str]]:
    """The labelling of the cells, with notes and warnings about it."""
    if request.labels_optional and not has_labels(lanes, request):
        hint = label_hint(lanes.obs) if request.perturbation is None else ""
        return without_labels(lanes.obs.index), [UNLABELLED], [f"No labels were read. {hint}"] * bool(hint)
    own = read_mapping(request.mapping) if request.mapping else {}
    stated = _stated_targets(lanes)
    mapping = {guide: own.get(target, target) for guide, target in stated.items()} | own
    labelling, doubts = choose_labels(lanes, genes, mapping, request)
    _check_lanes(labelling, lanes.obs)
    if request.labels_optional and request.control is None and not labelling.parsed.controls:
        labelling, note = without_controls(labelling, mapping)
        return labelling, [note], doubts
    warnings = labelling.parsed.warnings + doubts + _many_guides(labelling, lanes.obs)
    has_empty_labels = labelling.parsed.targets.get("", ()) is None
    guides = [] if request.guide == "" else guide_columns(lanes.obs, request)
    if request.guide != "" and not labelling.is_summary:
        guideless = guideless_controls(lanes.obs, labelling.condition, guides)
        labelling = labelling.without(guideless.to_numpy())
        warnings += [GUIDELESS.format(guideless.sum())] * bool(guideless.any())
    notes = _pooled_kinds(labelling, has_named_guide(lanes.obs, guides))
    _check_controls(labelling, request.control)
    parsed = labelling.parsed
    check_size(
        "The screen", perturbations=len({name for row in parsed.targets.values() for name in row or ()})
    )
    used = {*parsed.guides, *stated.values()}
    if unused := [label for label in own if label not in used]:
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
    if has_empty_labels:
        warnings.append(f"{int((labelling.labels == '').sum()):,} cells are left out for now. {EMPTY_LABELS}")
    return labelling, notes, warnings


def _stated_targets(lanes: Lanes) -> dict[str, str]:
    """Each guide's target, as far as the inputs themselves say."""
    stated: dict[str, str] = {}
    for guide, target in (item for source in lanes.sources for item in source.targets.items()):
        if stated.setdefault(guide, target) != target:
            raise InputError(
                f"The guide {guide!r} targets {stated[guide]!r} in one lane and {target!r} in another. Use "
                "one feature reference for all lanes, or analyse them apart."
            )
    return stated


def _check_lanes(labelling: Labelling, obs: pd.DataFrame) -> None:
    if LANE in obs:
        has_labels = labelling.labels.notna().groupby(obs[LANE], observed=True).any()
        if not has_labels.all():
            raise InputError(
                f"No cell of {listed(has_labels.index[~has_labels])} has a label in the column "
                f"{labelling.column!r}. Keep the labels under one name in every lane, or give a --labels "
                "file for each."
            )


def _pooled_kinds(labelling: Labelling, has_guide: pd.Series) -> list[str]:
    """A note if several kinds of control guide are pooled. Other kinds need not be the same baseline."""
    parsed = labelling.parsed
    spelt = {word: control_kind(word) for label in parsed.controls for word in parsed.control_words[label]}
    kinds, words = set(spelt.values()), list({word.casefold(): word for word in spelt}.values())
    if len(kinds) < 2:
        return []
    are_guides = has_guide[labelling.condition == CONTROL].all()
    if kinds.difference(NEGATIVE_KINDS) <= ({"control"} if are_guides else set()):
        return [f"The control guides {listed(words, 5)} are pooled. --control can choose among them."]
    raise InputError(
        f"The column {labelling.column!r} has several kinds of control: {listed(words)}. Name the baseline, "
        f"as in {flag('control', words[0])}, or pool them with {flag('control', ','.join(words))}."
    )


def _check_controls(labelling: Labelling, control: str | None) -> None:
    parsed, column = labelling.parsed, labelling.column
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
    if labelling.is_summary and len(labels) == len(labelling.labels):
        cause += " If the rows are effects against the controls, add a row 'control' of zeros."
    targets = f" Their targets are {listed(sorted(set(parsed.guides.values())), 30)}." * bool(parsed.guides)
    raise InputError(f"{cause} The labels are {listed(labels, 30)}.{targets}")


def _many_guides(labelling: Labelling, obs: pd.DataFrame) -> list[str]:
    called = (labelling.condition != "").to_numpy()
    counts = [labelling.labels[called].map(labelling.parsed.n_guides)]
    counts += [
        pd.to_numeric(obs[name][called].astype(object), errors="coerce")
        for name in among(obs.columns, GUIDE_COUNT_NAMES)
    ]
    return [MANY_GUIDES] if called.any() and any(np.mean(n > MOST_GUIDES) > 0.5 for n in counts) else []
