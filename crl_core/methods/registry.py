"""The interface that fitting methods share, and their registry."""

from pkgutil import resolve_name
from typing import Protocol

from crl_core.environments import Environments
from crl_core.errors import InputError
from crl_core.fits import Fit, FitOptions
from crl_core.neural.training import Training
from crl_core.scores.estimators import Estimator, find_estimator

# Named, not imported, so that choosing one method never loads another's libraries.
METHODS = {
    "lscale": "crl_core.methods.lscale.method:from_samples",
    "gscale": "crl_core.methods.gscale.method:fit",
    "climb": "crl_core.methods.climb.method:fit",
}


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
