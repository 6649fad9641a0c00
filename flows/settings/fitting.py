"""How the programs' latent variables and their graph are fitted."""

from typing import Literal

from pydantic import Field, field_validator

from crl_core.methods.registry import METHODS
from crlflow.settings.sections import Section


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
