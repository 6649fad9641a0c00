"""What a failure is called, wherever it is told."""

from crl_core.errors import InputError, TrainingDiverged

# These are written for users. Any other is a bug.
EXPECTED = (InputError, OSError, TrainingDiverged)


def explain(error: BaseException) -> str:
    """Why a job failed."""
    return printable(str(error) if isinstance(error, EXPECTED) else f"{type(error).__name__}: {error}")


def is_interrupt(error: BaseException | None) -> bool:
    """Libraries turn an interrupt into all kinds of error on its way up."""
    return error is not None and (isinstance(error, KeyboardInterrupt) or is_interrupt(error.__context__))


def printable(text: str) -> str:
    """A file's name need not be UTF-8, as when it comes from an old Windows share."""
    return text.encode(errors="replace").decode()
