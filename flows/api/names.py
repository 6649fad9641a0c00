"""The names that a user types, among those of a finished run."""

from collections.abc import Iterable

from crl_core.errors import InputError
from crl_core.wording import listed, suggestion
from crlflow.data.readers.text import clean


def named(name: str, known: Iterable[str], what: str) -> str:
    """The known name that was meant, in any letter case that leaves no doubt."""
    known = list(dict.fromkeys(known))
    name = name if name in known else clean(str(name))
    alike = [name] if name in known else [each for each in known if each.casefold() == name.casefold()]
    if len(alike) != 1:
        hint = suggestion(name, known) or (f" It has {listed(known)}." if known else "")
        raise InputError(f"This run has no {what} {name!r}.{hint}")
    return alike[0]
