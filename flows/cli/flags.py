"""Flags made from the settings' fields, so that each setting is declared once."""

import inspect
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from crl_core.errors import InputError
from crlflow.settings.job import Settings
from crlflow.settings.loading import JOINED, holds_paths
from crlflow.settings.sections import Section

Command = Callable[..., None]
Config = Annotated[Path | None, typer.Option(help="A TOML file of settings. A flag wins over it.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help=Settings.model_fields["overwrite"].description)]

HEADINGS = {
    "Reading": "The input",
    "Screening": "The analysis",
    "Fitting": "The analysis",
    "Prediction": "The analysis",
    "Reporting": "The results",
    "Running": "How it runs",
}


def with_flags(group: type[Section], without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Give a command that ends in `**flags` one flag for each setting in `group`. Unset flags are None."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        *own, _ = signature.parameters.values()
        added = [
            _flag(name, field)
            for name, field in group.model_fields.items()
            if name not in ("inputs", *without) and not isinstance(field.default, Section)
        ]
        command.__signature__ = signature.replace(parameters=[*own, *added])  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *added)}
        return command

    return decorate


def _flag(name: str, field: FieldInfo) -> inspect.Parameter:
    """Values stay text here: the settings validate them, as they do those from a file."""
    repeats = get_origin(field.annotation) is tuple or name in JOINED
    kind: Any = bool if field.annotation is bool else list[str] if repeats else str
    group = next(base for base in Settings.__bases__ if name in base.model_fields)  # type: ignore[attr-defined]
    shown = isinstance(field.default, str | int | float) and kind is not bool
    option = typer.Option(
        f"--{name.replace('_', '-')}",
        help=f"{field.description} Default: {field.default}." if shown else field.description,
        metavar=None if kind is bool else _metavar(field.annotation),
        rich_help_panel=HEADINGS[group.__name__],
        show_default=False,
    )
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _metavar(annotation: Any) -> str:
    options = (annotation, *get_args(annotation))
    if choices := [get_args(option) for option in options if get_origin(option) is Literal]:
        return "|".join(choices[0])
    return "PATH" if holds_paths(annotation) else "NUMBER" if int in options or float in options else "TEXT"


def parse_assignments(assignments: Iterable[str]) -> dict[str, str]:
    """The values of `--set NAME=VALUE` by name, as text. A later one replaces an earlier."""
    values = {}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"--set takes NAME=VALUE, not '{assignment}'.")
        values[name.strip()] = value.strip()
    return values
