"""The interface that fitting methods share, and their registry."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Literal, Protocol

import numpy as np

from crl_core.environments import Environments
from crl_core.errors import InputError
from crl_core.fits import Fit
from crl_core.scores.choice import suitable_estimator
from crl_core.scores.estimators import ScoreSummary, find_estimator, summarise
from crl_core.training import Training

# Named, not imported, so that choosing one method never loads another's libraries.
METHODS = {
    "lscale": "crl_core.lscale.method:fit",
}


@dataclass(frozen=True)
class FitOptions:
    """What the user knows and asks for.

    variant: with likelihood refinement and tested edges, or as the paper states it.
    intervention: "hard" if each intervention cuts its node off from its parents.
    fdr: the false-discovery rate for edges.
    threshold: the published variant's edge threshold; by default the paper's for the nearest setting.
    """

    variant: Literal["refined", "published"] = "refined"
    intervention: Literal["hard", "soft"] = "soft"
    fdr: float = 0.01
    threshold: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.variant not in ("refined", "published"):
            raise InputError(f"The variant must be refined or published, not {self.variant!r}.")
        if self.intervention not in ("hard", "soft"):
            raise InputError(f"The intervention must be hard or soft, not {self.intervention!r}.")
        if not 0 < self.fdr < 1:
            raise InputError(f"The false-discovery rate must lie between 0 and 1, not {self.fdr}.")
        if self.threshold is not None and not self.threshold > 0:
            raise InputError(f"The threshold must be above 0, not {self.threshold}.")
        if self.seed < 0:
            raise InputError(f"The seed must be 0 or more, not {self.seed}.")


class Method(Protocol):
    """A fitting method. `scores` must be in the coordinates of `data`."""

    def __call__(self, data: Environments, scores: ScoreSummary, options: FitOptions) -> Fit: ...


def find_method(name: str) -> Method:
    """The method registered under `name`."""
    if name not in METHODS:
        raise InputError(f"There is no method {name!r}. Choose from: {', '.join(METHODS)}.")
    method: Method = resolve_name(METHODS[name])
    return method


def recover(
    data: Environments,
    options: FitOptions | None = None,
    *,
    method: str = "lscale",
    scores: str | None = None,
    device: str = "cpu",
) -> Fit:
    """Estimate score differences, by default with the estimator that suits the data, and fit `method`."""
    if not data.nodes or not np.ptp(data.samples(0), axis=0).any():
        raise InputError("Give at least one intervention, and observational samples that are not all alike.")
    options, name = options or FitOptions(), scores or suitable_estimator(data)
    differences = find_estimator(name).estimate(data, Training(options.seed, device))
    return find_method(method)(data, summarise(name, differences, data), options)
