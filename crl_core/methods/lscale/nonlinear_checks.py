"""Whether nonlinear mechanisms are needed, and whether they are enough."""

from dataclasses import replace

import numpy as np
from scipy.special import chdtrc

from crl_core.arrays import Matrix
from crl_core.environments import Environments
from crl_core.mechanisms.likelihood import NonlinearLikelihood
from crl_core.methods.lscale.linear import CHECK_LEVEL

# With non-Gaussian noise, the encoder's sampling error also looks like a bend. Halving leaves room for it.
BEND_ALLOWANCE = 2.0


def bends(likelihood: NonlinearLikelihood, encoder: Matrix, inflation: float) -> bool:
    """The Wald test that some ridge has a coefficient."""
    statistic, degrees = 0.0, 0
    for mechanism, fit in zip(likelihood.mechanisms, likelihood.regressions(encoder), strict=True):
        ridges = (np.linalg.cholesky(fit.gram).T @ fit.coefficients)[1 + len(mechanism.parents) :]
        statistic += len(mechanism.samples) * float(ridges @ ridges) / fit.squares
        degrees += len(ridges)
    return bool(degrees and chdtrc(degrees, statistic / (BEND_ALLOWANCE * inflation)) < CHECK_LEVEL)


def residuals(data: Environments, likelihood: NonlinearLikelihood, encoder: Matrix) -> Environments:
    """Each sample's residuals (cells, d) from the mechanisms of its environment."""
    values, fits = (
        np.zeros(data.values.shape),
        zip(likelihood.mechanisms, likelihood.regressions(encoder), strict=True),
    )
    for node, column in enumerate(values.T):
        regime = data.environment * np.r_[False, data.node == node][data.environment]
        for m, (mechanism, fit) in zip(np.unique(regime), fits, strict=False):
            chunks = mechanism.chunks(encoder)
            column[regime == m] = np.concatenate([z[:, node] - f @ fit.coefficients for z, f in chunks])
    return replace(data, values=values)
