"""What every group of settings shares, and the groups of the stages, in the order of the stages."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from crl_core.methods.registry import METHODS


class Section(BaseModel):
    """Settings that are validated once and never change. A field's description is its flag's help."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Reading(Section):
    """The settings of `ingest`, which are also the flags of `crlflow inspect`."""

    inputs: tuple[Path, ...] = Field(min_length=1, description="The screen, or its lanes.")
    perturbation: str | None = Field(
        None,
        description='The column of each cell\'s perturbation, or several joined by commas; "" for none; '
        '"header" if a table has a column for each.',
    )
    control: str | None = Field(
        None, description="The label of the control cells, or several joined by commas."
    )
    batch: str | None = Field(None, description='The column that holds each cell\'s batch; "" for none.')
    guide: str | None = Field(None, description='The column that holds each cell\'s guide; "" for none.')
    depth: str | None = Field(
        None, description='The column that holds each cell\'s total count; "" for none.'
    )
    context: str | None = Field(
        None,
        description="The column of stimulation, cell line, dose or time. Each level has its own controls.",
    )
    replicate: str | None = Field(
        None, description="The column of biological replicates, which are then the unit of inference."
    )
    moi: Literal["low", "high"] | None = Field(
        None, description="High if cells carry many guides by chance. Judged from the calls if not given."
    )
    ratios: bool = Field(False, description="The values are log ratios to controls that have no row.")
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
    """The settings of `preprocess`, `effects`, `programs` and `network`."""

    fdr: float = Field(0.01, gt=0, lt=1, description="The false-discovery rate for effects and edges.")
    groups: Path | None = Field(None, description="Your own grouping: a table of perturbation and program.")
    programs: int | None = Field(None, ge=1, description="The number of programs. Learned if not given.")
    direction: Literal["down", "up"] | None = Field(
        None, description="Whether perturbations lower or raise their targets, where a label does not say."
    )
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


class Lscale(Section):
    """LSCALE-I's own settings. The default variant has nothing to tune."""

    threshold: float | None = Field(
        default=None, gt=0, description="The published variant's edge threshold. The paper's, if not given."
    )
    score_noise: float = Field(
        default=0.0, ge=0, description="The variance of the relative noise on exact scores."
    )


class Gscale(Section):
    """GSCALE-I's own settings."""

    encoder: Literal["tanh", "mlp"] | None = Field(
        default=None, description="The encoder of vectors. The data decide, if not given."
    )
    threshold: float | None = Field(
        default=None, gt=0, description="The published variant's edge threshold. The paper's, if not given."
    )


class Climb(Section):
    """CLIMB's own settings."""

    flow: Literal["affine", "spline"] = Field(default="affine", description="The kind of each mechanism.")
    style: int | None = Field(
        default=None, ge=0, description="The number of latents that are not causal. Chosen, if not given."
    )


class Fitting(Section):
    """The settings of `factors`, `scores`, `fit` and `graph`."""

    method: str = Field("lscale", description=f"The fitting method: {', '.join(METHODS)}.")
    variant: Literal["refined", "published"] = Field(
        "refined", description="With our improvements, or as the paper states it."
    )
    scores: Literal["gaussian", "mixture", "ratio", "plain-ratio", "ssm", "exact"] | None = Field(
        None, description="The score-difference estimator. Chosen to suit the data if not given."
    )
    intervention: Literal["hard", "soft"] = Field(
        "soft", description="Hard if a perturbation cuts its program off from its causes."
    )
    lscale: Lscale = Lscale()
    gscale: Gscale = Gscale()
    climb: Climb = Climb()

    @field_validator("method")
    @classmethod
    def _is_registered(cls, name: str) -> str:
        if name not in METHODS:
            raise ValueError(f"Choose from: {', '.join(METHODS)}")
        return name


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
    pair_budget: int = Field(20, ge=1, le=10_000, description="The number of pairs in the suggested panel.")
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
