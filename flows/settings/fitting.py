"""How the programs' latent variables and their graph are fitted."""

from typing import Literal

from pydantic import Field

from crlflow.settings.base import Section


class Fitting(Section):
    """The settings of `factors`, `scores`, `fit` and `graph`."""

    method: Literal["lscale"] = Field("lscale", description="The fitting method.")
    variant: Literal["refined", "published"] = Field(
        "refined", description="With our improvements, or as the paper states it."
    )
    scores: Literal["gaussian", "mixture", "ratio", "ssm"] | None = Field(
        None, description="The score-difference estimator. Chosen to suit the data if not given."
    )
    intervention: Literal["hard", "soft"] = Field(
        "soft", description="Hard if a perturbation cuts its program off from its causes."
    )
