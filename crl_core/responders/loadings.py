"""How each gene moves with each program."""

import numpy as np

from crl_core.arrays import Matrix
from crl_core.environments import Environments
from crl_core.responders.fitting import ResponderFit
from crl_core.responders.weak_programs import mean_shifts

# A loading this many standard errors from zero is halved.
HALVED_AT = 2.0


def shrunken_loadings(factor_loadings: Matrix, data: Environments, fit: ResponderFit) -> Matrix:
    """Loadings (genes, programs), each `L` times `L^2 / (L^2 + (2 error)^2)`.

    A direction found at Z standard errors is off by 1 / Z in every whitened coordinate. Unshrunk,
    that would put the most variable genes at the head of every faint program.
    """
    model, frame, decoder = fit.mechanisms, fit.frame, fit.slopes(data.values)
    whitening = model.whitening @ frame.rows
    shifts = mean_shifts(model, data.project(frame.rows))
    significance = np.sqrt(np.bincount(data.node, (shifts**2).sum(axis=1)))
    length = np.linalg.norm(decoder @ whitening.T, axis=1)
    errors = np.outer(
        np.linalg.norm(factor_loadings @ np.linalg.inv(whitening), axis=1), length / significance
    )
    loadings = factor_loadings @ decoder.T
    return loadings**3 / (loadings**2 + (HALVED_AT * errors) ** 2 + np.finfo(float).tiny)
