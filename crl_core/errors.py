"""The one error for bad input."""


class InputError(ValueError):
    """The input or the call is wrong. The message names the cause and the remedy."""
