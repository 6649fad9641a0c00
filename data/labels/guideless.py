"""Which of the cells that are labelled as controls carry a guide."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from crl_core.errors import InputError
from crl_core.layout import CONTROL, MIN_CELLS
from crlflow.data.labels.column_names import (
    BATCH_NAMES,
    GUIDE_COUNT_NAMES,
    SAMPLE_NAMES,
    among,
    as_text,
    plain,
)
from crlflow.data.labels.words import NEGATIVE_KINDS, control_word, is_no_call
from crlflow.data.screen.lanes import LANE


def guideless_controls(obs: pd.DataFrame, condition: pd.Series, guide_columns: list[str]) -> pd.Series:
    """The controls that carry no guide, where other controls carry one.

    Their guide may only have gone undetected, so they are a mixture of all the perturbations.
    """
    is_control, lacks = condition == CONTROL, pd.Series(False, index=obs.index)
    counts = obs[among(obs.columns, (*GUIDE_COUNT_NAMES, "nperts"))]
    signs = [~_in_any(obs[guide_columns], lambda name: not is_no_call(name))]
    # scPerturb gives every control an `nperts` of 0, so a count never overrules a guide's name.
    unnamed = ~has_named_guide(obs, guide_columns)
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


def has_named_guide(obs: pd.DataFrame, guide_columns: list[str]) -> pd.Series:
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
    names = among(obs.columns, [plain(LANE), *BATCH_NAMES, *SAMPLE_NAMES])
    groups = [as_text(obs[name]).fillna("").to_numpy() for name in names] or [np.zeros(len(obs))]
    unrecorded = lacks.astype(float).where(~condition.isin(["", CONTROL]))
    return ~(unrecorded.groupby(groups).transform("mean") > 0.5)
