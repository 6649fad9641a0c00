"""The interface that fitting methods share, and their registry."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Literal, Protocol

from crl_core.environments import Environments
from crl_core.errors import InputError
from crl_core.fits import Fit
from crl_core.scores.estimators import Estimator, find_estimator
from crl_core.training import Training

# Named, not imported, so that choosing one method never loads another's libraries.
METHODS = {
    "lscale": "crl_core.lscale.method:from_samples",
    "gscale": "crl_core.gscale.method:fit",
    "climb": "crl_core.climb.method:fit",
}


@dataclass(frozen=True)
class FitOptions:
    """What the user knows and asks for.

    variant: with likelihood refinement and tested edges, or as the paper states it.
    intervention: "hard" if each intervention cuts its node off from its parents.
    fdr: the false-discovery rate for edges.
    threshold: the published variant's edge threshold; by default the paper's for the nearest setting.
    encoder: GSCALE-I's encoder of vectors: one tanh layer, or a general network. By default the data decide.
    coupled: False if GSCALE-I must find which environments act on the same node, whatever `node` says.
    factors: the number of CLIMB's causal factors.
    flow: the kind of CLIMB's mechanisms.
    style: the number of CLIMB's further latents, which are not causal. By default the data decide.
    """

    variant: Literal["refined", "published"] = "refined"
    intervention: Literal["hard", "soft"] = "soft"
    fdr: float = 0.01
    threshold: float | None = None
    seed: int = 0
    encoder: Literal["tanh", "mlp"] | None = None
    coupled: bool = True
    factors: int | None = None
    flow: Literal["affine", "spline"] = "affine"
    style: int | None = None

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
        if self.encoder not in (None, "tanh", "mlp"):
            raise InputError(f"The encoder must be tanh or mlp, not {self.encoder!r}.")
        if self.factors is not None and self.factors < 1:
            raise InputError(f"The number of factors must be 1 or more, not {self.factors}.")
        if self.flow not in ("affine", "spline"):
            raise InputError(f"The flow must be affine or spline, not {self.flow!r}.")
        if self.style is not None and self.style < 0:
            raise InputError(f"The number of style latents must be 0 or more, not {self.style}.")


class Method(Protocol):
    """A fitting method. Without an `estimator` of score differences it chooses its own, if it needs one."""

    def __call__(
        self, data: Environments, options: FitOptions, training: Training, estimator: Estimator | None
    ) -> Fit: ...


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
    """Fit `method`, by default with the estimator of score differences that suits it and the data."""
    options = options or FitOptions()
    estimator = find_estimator(scores) if scores else None
    return find_method(method)(data, options, Training(options.seed, device), estimator)
