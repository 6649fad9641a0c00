"""Each cell's condition: what the labels mean, and whether they make a screen."""

from collections.abc import Callable, Mapping, Set
from dataclasses import replace

import numpy as np
import pandas as pd

from crl_core.errors import InputError
from crl_core.layout import CONTROL, MIN_CELLS
from crl_core.wording import flag, listed, suggestion
from crlflow.data.labels.contexts import read_contexts
from crlflow.data.labels.control_words import (
    NEGATIVE_KINDS,
    control_kind,
    control_word,
    is_no_call,
    starts_with_control,
)
from crlflow.data.labels.label_columns import (
    MOST_GUIDES,
    Labelling,
    choose_labels,
    guide_columns,
    has_labels,
    label_hint,
)
from crlflow.data.labels.lanes import Lanes
from crlflow.data.labels.mapping import Library, read_mapping
from crlflow.data.labels.parser import Parsed
from crlflow.data.readers.column_names import (
    GROUP_NAMES,
    GUIDE_COUNT_NAMES,
    MISSING,
    among,
    as_text,
    commonest,
    plain,
)
from crlflow.data.readers.source import check_size
from crlflow.data.vocabulary import LANE, NO_CALL, Request

EMPTY_LABELS = 'An empty label may mean a control or no call: give --control "" if those are the controls.'
GUIDELESS = (
    "{:,} cells are labelled as controls but carry no guide. They may carry any perturbation undetected, so "
    "they are left out, and the cells with control guides are the controls."
)
MANY_GUIDES = (
    "Most cells carry three guides or more, but only those with one target are used to learn its effect, and "
    "they may not be typical. If the guides came together by chance, give all of each cell's calls and "
    "--moi high."
)
SCATTERED = (
    "{:.0%} of the cells carry several targets that too few cells have together, and are left out. If the "
    "guides came together by chance, --moi high uses them."
)
# Doublets cost a screen with one guide a cell up to this share.
MOST_SCATTERED = 0.25
NO_LABELS = "none"
UNLABELLED = "No labels are used: every cell counts as a control, and there is no perturbation."


def read_conditions(
    lanes: Lanes, genes: Set[str], request: Request
) -> tuple[Labelling, list[str], list[str]]:
    """The labelling of the cells, with notes and warnings about it."""
    if request.labels_optional and not has_labels(lanes, request):
        hint = label_hint(lanes.obs) if request.perturbation is None else ""
        return _without_labels(lanes.obs.index), [UNLABELLED], [f"No labels were read. {hint}"] * bool(hint)
    library, stated = read_mapping(request.mapping), _stated_targets(lanes)
    own = library.targets
    mapping = {guide: own.get(target, target) for guide, target in stated.items()} | own
    labelling, doubts = choose_labels(lanes, genes, mapping, request)
    _check_lanes(labelling, lanes.obs)
    context = read_contexts(lanes.obs, request)
    if lacking := int((unknown := context.isna().to_numpy())[labelling.called].sum()):
        doubts.append(f"{lacking:,} cells have no {request.context}, and are left out.")
    labelling = replace(labelling.without(unknown, "no context"), context=context.fillna(""))
    if request.labels_optional and request.control is None and not labelling.parsed.controls:
        labelling, note = _without_controls(labelling, mapping)
        return labelling, [note], doubts
    warnings, notes = labelling.parsed.warnings + doubts + _unused_rows(library, labelling, stated), []
    has_empty_labels = labelling.parsed.targets.get("", ()) is None
    if labelling.crowded:
        if request.control is not None and labelling.parsed.absent_controls:
            _check_controls(labelling, request.control)
    else:
        guides = [] if request.guide == "" else guide_columns(lanes.obs, request)
        if request.guide != "" and not labelling.is_summary:
            obs = lanes.obs if "NT" in own else _without_pertpy_default(lanes.obs, labelling, request)
            guideless = _guideless_controls(obs, labelling.condition, guides)
            labelling = labelling.without(guideless.to_numpy(), NO_CALL)
            warnings += [GUIDELESS.format(guideless.sum())] * bool(guideless.any())
        notes = _pooled_kinds(labelling, _has_named_guide(lanes.obs, guides))
        if not request.ratios or request.control is not None:
            _check_controls(labelling, request.control)
    parsed = labelling.parsed
    check_size(
        "The screen", perturbations=len({name for row in parsed.targets.values() for name in row or ()})
    )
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


