"""How combinations are predicted."""

from pydantic import Field

from crlflow.settings.base import Section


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
