"""Pieces of the messages that show a user what a file holds."""

import difflib
import shlex
from collections.abc import Iterable, Sequence

# Enough examples to recognise a column or a set of labels, few enough for one line.
SHOWN = 12
# Of each, more than a path needs. A column of free text may hold pages.
SHOWN_CHARACTERS = 300


def listed(items: Iterable[object], shown: int = SHOWN) -> str:
    """The first few items, quoted, and how many more there are.

    >>> listed("abc", 2)
    "'a', 'b' and 1 more"
    """
    names = [
        repr(text[:SHOWN_CHARACTERS]) + "..." * (len(text) > SHOWN_CHARACTERS) for text in map(str, items)
    ]
    more = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + more or "none"


def first_few(names: Sequence[str], shown: int) -> str:
    """For names that may hold commas.

    >>> first_few(["a (1, 2)", "b", "c"], 2)
    'a (1, 2); b; and 1 more'
    """
    return "; ".join([*names[:shown], *[f"and {len(names) - shown:,} more"] * (len(names) > shown)])


def counted(number: int, noun: str) -> str:
    """A number of things, as in "1 edge" or "1,200 cells"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def suggestion(wanted: str, options: Iterable[str]) -> str:
    """A sentence that names the option nearest to `wanted`, if any is near."""
    folded = {option.casefold(): option for option in options}
    nearest = difflib.get_close_matches(wanted.casefold(), folded, n=1)
    return f" Did you mean {folded[nearest[0]]!r}?" if nearest else ""


def flag(name: str, value: object) -> str:
    """A flag as it would be typed into a shell."""
    return f"--{name} {shlex.quote(str(value))}"


def joined(items: list[str], word: str) -> str:
    """The items as in a sentence.

    >>> joined(["a", "b", "c"], "or")
    'a, b or c'
    """
    return f" {word} ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
