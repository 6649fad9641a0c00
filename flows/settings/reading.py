"""How the input is read."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from crlflow.settings.base import Section


class Reading(Section):
    """The settings of `ingest`, which are also the flags of `crlflow inspect`."""

    inputs: tuple[Path, ...] = Field(min_length=1, description="The screen, or its lanes.")
    perturbation: str | None = Field(
        None,
        description='The column of each cell\'s perturbation, or several joined by commas; "" for none.',
    )
    control: str | None = Field(
        None, description="The label of the control cells, or several joined by commas."
    )
    batch: str | None = Field(None, description='The column that holds each cell\'s batch; "" for none.')
    guide: str | None = Field(None, description='The column that holds each cell\'s guide; "" for none.')
    depth: str | None = Field(
        None, description='The column that holds each cell\'s total count; "" for none.'
    )
    covariates: tuple[str, ...] = Field((), description="Columns to adjust for, joined by commas.")
    labels: tuple[Path, ...] = Field(
        (),
        description="A second file with the cells' labels, guide calls or guide counts. One, or one a lane.",
    )
    mapping: Path | None = Field(None, description="A table with the columns label,target: what labels mean.")
    ignore: tuple[str, ...] = Field((), description="Numeric columns of a table that are not genes.")
    layer: str | None = Field(
        None, description="The matrix to read: X, raw, or the name of a layer or array."
    )
    where: tuple[str, ...] = Field((), description="COLUMN=VALUE: take only these cells. May be repeated.")
    scale: Literal["counts", "log", "continuous"] | None = Field(
        None, description="Raw counts, log-normalised values, or measurements to use as they are."
    )

    @field_validator("covariates", "ignore", "labels", "where", mode="before")
    @classmethod
    def _several(cls, value: Any, info: ValidationInfo) -> Any:
        """Take one value for a list of one, and cut lists of columns at their commas."""
        values = [value] if isinstance(value, str | Path) else value
        if info.field_name in ("labels", "where") or not isinstance(values, list | tuple):
            return values
        return [name.strip() for item in values for name in str(item).split(",") if name.strip()]
