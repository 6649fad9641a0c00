"""Whether nonlinear mechanisms are needed, and whether they are enough."""

import numpy as np
from scipy.special import chdtrc

from crl_core.arrays import Matrix
from crl_core.environments import Environments
from crl_core.lscale.linear import CHECK_LEVEL
from crl_core.lscale.nonlinear_likelihood import NonlinearLikelihood

# With non-Gaussian noise, the encoder's sampling error also looks like a bend. Halving leaves room for it.
BEND_ALLOWANCE = 2.0
# A residual's mean may move by a tenth of its deviation between environments, which the basis can explain.
LARGEST_DEVIANCE = 0.01


def bends(likelihood: NonlinearLikelihood, encoder: Matrix) -> bool:
    """The Wald test that some ridge has a coefficient."""
    statistic, degrees = 0.0, 0
    for mechanism, fit in zip(likelihood.mechanisms, likelihood.regressions(encoder), strict=True):
        ridges = (np.linalg.cholesky(fit.gram).T @ fit.coefficients)[1 + len(mechanism.parents) :]
        statistic += len(mechanism.samples) * float(ridges @ ridges) / fit.squares
        degrees += len(ridges)
    return bool(degrees and chdtrc(degrees, statistic / BEND_ALLOWANCE) < CHECK_LEVEL)


def invariant(data: Environments, likelihood: NonlinearLikelihood, encoder: Matrix) -> bool:
    """Whether each node's residual has one mean and variance in all environments that leave it alone."""
    for node in range(data.nodes):
        mechanism = next(m for m in likelihood.mechanisms if m.node == node)
        coefficients = mechanism.regress(encoder).coefficients
        residual = np.concatenate([z[:, node] - f @ coefficients for z, f in mechanism.chunks(encoder)])
        labels = data.environment[np.r_[True, data.node != node][data.environment]]
        for m in np.unique(labels):
            own = residual[labels == m] / residual.std()
            deviance = (own**2).mean() - 1 - np.log(own.var())
            if deviance > LARGEST_DEVIANCE and chdtrc(2, len(own) * deviance) < CHECK_LEVEL / data.nodes**2:
                return False
    return True
