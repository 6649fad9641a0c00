"""The simulated data sets, by name."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import asdict, fields
from functools import partial
from typing import Any

from anndata import AnnData
from pydantic import ConfigDict, TypeAdapter, ValidationError, create_model

from crl_core.errors import InputError
from crlflow.data.simulated import balls, linear_mixing, mixtures, nonlinear_mixing, pictures, screens

SCREENS = {
    "screen" if name == "reference" else f"screen-{name}": preset for name, preset in screens.PRESETS.items()
}
# Each takes a seed, and its options as keywords.
OTHERS: dict[str, Callable[..., AnnData]] = {
    **{name: partial(linear_mixing.simulate_preset, name) for name in linear_mixing.PRESETS},
    **nonlinear_mixing.KINDS,
    **balls.KINDS,
    **mixtures.KINDS,
    **pictures.KINDS,
}
KINDS = (*SCREENS, *OTHERS)


def simulate(kind: str, *, seed: int = 0, **options: Any) -> AnnData:
    """A data set with its ground truth, as `crlflow simulate` writes it. Options override the preset's."""
    if kind not in KINDS:
        raise InputError(f"There is no data set '{kind}'. Choose from: {', '.join(KINDS)}.")
    known = (
        [field.name for field in fields(screens.ScreenDesign)] if kind in SCREENS else list(_options(kind))
    )
    if unknown := [name for name in options if name not in known]:
        raise InputError(f"'{kind}' has no option '{unknown[0]}'. Its options are: {', '.join(known)}.")
    try:
        if kind not in SCREENS:
            form = create_model("Options", __config__=ConfigDict(allow_inf_nan=False), **_options(kind))
            return OTHERS[kind](seed=seed, **dict(form(**options)))
        design = TypeAdapter(screens.ScreenDesign).validate_python(SCREENS[kind] | options)
    except ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Value error, ")
        where = f"The option '{problem['loc'][0]}' is wrong. " if problem["loc"] else ""
        raise InputError(f"{where}{reason.rstrip('.')}.") from None
    return screens.simulate_screen(seed, **asdict(design))


def _options(kind: str) -> dict[str, Any]:
    """Each option's type and default."""
    parameters = inspect.signature(OTHERS[kind], eval_str=True).parameters
    return {
        name: (option.annotation, option.default) for name, option in parameters.items() if name != "seed"
    }


def typed_options(assignments: Mapping[str, str]) -> dict[str, Any]:
    """Options as they are typed, where LOW,HIGH is a range."""
    if reserved := {"seed", "kind"} & assignments.keys():
        raise InputError(f"--set takes an option as NAME=VALUE, and '{reserved.pop()}' is none.")
    return {
        name.replace("-", "_"): value.split(",") if "," in value else value
        for name, value in assignments.items()
    }
