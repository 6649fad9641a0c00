"""What the stages share in working on one context after another. A screen without any has the context ""."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import pandas as pd

from crl_core.errors import InputError


def in_context(context: str, sentences: Iterable[str]) -> list[str]:
    return [f"In {context}: {sentence}" if context else sentence for sentence in sentences]


def said_of_each(sentences: Mapping[str, str]) -> str:
    """One sentence for each context, or once if it holds for all."""
    if len(set(sentences.values())) == 1:
        return next(iter(sentences.values()))
    return " ".join(line for context, each in sentences.items() for line in in_context(context, [each]))


@contextmanager
def naming(context: str) -> Iterator[None]:
    """A refusal in the block says which context it is about."""
    try:
        yield
    except InputError as error:
        raise InputError(*in_context(context, [str(error)])) from error


def stacked(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """The contexts' tables as one, whose last column names them."""
    if "" in tables:
        return tables[""]
    named = [table.assign(context=context) for context, table in tables.items()]
    return pd.concat([table for table in named if len(table)] or named[:1], ignore_index=True)
