"""The library's way to the methods."""

from importlib import import_module

from crl_core.environments import Environments
from crl_core.fits import Fit, FitOptions
from crl_core.methods.registry import find_method
from crl_core.neural.training import Training
from crl_core.scores.estimators import find_estimator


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
    module = import_module(find_method(method, data.noise is not None, options.variant).module)
    fit: Fit = module.fit(
        data, options, Training(options.seed, device), find_estimator(scores) if scores else None
    )
    return fit
