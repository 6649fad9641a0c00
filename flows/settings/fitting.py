"""How the programs' latent variables and their graph are fitted."""

from typing import Literal

from pydantic import Field

from crlflow.settings.base import Section


class Lscale(Section):
    """LSCALE-I's own settings. The default variant has nothing to tune."""

    threshold: float | None = Field(
        default=None, gt=0, description="The published variant's edge threshold. The paper's, if not given."
    )
    score_noise: float = Field(
        default=0.0, ge=0, description="The variance of the relative noise on exact scores."
    )


class Fitting(Section):
    """The settings of `factors`, `scores`, `fit` and `graph`."""

    method: Literal["lscale"] = Field("lscale", description="The fitting method.")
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
