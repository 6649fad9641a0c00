"""How cells are filtered, effects tested and programs formed."""

from pathlib import Path

from pydantic import Field

from crlflow.settings.base import Section


class Screening(Section):
    """The settings of `preprocess`, `effects` and `programs`."""

    fdr: float = Field(0.01, gt=0, lt=1, description="The false-discovery rate for effects and edges.")
    groups: Path | None = Field(None, description="Your own grouping: a table of perturbation and program.")
    programs: int | None = Field(None, ge=1, description="The number of programs. Learned if not given.")
