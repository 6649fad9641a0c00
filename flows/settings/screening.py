"""How cells are filtered, effects tested and programs formed."""

from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from crlflow.settings.base import Section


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