def _unused_rows(library: Library, labelling: Labelling, stated: Mapping[str, str]) -> list[str]:
    """A warning of the rows of --mapping that no label uses. Raises if none is used."""
    unused = library.unused({*labelling.parsed.guides, *labelling.parsed.meanings, *stated.values()})
    message = (
        f"The --mapping file lists {listed(unused, 5)}, which are not in the column {labelling.column!r}."
    )
    if unused and len(unused) == len(library.rows):
        raise InputError(f"{message} Its labels are {listed(commonest(labelling.labels))}.")
    return [message] * bool(unused)


def _without_pertpy_default(obs: pd.DataFrame, labelling: Labelling, request: Request) -> pd.DataFrame:
    """pertpy before 0.10 writes NT for a cell without a guide, and later ones write Negative."""
    for column in among(obs.columns, ["assignedguide"]):
        guides = as_text(obs[column])
        if guides.isin(["Negative", "negative"]).any():
            continue
        if column == labelling.column and labelling.parsed.controls == ["NT"] and request.control is None:
            raise InputError(
                f"The only controls in the column {column!r} are 'NT', which pertpy before 0.10 writes for "
                "cells without a guide. Those are never controls. If it is the name of a control guide here, "
                "give --control NT; if not, name the control guides with --control."
            )
        obs = obs.assign(**{column: guides.mask(guides == "NT")})
    return obs


def _without_labels(cells: pd.Index) -> Labelling:
    """Every cell a control, for a method that needs no labels."""
    condition = pd.Series(CONTROL, index=cells, dtype=object)
    parsed = Parsed({}, {}, {}, {}, [], [])
    return Labelling(NO_LABELS, pd.Series(None, index=cells, dtype=object), parsed, condition)


def _without_controls(found: Labelling, mapping: Mapping[str, str]) -> tuple[Labelling, str]:
    """Labels that name kinds of cell and no perturbations, with a note. The commonest is the baseline.

    They are kept as written, since the plus of "CD4+ T" joins nothing and "negative" may be a class.
    """
    kinds = {label: mapping.get(label, label) for label in found.labels.dropna().unique()}
    kinds = {label: "" if kind in MISSING else kind for label, kind in kinds.items()}
    named = found.labels.map(kinds).astype(object)
    named = named.where(named.notna(), "")
    sizes = named[named != ""].value_counts().sort_index()
    if sizes.empty or sizes.max() < MIN_CELLS:
        reason = f"No label in the column {found.column!r} has {MIN_CELLS} cells."
        return _without_labels(found.labels.index), f"{reason} {UNLABELLED}"
    baseline = sizes.idxmax()
    targets: dict[str, tuple[str, ...] | None] = {
        label: None if not kind else () if kind == baseline else (kind,) for label, kind in kinds.items()
    }
    parsed = Parsed(targets, {label: [label] for label in kinds}, {}, {}, [], [])
    note = (
        f"No label is a control, so the labels are taken as written, and the commonest, {baseline!r}, stands "
        "in for the controls. --control names another."
    )
    return Labelling(found.column, found.labels, parsed, named.where(named != baseline, CONTROL)), note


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
    if control is None and (likely := list(filter(starts_with_control, labels))):
        cause += (
            f" In {listed(likely, 5)}, what follows the word for controls may be a target, a dose or a "
            "guide's ending. If such labels are the controls, name them all, as in "
            f"{flag('control', ','.join(likely[:2]))}. If every label has a guide's ending, give their "
            "targets with --mapping."
        )
    if labels and all(label.lstrip("-").isdecimal() for label in labels):
        cause += (
            " The labels are numbers, as a factor from R may become; --mapping can give them their names."
        )
    if missing := int(labelling.labels.isna().sum()):
        cause += f" {missing:,} cells have no label at all, and those are never controls."
    if labelling.condition[labelling.called].value_counts().median() < MIN_CELLS:
        cause += " If the values are already log ratios to the controls, give --ratios."
    targets = f" Their targets are {listed(sorted(set(parsed.guides.values())), 30)}." * bool(parsed.guides)
    raise InputError(f"{cause} The labels are {listed(labels, 30)}.{targets}")


