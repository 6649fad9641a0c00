"""Settings from a TOML file and from flags, with errors that a user can act on."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

from pydantic import ValidationError

from crl_core.errors import InputError
from crl_core.wording import suggestion
from crlflow.settings.sections import Section

Loaded = TypeVar("Loaded", bound=Section)

# One text that may name several things, joined by commas. A list, or a repeated flag, means the same.
JOINED = {"context", "control", "perturbation"}


def load(kind: type[Loaded], given: Mapping[str, Any], config: Path | str | None = None) -> Loaded:
    """Validate the settings in the file `config`, overridden by those `given` that are not None."""
    values = merged(kind, given, config)
    try:
        return kind(**{name: _coerce(kind, name, value) for name, value in values.items()})
    except ValidationError as error:
        raise InputError(" ".join(_explain(kind, problem) for problem in error.errors())) from None


def merged(kind: type[Section], given: Mapping[str, Any], config: Path | str | None) -> dict[str, Any]:
    """What `load` validates."""
    return overridden(_read(Path(config), kind) if config else {}, given)


def overridden(base: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with the settings `given` that are not None. Sections are merged."""
    values = dict(base)
    for name, value in given.items():
        if isinstance(value, Mapping) and isinstance(values.get(name), dict):
            values[name] = values[name] | value
        elif value is not None:
            values[name] = value
    return values


def holds_paths(annotation: Any) -> bool:
    return annotation is Path or any(holds_paths(inner) for inner in get_args(annotation))


def _read(path: Path, kind: type[Section]) -> dict[str, Any]:
    """Keys may be spelt as the flags are. Relative paths start from the file's folder."""
    try:
        values = _respell(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise InputError(f"Cannot open the settings file {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"The settings file {path} is not TOML in UTF-8: {error}.") from None

    def anchor(value: Any) -> Any:
        if isinstance(value, list):
            return [anchor(item) for item in value]
        return path.parent / os.path.expanduser(value) if isinstance(value, str) else value  # noqa: PTH111

    paths = {name for name, field in kind.model_fields.items() if holds_paths(field.annotation)}
    return {name: anchor(value) if name in paths else value for name, value in values.items()}


def _respell(table: dict[str, Any]) -> dict[str, Any]:
    return {
        name.lower().replace("-", "_"): _respell(value) if isinstance(value, dict) else value
        for name, value in table.items()
    }


def _coerce(kind: type[Section], name: str, value: Any) -> Any:
    """One item may stand for a list, and a number for a label. Paths are made absolute for the workers."""
    if name not in kind.model_fields:
        return value
    if name in JOINED and isinstance(value, list | tuple):
        return ",".join(map(str, value))
    annotation = kind.model_fields[name].annotation
    is_list = get_origin(annotation) is tuple
    items = list(value) if is_list and isinstance(value, list | tuple) else [value]
    if holds_paths(annotation):
        if any(isinstance(item, str) and not item for item in items):
            raise InputError(f"The setting '{name}' needs a path, but is empty.")
        items = [
            Path(item).expanduser().absolute() if isinstance(item, str | Path) else item for item in items
        ]
    elif str in get_args(annotation):
        items = [str(item) if type(item) is int else item for item in items]
    return items if is_list else items[0]


def _explain(kind: Any, problem: Any) -> str:
    reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
    if not problem["loc"]:
        return f"{reason}."
    *sections, name = [part for part in problem["loc"] if isinstance(part, str)]
    if problem["type"] == "missing":
        return f"The setting '{name}' is missing."
    is_misplaced = bool(sections) and name in kind.model_fields
    for section in sections:
        kind = kind.model_fields[section].annotation
    where = "".join(f" in [{section}]" for section in sections)
    if problem["type"] == "string_pattern_mismatch":
        reason = kind.model_fields[name].description.rstrip(".")
    if problem["type"] != "extra_forbidden":
        # Errors are kept in the history, and a setting that is not shown may hold secrets.
        is_shown = kind.model_fields[name].repr
        value = repr(problem["input"]) if is_shown else "as it is given"
        return f"The setting '{name}'{where} cannot be {value}. {reason}."
    advice = suggestion(name, kind.model_fields) or f" The settings are: {', '.join(kind.model_fields)}."
    advice = " Move its line above the first section." if is_misplaced else advice
    return f"There is no setting '{name}'{where}.{advice}"
