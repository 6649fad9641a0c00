"""The errors whose message is written for the user."""


class InputError(ValueError):
    """The input or the call is wrong. The message names the cause and the remedy."""


class TrainingDiverged(ArithmeticError):
    """A loss became NaN or infinite."""