def crowding_warnings(labelling: Labelling, obs: pd.DataFrame) -> list[str]:
    """A warning, if cells are taken to have one guide each and many do not."""
    called = labelling.called
    counts = [labelling.n_guides]
    counts += [
        pd.to_numeric(obs[name][called].astype(object), errors="coerce")
        for name in among(obs.columns, GUIDE_COUNT_NAMES)
    ]
    if called.any() and any(np.mean(n > MOST_GUIDES) > 0.5 for n in counts):
        return [MANY_GUIDES]
    return [SCATTERED.format(share)] if (share := labelling.scattered) > MOST_SCATTERED else []


def _guideless_controls(obs: pd.DataFrame, condition: pd.Series, guide_columns: list[str]) -> pd.Series:
    """The controls that carry no guide, where other controls carry one.

    Their guide may only have gone undetected, so they are a mixture of all the perturbations.
    """
    is_control, lacks = condition == CONTROL, pd.Series(False, index=obs.index)
    counts = obs[among(obs.columns, (*GUIDE_COUNT_NAMES, "nperts"))]
    signs = [~_in_any(obs[guide_columns], lambda name: not is_no_call(name))]
    # scPerturb gives every control an `nperts` of 0, so a count never overrules a guide's name.
    unnamed = ~_has_named_guide(obs, guide_columns)
    signs += [unnamed & as_text(counts[name]).isin(["0", "0.0"]) for name in counts]
    for sign in signs:
        if (is_control & ~sign).any():
            lacks |= is_control & sign & _is_recorded(sign, obs, condition)
    if lacks.any() and (left := int((is_control & ~lacks).sum())) < MIN_CELLS:
        raise InputError(
            f"Only {left} controls carry a guide, and at least {MIN_CELLS} are needed. The other "
            f"{lacks.sum():,} have none, and may carry any perturbation undetected. If they were never "
            'given a guide and are the baseline that you mean, give --guide "".'
        )
    return lacks


def _has_named_guide(obs: pd.DataFrame, guide_columns: list[str]) -> pd.Series:
    """Whether a cell has a guide's name, and not just a word such as "control"."""

    def is_guide(name: str) -> bool:
        word = control_word(name)
        return not is_no_call(name) and (word is None or word[0] in NEGATIVE_KINDS or word[1] != name)

    return _in_any(obs[guide_columns], is_guide)


def _in_any(table: pd.DataFrame, holds: Callable[[str], bool]) -> pd.Series:
    """Whether any value in a row passes the test, which sees each distinct value once."""
    found = pd.Series(False, index=table.index)
    for _, column in table.items():
        text = as_text(column)
        found |= text.isin(list(filter(holds, text.dropna().unique())))
    return found


def _is_recorded(lacks: pd.Series, obs: pd.DataFrame, condition: pd.Series) -> pd.Series:
    """Whether a cell's lane or batch records guides. It does not if most of its perturbed cells lack one."""
    names = among(obs.columns, [plain(LANE), *GROUP_NAMES])
    groups = [as_text(obs[name]).fillna("").to_numpy() for name in names] or [np.zeros(len(obs))]
    unrecorded = lacks.astype(float).where(~condition.isin(["", CONTROL]))
    return ~(unrecorded.groupby(groups).transform("mean") > 0.5)
