"""The flag `--set NAME=VALUE`."""

from collections.abc import Iterable

from crl_core.errors import InputError


def parse_assignments(assignments: Iterable[str]) -> dict[str, str]:
    """The values by name, as text. A later one replaces an earlier."""
    values = {}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"--set takes NAME=VALUE, not '{assignment}'.")
        values[name.strip()] = value.strip()
    return values
