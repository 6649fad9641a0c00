"""What every group of settings shares."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """Settings that are validated once and never change. A field's description is its flag's help."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
