"""The errors whose message is written for the user."""

from typing import Literal, get_args, get_origin, get_type_hints

from crl_core.wording import joined


class InputError(ValueError):
    """The input or the call is wrong. The message names the cause and the remedy."""


class TrainingDiverged(ArithmeticError):
    """A loss became NaN or infinite."""


def check_choices(record: object) -> None:
    """Refuse a field whose value is not among those that its `Literal` lists."""
    for name, hint in get_type_hints(type(record)).items():
        if get_origin(hint) is Literal and (value := getattr(record, name)) not in get_args(hint):
            choices = joined([*filter(None, get_args(hint))], "or")
            raise InputError(f"The {name} must be {choices}, not {value!r}.")
