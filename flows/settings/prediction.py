"""How combinations are predicted."""

from pydantic import Field

from crlflow.settings.base import Section


class Sampler(Section):
    """The section `[sampler]`."""

    steps: int = Field(200, ge=1, description="Langevin steps for each chain.")


class Prediction(Section):
    """The settings of `extrapolate` and `evaluate`."""

    sampler: Sampler = Sampler()
