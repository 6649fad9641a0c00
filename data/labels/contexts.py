"""The contexts of a screen: stimuli, cell lines, doses or times, each with controls of its own."""

import pandas as pd

from crl_core.errors import InputError
from crl_core.wording import listed
from crlflow.data.readers.column_names import MISSING, as_text, commonest, find_column, match_column
from crlflow.data.vocabulary import Request

# Each context is analysed by itself. A column with more levels than this names samples or measurements.
MOST_CONTEXTS = 100


def context_columns(obs: pd.DataFrame, request: Request) -> list[str]:
    """Those that --context names. A comma may be part of a name, or join two."""
    if not (asked := request.context):
        return []
    parts = [asked] if match_column(obs.columns, asked) else asked.split(",")
    return list(dict.fromkeys(find_column(obs, part.strip(), "context") for part in parts))


def read_contexts(obs: pd.DataFrame, request: Request) -> pd.Series:
    """Each cell's context: "" if none is named, and missing where a column has no value."""
    levels = [as_text(obs[name]) for name in context_columns(obs, request)]
    if not levels:
        return pd.Series("", index=obs.index, dtype=object)
    first, *others = (level.mask(level.isin(MISSING)) for level in levels)
    context = first.str.cat(others, sep=", ") if others else first
    if (count := context.nunique()) > MOST_CONTEXTS:
        raise InputError(
            f"--context: {request.context!r} has {count:,} levels ({listed(commonest(context), 3)}), and the "
            f"most is {MOST_CONTEXTS}. Give a measurement with --covariates, and samples with --replicate."
        )
    if count < 2:
        raise InputError(
            f"--context: {request.context!r} has no two levels to compare ({listed(commonest(context))}). "
            "Leave the flag out, or check --where."
        )
    return context
