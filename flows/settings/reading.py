"""How the input is read."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from crlflow.settings.base import Section


class Reading(Section):
    """The settings of `ingest`, which are also the flags of `crlflow inspect`."""

    inputs: tuple[Path, ...] = Field(min_length=1, description="The screen, or its lanes.")
    perturbation: str | None = Field(None, description="The column that holds each cell's perturbation.")
    control: str | None = Field(None, description="The label of the control cells.")
    batch: str | None = Field(None, description="The column that holds each cell's batch.")
    guide: str | None = Field(None, description="The column that holds each cell's guide.")
    depth: str | None = Field(None, description="The column that holds each cell's total count.")
    covariates: tuple[str, ...] = Field((), description="Columns to adjust for, joined by commas.")
    layer: str | None = Field(None, description="The layer that holds the values.")
    where: tuple[str, ...] = Field((), description="COLUMN=VALUE: take only these cells. May be repeated.")
    scale: Literal["counts", "log", "continuous"] | None = Field(
        None, description="Raw counts, log-normalised values, or measurements to use as they are."
    )
