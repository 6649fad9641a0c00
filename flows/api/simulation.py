"""The simulated data sets, by name."""

from collections.abc import Mapping
from typing import Any, get_type_hints

from anndata import AnnData
from pydantic import ConfigDict, TypeAdapter, ValidationError

from crl_core.errors import InputError
from crlflow.data.simulated.kinds import KINDS


def simulate(kind: str, *, seed: int = 0, **options: Any) -> AnnData:
    """A data set with its ground truth, as `crlflow simulate` writes it. Options override the preset's."""
    if (chosen := KINDS.get(kind)) is None:
        raise InputError(f"There is no data set '{kind}'. Choose from: {', '.join(KINDS)}.")
    if unknown := [name for name in options if name not in chosen.options]:
        raise InputError(
            f"'{kind}' has no option '{unknown[0]}'. Its options are: {', '.join(chosen.options)}."
        )
    types = get_type_hints(type(chosen.preset))
    checked = {name: _checked(name, value, types[name]) for name, value in options.items()}
    return chosen.draw(chosen.design(checked), seed)


def _checked(name: str, value: Any, hint: Any) -> Any:
    try:
        return TypeAdapter(hint, config=ConfigDict(allow_inf_nan=False)).validate_python(value)
    except ValidationError as error:
        raise InputError(f"The option '{name}' is wrong. {error.errors()[0]['msg'].rstrip('.')}.") from None


def typed_options(assignments: Mapping[str, str]) -> dict[str, Any]:
    """Options as they are typed, where LOW,HIGH is a range."""
    if reserved := {"seed", "kind"} & assignments.keys():
        raise InputError(f"--set takes an option as NAME=VALUE, and '{reserved.pop()}' is none.")
    return {
        name.replace("-", "_"): value.split(",") if "," in value else value
        for name, value in assignments.items()
    }
