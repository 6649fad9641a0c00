"""The library's way to the methods."""

from importlib import import_module

import numpy as np

from crl_core.arrays import Matrix
from crl_core.environments import Environments
from crl_core.fits import Fit, FitOptions
from crl_core.methods.registry import METHODS, find_method
from crl_core.neural.training import Training
from crl_core.preprocessing.assay import HIGHEST_MEDIAN_COUNT
from crl_core.scores.estimators import find_estimator
from crl_core.screens import recover_counts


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
    counted = not (data.image or data.noise) and _are_counts(data.values)
    chosen = find_method(method, counted or data.noise is not None, options.variant)
    if counted and chosen == METHODS["responders"]:
        return recover_counts(data, options)
    estimator = find_estimator(scores) if scores else None
    fit: Fit = import_module(chosen.module).fit(data, options, Training(options.seed, device), estimator)
    return fit


def _are_counts(values: Matrix) -> bool:
    """Counting noise and escaping cells would read as edges, so counts need the responder model."""
    return bool(
        0 <= values.min() < values.max()
        and not (values % 1).any()
        and np.median(values) <= HIGHEST_MEDIAN_COUNT
    )
