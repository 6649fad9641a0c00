"""All the settings of one analysis."""

from importlib import metadata
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from crl_core.methods.registry import METHODS
from crlflow.settings.running import Running
from crlflow.settings.sections import Fitting, Prediction, Reading, Reporting, Screening, Section


class Settings(Running, Reporting, Prediction, Fitting, Screening, Reading):
    """The flags of `crlflow run`, and the sections of its settings file."""

    @model_validator(mode="after")
    def _contexts_are_possible(self) -> Self:
        if self.context and "values" in METHODS[self.method].needs:
            raise ValueError(
                f"--method {self.method} fits one context. Leave it out, or take one with --where."
            )
        if self.context and self.cell_eval:
            raise ValueError("--cell-eval exports one context. Take one with --where in place of --context.")
        return self

    @property
    def title(self) -> str:
        """What the screen is called in the report and in Prefect."""
        more = len(self.inputs) - 1
        return self.inputs[0].name + (f" and {more} more" if more else "")

    @property
    def labels_optional(self) -> bool:
        """Whether the method can do without perturbations and controls."""
        return "programs" not in METHODS[self.method].needs

    @property
    def request(self) -> dict[str, Any]:
        """The fields of the `Request` to read the screen."""
        return {name: getattr(self, name) for name in (*Reading.model_fields, "labels_optional")}

    @property
    def files(self) -> list[Path]:
        """The inputs, and the other files that the settings name for reading."""
        values = [value for name, value in self if name not in ("out", "cache")]
        items = [item for value in values for item in (value if isinstance(value, tuple) else [value])]
        return [item for item in items if isinstance(item, Path)]

    def flat(self) -> dict[str, Any]:
        """Every setting under the name that a stage asks for: `steps` of `[sampler]` is `sampler_steps`."""
        values: dict[str, Any] = {
            "title": self.title,
            "version": metadata.version("crlflow"),
            "request": self.request,
        }
        section = getattr(self, self.method, None)
        shared = {name: getattr(self, name) for name in ("variant", "intervention", "fdr", "seed")}
        values["fit_settings"] = shared | (dict(section) if isinstance(section, Section) else {})
        for name, value in self:
            if isinstance(value, Section):
                values |= {f"{name}_{inner}": setting for inner, setting in value}
            else:
                values[name] = value
        return values
