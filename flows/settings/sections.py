"""What every group of settings shares, and the groups for reading, screening, predicting and reporting."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator


class Section(BaseModel):
    """Settings that are validated once and never change. A field's description is its flag's help."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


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


class Screening(Section):
    """The settings of `preprocess`, `effects` and `programs`."""

    fdr: float = Field(0.01, gt=0, lt=1, description="The false-discovery rate for effects and edges.")
    groups: Path | None = Field(None, description="Your own grouping: a table of perturbation and program.")
    programs: int | None = Field(None, ge=1, description="The number of programs. Learned if not given.")
    min_depth: float | None = Field(
        None, ge=0, description="Leave out cells of lower depth. By default a tenth of their batch's median."
    )
    max_mito: float | None = Field(
        None,
        ge=0,
        le=1,
        description="Leave out cells with a larger mitochondrial share. By default 0.2, or twice the median.",
    )

    @model_validator(mode="after")
    def _one_source_of_programs(self) -> Self:
        if self.groups and self.programs:
            raise ValueError("--groups already fixes the number of programs. Leave out --programs.")
        return self


class Sampler(Section):
    """The section `[sampler]`."""

    steps: int = Field(
        default=100,
        ge=10,
        description="Langevin steps to warm up each chain. Cells are drawn a tenth of that apart.",
    )
    adjusted: bool = Field(
        default=True, description="Correct each step by the Metropolis rule, which makes it exact."
    )


class Prediction(Section):
    """The settings of `extrapolate` and `evaluate`."""

    learn_from_pairs: bool = Field(
        False, description="Also learn from the measured combinations, and score by cross-validation."
    )
    cell_eval: bool = Field(False, description="Export measured and predicted combinations for cell-eval.")
    sampler: Sampler = Sampler()


class Reporting(Section):
    """The settings of `umap` and `report`."""

    out: Path | None = Field(None, description="The folder for the results.")
    overwrite: bool = Field(
        False, description="Also replace edited files, files of your own, and the results of another input."
    )
    gene_sets: Path | None = Field(None, description="A GMT file to test each program's genes against.")
    no_umap: bool = Field(False, description="Leave the UMAP out of the report.")
