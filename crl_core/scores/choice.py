"""Which score estimator suits continuous data."""

import numpy as np
from scipy.special import chdtrc

from crl_core.arrays import Matrix
from crl_core.environments import Environments
from crl_core.linalg import whitener

# A false alarm costs only time: the fit tests for nonlinearity itself.
LEVEL = 1e-3
# Mechanisms are learned without a model only in few dimensions and from many samples.
LARGEST_RANK, FEWEST_SAMPLES = 12, 1000


def suitable_estimator(data: Environments) -> str:
    """The structured ratio if the data are not Gaussian and are enough to learn it, else "gaussian"."""
    if data.counts.min() < FEWEST_SAMPLES:
        return "gaussian"
    whiten = whitener(np.atleast_2d(np.cov(data.samples(0), rowvar=False)))
    if len(whiten) > LARGEST_RANK:
        return "gaussian"
    return "gaussian" if gaussian_p_value(data.project(whiten)) > LEVEL else "ratio"


def gaussian_p_value(data: Environments) -> float:
    """Mardia's tests of skewness and kurtosis, summed over environments and joined by Bonferroni."""
    skewness, kurtosis, degrees = np.sum(
        [_mardia(data.samples(m)) for m in range(len(data.node) + 1)], axis=0
    )
    return float(min(1, 2 * chdtrc(degrees, skewness), 2 * chdtrc(len(data.node) + 1, kurtosis)))


def _mardia(samples: Matrix) -> tuple[float, float, float]:
    """Two chi-squared statistics, and the degrees of freedom of the first; the second has one."""
    white = (samples - samples.mean(axis=0)) @ whitener(np.atleast_2d(np.cov(samples.T, bias=True))).T
    cells, k = white.shape
    third = sum((((white.T * column) @ white / cells) ** 2).sum() for column in white.T)
    fourth = ((white**2).sum(axis=1) ** 2).mean() - k * (k + 2) * (cells - 1) / (cells + 1)
    return cells * third / 6, cells * fourth**2 / (8 * k * (k + 2)), k * (k + 1) * (k + 2) / 6
